use crate::{Consumer, Lane, StoreError, SubscriberId, WorkerId};
use async_trait::async_trait;
use serde::Serialize;
use std::{collections::BTreeMap, time::Duration};

/// Which workers are live, and which of them owns each lane and each maintenance job.
///
/// A worker is live until its last heartbeat expires, by the store's clock. A lane's token changes whenever it is
/// acquired, released or reset. A token is never used twice for one subscriber id and lane, even after a removal or a
/// restore, so a store that can be restored draws them at random.
#[async_trait]
pub trait LeaseStore: Send + Sync + 'static {
    /// Keeps a worker live for `ttl`. A zero `ttl` ends it now and leaves its lanes as they are.
    ///
    /// It sends [`Notification::Control`](crate::Notification::Control) if the worker joins or leaves, or its lists
    /// change. Application code that holds every connection of a pool must not delay it.
    async fn record_heartbeat(&self, heartbeat: &Heartbeat) -> Result<(), StoreError>;

    /// Gives `worker` each claimed lane that still has the claim's token, and is free, its own, or owned by a worker
    /// that is not live. Each gets a new token and the claim's `crashes`.
    ///
    /// Returns the consumer as of that moment, with only the acquired lanes; `None` if there is no such consumer.
    /// `workers`, `next_due` and `next_delayed` may be empty.
    async fn acquire_lanes(
        &self,
        id: &SubscriberId,
        worker: WorkerId,
        claims: &[LaneClaim],
    ) -> Result<Option<Consumer>, StoreError>;

    /// Leases the job `name` to `worker` for `ttl` from now. False if another worker's lease has not expired.
    async fn acquire_job_lease(&self, name: &str, worker: WorkerId, ttl: Duration) -> Result<bool, StoreError>;
}

/// A request for one lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaneClaim {
    /// The lane.
    pub lane: Lane,
    /// Its token when the caller read it.
    pub expected_token: i64,
    /// Its new [`crashes`](crate::LaneState::crashes).
    pub crashes: u32,
}

/// Keeps a worker live.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Heartbeat {
    /// The worker.
    pub worker: WorkerId,
    /// A name for people. Several workers may share it.
    pub name: String,
    /// The subscribers that it runs.
    pub subscribers: Vec<SubscriberId>,
    /// Those of them for which another worker should own every lane.
    pub outdated: Vec<SubscriberId>,
    /// For some subscribers, single lanes that another worker should own.
    pub declined_lanes: BTreeMap<String, Vec<Lane>>,
    /// How long it counts as live.
    pub ttl: Duration,
}

/// A live worker of one consumer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct LiveWorker {
    /// The worker.
    pub id: WorkerId,
    /// Its name.
    pub name: String,
    /// Whether its heartbeat lists this consumer as outdated.
    pub outdated: bool,
    /// The lanes of this consumer that its heartbeat declines.
    pub declined_lanes: Vec<Lane>,
}
