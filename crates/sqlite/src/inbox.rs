use crate::{clock::Clock, driver::Driver, error::Result, sql::ConnectionExt};
use rusqlite::Connection;
use sendoff_core::StoreError;
use uuid::Uuid;

pub(crate) async fn insert_record(
    driver: &mut impl Driver,
    clock: &Clock,
    consumer: &str,
    event_id: Uuid,
) -> Result<bool, StoreError> {
    let sql = "INSERT INTO sendoff_inbox (consumer, event_id, recorded_at) VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
    Ok(driver.execute(sql, &[consumer.into(), event_id.into(), clock.read_time().into()]).await? == 1)
}

pub(crate) fn delete_records(connection: &Connection, consumer: &str) -> Result<u64> {
    Ok(connection.execute_cached("DELETE FROM sendoff_inbox WHERE consumer = ?", [consumer])? as u64)
}

pub(crate) fn find_records(connection: &Connection, consumer: &str, event_ids: Vec<Uuid>) -> Result<Vec<Uuid>> {
    let mut select = connection.prepare_cached("SELECT 1 FROM sendoff_inbox WHERE consumer = ? AND event_id = ?")?;
    let mut found = Vec::new();
    for event_id in event_ids {
        if select.exists((consumer, event_id.as_bytes()))? {
            found.push(event_id);
        }
    }
    Ok(found)
}
