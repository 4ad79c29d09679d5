//! The reply of `read_new.lua` and `read_pending.lua`.

use crate::entry::Entry;
use redis::{FromRedisValue, ParsingError, Value};
use rmp::decode::{read_array_len, read_str_len};

pub(crate) struct Page {
    /// A deleted entry has no fields.
    pub(crate) entries: Vec<Entry>,
    /// The saved state of each entry. Empty for entries that are delivered for the first time.
    pub(crate) states: Vec<Option<String>>,
    /// The subscriber's type patterns, read together with the entries. An earlier read could miss a replica that
    /// joined before one of the entries was published.
    pub(crate) registered_types: Vec<String>,
    /// Some key may have an entry that waits for a replica with wider types.
    pub(crate) has_deferred_keys: bool,
}

impl FromRedisValue for Page {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let (packed_entries, states, registered_types, has_deferred_keys): (Vec<Vec<u8>>, Vec<Option<Vec<u8>>>, _, _) =
            FromRedisValue::from_redis_value(value)?;
        let entries: Option<_> = packed_entries.into_iter().map(|packed| unpack_entry(&packed)).collect();
        Ok(Self {
            entries: entries.ok_or("a script returned an entry that is not valid MessagePack")?,
            states: states.into_iter().map(|state| state.map(String::from_utf8_lossy_owned)).collect(),
            registered_types,
            has_deferred_keys,
        })
    }
}

/// Decodes the MessagePack array `[id, [name, value, ...]]`.
fn unpack_entry(mut input: &[u8]) -> Option<Entry> {
    read_array_len(&mut input).ok()?;
    let id = String::from_utf8(read_bytes(&mut input)?).ok()?;
    let field_count = read_array_len(&mut input).ok()? / 2;
    let fields = (0..field_count).map(|_| read_bytes(&mut input).zip(read_bytes(&mut input)));
    Some(Entry { id, fields: fields.collect::<Option<_>>()? })
}

/// Redis encodes every Lua string as a MessagePack string, even if it is not UTF-8.
fn read_bytes(input: &mut &[u8]) -> Option<Vec<u8>> {
    let length = read_str_len(input).ok()? as usize;
    input.split_off(..length).map(Vec::from)
}
