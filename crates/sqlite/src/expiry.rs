use crate::{
    clock,
    error::Result,
    sql::{ConnectionExt, clamp_to_i64},
};
use rusqlite::{Connection, params_from_iter, types::Value};
use sendoff_core::Expirable;
use std::time::Duration;

/// Deletes by primary key, one row at a time: with stale statistics, `DELETE … WHERE id IN (…)` scans the table.
pub(crate) fn delete_expired(connection: &Connection, records: Expirable, age: Duration, limit: usize) -> Result<u64> {
    let (select_keys, delete) = match records {
        Expirable::Resolved => (
            "SELECT id FROM sendoff_deliveries INDEXED BY sendoff_deliveries_resolved
             WHERE resolved_at <= ? AND due_at IS NULL ORDER BY resolved_at LIMIT ?",
            "DELETE FROM sendoff_deliveries WHERE id = ?",
        ),
        Expirable::Inbox => (
            "SELECT consumer, event_id FROM sendoff_inbox WHERE recorded_at <= ? ORDER BY recorded_at LIMIT ?",
            "DELETE FROM sendoff_inbox WHERE consumer = ? AND event_id = ?",
        ),
        Expirable::IdempotencyKeys => (
            "SELECT key FROM sendoff_idempotency_keys WHERE recorded_at <= ? ORDER BY recorded_at LIMIT ?",
            "DELETE FROM sendoff_idempotency_keys WHERE key = ?",
        ),
        Expirable::Trail => {
            ("SELECT id FROM sendoff_trail WHERE at <= ? ORDER BY at LIMIT ?", "DELETE FROM sendoff_trail WHERE id = ?")
        }
    };
    let mut delete = connection.prepare_cached(delete)?;
    let keys = connection.query_all(select_keys, [clock::get_cutoff(age), clamp_to_i64(limit)], |row| {
        (0..delete.parameter_count()).map(|index| Ok(row.get(index)?)).collect::<Result<Vec<Value>>>()
    })?;
    for key in &keys {
        delete.execute(params_from_iter(key))?;
    }
    Ok(keys.len() as u64)
}
