//! The limits on what an event holds. The SQL function `publish` enforces the same ones.

use crate::InvalidInput;

/// Characters in an event type.
pub const EVENT_TYPE_CHARS: usize = 100;
/// Characters in a source.
pub const SOURCE_CHARS: usize = 50;
/// Characters in an ordering key or an idempotency key.
pub const KEY_CHARS: usize = 500;
/// Characters in an aggregate type.
pub const AGGREGATE_TYPE_CHARS: usize = 100;
/// Characters in an aggregate id or a tenant id.
pub const ID_CHARS: usize = 255;
/// Characters in a subscriber id.
pub const SUBSCRIBER_ID_CHARS: usize = 200;
/// Bytes of metadata, as JSON.
pub const METADATA_BYTES: usize = 64 * 1024;
/// Bytes of payload, as JSON, unless [`max_payload_bytes`](crate::EnvelopeBuilder::max_payload_bytes) says otherwise.
pub const DEFAULT_PAYLOAD_BYTES: usize = 1024 * 1024;
/// The most that the payload cap can be raised to.
pub const MAX_PAYLOAD_BYTES: usize = 256 * 1024 * 1024;

/// Fails unless `text` has from 1 to `limit` characters, and no NUL.
pub fn check_text(field: &'static str, text: &str, limit: usize) -> Result<(), InvalidInput> {
    if text.is_empty() {
        return Err(InvalidInput::Malformed { field, rule: "not be empty" });
    }
    if text.len() > limit && text.chars().count() > limit {
        return Err(InvalidInput::TooLong { field, length: text.chars().count(), limit });
    }
    // PostgreSQL cannot store NUL in text, and its refusal would abort the caller's transaction.
    if text.contains('\0') {
        return Err(InvalidInput::Malformed { field, rule: "not hold a NUL character" });
    }
    Ok(())
}

pub(crate) fn check_size(field: &'static str, json: &str, limit: usize) -> Result<(), InvalidInput> {
    if json.len() > limit {
        return Err(InvalidInput::TooLarge { field, size: json.len(), limit });
    }
    Ok(())
}

pub(crate) fn check_event_type(field: &'static str, name: &str) -> Result<(), InvalidInput> {
    check_text(field, name, EVENT_TYPE_CHARS)?;
    let forbidden = |c: char| c == '*' || c == ' ' || c.is_control();
    if name.split('.').any(|part| part.is_empty() || part.contains(forbidden)) {
        let rule = "be a dotted name such as `order.created`, with no empty part, space, `*` or control character";
        return Err(InvalidInput::Malformed { field, rule });
    }
    Ok(())
}
