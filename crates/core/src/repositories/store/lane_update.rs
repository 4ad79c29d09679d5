//! An atomic read-modify-write for hand-written loops, built on the lease and the fence that workers use.
//!
//! A loop has one lane, and every process acquires it under one worker id. An acquisition therefore never waits for a
//! lease to expire, and fences the previous holder. The loser of a race writes nothing and starts again.

use crate::{
    CheckpointCommit, CommitOutcome, ConsumerKind, DeliveryWrite, Error, History, LaneCommit, LaneState, OutboxId,
    Position, Registration, Store, SubscriberId, TypeFilter, WorkerId,
    consumers::{claim_lane, find_consumer, register_consumer, require_kind},
};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

const LOOP_WORKER_ID: WorkerId = WorkerId::nil();
const MAX_CONFLICT_DELAY_MICROS: u64 = 8000;

/// A lane as this process last wrote it. The fence detects a stale one.
struct CachedLane {
    kind: ConsumerKind,
    lane: LaneState,
    fetched_positions: HashMap<OutboxId, Position>,
}

/// One lock for each loop, so that one loop never waits for another.
#[derive(Default)]
pub(super) struct LaneCache(Mutex<HashMap<SubscriberId, Arc<AsyncMutex<Option<CachedLane>>>>>);

impl LaneCache {
    async fn lock_lane(&self, id: &SubscriberId) -> OwnedMutexGuard<Option<CachedLane>> {
        let lane = self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(id.clone()).or_default().clone();
        lane.lock_owned().await
    }
}

/// Change `lane` and `writes`, then [`commit`](Self::commit) them.
pub(super) struct LaneUpdate<'a> {
    pub lane: LaneState,
    pub writes: Vec<DeliveryWrite>,
    /// The history of the positions that the loop holds.
    pub history: Arc<History>,
    /// The entries that a drain's last fetch returned. It is empty again whenever the lane is acquired.
    pub fetched_positions: HashMap<OutboxId, Position>,
    store: &'a dyn Store,
    id: &'a SubscriberId,
    kind: ConsumerKind,
    original_lane: LaneState,
    cached_lane: OwnedMutexGuard<Option<CachedLane>>,
}

impl<'a> LaneUpdate<'a> {
    /// Registers the consumer on first use.
    pub async fn begin(store: &'a dyn Store, id: &'a SubscriberId, kind: ConsumerKind) -> Result<Self, Error> {
        let state = store.get_loop_state();
        let mut cached_lane = state.lanes.lock_lane(id).await;
        let history = match kind {
            ConsumerKind::Drain => state.histories.get_drain_history(id),
            _ => state.histories.get_checkpoint_history(id),
        };
        // Taken out of the cache, so that an error or a cancelled call leaves no stale lane in it.
        let (lane, fetched_positions) = match cached_lane.take() {
            Some(cached) if cached.kind == kind => (cached.lane, cached.fetched_positions),
            _ => (acquire_lane(store, id, kind).await?, HashMap::new()),
        };
        let original_lane = lane.clone();
        Ok(Self { lane, writes: Vec::new(), history, fetched_positions, store, id, kind, original_lane, cached_lane })
    }

    /// False after a concurrent write or a restore: nothing was written, and what the caller read may be stale.
    ///
    /// If a restore has replaced events that the loop holds, `history` has changed afterwards.
    pub async fn commit(mut self) -> Result<bool, Error> {
        let is_unchanged = self.writes.is_empty() && self.lane == self.original_lane;
        // A poll that finds nothing does not write.
        let is_committed = if is_unchanged { self.is_lane_current().await? } else { self.write_lane().await? };
        if is_committed {
            *self.cached_lane =
                Some(CachedLane { kind: self.kind, lane: self.lane, fetched_positions: self.fetched_positions });
        } else {
            self.history.detect_change(self.store).await?;
            sleep_after_conflict().await;
        }
        Ok(is_committed)
    }

    async fn is_lane_current(&self) -> Result<bool, Error> {
        let stored = find_consumer(self.store, self.id).await?;
        let is_same = |lane: &LaneState| (lane.token, lane.version) == (self.lane.token, self.lane.version);
        Ok(stored.is_some_and(|consumer| consumer.lanes.iter().any(is_same)))
    }

    async fn write_lane(&mut self) -> Result<bool, Error> {
        let LaneState { lane, token, version, finished, processed, last_event, consumer_state, .. } = self.lane.clone();
        let commit = CheckpointCommit {
            subscriber: self.id.clone(),
            worker: LOOP_WORKER_ID,
            anchor: self.history.get_anchor(),
            types: None,
            lanes: vec![LaneCommit {
                lane,
                token,
                min_version: version,
                finished,
                processed,
                last_event,
                consumer_state,
                ..LaneCommit::default()
            }],
            writes: std::mem::take(&mut self.writes),
        };
        match self.store.commit_checkpoint(&commit).await {
            Ok(CommitOutcome::Committed { versions }) => {
                self.lane.version = versions.first().copied().unwrap_or(version);
                Ok(true)
            }
            Ok(_) | Err(crate::StoreError::HistoryChanged) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

async fn acquire_lane(store: &dyn Store, id: &SubscriberId, kind: ConsumerKind) -> Result<LaneState, Error> {
    loop {
        // An existing consumer is not registered again, which would widen types that an operator has set.
        let consumer = match find_consumer(store, id).await? {
            Some(consumer) => consumer,
            None => {
                let registration = Registration { id: id.clone(), kind, types: TypeFilter::all(), lanes: 1, start: 0 };
                register_consumer(store, &registration).await?
            }
        };
        require_kind(&consumer, kind)?;
        let lane = consumer.lanes.first().ok_or_else(|| Error::UnknownSubscriber(id.to_string()))?;
        let acquired = store.acquire_lanes(id, LOOP_WORKER_ID, &[claim_lane(lane, LOOP_WORKER_ID)]).await?;
        if let Some(lane) = acquired.and_then(|mut consumer| consumer.lanes.pop()) {
            return Ok(lane);
        }
        sleep_after_conflict().await;
    }
}

/// Two processes that retried at once could fence each other indefinitely.
async fn sleep_after_conflict() {
    tokio::time::sleep(Duration::from_micros(fastrand::u64(..MAX_CONFLICT_DELAY_MICROS))).await;
}
