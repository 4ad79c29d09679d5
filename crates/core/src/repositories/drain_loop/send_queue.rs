//! Decides, without I/O, which claimed entries to send and which failures count against an entry.

use super::DrainLoop;
use crate::{Envelope, OutboxId, repositories::OutboxEntry};
use indexmap::IndexMap;
use tokio::time::Instant;

/// While every send fails, the loop claims further entries to find one that succeeds, up to these bounds.
const MAX_QUEUED_ENTRIES: usize = 10_000;
const MAX_QUEUED_BYTES: usize = 64 << 20;

/// What to store after a failed send.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum FailureAction {
    /// Nothing: the broker may be unavailable.
    Wait,
    IncrementRetry,
    MarkFailed,
}

struct QueuedEntry {
    entry: OutboxEntry,
    claim_expires_at: Instant,
    /// The value of `failure_count` at its last failure in this loop.
    failure_number: Option<u64>,
    /// Another entry was sent after that failure, in the same round.
    is_failure_isolated: bool,
    /// The end of the backoff after a counted failure.
    retry_at: Option<Instant>,
}

/// The entries that a loop has claimed and not yet sent, in the order of their first claim.
pub(super) struct SendQueue<'a> {
    settings: &'a DrainLoop,
    entries: IndexMap<OutboxId, QueuedEntry>,
    failure_count: u64,
    /// The entries that have failed in this round since its last success.
    recently_failed_ids: Vec<OutboxId>,
    /// An entry with no counted failure has failed since the last success.
    is_outage_suspected: bool,
}

impl<'a> SendQueue<'a> {
    pub fn new(settings: &'a DrainLoop) -> Self {
        Self {
            settings,
            entries: IndexMap::new(),
            failure_count: 0,
            recently_failed_ids: Vec::new(),
            is_outage_suspected: false,
        }
    }

    pub fn needs_claim(&self, now: Instant) -> bool {
        let queued = self.entries.values();
        let byte_count: usize = queued.clone().map(|queued| queued.entry.event.size()).sum();
        let has_capacity = self.entries.len() < MAX_QUEUED_ENTRIES && byte_count < MAX_QUEUED_BYTES;
        let has_expired_claim = queued.clone().any(|queued| queued.claim_expires_at <= now);
        has_expired_claim || (has_capacity && !self.has_unsent_entry())
    }

    fn has_unsent_entry(&self) -> bool {
        self.entries.values().any(|queued| queued.failure_number.is_none())
    }

    /// Returns how many of `entries` were not queued yet.
    pub fn add_claimed(&mut self, entries: Vec<OutboxEntry>, claim_expires_at: Instant) -> usize {
        let mut new_count = 0;
        for entry in entries {
            // After a restore, an id can belong to another event.
            match self.entries.get_mut(&entry.id).filter(|queued| queued.entry.event == entry.event) {
                Some(queued) => (queued.entry, queued.claim_expires_at) = (entry, claim_expires_at),
                None => {
                    let queued = QueuedEntry {
                        entry,
                        claim_expires_at,
                        failure_number: None,
                        is_failure_isolated: false,
                        retry_at: None,
                    };
                    self.entries.insert(queued.entry.id, queued);
                    new_count += 1;
                }
            }
        }
        new_count
    }

    pub fn remove_expired(&mut self, now: Instant) {
        self.entries.retain(|_, queued| queued.claim_expires_at > now);
    }

    /// Selects the entries that were never sent, and a batch of the due ones that failed longest ago, in queue order.
    ///
    /// During a backoff it retries only one, and only before unsent entries, whose success would isolate its failure.
    pub fn start_round(&mut self, now: Instant, is_backing_off: bool) -> Vec<OutboxId> {
        self.recently_failed_ids.clear();
        let retry_limit = if is_backing_off { self.has_unsent_entry().into() } else { self.settings.batch_size };
        let due = self.entries.values().filter(|queued| queued.retry_at.is_none_or(|retry_at| retry_at <= now));
        let mut failure_numbers: Vec<_> = due.clone().filter_map(|queued| queued.failure_number).collect();
        failure_numbers.sort_unstable();
        failure_numbers.truncate(retry_limit);
        let selected = due.filter(|queued| queued.failure_number <= failure_numbers.last().copied());
        selected.map(|queued| queued.entry.id).collect()
    }

    /// The event of a selected entry, and when its claim expires.
    pub fn get_event(&self, id: OutboxId) -> (Envelope, Instant) {
        (self.entries[&id].entry.event.clone(), self.entries[&id].claim_expires_at)
    }

    pub fn record_success(&mut self, id: OutboxId) {
        for failed_id in self.recently_failed_ids.drain(..) {
            self.entries[&failed_id].is_failure_isolated = true;
        }
        self.is_outage_suspected = false;
        self.entries.shift_remove(&id);
    }

    pub fn record_failure(&mut self, id: OutboxId, is_permanent: bool, now: Instant) -> FailureAction {
        self.failure_count += 1;
        let queued = &mut self.entries[&id];
        queued.failure_number = Some(self.failure_count);
        let was_isolated = std::mem::take(&mut queued.is_failure_isolated);
        let has_counted_failure = queued.entry.retry_count > 0;
        let is_counted = was_isolated || (has_counted_failure && !self.is_outage_suspected);
        if !is_counted && !is_permanent {
            self.is_outage_suspected = true;
            self.recently_failed_ids.push(id);
            return FailureAction::Wait;
        }
        let attempt_count = queued.entry.retry_count.saturating_add(1);
        if is_permanent || attempt_count >= self.settings.max_attempts {
            self.entries.shift_remove(&id);
            return FailureAction::MarkFailed;
        }
        queued.retry_at = Some(now + self.settings.compute_backoff(attempt_count));
        // `increment_retry` ends the claim.
        queued.claim_expires_at = now;
        self.recently_failed_ids.push(id);
        FailureAction::IncrementRetry
    }
}
