use crate::{
    PostgresStore,
    consumer_store::{LANE_COLUMNS, decode_consumer, decode_lane},
    database::Priority,
    values::{Columns, map_to_vec, replace_nul, to_interval},
};
use async_trait::async_trait;
use sendoff_core::{Consumer, Heartbeat, LaneClaim, LeaseStore, Notification, StoreError, SubscriberId, WorkerId};
use sqlx::AssertSqlSafe;
use std::time::Duration;

/// Returns whether the worker joined or changed. If so, it also deletes the rows of workers that crashed long ago.
const UPSERT_WORKER: &str = "
    with heartbeat as materialized (
      select not exists (
        select from sendoff.worker where id = $3 and expires_at > clock_timestamp()
          and (subscribers, outdated, declined_subscribers, declined_lanes) = ($6, $7, $8, $9)) as is_changed
    ), upserted as (
      insert into sendoff.worker (id, expires_at, name, subscribers, outdated, declined_subscribers, declined_lanes)
      values ($3, clock_timestamp() + $4, $5, $6, $7, $8, $9)
      on conflict (id) do update set expires_at = excluded.expires_at, name = $5, subscribers = $6, outdated = $7,
                                     declined_subscribers = $8, declined_lanes = $9
    ), deleted as (
      delete from sendoff.worker where (select is_changed from heartbeat) and id = any (array(
        select id from sendoff.worker where id <> $3 and expires_at < clock_timestamp() - interval '1 hour'
        for update skip locked))
    ) select is_changed, case when is_changed then pg_notify($1, $2) end from heartbeat";

const DELETE_WORKER: &str = "with deleted as (delete from sendoff.worker where id = $3) select true, pg_notify($1, $2)";

const ACQUIRE_JOB_LEASE: &str = "
    with acquired as (
      insert into sendoff.job_lease as lease values ($1, $2, clock_timestamp() + $3)
      on conflict (name) do update set worker = $2, held_until = excluded.held_until
      where lease.worker = $2 or lease.held_until <= clock_timestamp() returning true
    ) select exists (select from acquired)";

#[async_trait]
impl LeaseStore for PostgresStore {
    async fn record_heartbeat(&self, heartbeat: &Heartbeat) -> Result<(), StoreError> {
        let mut declined = Vec::new();
        for (subscriber, lanes) in &heartbeat.declined_lanes {
            declined.extend(lanes.iter().map(|&lane| (subscriber, i32::from(lane))));
        }
        let query = if heartbeat.ttl.is_zero() {
            self.database.build_control_query(DELETE_WORKER).bind(heartbeat.worker)
        } else {
            (self.database.build_control_query(UPSERT_WORKER))
                .bind(heartbeat.worker)
                .bind(to_interval(heartbeat.ttl))
                .bind(replace_nul(&heartbeat.name))
                .bind(sort_ids(&heartbeat.subscribers))
                .bind(sort_ids(&heartbeat.outdated))
                .bind(map_to_vec(&declined, |(subscriber, _)| replace_nul(subscriber)))
                .bind(map_to_vec(&declined, |(_, lane)| *lane))
        };
        let row = self.database.fetch_one(Priority::Liveness, query).await?;
        if Columns::new(&row).get()? {
            self.database.notify_locally(Notification::Control);
        }
        Ok(())
    }

    async fn acquire_lanes(
        &self,
        id: &SubscriberId,
        worker: WorkerId,
        claims: &[LaneClaim],
    ) -> Result<Option<Consumer>, StoreError> {
        let sql = format!(
            "select $1, kind, types, paused, lane is not null, {LANE_COLUMNS}
             from (select kind, types, paused, (acquired).* from sendoff.acquire_lanes($1, $2, $3, $4, $5)) lanes
             order by lane"
        );
        let query = (self.database.build_query(AssertSqlSafe(sql)))
            .bind(id.as_str())
            .bind(worker)
            .bind(map_to_vec(claims, |claim| i32::from(claim.lane)))
            .bind(map_to_vec(claims, |claim| claim.expected_token))
            .bind(map_to_vec(claims, |claim| i64::from(claim.crashes)));
        let mut found = None;
        let add_lane = |row| {
            let mut columns = Columns::new(&row);
            let consumer = found.get_or_insert(decode_consumer(&mut columns)?);
            if columns.get()? {
                consumer.lanes.push(decode_lane(&mut columns)?);
            }
            Ok(())
        };
        self.database.for_each_row(Priority::Bulk, query, add_lane).await?;
        Ok(found)
    }

    async fn acquire_job_lease(&self, name: &str, worker: WorkerId, ttl: Duration) -> Result<bool, StoreError> {
        let query = self.database.build_query(ACQUIRE_JOB_LEASE);
        self.database.fetch_value(query.bind(replace_nul(name)).bind(worker).bind(to_interval(ttl))).await
    }
}

/// So that the same set in another order is not a change.
fn sort_ids(ids: &[SubscriberId]) -> Vec<&str> {
    let mut ids = map_to_vec(ids, SubscriberId::as_str);
    ids.sort_unstable();
    ids
}
