use crate::{
    SqliteStore, clock,
    consumer_store::{find_consumer, generate_token, list_lanes},
    error::Result,
    sql::{ConnectionExt, to_json_array},
    writer::PendingNotifications,
};
use async_trait::async_trait;
use rusqlite::Connection;
use sendoff_core::{Consumer, Heartbeat, LaneClaim, LeaseStore, StoreError, SubscriberId, WorkerId};
use std::time::Duration;

#[async_trait]
impl LeaseStore for SqliteStore {
    async fn record_heartbeat(&self, heartbeat: &Heartbeat) -> Result<(), StoreError> {
        let heartbeat = heartbeat.clone();
        self.writer.write(move |connection, pending| record_heartbeat(connection, pending, &heartbeat)).await
    }

    async fn acquire_lanes(
        &self,
        id: &SubscriberId,
        worker: WorkerId,
        claims: &[LaneClaim],
    ) -> Result<Option<Consumer>, StoreError> {
        let (id, claims) = (id.clone(), claims.to_vec());
        let sql = "UPDATE sendoff_checkpoints SET owner = ?1, token = ?2, crashes = ?3
                   WHERE subscriber = ?4 AND lane = ?5 AND token = ?6 AND (owner = ?1
                       OR NOT EXISTS (SELECT 1 FROM sendoff_heartbeats WHERE id = owner AND expires_at > ?7))";
        let consumer = self.writer.write(move |connection, _| {
            let Some(consumer) = find_consumer(connection, &id)? else { return Ok(None) };
            let (token, now) = (generate_token(connection)?, clock::now());
            for LaneClaim { lane, expected_token, crashes } in claims {
                let values = (worker.as_bytes(), token, crashes, id.as_str(), lane, expected_token, now);
                connection.execute_cached(sql, values)?;
            }
            let mut lanes = list_lanes(connection, &id)?;
            lanes.retain(|lane| lane.token == token);
            Ok(Some(Consumer { lanes, ..consumer }))
        });
        consumer.await
    }

    async fn acquire_job_lease(&self, name: &str, worker: WorkerId, ttl: Duration) -> Result<bool, StoreError> {
        let name = name.to_owned();
        let sql = "INSERT INTO sendoff_job_leases (name, worker, expires_at) VALUES (?1, ?2, ?3) ON CONFLICT (name)
                   DO UPDATE SET worker = ?2, expires_at = ?3 WHERE worker = ?2 OR expires_at <= ?4";
        let is_acquired = self.writer.write(move |connection, _| {
            let now = clock::now();
            Ok(connection.execute_cached(sql, (name, worker.as_bytes(), clock::add_duration(now, ttl), now))? == 1)
        });
        is_acquired.await
    }
}

fn record_heartbeat(connection: &Connection, pending: &mut PendingNotifications, heartbeat: &Heartbeat) -> Result<()> {
    let (now, id) = (clock::now(), heartbeat.worker.as_bytes());
    // A worker with no row is not live either, so an expired row can be deleted at once.
    connection.execute_cached("DELETE FROM sendoff_heartbeats WHERE expires_at <= ?", [now])?;
    if heartbeat.ttl.is_zero() {
        connection.execute_cached("DELETE FROM sendoff_heartbeats WHERE id = ?", [id])?;
        pending.has_control_change = true;
        return Ok(());
    }
    let encode_ids = |ids: &[SubscriberId]| to_json_array(ids.iter().map(SubscriberId::as_str));
    let (subscribers, outdated) = (encode_ids(&heartbeat.subscribers), encode_ids(&heartbeat.outdated));
    let declined_lanes = serde_json::json!(heartbeat.declined_lanes).to_string();
    let row = (id, clock::add_duration(now, heartbeat.ttl), &heartbeat.name, &subscribers, &outdated, &declined_lanes);
    let renew = "UPDATE sendoff_heartbeats SET expires_at = ?2, name = ?3
                 WHERE id = ?1 AND subscribers = ?4 AND outdated = ?5 AND declined_lanes = ?6";
    if connection.execute_cached(renew, row)? == 0 {
        let replace = "REPLACE INTO sendoff_heartbeats (id, expires_at, name, subscribers, outdated, declined_lanes)
                       VALUES (?, ?, ?, ?, ?, ?)";
        connection.execute_cached(replace, row)?;
        pending.has_control_change = true;
    }
    Ok(())
}
