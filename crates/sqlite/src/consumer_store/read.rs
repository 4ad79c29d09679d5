//! Reading consumers, with their lanes and live workers.

use crate::{
    clock,
    delivery_store::find_next_due_at,
    error::{Result, create_corrupt_error},
    sql::{ConnectionExt, RowExt},
};
use rusqlite::Connection;
use sendoff_core::{Consumer, ConsumerKind, Lane, LaneState, LastEvent, LiveWorker, SubscriberId, TypeFilter};
use std::collections::{HashMap, HashSet};

pub(crate) fn list_consumer_ids(connection: &Connection) -> Result<Vec<SubscriberId>> {
    connection.query_all("SELECT id FROM sendoff_consumers", [], |row| row.get_subscriber_id(0))
}

pub(super) fn list_consumers(connection: &Connection, ids: Option<Vec<SubscriberId>>) -> Result<Vec<Consumer>> {
    let mut ids = ids.map_or_else(|| list_consumer_ids(connection), Ok)?;
    ids.sort();
    ids.dedup();
    let now = clock::now();
    let get_remaining = |due_at| clock::get_remaining(due_at, now);
    let mut live_workers = list_live_workers(connection, now)?;
    let mut consumers = Vec::with_capacity(ids.len());
    for id in &ids {
        let Some(consumer) = find_consumer(connection, id)? else { continue };
        consumers.push(Consumer {
            lanes: list_lanes(connection, id)?,
            workers: live_workers.remove(id.as_str()).unwrap_or_default(),
            next_due: find_next_due_at(connection, id, false)?.map(get_remaining),
            next_delayed: find_next_due_at(connection, id, true)?.map(get_remaining),
            ..consumer
        });
    }
    Ok(consumers)
}

/// The consumer's own row, with no lanes, workers or due times.
pub(crate) fn find_consumer(connection: &Connection, id: &SubscriberId) -> Result<Option<Consumer>> {
    connection.query_first("SELECT kind, types, paused FROM sendoff_consumers WHERE id = ?", [id.as_str()], |row| {
        Ok(Consumer {
            id: id.clone(),
            kind: ConsumerKind::parse(row.get_text(0)?)?,
            types: TypeFilter::new(row.get_json::<Vec<String>>(1)?).map_err(create_corrupt_error)?,
            paused: row.get(2)?,
            lanes: Vec::new(),
            workers: Vec::new(),
            next_due: None,
            next_delayed: None,
        })
    })
}

pub(crate) fn list_lanes(connection: &Connection, subscriber: &str) -> Result<Vec<LaneState>> {
    let sql = "SELECT lane, owner, token, crashes, finished, processed, last_position, last_event_id, last_event_type,
                      memo, updated_at, version
               FROM sendoff_checkpoints WHERE subscriber = ? ORDER BY lane";
    connection.query_all(sql, [subscriber], |row| {
        let last_event = match row.get_optional_uuid(7)? {
            Some(event_id) => Some(LastEvent { position: row.get_u64(6)?, event_id, event_type: row.get(8)? }),
            None => None,
        };
        Ok(LaneState {
            lane: row.get(0)?,
            owner: row.get_optional_uuid(1)?,
            token: row.get(2)?,
            version: row.get_u64(11)?,
            crashes: row.get(3)?,
            finished: row.get_progress(4)?,
            processed: row.get_u64(5)?,
            last_event,
            consumer_state: row.get(9)?,
            updated_at: row.get_time(10)?,
        })
    })
}

/// The live workers of each subscriber, sorted by id.
fn list_live_workers(connection: &Connection, now: i64) -> Result<HashMap<String, Vec<LiveWorker>>> {
    let mut workers: HashMap<_, Vec<_>> = HashMap::new();
    let sql = "SELECT id, name, subscribers, outdated, declined_lanes FROM sendoff_heartbeats
               WHERE expires_at > ? ORDER BY id";
    connection.query_all(sql, [now], |row| {
        let outdated_subscribers: HashSet<String> = row.get_json(3)?;
        let mut lanes_by_subscriber: HashMap<String, Vec<Lane>> = row.get_json(4)?;
        for subscriber in row.get_json::<HashSet<String>>(2)? {
            let outdated = outdated_subscribers.contains(&subscriber);
            let declined_lanes = lanes_by_subscriber.remove(&subscriber).unwrap_or_default();
            let worker = LiveWorker { id: row.get_uuid(0)?, name: row.get(1)?, outdated, declined_lanes };
            workers.entry(subscriber).or_default().push(worker);
        }
        Ok(())
    })?;
    Ok(workers)
}
