//! Writing rows, each with the status that the caller computed.
//!
//! A row with no row in `sendoff_delivery_bodies` has its body in the log.

use super::STATUS_COLUMNS;
use crate::{
    error::Result,
    event_log::entry::{BODY_COLUMNS, BODY_PARAMETERS, list_body_values},
    joined::prepare_bound,
    sql::{ConnectionExt, clamp_to_i64},
};
use rusqlite::{Connection, Statement, ToSql, params, params_from_iter};
use sendoff_core::{
    ConditionalWrite, DeliveryRecord, DeliveryStatus, DeliveryWrite, Entry, FailureId, OutboxId, to_unix_micros,
};

const STATUS_PARAMETERS: &str = "?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?";
const ONE_ROW: &str = "subscriber = ? AND outbox_id = ?";
const BY_ENTRY: &str = "sendoff_deliveries INDEXED BY sendoff_deliveries_entry";

pub(crate) fn apply_writes(connection: &Connection, subscriber: &str, writes: &[DeliveryWrite]) -> Result<()> {
    let mut insert = connection.prepare_cached(&build_insert_sql())?;
    let mut update = connection
        .prepare_cached(&format!("UPDATE {BY_ENTRY} SET ({STATUS_COLUMNS}) = ({STATUS_PARAMETERS}) WHERE {ONE_ROW}"))?;
    let mut delete = connection.prepare_cached(&format!("DELETE FROM {BY_ENTRY} WHERE {ONE_ROW}"))?;
    let mut update_row = |id: OutboxId, status: &DeliveryStatus| -> Result<()> {
        write_status(&mut update, status, params![subscriber, id])?;
        if !status.can_refer_to_log() {
            copy_bodies(connection, ONE_ROW, params![subscriber, id])?;
        }
        Ok(())
    };
    for write in writes {
        match write {
            DeliveryWrite::Upsert(entry, status) => {
                if !insert_row(&mut insert, subscriber, entry, status)? {
                    update_row(entry.id, status)?;
                } else if !status.can_refer_to_log() {
                    insert_body(connection, entry)?;
                }
            }
            DeliveryWrite::Update(id, status) => update_row(*id, status)?,
            DeliveryWrite::Delete(id) => _ = delete.execute((subscriber, id))?,
        }
    }
    Ok(())
}

/// Returns the ids of the rows that it wrote.
pub(super) fn apply_conditional_writes(connection: &Connection, writes: &[ConditionalWrite]) -> Result<Vec<FailureId>> {
    let mut insert = connection.prepare_cached(&build_insert_sql())?;
    let mut written_ids = Vec::new();
    for write in writes {
        match write {
            ConditionalWrite::Insert { subscriber, entry, status } => {
                if insert_row(&mut insert, subscriber, entry, status)? {
                    written_ids.push(insert_body(connection, entry)?);
                }
            }
            ConditionalWrite::Update { expected, status } => {
                written_ids.extend(update_row_if(connection, expected, status)?.then_some(expected.id));
            }
        }
    }
    Ok(written_ids)
}

/// Gives a body to each row that has none and refers to one of the entries above `after`, up to `through`.
pub(crate) fn copy_referenced_bodies(connection: &Connection, after: OutboxId, through: OutboxId) -> Result<()> {
    copy_bodies(connection, "outbox_id > ? AND outbox_id <= ?", params![after, through])
}

/// Copies from the log the body of each row that `condition` selects and that has none.
fn copy_bodies(connection: &Connection, condition: &str, values: &[&dyn ToSql]) -> Result<()> {
    let sql = format!(
        "INSERT INTO sendoff_delivery_bodies (id, {BODY_COLUMNS})
         SELECT sendoff_deliveries.id, {BODY_COLUMNS}
         FROM {BY_ENTRY} CROSS JOIN sendoff_outbox NOT INDEXED ON sendoff_outbox.id = outbox_id
         WHERE {condition} AND (SELECT 1 FROM sendoff_delivery_bodies WHERE id = sendoff_deliveries.id) IS NULL"
    );
    connection.execute_cached(&sql, values)?;
    Ok(())
}

fn build_insert_sql() -> String {
    format!(
        "INSERT INTO sendoff_deliveries ({STATUS_COLUMNS}, subscriber, outbox_id, position, stored_at, event_id,
             event_type) VALUES ({STATUS_PARAMETERS}, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
    )
}

/// Runs the statement of [`build_insert_sql`]. False if the subscriber has a row for the entry.
fn insert_row(insert: &mut Statement, subscriber: &str, entry: &Entry, status: &DeliveryStatus) -> Result<bool> {
    let (position, stored_at) = (clamp_to_i64(entry.position), to_unix_micros(entry.stored_at));
    let (event_id, event_type) = (entry.event.event_id().into_bytes(), entry.event.event_type());
    write_status(insert, status, params![subscriber, entry.id, position, stored_at, event_id, event_type])
}

/// Stores the body of the row that was just inserted, and returns that row's id.
fn insert_body(connection: &Connection, entry: &Entry) -> Result<FailureId> {
    let id = connection.last_insert_rowid();
    let sql = format!("REPLACE INTO sendoff_delivery_bodies (id, {BODY_COLUMNS}) VALUES (?, {BODY_PARAMETERS})");
    prepare_bound(connection, &sql, &[&[id.into()], &list_body_values(&entry.event)[..]].concat())?.raw_execute()?;
    Ok(id)
}

fn update_row_if(connection: &Connection, expected: &DeliveryRecord, status: &DeliveryStatus) -> Result<bool> {
    let sql = format!(
        "UPDATE sendoff_deliveries SET ({STATUS_COLUMNS}) = ({STATUS_PARAMETERS})
         WHERE id = ? AND state = ? AND attempts = ? AND replays = ? AND line IS ? AND place IS ?"
    );
    let DeliveryStatus { state, attempts, replays, queue_slot, .. } = expected.status;
    let (key, sequence_number) = queue_slot.map(|slot| (slot.key, slot.sequence_number)).unzip();
    let condition = params![expected.id, state.as_str(), attempts, replays, key, sequence_number];
    let is_updated = write_status(&mut *connection.prepare_cached(&sql)?, status, condition)?;
    if is_updated && expected.status.can_refer_to_log() && !status.can_refer_to_log() {
        copy_bodies(connection, ONE_ROW, params![expected.subscriber.as_str(), expected.outbox_id])?;
    }
    Ok(is_updated)
}

/// Runs `statement`, whose parameters are the [`STATUS_COLUMNS`] and then `trailing`. Returns whether it wrote a row.
fn write_status(statement: &mut Statement, status: &DeliveryStatus, trailing: &[&dyn ToSql]) -> Result<bool> {
    let values = params![
        status.lane,
        status.queue_slot.map(|slot| slot.key),
        status.queue_slot.map(|slot| slot.sequence_number),
        status.state.as_str(),
        status.attempts,
        status.crashes,
        status.replays,
        status.error,
        status.due_at.map(to_unix_micros),
        status.first_failed_at.map(to_unix_micros),
        status.last_failed_at.map(to_unix_micros),
        status.resolved_at.map(to_unix_micros),
        status.resolved_by,
    ];
    Ok(statement.execute(params_from_iter(values.iter().chain(trailing)))? == 1)
}
