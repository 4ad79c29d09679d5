//! What a worker's heartbeat says about one of its subscribers.

use sendoff_core::{Lane, OutboxId, SubscriberId};
use std::{
    collections::BTreeMap,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// After this long, a declined lane is accepted again unless its event still waits.
const DECLINE_TTL: Duration = Duration::from_secs(120);

pub(crate) struct Presence {
    pub id: SubscriberId,
    /// An operator removed it. If the heartbeat still named it, it would get a share of whatever takes its id next.
    is_removed: AtomicBool,
    /// The store lists types that this process cannot handle.
    is_outdated: AtomicBool,
    /// The lanes with an event that needs newer code. Each goes to a worker that has not declined it, if there is one.
    /// A decline lasts as long as its event waits, so a lane that no worker can serve stops moving.
    declines: Mutex<BTreeMap<Lane, Decline>>,
}

struct Decline {
    outbox_id: OutboxId,
    confirmed_at: Instant,
}

impl Decline {
    fn is_expired(&self) -> bool {
        self.confirmed_at.elapsed() >= DECLINE_TTL
    }
}

impl Presence {
    pub fn new(id: SubscriberId) -> Self {
        Self { id, is_removed: AtomicBool::new(false), is_outdated: AtomicBool::new(false), declines: Mutex::default() }
    }

    pub fn mark_removed(&self) {
        self.is_removed.store(true, Relaxed);
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed.load(Relaxed)
    }

    /// Returns whether the value changed.
    pub fn set_outdated(&self, is_outdated: bool) -> bool {
        self.is_outdated.swap(is_outdated, Relaxed) != is_outdated
    }

    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }

    fn lock_declines(&self) -> MutexGuard<'_, BTreeMap<Lane, Decline>> {
        self.declines.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Declines each lane because of the event with that outbox id. Returns whether one was not declined before.
    pub fn decline_lanes(&self, outbox_ids: BTreeMap<Lane, OutboxId>) -> bool {
        let mut declines = self.lock_declines();
        let (old_count, confirmed_at) = (declines.len(), Instant::now());
        declines.extend(outbox_ids.into_iter().map(|(lane, outbox_id)| (lane, Decline { outbox_id, confirmed_at })));
        declines.len() != old_count
    }

    pub fn list_declined_lanes(&self) -> Vec<Lane> {
        self.lock_declines().keys().copied().collect()
    }

    /// The events to check for [`renew_declines`](Self::renew_declines).
    pub fn list_expired_declines(&self) -> Vec<OutboxId> {
        self.lock_declines().values().filter(|decline| decline.is_expired()).map(|decline| decline.outbox_id).collect()
    }

    /// Of the declines for `checked_ids`, renews those for `waiting_ids` and ends the others. Returns whether any ended.
    pub fn renew_declines(&self, checked_ids: &[OutboxId], waiting_ids: &[OutboxId]) -> bool {
        let mut declines = self.lock_declines();
        let old_count = declines.len();
        declines.retain(|_, decline| {
            let is_waiting = waiting_ids.contains(&decline.outbox_id);
            if is_waiting {
                decline.confirmed_at = Instant::now();
            }
            is_waiting || !checked_ids.contains(&decline.outbox_id)
        });
        declines.len() != old_count
    }
}
