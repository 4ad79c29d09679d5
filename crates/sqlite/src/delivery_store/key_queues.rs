//! Reading rows by queue slot.

use super::read::RowLoader;
use crate::{error::Result, sql::RowExt};
use rusqlite::Connection;
use sendoff_core::{Failure, FailureState, KeyQueue, Lane, Limit, OrderingKey, QueueSlot};

/// Probes the index twice for each key, however many rows the key has.
pub(super) fn list_key_queues(connection: &Connection, subscriber: &str, lanes: &[Lane]) -> Result<Vec<KeyQueue>> {
    let mut select_head = connection.prepare_cached(
        "SELECT lane, line, state, place,
                (SELECT max(place) FROM sendoff_deliveries INDEXED BY sendoff_deliveries_line
                 WHERE subscriber = ?1 AND line = head.line)
         FROM sendoff_deliveries AS head INDEXED BY sendoff_deliveries_line
         WHERE subscriber = ?1 AND line >= ?2 ORDER BY line, place LIMIT 1",
    )?;
    let (mut queues, mut next_key) = (Vec::new(), Some(OrderingKey::MIN));
    while let Some(min_key) = next_key
        && let Some(row) = select_head.query((subscriber, min_key))?.next()?
    {
        let (lane, key): (Lane, OrderingKey) = (row.get(0)?, row.get(1)?);
        if lanes.contains(&lane) {
            let head_state = FailureState::parse(row.get_text(2)?)?;
            let (first_sequence_number, last_sequence_number) = (row.get(3)?, row.get(4)?);
            queues.push(KeyQueue { lane, key, head_state, first_sequence_number, last_sequence_number });
        }
        next_key = key.checked_add(1);
    }
    Ok(queues)
}

pub(super) fn list_queued(
    connection: &Connection,
    subscriber: &str,
    cursors: &[QueueSlot],
    rows_per_queue: usize,
    limit: Limit,
) -> Result<Vec<Failure>> {
    let mut select_ids = connection.prepare_cached(
        "SELECT id FROM sendoff_deliveries INDEXED BY sendoff_deliveries_line
         WHERE subscriber = ? AND line = ? AND place > ? ORDER BY place",
    )?;
    let mut loader = RowLoader::new(connection, limit)?;
    for cursor in cursors {
        let ids = select_ids.query_map((subscriber, cursor.key, cursor.sequence_number), |row| row.get(0))?;
        for id in ids.take(rows_per_queue) {
            if !loader.try_load(id?)? {
                return Ok(loader.rows);
            }
        }
    }
    Ok(loader.rows)
}
