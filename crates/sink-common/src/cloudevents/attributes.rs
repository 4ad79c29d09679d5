//! The mapping between an envelope's fields and CloudEvents attributes, whatever carries them.

use super::DecodeError;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use sendoff_core::{Envelope, EnvelopeBuilder, InvalidInput, OffsetDateTime, Uuid, limits};
use serde_json::{Value, value::RawValue};
use std::{borrow::Cow, collections::BTreeMap, io::Write};
use time::format_description::well_known::Rfc3339;

/// The metadata member that keeps the attributes for which an envelope has no field.
const FOREIGN_ATTRIBUTES: &str = "cloudevents";
/// The characters that a URI reference cannot hold.
const NOT_IN_URI: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'%')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');

/// Calls `$callback!` with every attribute's name, in the order of [`encode_attributes`].
macro_rules! with_attribute_names {
    ($callback:ident, $prefix:literal) => {
        $callback!(
            $prefix: "specversion" "id" "source" "type" "time" "schemaversion" "partitionkey" "tenantid"
            "aggregatetype" "aggregateid" "deliverat" "traceparent" "tracestate" "sendoffmetadata"
        )
    };
}
pub(super) use with_attribute_names;

pub(super) const ATTRIBUTE_COUNT: usize = 14;

/// Holds the attributes that are not text in the envelope, which saves an allocation for each.
#[derive(Default)]
pub(super) struct AttributeBuffers {
    id: TextBuffer,
    time: TextBuffer,
    schema_version: TextBuffer,
    deliver_at: TextBuffer,
}

/// Long enough for a UUID, and for a time with nanoseconds and an offset.
struct TextBuffer([u8; 40]);

impl Default for TextBuffer {
    fn default() -> Self {
        Self([0; _])
    }
}

impl TextBuffer {
    fn write_text<T, E>(&mut self, write: impl FnOnce(&mut &mut [u8]) -> Result<T, E>) -> Option<Cow<'_, str>> {
        let mut unused = &mut self.0[..];
        write(&mut unused).ok()?;
        let unused_count = unused.len();
        str::from_utf8(&self.0[..self.0.len() - unused_count]).ok().map(Cow::Borrowed)
    }

    fn write_time(&mut self, time: OffsetDateTime) -> Option<Cow<'_, str>> {
        self.write_text(|output| time.format_into(output, &Rfc3339))
    }
}

/// Each attribute's canonical string, if the event has it.
pub(super) fn encode_attributes<'a>(
    event: &'a Envelope,
    buffers: &'a mut AttributeBuffers,
) -> [Option<Cow<'a, str>>; ATTRIBUTE_COUNT] {
    let AttributeBuffers { id, time, schema_version, deliver_at } = buffers;
    let metadata = event.parts().metadata;
    let get_trace_field = |name| metadata.and_then(|_| event.metadata_value::<String>(name)).map(Cow::Owned);
    [
        Some("1.0".into()),
        Some(Cow::Borrowed(event.event_id().hyphenated().encode_lower(&mut id.0))),
        Some(encode_source(event.source())),
        Some(event.event_type().into()),
        time.write_time(event.timestamp()),
        schema_version.write_text(|output| write!(output, "{}", event.schema_version())),
        event.key().map(Cow::Borrowed),
        event.tenant_id().map(Cow::Borrowed),
        event.aggregate_type().map(Cow::Borrowed),
        event.aggregate_id().map(Cow::Borrowed),
        event.deliver_at().and_then(|time| deliver_at.write_time(time)),
        get_trace_field(Envelope::TRACEPARENT),
        get_trace_field(Envelope::TRACESTATE),
        metadata.map(Cow::Borrowed),
    ]
}

fn encode_source(source: &str) -> Cow<'_, str> {
    utf8_percent_encode(source, NOT_IN_URI).into()
}

/// A received event's attributes, by name.
#[derive(Default)]
pub(super) struct Attributes(pub BTreeMap<String, Value>);

