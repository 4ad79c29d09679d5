use super::{Envelope, EnvelopeParts, limits};
use crate::{InvalidInput, to_unix_micros};
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::value::RawValue;
use std::borrow::Cow;
use time::OffsetDateTime;
use uuid::Uuid;

type Json<'a> = Result<Cow<'a, str>, serde_json::Error>;

/// An event in the making. Every limit is checked in [`build`](Self::build).
///
/// It also deserializes from an envelope's JSON, in which only `event_type` and `payload` are required.
#[must_use]
pub struct EnvelopeBuilder<'a> {
    pub(super) event_id: Option<Uuid>,
    pub(super) event_type: Cow<'a, str>,
    pub(super) source: Option<Cow<'a, str>>,
    pub(super) timestamp: Option<OffsetDateTime>,
    pub(super) schema_version: u32,
    pub(super) key: Option<Cow<'a, str>>,
    pub(super) aggregate_type: Option<Cow<'a, str>>,
    pub(super) aggregate_id: Option<Cow<'a, str>>,
    pub(super) tenant_id: Option<Cow<'a, str>>,
    pub(super) deliver_at: Option<OffsetDateTime>,
    pub(super) idempotency_key: Option<Cow<'a, str>>,
    pub(super) metadata: Option<Json<'a>>,
    members: Vec<(String, Json<'a>)>,
    payload: Json<'a>,
    max_payload_bytes: usize,
}

impl<'a> EnvelopeBuilder<'a> {
    pub(super) fn new(event_type: Cow<'a, str>, payload: Json<'a>) -> Self {
        Self {
            event_id: None,
            event_type,
            source: None,
            timestamp: None,
            schema_version: 1,
            key: None,
            aggregate_type: None,
            aggregate_id: None,
            tenant_id: None,
            deliver_at: None,
            idempotency_key: None,
            metadata: None,
            members: Vec::new(),
            payload,
            max_payload_bytes: limits::DEFAULT_PAYLOAD_BYTES,
        }
    }

    /// Sets the id, in place of a random one.
    pub fn event_id(mut self, id: Uuid) -> Self {
        self.event_id = Some(id);
        self
    }

    /// Names the publisher.
    pub fn source(mut self, source: impl Into<Cow<'a, str>>) -> Self {
        self.source = Some(source.into());
        self
    }

    /// Sets the time of the first publish, in place of now.
    pub fn timestamp(mut self, time: OffsetDateTime) -> Self {
        self.timestamp = Some(time);
        self
    }

    /// Sets the version of the payload's shape.
    pub fn schema_version(mut self, version: u32) -> Self {
        self.schema_version = version;
        self
    }

