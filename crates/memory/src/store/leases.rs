use super::clock::add_saturating;
use sendoff_core::{Heartbeat, LiveWorker, SubscriberId, WorkerId};
use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};
use time::OffsetDateTime;

/// The leases that expire, each with its expiry time. Lane ownership is in [`Consumers`](super::consumers::Consumers).
#[derive(Default)]
pub(super) struct Leases {
    heartbeats: BTreeMap<WorkerId, (Heartbeat, OffsetDateTime)>,
    jobs: HashMap<String, (WorkerId, OffsetDateTime)>,
}

impl Leases {
    /// True if the worker joined or left, or its heartbeat changed.
    pub(super) fn record_heartbeat(&mut self, heartbeat: &Heartbeat, now: OffsetDateTime) -> bool {
        self.heartbeats.retain(|_, (_, expires_at)| *expires_at > now);
        let expires_at = add_saturating(now, heartbeat.ttl);
        let previous = self.heartbeats.insert(heartbeat.worker, (heartbeat.clone(), expires_at));
        previous.is_none_or(|(previous, _)| previous != *heartbeat)
    }

    pub(super) fn is_live(&self, worker: WorkerId, now: OffsetDateTime) -> bool {
        self.heartbeats.get(&worker).is_some_and(|(_, expires_at)| *expires_at > now)
    }

    pub(super) fn list_live_workers(&self, id: &SubscriberId, now: OffsetDateTime) -> Vec<LiveWorker> {
        (self.heartbeats.values())
            .filter(|(heartbeat, expires_at)| *expires_at > now && heartbeat.subscribers.contains(id))
            .map(|(heartbeat, _)| LiveWorker {
                id: heartbeat.worker,
                name: heartbeat.name.clone(),
                outdated: heartbeat.outdated.contains(id),
                declined_lanes: heartbeat.declined_lanes.get(id.as_str()).cloned().unwrap_or_default(),
            })
            .collect()
    }

    pub(super) fn acquire_job(&mut self, name: &str, worker: WorkerId, ttl: Duration, now: OffsetDateTime) -> bool {
        let is_available = self.jobs.get(name).is_none_or(|&(owner, expires_at)| owner == worker || expires_at <= now);
        if is_available {
            self.jobs.insert(name.to_owned(), (worker, add_saturating(now, ttl)));
        }
        is_available
    }
}
