mod builder;
mod json;
pub mod limits;
pub(crate) mod metadata;

pub use builder::EnvelopeBuilder;

use crate::{FromEnvelope, InvalidInput, Payload, PayloadError, Tombstone, from_unix_micros, to_unix_micros};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::{collections::HashMap, fmt, sync::Arc};
use time::OffsetDateTime;
use uuid::Uuid;

/// An event: immutable, and cloned by bumping a counter.
///
/// The payload and the metadata stay JSON text until someone asks for them, so numbers and key order arrive as
/// they were written.
///
/// ```
/// use sendoff_core::Envelope;
///
/// let event = Envelope::builder("order.created", &serde_json::json!({ "id": 7 })).aggregate("order", "7").build()?;
/// assert_eq!(event.key(), Some("order:7"));
/// assert_eq!(event.payload(), r#"{"id":7}"#);
/// # Ok::<(), sendoff_core::InvalidInput>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Envelope(Arc<Inner>);

/// The text fields share one allocation, because reading a backlog spends much of its time allocating.
#[derive(PartialEq, Eq)]
struct Inner {
    event_id: Uuid,
    timestamp: i64,
    deliver_at: Option<i64>,
    schema_version: u32,
    text: Box<str>,
    bounds: [u32; 10],
}

/// An envelope's fields as an adapter stores them. Times are in [microseconds](crate::to_unix_micros).
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "each field is described at its accessor on `Envelope`")]
pub struct EnvelopeParts<'a> {
    pub event_id: Uuid,
    pub event_type: &'a str,
    pub source: &'a str,
    pub timestamp: i64,
    pub schema_version: u32,
    pub key: Option<&'a str>,
    pub aggregate_type: Option<&'a str>,
    pub aggregate_id: Option<&'a str>,
    pub tenant_id: Option<&'a str>,
    pub deliver_at: Option<i64>,
    /// `None` stands for `{}`.
    pub metadata: Option<&'a str>,
    pub payload: &'a str,
}

impl Envelope {
    /// The metadata name that holds the request id.
    pub const REQUEST_ID: &str = "request_id";
    /// The metadata name that holds the W3C `traceparent`.
    pub const TRACEPARENT: &str = "traceparent";
    /// The metadata name that holds the W3C `tracestate`.
    pub const TRACESTATE: &str = "tracestate";

    /// An event with a type, a payload and nothing else.
    pub fn new(event_type: &str, payload: &(impl Serialize + ?Sized)) -> Result<Self, InvalidInput> {
        Self::builder(event_type, payload).build()
    }

