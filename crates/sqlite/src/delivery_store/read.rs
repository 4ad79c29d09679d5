//! Decoding rows. They are fetched by id, so that selecting and sorting them reads no payload.

use super::{STATUS_COLUMNS, filter};
use crate::{
    error::Result,
    event_log::entry::{BODY_COLUMNS, Budget, read_entry},
    sql::RowExt,
};
use rusqlite::{CachedStatement, Connection, Error::QueryReturnedNoRows, Row};
use sendoff_core::{
    DeliveryRecord, DeliveryStatus, Failure, FailureFilter, FailureId, FailureState, Limit, OutboxId, QueueSlot,
};

/// Collects whole rows up to a [`Limit`]. It uses two queries: with stale statistics, a join scans both tables.
pub(super) struct RowLoader<'a> {
    select_row: CachedStatement<'a>,
    select_body: CachedStatement<'a>,
    budget: Budget,
    pub(super) rows: Vec<Failure>,
}

impl<'a> RowLoader<'a> {
    pub(super) fn new(connection: &'a Connection, limit: Limit) -> Result<Self> {
        let select_row = connection.prepare_cached(&format!(
            "SELECT outbox_id, position, stored_at, event_id, event_type, subscriber, {STATUS_COLUMNS}
             FROM sendoff_deliveries WHERE id = ?"
        ))?;
        // Its first row is the row's own body, else the one in the log, else the placeholder of a deleted event.
        let select_body = connection.prepare_cached(&format!(
            "SELECT {BODY_COLUMNS} FROM sendoff_delivery_bodies WHERE id = ?
             UNION ALL SELECT {BODY_COLUMNS} FROM sendoff_outbox WHERE id = ? AND event_id = ?
             UNION ALL SELECT '', 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, 'null'"
        ))?;
        Ok(Self { select_row, select_body, budget: Budget::new(limit), rows: Vec::new() })
    }

    /// Adds the row `id`. False, with nothing added, once the limit is reached.
    pub(super) fn try_load(&mut self, id: FailureId) -> Result<bool> {
        if !self.budget.has_capacity() {
            return Ok(false);
        }
        let mut rows = self.select_row.query([id])?;
        let row = rows.next()?.ok_or(QueryReturnedNoRows)?;
        let mut bodies = self.select_body.query((id, row.get::<_, OutboxId>(0)?, row.get_uuid(3)?.into_bytes()))?;
        let body = bodies.next()?.ok_or(QueryReturnedNoRows)?;
        let entry = read_entry(row, body, 0)?;
        self.budget.consume(&entry);
        self.rows.push(Failure::new(id, row.get_subscriber_id(5)?, entry, read_status(row, 6)?));
        Ok(true)
    }
}

pub(super) fn list_deliveries(connection: &Connection, filter: &FailureFilter, limit: Limit) -> Result<Vec<Failure>> {
    let mut loader = RowLoader::new(connection, limit)?;
    for id in filter::select_rows(connection, "id", filter, limit.count, |row| Ok(row.get(0)?))? {
        if !loader.try_load(id)? {
            break;
        }
    }
    Ok(loader.rows)
}

pub(super) fn list_records(
    connection: &Connection,
    filter: &FailureFilter,
    limit: usize,
) -> Result<Vec<DeliveryRecord>> {
    filter::select_rows(connection, &format!("id, subscriber, outbox_id, {STATUS_COLUMNS}"), filter, limit, |row| {
        let (id, subscriber, outbox_id) = (row.get(0)?, row.get_subscriber_id(1)?, row.get(2)?);
        Ok(DeliveryRecord { id, subscriber, outbox_id, status: read_status(row, 3)? })
    })
}

/// Reads the [`STATUS_COLUMNS`], the first of which has the index `start`.
fn read_status(row: &Row, start: usize) -> Result<DeliveryStatus> {
    let queue_slot = match row.get(start + 1)? {
        Some(key) => Some(QueueSlot { key, sequence_number: row.get(start + 2)? }),
        None => None,
    };
    Ok(DeliveryStatus {
        lane: row.get(start)?,
        queue_slot,
        state: FailureState::parse(row.get_text(start + 3)?)?,
        attempts: row.get(start + 4)?,
        crashes: row.get(start + 5)?,
        replays: row.get(start + 6)?,
        error: row.get(start + 7)?,
        due_at: row.get_optional_time(start + 8)?,
        first_failed_at: row.get_optional_time(start + 9)?,
        last_failed_at: row.get_optional_time(start + 10)?,
        resolved_at: row.get_optional_time(start + 11)?,
        resolved_by: row.get(start + 12)?,
    })
}
