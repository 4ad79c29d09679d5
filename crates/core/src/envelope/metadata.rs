//! Reads one member of an envelope's metadata, without building the others.

use serde::{
    Deserialize, Deserializer as _,
    de::{DeserializeOwned, MapAccess, Visitor},
};
use serde_json::value::RawValue;
use std::{borrow::Cow, fmt};

/// The last member called `name` of the object `json`, if it is a `T`.
pub(crate) fn find_member<T: DeserializeOwned>(json: &str, name: &str) -> Option<T> {
    let value = serde_json::Deserializer::from_str(json).deserialize_map(MemberFinder(name)).ok()??;
    serde_json::from_str(value.get()).ok()
}

#[derive(Deserialize)]
struct MemberName<'a>(#[serde(borrow)] Cow<'a, str>);

struct MemberFinder<'a>(&'a str);

impl<'de> Visitor<'de> for MemberFinder<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some((MemberName(name), value)) = members.next_entry()? {
            if name == self.0 {
                found = Some(value);
            }
        }
        Ok(found)
    }
}

#[test]
fn member_is_found_by_its_unescaped_name_at_the_top_level() {
    let json = r#"{"a": 1, "nested": {"b": 2}, "\u0061": 3}"#;
    assert_eq!(["a", "b", "nested"].map(|name| find_member::<u8>(json, name)), [Some(3), None, None]);
    assert_eq!(find_member::<u8>("[1]", "a"), None);
}
