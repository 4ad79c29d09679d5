//! A worker's view of the other workers and of the leases.

use super::Presence;
use crate::telemetry::Outage;
use sendoff_core::{Consumer, Heartbeat, Store, SubscriberId, WorkerId};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::{Mutex, Notify, watch};
use tokio_util::sync::CancellationToken;

pub(crate) struct Membership {
    pub store: Arc<dyn Store>,
    pub worker_id: WorkerId,
    pub worker_name: String,
    pub lease: Duration,
    pub subscribers: Vec<Arc<Presence>>,
    pub store_outage: Arc<Outage>,
    pub stop: CancellationToken,
    pub snapshots: watch::Sender<Option<Arc<MembershipSnapshot>>>,
    pub snapshot_request: Notify,
    /// Held while a heartbeat is in flight.
    pub heartbeat_lock: Mutex<()>,
}

/// This worker's subscribers, with their lanes and live workers.
pub(crate) struct MembershipSnapshot {
    /// It shows everything that happened before this.
    pub requested_at: Instant,
    /// Until then, no other worker can acquire a lane that it shows as this worker's.
    pub lease_expires_at: Instant,
    /// True for one `lease` after this worker's heartbeats resume. Do not take over expired leases meanwhile: the store
    /// outage may have expired the other workers' leases too.
    pub is_recovering: bool,
    pub consumers: Vec<Consumer>,
}

impl MembershipSnapshot {
    pub fn find_consumer(&self, id: &SubscriberId) -> Option<&Consumer> {
        self.consumers.iter().find(|consumer| consumer.id == *id)
    }
}

impl Membership {
    pub fn subscribe(&self) -> watch::Receiver<Option<Arc<MembershipSnapshot>>> {
        self.snapshots.subscribe()
    }

    /// Makes the next snapshot come now instead of within a second.
    pub fn request_snapshot(&self) {
        self.snapshot_request.notify_one();
    }

    /// Makes every coordinator run a step.
    pub fn wake_coordinators(&self) {
        self.snapshots.send_modify(|_| ());
    }

    /// Requests a snapshot, and returns the first one that shows everything that happened before this call.
    pub async fn wait_for_new_snapshot(&self) -> Arc<MembershipSnapshot> {
        let min_requested_at = Instant::now();
        self.request_snapshot();
        let mut snapshots = self.subscribe();
        loop {
            let snapshot = snapshots.borrow_and_update().clone();
            if let Some(snapshot) = snapshot.filter(|snapshot| snapshot.requested_at >= min_requested_at) {
                return snapshot;
            }
            // `self` has the sender, so the channel cannot close.
            let _ = snapshots.changed().await;
        }
    }

    /// Those that an operator has not removed.
    pub fn iterate_subscribers(&self) -> impl Iterator<Item = &Arc<Presence>> {
        self.subscribers.iter().filter(|presence| !presence.is_removed())
    }

    pub fn list_subscriber_ids(&self) -> Vec<SubscriberId> {
        self.iterate_subscribers().map(|presence| presence.id.clone()).collect()
    }

    pub(super) fn build_heartbeat(&self, ttl: Duration) -> Heartbeat {
        // A stopping worker counts as outdated, or the lanes that it releases would stay its share.
        let outdated = self.iterate_subscribers().filter(|presence| presence.is_outdated() || self.stop.is_cancelled());
        let declined =
            self.iterate_subscribers().map(|presence| (presence.id.to_string(), presence.list_declined_lanes()));
        Heartbeat {
            worker: self.worker_id,
            name: self.worker_name.clone(),
            subscribers: self.list_subscriber_ids(),
            outdated: outdated.map(|presence| presence.id.clone()).collect(),
            declined_lanes: declined.filter(|(_, lanes)| !lanes.is_empty()).collect(),
            ttl,
        }
    }
}