impl Attributes {
    /// `data` is JSON text.
    pub fn into_envelope(mut self, data: &str, max_payload_bytes: usize) -> Result<Envelope, DecodeError> {
        if self.take_required("specversion")? != "1.0" {
            return Err(DecodeError::from_rule("specversion", "be \"1.0\""));
        }
        let event_type = self.take_required("type")?;
        let builder = Envelope::builder_raw(&event_type, data).max_payload_bytes(max_payload_bytes);
        let builder = self.apply_identity(builder)?;
        let mut builder = self.apply_extensions(builder)?;
        let trace_context = [self.take_text(Envelope::TRACEPARENT)?, self.take_text(Envelope::TRACESTATE)?];
        self.0.retain(|name, value| name != "datacontenttype" || !value.as_str().is_some_and(is_json_media_type));
        if !self.0.is_empty() {
            builder = builder.metadata_value(FOREIGN_ATTRIBUTES, &self.0);
        }
        let mut event = builder.build()?;
        for (name, value) in [Envelope::TRACEPARENT, Envelope::TRACESTATE].into_iter().zip(trace_context) {
            if let Some(value) = value {
                event = event.with_default_metadata(name, &value);
            }
        }
        Ok(event)
    }

    /// An `id` or a `source` that the envelope cannot hold exactly stays among the attributes.
    fn apply_identity<'a>(&mut self, builder: EnvelopeBuilder<'a>) -> Result<EnvelopeBuilder<'a>, DecodeError> {
        let (id, source) = (self.take_required("id")?, self.take_required("source")?);
        // An id is unique only within its source.
        let derive_id = |_| Uuid::new_v5(&Uuid::new_v5(&Uuid::NAMESPACE_URL, source.as_bytes()), id.as_bytes());
        let event_id = Uuid::try_parse(&id).unwrap_or_else(derive_id);
        if event_id.to_string() != id {
            self.0.insert("id".to_owned(), id.into());
        }
        let decoded = percent_decode_str(&source).decode_utf8_lossy();
        let short_source: String = decoded.chars().take(limits::SOURCE_CHARS).collect();
        if encode_source(&short_source) != source {
            self.0.insert("source".to_owned(), source.into());
        }
        Ok(builder.event_id(event_id).source(short_source))
    }

    fn apply_extensions<'a>(&mut self, mut builder: EnvelopeBuilder<'a>) -> Result<EnvelopeBuilder<'a>, DecodeError> {
        type Setter<'a, T> = fn(EnvelopeBuilder<'a>, T) -> EnvelopeBuilder<'a>;
        let text_setters: [(_, Setter<'a, String>); _] = [
            ("partitionkey", EnvelopeBuilder::key),
            ("tenantid", EnvelopeBuilder::tenant_id),
            ("aggregatetype", EnvelopeBuilder::aggregate_type),
            ("aggregateid", EnvelopeBuilder::aggregate_id),
        ];
        for (name, set_field) in text_setters {
            if let Some(text) = self.take_text(name)? {
                builder = set_field(builder, text);
            }
        }
        let time_setters: [(_, Setter<'a, OffsetDateTime>); _] =
            [("time", EnvelopeBuilder::timestamp), ("deliverat", EnvelopeBuilder::deliver_at)];
        for (name, set_field) in time_setters {
            if let Some(text) = self.take_text(name)? {
                let time = OffsetDateTime::parse(&text, &Rfc3339);
                builder = set_field(builder, time.map_err(|_| DecodeError::from_rule(name, "be an RFC 3339 time"))?);
            }
        }
        if let Some(text) = self.take_text("schemaversion")? {
            let version = text.parse().map_err(|_| DecodeError::from_rule("schemaversion", "be a positive integer"))?;
            builder = builder.schema_version(version);
        }
        if let Some(text) = self.take_text("sendoffmetadata")? {
            let object = serde_json::from_str::<&RawValue>(&text);
            builder = builder.metadata(object.map_err(|source| InvalidInput::Json { field: "metadata", source })?);
        }
        Ok(builder)
    }

    fn take_required(&mut self, name: &'static str) -> Result<String, DecodeError> {
        self.take_text(name)?.ok_or(DecodeError::Missing(name))
    }

    /// `None` if it is absent or empty.
    fn take_text(&mut self, name: &str) -> Result<Option<String>, DecodeError> {
        match self.0.remove(name) {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(text).filter(|text| !text.is_empty())),
            Some(Value::Number(number)) if !number.is_f64() => Ok(Some(number.to_string())),
            Some(_) => Err(DecodeError::from_rule(name, "be a string or an integer")),
        }
    }
}

fn is_json_media_type(content_type: &str) -> bool {
    content_type.split(';').next().is_some_and(|name| name.trim().eq_ignore_ascii_case(super::CONTENT_TYPE))
}
