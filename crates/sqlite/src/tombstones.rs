//! Cancelling and erasing events.

use crate::{
    clock::Clock,
    driver::{Driver, Value, query_json},
    error::Result,
    sql::ConnectionExt,
};
use rusqlite::Connection;
use sendoff_core::{CancelTarget, Cancellation, OutboxId, StoreError, Tombstone};
use uuid::Uuid;

/// The outbox id and the due time of each delayed event with an id, in the log and in rows that have outlived it.
const FIND_BY_EVENT_ID: &str = "
    SELECT json_group_array(json_array(id, deliver_at)) AS value FROM (
      SELECT id, deliver_at FROM sendoff_outbox INDEXED BY sendoff_outbox_delayed_id
      WHERE event_id = ? AND deliver_at IS NOT NULL
      UNION SELECT outbox_id, due_at FROM sendoff_deliveries INDEXED BY sendoff_deliveries_event
      WHERE event_id = ? AND state = 'delayed' AND (SELECT 1 FROM sendoff_delivery_bodies WHERE id = sendoff_deliveries.id))";

/// The same for a key.
const FIND_BY_KEY: &str = "
    SELECT json_group_array(json_array(id, deliver_at)) AS value FROM (
      SELECT id, deliver_at FROM sendoff_outbox INDEXED BY sendoff_outbox_delayed_key
      WHERE key = ? AND deliver_at IS NOT NULL
      UNION SELECT outbox_id, due_at
      FROM sendoff_delivery_bodies AS body INDEXED BY sendoff_delivery_bodies_delayed_key
      CROSS JOIN sendoff_deliveries AS delivery NOT INDEXED ON delivery.id = body.id
      WHERE key = ? AND deliver_at IS NOT NULL AND state = 'delayed')";

const CANCEL_ENTRY: &str = "UPDATE sendoff_outbox SET deliver_at = NULL, metadata = ?, payload = ? WHERE id = ?";
const ROWS_OF_ENTRY: &str = "FROM sendoff_deliveries INDEXED BY sendoff_deliveries_entry WHERE outbox_id = ?";

/// The caller makes it atomic.
pub(crate) async fn cancel_events(
    driver: &mut impl Driver,
    clock: &Clock,
    target: &CancelTarget,
) -> Result<Cancellation, StoreError> {
    let (sql, value) = match target {
        CancelTarget::EventId(event_id) => (FIND_BY_EVENT_ID, Value::from(*event_id)),
        CancelTarget::Key(key) => (FIND_BY_KEY, Value::from(key.as_str())),
    };
    let due_times: Vec<(OutboxId, i64)> = query_json(driver, sql, &[value, value]).await?;
    let (now, mut cancellation) = (clock.read_time(), Cancellation::default());
    let select_rows = format!("SELECT json_group_array(id) AS value {ROWS_OF_ENTRY} AND state = 'delayed'");
    for (id, due_at) in due_times {
        if due_at <= now {
            cancellation.too_late_count += 1;
            continue;
        }
        let values = [Tombstone::Cancelled.get_metadata().into(), Tombstone::PAYLOAD.into(), id.into()];
        driver.execute(CANCEL_ENTRY, &values).await?;
        for row_id in query_json::<Vec<i64>>(driver, &select_rows, &[id.into()]).await? {
            // The application's connection may not enforce the foreign key that would delete the body.
            driver.execute("DELETE FROM sendoff_delivery_bodies WHERE id = ?", &[row_id.into()]).await?;
            driver.execute("DELETE FROM sendoff_deliveries WHERE id = ?", &[row_id.into()]).await?;
        }
        cancellation.cancelled_count += 1;
    }
    Ok(cancellation)
}

/// The caller holds the write lock, so no other transaction is cancelling anything.
pub(crate) fn list_uncancelled(connection: &Connection, ids: Vec<OutboxId>) -> Result<Vec<OutboxId>> {
    let sql = format!(
        "SELECT coalesce((SELECT deliver_at IS NOT NULL FROM sendoff_outbox WHERE id = ?), (SELECT 1 {ROWS_OF_ENTRY}))"
    );
    let mut uncancelled_ids = Vec::new();
    for id in ids {
        uncancelled_ids.extend((connection.query_value(&sql, [id, id])? == Some(true)).then_some(id));
    }
    Ok(uncancelled_ids)
}

pub(crate) fn erase_events(connection: &Connection, outbox_ids: &[OutboxId], event_ids: &[Uuid]) -> Result<()> {
    // Without it, the old text would stay in the unused parts of the file.
    let previous_mode: i64 = connection.pragma_query_value(None, "secure_delete", |row| row.get(0))?;
    connection.pragma_update(None, "secure_delete", true)?;
    let result = overwrite_events(connection, outbox_ids, event_ids);
    connection.pragma_update(None, "secure_delete", previous_mode)?;
    result
}

fn overwrite_events(connection: &Connection, outbox_ids: &[OutboxId], event_ids: &[Uuid]) -> Result<()> {
    let build_values = |id: i64| (Tombstone::Erased.get_metadata(), Tombstone::PAYLOAD, id);
    let select_row_ids = format!("SELECT id {ROWS_OF_ENTRY}");
    for &outbox_id in outbox_ids {
        let sql = "UPDATE sendoff_outbox SET metadata = ?, payload = ? WHERE id = ?";
        connection.execute_cached(sql, build_values(outbox_id))?;
        for row_id in connection.query_all(&select_row_ids, [outbox_id], |row| Ok(row.get(0)?))? {
            let sql = "UPDATE sendoff_delivery_bodies SET metadata = ?, payload = ? WHERE id = ?";
            connection.execute_cached(sql, build_values(row_id))?;
            connection.execute_cached("UPDATE sendoff_deliveries SET error = NULL WHERE id = ?", [row_id])?;
        }
    }
    for event_id in event_ids {
        let sql = "UPDATE sendoff_trail INDEXED BY sendoff_trail_event SET error = NULL WHERE event_id = ? AND error IS NOT NULL";
        connection.execute_cached(sql, [event_id.as_bytes()])?;
    }
    Ok(())
}
