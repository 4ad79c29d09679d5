//! Cancelling and erasing events.

use super::state::State;
use sendoff_core::{CancelTarget, Cancellation, Entry, FailureState, OutboxId, Tombstone};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
};
use uuid::Uuid;

/// The entries that one call in an open transaction has cancelled.
pub(super) type CancelledIds = Arc<BTreeSet<OutboxId>>;

impl State {
    /// Finds the events of `target`, also among `staged`, and keeps those that are not due from being delivered.
    pub(super) fn begin_cancellation(
        &mut self,
        target: &CancelTarget,
        staged: &[Entry],
        earlier: &[CancelledIds],
    ) -> (Cancellation, CancelledIds) {
        let delayed_rows = self.rows.by_id.values().filter(|row| row.state == FailureState::Delayed);
        let entries = self.log.iter_after(0).chain(staged).chain(delayed_rows.map(|row| &row.entry));
        let matching =
            entries.filter(|entry| target.matches(&entry.event) && !earlier.iter().any(|ids| ids.contains(&entry.id)));
        let due_times = BTreeMap::from_iter(matching.filter_map(|entry| Some((entry.id, entry.event.deliver_at()?))));
        let now = self.clock.now();
        let ids = Arc::new(BTreeSet::from_iter(due_times.iter().filter(|(_, at)| **at > now).map(|(&id, _)| id)));
        self.open_cancellations.retain(|ids| ids.strong_count() > 0);
        self.open_cancellations.push(Arc::downgrade(&ids));
        (Cancellation { cancelled_count: ids.len() as u64, too_late_count: (due_times.len() - ids.len()) as u64 }, ids)
    }

    pub(super) fn commit_cancellation(&mut self, ids: &BTreeSet<OutboxId>) {
        for &id in ids {
            self.log.write_tombstone(id, Tombstone::Cancelled);
            self.rows.delete_delayed(id);
        }
    }

    pub(super) fn is_uncancelled(&self, id: OutboxId) -> bool {
        let is_open = self.open_cancellations.iter().filter_map(Weak::upgrade).any(|ids| ids.contains(&id));
        match self.log.get_by_id(id) {
            _ if is_open => false,
            Some(entry) => entry.event.deliver_at().is_some(),
            None => !self.rows.find_ids(id).is_empty(),
        }
    }

    pub(super) fn erase_events(&mut self, outbox_ids: &[OutboxId], event_ids: &[Uuid]) {
        for &id in outbox_ids {
            self.log.write_tombstone(id, Tombstone::Erased);
            self.rows.erase_entry(id);
        }
        for &event_id in event_ids {
            self.trail.clear_errors(event_id);
        }
    }
}
