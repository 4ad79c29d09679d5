//! Creating, changing and removing consumers.

use super::find_consumer;
use crate::{
    clock, delivery_store,
    error::Result,
    event_log,
    sql::{ConnectionExt, clamp_to_i64, encode_progress, to_json_array},
    writer::PendingNotifications,
};
use rusqlite::Connection;
use sendoff_core::{ConsumerUpdate, FailureState, Position, Progress, Registration, SubscriberId, TypeFilter};

pub(crate) fn generate_token(connection: &Connection) -> Result<i64> {
    Ok(connection.query_value("SELECT random()", [])?.unwrap_or_default())
}

/// False if the id exists.
pub(super) fn create_consumer(connection: &Connection, registration: &Registration) -> Result<bool> {
    let Registration { id, kind, types, lanes, start } = registration;
    let sql = "INSERT INTO sendoff_consumers (id, kind, types) VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
    if connection.execute_cached(sql, (id.as_str(), kind.as_str(), encode_types(types)))? == 0 {
        return Ok(false);
    }
    let (token, finished) = (generate_token(connection)?, encode_progress(&Progress::through(*start)));
    let now = clock::now();
    for lane in 0..*lanes {
        connection.execute_cached(
            "INSERT INTO sendoff_checkpoints (subscriber, lane, token, position, finished, updated_at)
             VALUES (?, ?, ?, ?, ?, ?)",
            (id.as_str(), lane, token, clamp_to_i64(*start), &finished, now),
        )?;
    }
    Ok(true)
}

pub(crate) fn update_and_notify(
    connection: &Connection,
    pending: &mut PendingNotifications,
    id: &SubscriberId,
    update: ConsumerUpdate,
) -> Result<bool> {
    let is_updated = update_consumer(connection, id, update)?;
    pending.has_control_change |= is_updated;
    Ok(is_updated)
}

/// Only `SetTypes` decodes a row, so that an operator can reset or remove a consumer whose rows are corrupt.
fn update_consumer(connection: &Connection, id: &SubscriberId, update: ConsumerUpdate) -> Result<bool> {
    let name = id.as_str();
    if connection.query_value::<bool>("SELECT 1 FROM sendoff_consumers WHERE id = ?", [name])?.is_none() {
        return Ok(false);
    }
    match update {
        ConsumerUpdate::SetPaused(is_paused) => {
            connection.execute_cached("UPDATE sendoff_consumers SET paused = ? WHERE id = ?", (is_paused, name))?;
        }
        ConsumerUpdate::SetTypes { expected, types } => {
            if find_consumer(connection, id)?.is_none_or(|consumer| consumer.types != expected) {
                return Ok(false);
            }
            let sql = "UPDATE sendoff_consumers SET types = ? WHERE id = ?";
            connection.execute_cached(sql, (encode_types(&types), name))?;
        }
        ConsumerUpdate::Reset { position, deleted_states } => {
            if event_log::get_bounds(connection)?.pruned > position {
                return Ok(false);
            }
            reset_lanes(connection, name, position)?;
            delivery_store::delete_rows(connection, id, deleted_states, Some(position))?;
        }
        ConsumerUpdate::SetToken(token) => {
            let sql = "UPDATE sendoff_checkpoints SET token = ? WHERE subscriber = ?";
            connection.execute_cached(sql, (token, name))?;
        }
        ConsumerUpdate::Remove => {
            delivery_store::delete_rows(connection, id, FailureState::ALL.to_vec(), None)?;
            connection.execute_cached("DELETE FROM sendoff_checkpoints WHERE subscriber = ?", [name])?;
            connection.execute_cached("DELETE FROM sendoff_consumers WHERE id = ?", [name])?;
        }
    }
    Ok(true)
}

fn reset_lanes(connection: &Connection, subscriber: &str, position: Position) -> Result<()> {
    let finished = encode_progress(&Progress::through(position));
    connection.execute_cached(
        "UPDATE sendoff_checkpoints
         SET token = ?, position = ?, finished = ?, updated_at = ?, crashes = 0, processed = 0, memo = NULL,
             last_position = NULL, last_event_id = NULL, last_event_type = NULL
         WHERE subscriber = ?",
        (generate_token(connection)?, clamp_to_i64(position), finished, clock::now(), subscriber),
    )?;
    Ok(())
}

fn encode_types(types: &TypeFilter) -> String {
    to_json_array(types.patterns().iter().map(String::as_str))
}