    /// Sets the ordering key.
    pub fn key(mut self, key: impl Into<Cow<'a, str>>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Names the entity that the event is about. It is the ordering key unless one is given.
    pub fn aggregate(mut self, kind: impl Into<Cow<'a, str>>, id: impl Into<Cow<'a, str>>) -> Self {
        self.aggregate_type = Some(kind.into());
        self.aggregate_id = Some(id.into());
        self
    }

    /// Sets only the kind of entity, for a format in which the two parts of [`aggregate`](Self::aggregate) are optional.
    pub fn aggregate_type(mut self, kind: impl Into<Cow<'a, str>>) -> Self {
        self.aggregate_type = Some(kind.into());
        self
    }

    /// Sets only the entity's id.
    pub fn aggregate_id(mut self, id: impl Into<Cow<'a, str>>) -> Self {
        self.aggregate_id = Some(id.into());
        self
    }

    /// Names the tenant.
    pub fn tenant_id(mut self, id: impl Into<Cow<'a, str>>) -> Self {
        self.tenant_id = Some(id.into());
        self
    }

    /// Holds the event back until `time`. It joins its key's order then.
    pub fn deliver_at(mut self, time: OffsetDateTime) -> Self {
        self.deliver_at = Some(time);
        self
    }

    /// Makes the outbox store the event only if no earlier one had `key`. All tenants and event types share the keys.
    pub fn idempotency_key(mut self, key: impl Into<Cow<'a, str>>) -> Self {
        self.idempotency_key = Some(key.into());
        self
    }

    /// Sets the metadata to `object`, which must serialize as a JSON object.
    pub fn metadata(mut self, object: &(impl Serialize + ?Sized)) -> Self {
        self.metadata = Some(to_json(object));
        self
    }

    /// Adds one value to the metadata, in place of any with the same name.
    pub fn metadata_value(mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Self {
        self.members.retain(|(earlier, _)| earlier != name);
        self.members.push((name.to_owned(), to_json(value)));
        self
    }

    /// Sets the request id, in place of the ambient one.
    pub fn request_id(self, id: &str) -> Self {
        self.metadata_value(Envelope::REQUEST_ID, id)
    }

    /// Changes the payload cap from 1 MiB, up to [`limits::MAX_PAYLOAD_BYTES`].
    pub fn max_payload_bytes(mut self, limit: usize) -> Self {
        self.max_payload_bytes = limit.min(limits::MAX_PAYLOAD_BYTES);
        self
    }

    /// Checks the [`limits`] and makes the event.
    pub fn build(self) -> Result<Envelope, InvalidInput> {
        limits::check_event_type("event_type", &self.event_type)?;
        for (field, text, limit) in [
            ("source", &self.source, limits::SOURCE_CHARS),
            ("key", &self.key, limits::KEY_CHARS),
            ("aggregate_type", &self.aggregate_type, limits::AGGREGATE_TYPE_CHARS),
            ("aggregate_id", &self.aggregate_id, limits::ID_CHARS),
            ("tenant_id", &self.tenant_id, limits::ID_CHARS),
            ("idempotency_key", &self.idempotency_key, limits::KEY_CHARS),
        ] {
            if let Some(text) = text {
                limits::check_text(field, text, limit)?;
            }
        }
        if self.schema_version == 0 || i32::try_from(self.schema_version).is_err() {
            return Err(InvalidInput::Malformed { field: "schema_version", rule: "be from 1 to 2147483647" });
        }
        let payload = self.payload.map_err(|source| InvalidInput::Json { field: "payload", source })?;
        limits::check_size("payload", &payload, self.max_payload_bytes)?;
        let metadata = checked_metadata(self.metadata, self.members)?;
        let key = self.key.or_else(|| match (&self.aggregate_type, &self.aggregate_id) {
            (Some(kind), Some(id)) => Some(format!("{kind}:{id}").into()),
            (_, id) => id.clone(),
        });
        let parts = EnvelopeParts {
            event_id: self.event_id.unwrap_or_else(Uuid::new_v4),
            event_type: &self.event_type,
            source: self.source.as_deref().unwrap_or("app"),
            timestamp: checked_time("timestamp", self.timestamp.unwrap_or_else(OffsetDateTime::now_utc))?,
            schema_version: self.schema_version,
            key: key.as_deref(),
            aggregate_type: self.aggregate_type.as_deref(),
            aggregate_id: self.aggregate_id.as_deref(),
            tenant_id: self.tenant_id.as_deref(),
            deliver_at: self.deliver_at.map(|time| checked_time("deliver_at", time)).transpose()?,
            metadata: Some(&metadata),
            payload: &payload,
        };
        Ok(Envelope::from_parts_and_idempotency_key(parts, self.idempotency_key.as_deref()))
    }
}

pub(super) fn to_json(value: &(impl Serialize + ?Sized)) -> Json<'static> {
    serde_json::to_string(value).map(Cow::Owned)
}

/// Appends to the text of a JSON object, because a pass through a map would reorder keys and round numbers.
pub(super) fn with_member(object: &str, name: &str, json: &str) -> String {
    let open = object.trim_end().strip_suffix('}').unwrap_or("{").trim_end();
    let comma = if open.ends_with('{') { "" } else { "," };
    format!("{open}{comma}{}:{json}}}", serde_json::Value::from(name))
}

/// Readers disagree on which of two members with one name counts.
fn without_member<'a>(object: &'a str, name: &str) -> Json<'a> {
    let mut members: IndexMap<String, &RawValue> = serde_json::from_str(object)?;
    if members.shift_remove(name).is_some() { to_json(&members) } else { Ok(object.into()) }
}

fn checked_metadata<'a>(
    object: Option<Json<'a>>,
    members: Vec<(String, Json<'a>)>,
) -> Result<Cow<'a, str>, InvalidInput> {
    let invalid = |source| InvalidInput::Json { field: "metadata", source };
    let mut object = object.transpose().map_err(invalid)?.unwrap_or("{}".into());
    if !object.starts_with('{') {
        return Err(InvalidInput::Malformed { field: "metadata", rule: "be a JSON object" });
    }
    for (name, json) in members {
        let others = without_member(&object, &name).map_err(invalid)?;
        object = with_member(&others, &name, &json.map_err(invalid)?).into();
    }
    limits::check_size("metadata", &object, limits::METADATA_BYTES)?;
    Ok(object)
}

/// RFC 3339 has four digits for the year.
fn checked_time(field: &'static str, time: OffsetDateTime) -> Result<i64, InvalidInput> {
    const YEARS_1_TO_9999: std::ops::Range<i64> = -62_135_596_800_000_000..253_402_300_800_000_000;
    Some(to_unix_micros(time))
        .filter(|micros| YEARS_1_TO_9999.contains(micros))
        .ok_or(InvalidInput::Malformed { field, rule: "be in the years 1 to 9999" })
}