    /// Starts an event whose payload is `payload` as JSON.
    pub fn builder<'a>(event_type: &'a str, payload: &(impl Serialize + ?Sized)) -> EnvelopeBuilder<'a> {
        EnvelopeBuilder::new(event_type.into(), builder::to_json(payload))
    }

    /// Starts an event whose payload is this JSON text, kept byte for byte apart from surrounding white space.
    pub fn builder_raw<'a>(event_type: &'a str, json: &'a str) -> EnvelopeBuilder<'a> {
        EnvelopeBuilder::new(event_type.into(), serde_json::from_str::<&RawValue>(json).map(|raw| raw.get().into()))
    }

    /// Starts an event with the type, schema version, key and tenant that `payload` declares.
    pub fn of<T: Payload + Serialize>(payload: &T) -> EnvelopeBuilder<'static> {
        let mut builder = Self::builder(T::EVENT_TYPE, payload).schema_version(T::SCHEMA_VERSION);
        builder.key = payload.key().map(Into::into);
        builder.tenant_id = payload.tenant_id().map(Into::into);
        builder
    }

    /// Rebuilds a stored envelope. It checks no limit, so that whatever was stored can be read.
    #[inline]
    pub fn from_parts(parts: EnvelopeParts<'_>) -> Self {
        Self::from_parts_and_idempotency_key(parts, None)
    }

    fn from_parts_and_idempotency_key(parts: EnvelopeParts<'_>, idempotency_key: Option<&str>) -> Self {
        let fields = [
            parts.event_type,
            parts.source,
            parts.key.unwrap_or_default(),
            parts.aggregate_type.unwrap_or_default(),
            parts.aggregate_id.unwrap_or_default(),
            parts.tenant_id.unwrap_or_default(),
            parts.metadata.filter(|&json| json != "{}").unwrap_or_default(),
            parts.payload,
            idempotency_key.unwrap_or_default(),
        ];
        let mut text = String::with_capacity(fields.iter().map(|field| field.len()).sum());
        let mut bounds = [0; 10];
        for (field, end) in fields.iter().zip(&mut bounds[1..]) {
            text.push_str(field);
            *end = text.len() as u32;
        }
        let EnvelopeParts { event_id, timestamp, deliver_at, schema_version, .. } = parts;
        Self(Arc::new(Inner { event_id, timestamp, deliver_at, schema_version, text: text.into(), bounds }))
    }

    /// The fields, for an adapter to store.
    pub fn parts(&self) -> EnvelopeParts<'_> {
        EnvelopeParts {
            event_id: self.0.event_id,
            event_type: self.event_type(),
            source: self.source(),
            timestamp: self.0.timestamp,
            schema_version: self.0.schema_version,
            key: self.key(),
            aggregate_type: self.aggregate_type(),
            aggregate_id: self.aggregate_id(),
            tenant_id: self.tenant_id(),
            deliver_at: self.0.deliver_at,
            metadata: self.optional(6),
            payload: self.payload(),
        }
    }

    #[inline]
    fn field(&self, index: usize) -> &str {
        &self.0.text[self.0.bounds[index] as usize..self.0.bounds[index + 1] as usize]
    }

    #[inline]
    fn optional(&self, index: usize) -> Option<&str> {
        Some(self.field(index)).filter(|text| !text.is_empty())
    }

    /// The same on every retry and replay: deduplicate on it.
    pub fn event_id(&self) -> Uuid {
        self.0.event_id
    }

    /// A dotted name, such as `order.created`.
    #[inline]
    pub fn event_type(&self) -> &str {
        self.field(0)
    }

    /// Who published it; `app` unless one was given.
    pub fn source(&self) -> &str {
        self.field(1)
    }

    /// When it was first published, in UTC, to the microsecond.
    pub fn timestamp(&self) -> OffsetDateTime {
        from_unix_micros(self.0.timestamp)
    }

    /// The version of the payload's shape; 1 unless one was given.
    pub fn schema_version(&self) -> u32 {
        self.0.schema_version
    }

    /// Events with one key are handled in order. If none was given, it is `aggregate_type:aggregate_id`.
    #[inline]
    pub fn key(&self) -> Option<&str> {
        self.optional(2)
    }

    /// The kind of entity that the event is about.
    pub fn aggregate_type(&self) -> Option<&str> {
        self.optional(3)
    }

    /// The entity that the event is about.
    pub fn aggregate_id(&self) -> Option<&str> {
        self.optional(4)
    }

    /// The tenant that the event belongs to.
    pub fn tenant_id(&self) -> Option<&str> {
        self.optional(5)
    }

    /// No one gets the event before this time, by the store's clock.
    pub fn deliver_at(&self) -> Option<OffsetDateTime> {
        self.0.deliver_at.map(from_unix_micros)
    }

    /// The outbox stores only the first event that is published with this key. A delivered event does not have it.
    #[inline]
    pub fn idempotency_key(&self) -> Option<&str> {
        self.optional(8)
    }

    /// Why the payload and the metadata are gone, if the event was cancelled or erased.
    #[inline]
    pub fn get_tombstone(&self) -> Option<Tombstone> {
        Tombstone::from_metadata(self.field(6))
    }

    /// Whether [`deliver_at`](Self::deliver_at) is still ahead at `now`.
    #[inline]
    pub fn is_delayed(&self, now: OffsetDateTime) -> bool {
        self.0.deliver_at.is_some_and(|at| at > to_unix_micros(now))
    }

    /// The metadata: the text of a JSON object.
    pub fn metadata(&self) -> &str {
        self.optional(6).unwrap_or("{}")
    }

    /// The payload: JSON text.
    #[inline]
    pub fn payload(&self) -> &str {
        self.field(7)
    }

    /// Roughly the bytes that the event takes, for bounding a batch.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.text.len()
    }

    /// The payload as a `T`, whatever the event's type and version.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Result<T, PayloadError> {
        serde_json::from_str(self.payload()).map_err(PayloadError::undecodable)
    }

    /// The payload as a `T`, [upgraded](Payload::upgrades) a version at a time if it is older.
    pub fn parse_payload<T: FromEnvelope>(&self) -> Result<T, PayloadError> {
        T::from_envelope(self)
    }

    fn metadata_fields(&self) -> HashMap<String, &RawValue> {
        self.optional(6).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// The names in the metadata, sorted.
    pub fn metadata_names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.metadata_fields().into_keys().collect();
        names.sort();
        names
    }

    /// One metadata value, if it is there and is a `T`.
    pub fn metadata_value<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        metadata::find_member(self.optional(6)?, name)
    }

    /// The id of the request that caused the event.
    pub fn request_id(&self) -> Option<String> {
        self.metadata_value(Self::REQUEST_ID)
    }

    /// The same event with `name` in its metadata.
    ///
    /// It is unchanged if the name is there already, or if the metadata would pass its limit.
    #[must_use]
    pub fn with_default_metadata(self, name: &str, value: &str) -> Self {
        if self.metadata_fields().contains_key(name) {
            return self;
        }
        let metadata = builder::with_member(self.metadata(), name, &serde_json::Value::from(value).to_string());
        if metadata.len() > limits::METADATA_BYTES {
            return self;
        }
        let parts = EnvelopeParts { metadata: Some(&metadata), ..self.parts() };
        Self::from_parts_and_idempotency_key(parts, self.idempotency_key())
    }
}

/// Leaves out the payload and the metadata, which do not belong in logs.
impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Envelope")
            .field("event_id", &self.event_id())
            .field("event_type", &self.event_type())
            .field("key", &self.key())
            .finish_non_exhaustive()
    }
}
