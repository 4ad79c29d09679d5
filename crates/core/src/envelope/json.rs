//! The envelope as JSON. The payload and the metadata pass through as text.

use super::{Envelope, EnvelopeBuilder};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;
use std::borrow::Cow;
use time::{OffsetDateTime, serde::rfc3339};
use uuid::Uuid;

#[derive(Serialize)]
struct Written<'a> {
    event_id: Uuid,
    event_type: &'a str,
    source: &'a str,
    #[serde(with = "rfc3339")]
    timestamp: OffsetDateTime,
    schema_version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    aggregate_type: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    aggregate_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant_id: Option<&'a str>,
    #[serde(with = "rfc3339::option", skip_serializing_if = "Option::is_none")]
    deliver_at: Option<OffsetDateTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    idempotency_key: Option<&'a str>,
    metadata: &'a RawValue,
    payload: &'a RawValue,
}

impl Serialize for Envelope {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let raw = |json| serde_json::from_str::<&RawValue>(json).map_err(ser::Error::custom);
        Written {
            event_id: self.event_id(),
            event_type: self.event_type(),
            source: self.source(),
            timestamp: self.timestamp(),
            schema_version: self.schema_version(),
            key: self.key(),
            aggregate_type: self.aggregate_type(),
            aggregate_id: self.aggregate_id(),
            tenant_id: self.tenant_id(),
            deliver_at: self.deliver_at(),
            idempotency_key: self.idempotency_key(),
            metadata: raw(self.metadata())?,
            payload: raw(self.payload())?,
        }
        .serialize(serializer)
    }
}

/// A misspelt field is refused: ignoring `"keys"` would silently cost the event its order.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object with `event_type` and `payload`")]
struct Read {
    event_type: String,
    payload: Box<RawValue>,
    event_id: Option<Uuid>,
    source: Option<String>,
    #[serde(default, with = "rfc3339::option")]
    timestamp: Option<OffsetDateTime>,
    schema_version: Option<u32>,
    key: Option<String>,
    aggregate_type: Option<String>,
    aggregate_id: Option<String>,
    tenant_id: Option<String>,
    #[serde(default, with = "rfc3339::option")]
    deliver_at: Option<OffsetDateTime>,
    idempotency_key: Option<String>,
    metadata: Option<Box<RawValue>>,
}

impl<'de> Deserialize<'de> for EnvelopeBuilder<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let read = Read::deserialize(deserializer)?;
        let text = |raw: Box<RawValue>| Ok(Cow::Owned(Box::<str>::from(raw).into_string()));
        let mut builder = Self::new(read.event_type.into(), text(read.payload));
        builder.event_id = read.event_id;
        builder.source = read.source.map(Cow::Owned);
        builder.timestamp = read.timestamp;
        builder.schema_version = read.schema_version.unwrap_or(builder.schema_version);
        builder.key = read.key.map(Cow::Owned);
        builder.aggregate_type = read.aggregate_type.map(Cow::Owned);
        builder.aggregate_id = read.aggregate_id.map(Cow::Owned);
        builder.tenant_id = read.tenant_id.map(Cow::Owned);
        builder.deliver_at = read.deliver_at;
        builder.idempotency_key = read.idempotency_key.map(Cow::Owned);
        builder.metadata = read.metadata.map(text);
        Ok(builder)
    }
}

/// Checks the default limits. For another payload cap, deserialize an [`EnvelopeBuilder`].
impl<'de> Deserialize<'de> for Envelope {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        EnvelopeBuilder::deserialize(deserializer)?.build().map_err(de::Error::custom)
    }
}
