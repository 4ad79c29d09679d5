//! Structured mode, in the JSON event format.

use super::{DecodeError, attributes::Attributes};
use base64::{Engine, engine::general_purpose::STANDARD};
use sendoff_core::Envelope;
use serde_json::{Value, value::RawValue};
use std::collections::BTreeMap;

/// Reads one structured CloudEvent. The payload is `data` byte for byte, or the JSON in `data_base64`, or `null`.
///
/// An `id` that is not a UUID maps to a stable one, from it and `source`. The metadata member `cloudevents` keeps that
/// `id`, a `source` that had to be truncated, and every attribute for which the envelope has no field.
pub fn decode_json(json: &str, max_payload_bytes: usize) -> Result<Envelope, DecodeError> {
    // serde's error for another type would repeat the value.
    if !json.trim_start().starts_with('{') {
        return Err(DecodeError::Missing("specversion"));
    }
    let mut members: BTreeMap<String, &RawValue> = serde_json::from_str(json).map_err(DecodeError::Json)?;
    members.retain(|_, value| value.get() != "null");
    let data = match (members.remove("data"), members.remove("data_base64")) {
        (Some(_), Some(_)) => return Err(DecodeError::from_rule("data_base64", "be absent if there is `data`")),
        (None, Some(encoded)) => &decode_base64(encoded)?,
        (data, None) => data.map_or("null", RawValue::get),
    };
    let mut attributes = Attributes::default();
    for (name, value) in members {
        attributes.0.insert(name, serde_json::from_str::<Value>(value.get()).map_err(DecodeError::Json)?);
    }
    attributes.into_envelope(data, max_payload_bytes)
}

fn decode_base64(json: &RawValue) -> Result<String, DecodeError> {
    let bytes = serde_json::from_str::<String>(json.get()).ok().and_then(|text| STANDARD.decode(text).ok());
    let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
    text.ok_or_else(|| DecodeError::from_rule("data_base64", "be the base64 of JSON in UTF-8"))
}
