//! An event as the fields of a stream entry.

use redis::{FromRedisValue, ParsingError, Value};
use sendoff_core::{BoxError, Envelope, EnvelopeParts, OffsetDateTime, Uuid, from_unix_micros, limits};
use serde_json::value::RawValue;
use time::format_description::well_known::Rfc3339;

/// Calls `write_field` with the name and value of each field of `event`.
pub(crate) fn encode(event: &Envelope, mut write_field: impl FnMut(&str, &str)) -> Result<(), BoxError> {
    let parts = event.parts();
    write_field("event_id", parts.event_id.hyphenated().encode_lower(&mut Uuid::encode_buffer()));
    write_field("event_type", parts.event_type);
    write_field("source", parts.source);
    write_field("timestamp", &event.timestamp().format(&Rfc3339)?);
    write_field("schema_version", &parts.schema_version.to_string());
    let deliver_at = event.deliver_at().map(|time| time.format(&Rfc3339)).transpose()?;
    for (name, value) in [
        ("key", parts.key),
        ("aggregate_type", parts.aggregate_type),
        ("aggregate_id", parts.aggregate_id),
        ("tenant_id", parts.tenant_id),
        ("deliver_at", deliver_at.as_deref()),
        ("metadata", parts.metadata),
    ] {
        if let Some(value) = value {
            write_field(name, value);
        }
    }
    write_field("payload", parts.payload);
    Ok(())
}

/// Whether `text` is a whole entry id. Redis fails a command that holds anything else, or reads it as a range.
pub(crate) fn is_entry_id(text: &str) -> bool {
    parse_entry_id(text).is_some()
}

/// The time in milliseconds and the sequence number, which sort as the entries do.
pub(crate) fn parse_entry_id(text: &str) -> Option<(u64, u64)> {
    let parse_number = |part: &str| part.parse().ok().filter(|_| part.starts_with(|c: char| c.is_ascii_digit()));
    let (millis, sequence) = text.split_once('-')?;
    parse_number(millis).zip(parse_number(sequence))
}

/// A stream entry, which anyone may have written.
pub(crate) struct Entry {
    pub(crate) id: String,
    pub(crate) fields: Vec<(Vec<u8>, Vec<u8>)>,
}

impl FromRedisValue for Entry {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let (id, fields) = FromRedisValue::from_redis_value(value)?;
        Ok(Self { id, fields })
    }
}

impl Entry {
    /// When Redis added it.
    pub(crate) fn get_timestamp(&self) -> OffsetDateTime {
        let millis = self.id.split('-').next().and_then(|millis| millis.parse::<i64>().ok());
        from_unix_micros(millis.unwrap_or(i64::MAX).saturating_mul(1000))
    }

    /// An empty field counts as missing, which is how most clients write a null.
    pub(crate) fn get_text(&self, name: &str) -> Result<Option<&str>, BoxError> {
        let value = self.fields.iter().find(|(field, value)| field == name.as_bytes() && !value.is_empty());
        value.map(|(_, value)| str::from_utf8(value).map_err(|_| format!("{name} is not UTF-8").into())).transpose()
    }

    /// The error leaves the value out, since it ends up in logs.
    fn parse_field<'a, T, E>(
        &'a self,
        name: &str,
        expected_format: &str,
        parse: impl FnOnce(&'a str) -> Result<T, E>,
    ) -> Result<Option<T>, BoxError> {
        self.get_text(name)?
            .map(|text| parse(text).map_err(|_| format!("{name} is not {expected_format}").into()))
            .transpose()
    }

    /// The event in an entry of `stream`. What the entry leaves out is filled in alike on every delivery.
    pub(crate) fn decode(&self, stream: &str) -> Result<Envelope, BoxError> {
        let get_required = |name| self.get_text(name)?.ok_or_else(|| BoxError::from(format!("{name} is missing")));
        let parse_time =
            |name| self.parse_field(name, "an RFC 3339 time", |text| OffsetDateTime::parse(text, &Rfc3339));
        let derived_id = || Uuid::new_v5(&Uuid::NAMESPACE_URL, format!("{stream}/{}", self.id).as_bytes());
        let mut builder = Envelope::builder_raw(get_required("event_type")?, get_required("payload")?)
            .max_payload_bytes(limits::MAX_PAYLOAD_BYTES)
            .event_id(self.parse_field("event_id", "a UUID", Uuid::parse_str)?.unwrap_or_else(derived_id))
            .timestamp(parse_time("timestamp")?.unwrap_or_else(|| self.get_timestamp()));
        if let Some(source) = self.get_text("source")? {
            builder = builder.source(source);
        }
        if let Some(version) = self.parse_field("schema_version", "a whole number", str::parse)? {
            builder = builder.schema_version(version);
        }
        if let Some(tenant) = self.get_text("tenant_id")? {
            builder = builder.tenant_id(tenant);
        }
        if let Some(time) = parse_time("deliver_at")? {
            builder = builder.deliver_at(time);
        }
        if let Some(metadata) = self.parse_field("metadata", "JSON", serde_json::from_str::<&RawValue>)? {
            builder = builder.metadata(metadata);
        }
        let key = self.get_text("key")?;
        if let Some(key) = key {
            builder = builder.key(key);
        }
        Ok(match (self.get_text("aggregate_type")?, self.get_text("aggregate_id")?) {
            (None, None) => builder.build()?,
            (Some(kind), Some(id)) => builder.aggregate(kind, id).build()?,
            // An envelope may hold one half, but the builder checks them only as a pair.
            (aggregate_type, aggregate_id) => {
                let checked = builder.aggregate(aggregate_type.unwrap_or("-"), aggregate_id.unwrap_or("-")).build()?;
                let key = key.or(aggregate_id);
                Envelope::from_parts(EnvelopeParts { aggregate_type, aggregate_id, key, ..checked.parts() })
            }
        })
    }
}
