//! The task that keeps a worker live, and takes its membership snapshots.

use super::{Membership, MembershipSnapshot};
use sendoff_core::{Heartbeat, StoreError};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(1);
/// Keeps a burst of notifications from becoming a burst of queries.
const MIN_SNAPSHOT_INTERVAL: Duration = Duration::from_millis(5);
/// How long each step of leaving waits for a store that does not answer.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct HeartbeatState {
    /// The last heartbeat and when it was sent; `None` if another is due whatever the time.
    last_heartbeat: Option<(Instant, Heartbeat)>,
    /// When the heartbeat of the last snapshot was sent.
    confirmed_at: Option<Instant>,
    /// When heartbeats last resumed after a gap.
    resumed_at: Option<Instant>,
}

impl HeartbeatState {
    /// Records a snapshot that rests on the heartbeat sent at `sent_at`. True for one lease after a gap.
    fn confirm_heartbeat(&mut self, sent_at: Instant, lease: Duration) -> bool {
        // Other workers send theirs at other times, so their leases can expire in a gap that this one's outlasts.
        let had_gap = self.confirmed_at.replace(sent_at).is_some_and(|previous| previous.elapsed() > lease * 3 / 5);
        // A store that is always this slow must not postpone a takeover indefinitely.
        if had_gap && self.resumed_at.is_none_or(|at| at.elapsed() > lease * 2) {
            self.resumed_at = Some(Instant::now());
        }
        self.resumed_at.is_some_and(|at| at.elapsed() < lease)
    }
}

pub(crate) async fn send_heartbeats(membership: Arc<Membership>) {
    let mut state = HeartbeatState::default();
    // A connection that does not answer must be abandoned while there is still time to renew the lease on another.
    let snapshot_timeout = (membership.lease / 2).max(Duration::from_secs(2));
    loop {
        let result = timeout(snapshot_timeout, take_snapshot(&membership, &mut state)).await;
        let result = result.unwrap_or_else(|_| Err(StoreError::Unavailable("no answer to the heartbeat".into())));
        match membership.store_outage.record_result(result) {
            Some(snapshot) => {
                membership.store_outage.record_success();
                membership.snapshots.send_replace(Some(Arc::new(snapshot)));
            }
            None => state.last_heartbeat = None,
        }
        sleep(MIN_SNAPSHOT_INTERVAL).await;
        let _ = timeout(SNAPSHOT_INTERVAL.min(membership.lease / 8), membership.snapshot_request.notified()).await;
    }
}

/// Sends a heartbeat first, if one is due or its content has changed.
async fn take_snapshot(membership: &Membership, state: &mut HeartbeatState) -> Result<MembershipSnapshot, StoreError> {
    let Membership { store, lease, worker_id, .. } = membership;
    let heartbeat = membership.build_heartbeat(*lease);
    let sent_at = match &state.last_heartbeat {
        Some((sent_at, last)) if sent_at.elapsed() < *lease / 5 && *last == heartbeat => *sent_at,
        _ => {
            let _in_flight = membership.heartbeat_lock.lock().await;
            let sent_at = Instant::now();
            store.record_heartbeat(&heartbeat).await?;
            state.last_heartbeat = Some((sent_at, heartbeat.clone()));
            sent_at
        }
    };
    let requested_at = Instant::now();
    let consumers = store.list_consumers(Some(&heartbeat.subscribers)).await?;
    if consumers.iter().any(|consumer| consumer.workers.iter().all(|worker| worker.id != *worker_id)) {
        // The store's clock has jumped past the heartbeat's expiry.
        state.last_heartbeat = None;
        membership.request_snapshot();
    }
    let is_recovering = state.confirm_heartbeat(sent_at, *lease);
    Ok(MembershipSnapshot { requested_at, lease_expires_at: sent_at + *lease, is_recovering, consumers })
}

/// Ends `tasks`, among which [`send_heartbeats`] runs, and makes the worker no longer live.
pub(crate) async fn leave_cluster(membership: &Membership, tasks: &mut JoinSet<()>) {
    // A server executes a heartbeat that was cancelled here, and one that came last would make the worker live again.
    let _no_heartbeat_in_flight = timeout(LEAVE_TIMEOUT, membership.heartbeat_lock.lock()).await;
    tasks.shutdown().await;
    // If this fails, the last heartbeat expires by itself.
    let _ =
        timeout(LEAVE_TIMEOUT, membership.store.record_heartbeat(&membership.build_heartbeat(Duration::ZERO))).await;
}
