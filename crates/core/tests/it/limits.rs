use sendoff_core::{Envelope, EnvelopeBuilder, InvalidInput, SubscriberId, from_unix_micros, limits};
use std::{assert_matches, collections::HashMap};

fn order() -> EnvelopeBuilder<'static> {
    Envelope::builder("order.placed", &1)
}

type Check = fn(&str) -> Result<(), InvalidInput>;

const TEXT_FIELDS: [(&str, usize, Check); 7] = [
    ("event_type", 100, |text| Envelope::new(text, &1).map(drop)),
    ("source", 50, |text| order().source(text.to_owned()).build().map(drop)),
    ("key", 500, |text| order().key(text.to_owned()).build().map(drop)),
    ("aggregate_type", 100, |text| order().aggregate(text.to_owned(), "7").build().map(drop)),
    ("aggregate_id", 255, |text| order().aggregate("order", text.to_owned()).build().map(drop)),
    ("tenant_id", 255, |text| order().tenant_id(text.to_owned()).build().map(drop)),
    ("subscriber id", 200, |text| SubscriberId::new(text).map(drop)),
];

#[track_caller]
fn malformed<T: std::fmt::Debug>(result: Result<T, InvalidInput>) -> &'static str {
    match result {
        Err(InvalidInput::Malformed { field, .. }) => field,
        other => panic!("expected a malformed field, got {other:?}"),
    }
}

#[test]
fn text_limits_count_characters_and_the_error_names_them() {
    for (name, most, check) in TEXT_FIELDS {
        check(&"🦀".repeat(most)).unwrap();
        let error = check(&"x".repeat(most + 1)).unwrap_err();
        assert_matches!(error, InvalidInput::TooLong { .. });
        assert_eq!(error.to_string(), format!("{name} has {} characters; the limit is {most}", most + 1));
    }
}

#[test]
fn text_fields_refuse_nul_and_nothing() {
    for (name, _, check) in TEXT_FIELDS {
        assert_eq!([malformed(check("a\0b")), malformed(check(""))], [name; 2]);
    }
}

#[test]
fn nul_in_json_is_kept_as_an_escape() {
    let object = HashMap::from([("k\0".to_owned(), "v\0".to_owned())]);
    let event = Envelope::builder("a", &object).metadata(&object).metadata_value("n\0", "\0").build().unwrap();
    assert!(!event.payload().contains('\0') && !event.metadata().contains('\0'));
    assert_eq!(event.decode::<HashMap<String, String>>().unwrap(), object);
    assert_eq!(event.metadata_value::<String>("n\0").as_deref(), Some("\0"));
}

#[test]
fn event_type_is_a_dotted_name() {
    for name in ["order", "order.line_item.added", "Order-2.é"] {
        Envelope::new(name, &1).unwrap();
    }
    for name in [".", "order.", ".order", "a..b", "order.*", "*", "a b", "a\nb"] {
        assert_eq!(malformed(Envelope::new(name, &1)), "event_type", "{name:?}");
    }
}

#[test]
fn subscriber_id_refuses_control_characters() {
    assert_eq!(malformed(SubscriberId::new("a\x1b[2J")), "subscriber id");
    assert_eq!("billing v2".parse::<SubscriberId>().unwrap().as_str(), "billing v2");
}

#[test]
fn payload_cap_is_a_mebibyte_unless_changed() {
    let sized = |bytes: usize| Envelope::builder("a", &"x".repeat(bytes - 2));
    sized(1 << 20).build().unwrap();
    let error = sized((1 << 20) + 1).build().unwrap_err();
    assert_matches!(error, InvalidInput::TooLarge { field: "payload", size: 1_048_577, limit: 1_048_576 });
    sized(2 << 20).max_payload_bytes(2 << 20).build().unwrap();
    assert_matches!(sized(11).max_payload_bytes(10).build(), Err(InvalidInput::TooLarge { limit: 10, .. }));
}

#[test]
fn metadata_is_a_bounded_object() {
    assert_eq!(malformed(order().metadata(&[1]).build()), "metadata");
    let error = order().metadata_value("a", &"x".repeat(limits::METADATA_BYTES)).build().unwrap_err();
    assert_matches!(error, InvalidInput::TooLarge { field: "metadata", limit: 65_536, .. });
}

#[test]
fn what_is_not_json_is_refused() {
    for text in ["", "{", "1 2", "{'a':1}", "\"raw \0 nul\"", "NaN"] {
        let built = Envelope::builder_raw("a", text).build();
        assert_matches!(built, Err(InvalidInput::Json { field: "payload", .. }), "{text:?}");
    }
    let tuple_keys = HashMap::from([((1, 2), 3)]);
    assert_matches!(Envelope::new("a", &tuple_keys), Err(InvalidInput::Json { field: "payload", .. }));
    for builder in [order().metadata(&tuple_keys), order().metadata_value("a", &tuple_keys)] {
        assert_matches!(builder.build(), Err(InvalidInput::Json { field: "metadata", .. }));
    }
}

#[test]
fn schema_version_fits_a_signed_column() {
    for version in [0, 1 << 31] {
        assert_eq!(malformed(order().schema_version(version).build()), "schema_version");
    }
}

#[test]
fn times_before_year_1_are_refused() {
    let year_0 = from_unix_micros(-62_135_596_800_000_001);
    assert_eq!(malformed(order().timestamp(year_0).build()), "timestamp");
    assert_eq!(malformed(order().deliver_at(year_0).build()), "deliver_at");
}
