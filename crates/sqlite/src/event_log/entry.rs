//! An entry as columns, which the log and the delivery rows have in common.

use crate::{driver::Value, error::Result, sql::RowExt};
use rusqlite::Row;
use sendoff_core::{Entry, Envelope, EnvelopeParts, Limit};

/// The columns of an envelope, after its id and type.
pub(crate) const BODY_COLUMNS: &str =
    "source, timestamp, schema_version, key, aggregate_type, aggregate_id, tenant_id, deliver_at, metadata, payload";
pub(crate) const BODY_PARAMETERS: &str = "?, ?, ?, ?, ?, ?, ?, ?, ?, ?";

/// The values of the [`BODY_COLUMNS`].
pub(crate) fn list_body_values(event: &Envelope) -> [Value<'_>; 10] {
    let parts = event.parts();
    [
        parts.source.into(),
        parts.timestamp.into(),
        i64::from(parts.schema_version).into(),
        Value::Text(parts.key),
        Value::Text(parts.aggregate_type),
        Value::Text(parts.aggregate_id),
        Value::Text(parts.tenant_id),
        Value::Integer(parts.deliver_at),
        Value::Text(parts.metadata),
        parts.payload.into(),
    ]
}

/// `header` starts with the outbox id, the position, `stored_at`, `event_id` and `event_type`. `body` has the
/// [`BODY_COLUMNS`] from the index `start`.
pub(crate) fn read_entry(header: &Row, body: &Row, start: usize) -> Result<Entry> {
    let event = Envelope::from_parts(EnvelopeParts {
        event_id: header.get_uuid(3)?,
        event_type: header.get_text(4)?,
        source: body.get_text(start)?,
        timestamp: body.get(start + 1)?,
        schema_version: body.get(start + 2)?,
        key: body.get_optional_text(start + 3)?,
        aggregate_type: body.get_optional_text(start + 4)?,
        aggregate_id: body.get_optional_text(start + 5)?,
        tenant_id: body.get_optional_text(start + 6)?,
        deliver_at: body.get(start + 7)?,
        metadata: body.get_optional_text(start + 8)?,
        payload: body.get_text(start + 9)?,
    });
    Ok(Entry { id: header.get(0)?, position: header.get_u64(1)?, stored_at: header.get_time(2)?, event })
}

/// The unused part of a [`Limit`].
pub(crate) struct Budget {
    remaining: Limit,
}

impl Budget {
    pub(crate) fn new(limit: Limit) -> Self {
        Self { remaining: Limit { bytes: limit.bytes.max(1), ..limit } }
    }

    pub(crate) fn has_capacity(&self) -> bool {
        self.remaining.count > 0 && self.remaining.bytes > 0
    }

    pub(crate) fn consume(&mut self, entry: &Entry) {
        self.remaining.count = self.remaining.count.saturating_sub(1);
        self.remaining.bytes = self.remaining.bytes.saturating_sub(entry.event.size());
    }
}
