//! The columns of an event, in the one order in which every statement writes and reads them.

use crate::{
    database::Query,
    insert_statement::build_envelope_arrays,
    joined::bind_parameter,
    values::{Columns, Timestamp, map_to_vec, to_bigint},
};
use sendoff_core::{Entry, Envelope, EnvelopeParts, StoreError};

/// In the order of [`decode_entry`] and [`bind_entries`].
pub(crate) const ENTRY_COLUMNS: &str = "log_position, outbox_id, stored_at, event_id, event_type, source, \
                                        published_at, schema_version, key, aggregate_type, aggregate_id, tenant_id, \
                                        deliver_at, metadata, payload";

pub(crate) fn decode_entry(columns: &mut Columns<'_>) -> Result<Entry, StoreError> {
    Ok(Entry {
        position: columns.get_number()?,
        id: columns.get()?,
        stored_at: columns.get_time()?,
        event: Envelope::from_parts(EnvelopeParts {
            event_id: columns.get()?,
            event_type: columns.get()?,
            source: columns.get()?,
            timestamp: columns.get::<Timestamp>()?.0,
            schema_version: columns.get::<i32>()?.cast_unsigned(),
            key: columns.get()?,
            aggregate_type: columns.get()?,
            aggregate_id: columns.get()?,
            tenant_id: columns.get()?,
            deliver_at: columns.get::<Option<Timestamp>>()?.map(|time| time.0),
            metadata: columns.get()?,
            payload: columns.get()?,
        }),
    })
}

/// Binds an array for each of [`ENTRY_COLUMNS`].
pub(crate) fn bind_entries(query: Query, entries: &[&Entry]) -> Query {
    let query = query
        .bind(map_to_vec(entries, |entry| to_bigint(entry.position)))
        .bind(map_to_vec(entries, |entry| entry.id))
        .bind(map_to_vec(entries, |entry| Timestamp::from(entry.stored_at)));
    build_envelope_arrays(entries.iter().map(|entry| &entry.event)).iter().fold(query, bind_parameter)
}
