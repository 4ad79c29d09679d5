use super::{
    clock::Clock, consumers::Consumers, idempotency::IdempotencyKeys, inbox::Inbox, leases::Leases, log::Log,
    rows::Rows, table::Table, trail::Trail,
};
use sendoff_core::{
    CheckpointCommit, CommitOutcome, ConsumerUpdate, DeliveryWrite, Notification, OutboxId, StoreError, SubscriberId,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{Arc, Weak},
};
use time::OffsetDateTime;
use tokio::sync::{Mutex, broadcast};

/// Everything that is committed. One lock around it makes each operation atomic.
#[derive(Default)]
pub(super) struct State {
    pub(super) clock: Clock,
    pub(super) log: Log,
    pub(super) consumers: Consumers,
    /// The consumers that open transactions have updated. Each holds the strong reference.
    pub(super) locked_consumers: Vec<Weak<SubscriberId>>,
    pub(super) shared_commit_locks: BTreeMap<SubscriberId, Arc<Mutex<()>>>,
    pub(super) leases: Leases,
    pub(super) rows: Rows,
    pub(super) trail: Trail,
    pub(super) inbox: Inbox,
    pub(super) idempotency_keys: IdempotencyKeys,
    /// The entries that open transactions have cancelled. Each holds the strong reference.
    pub(super) open_cancellations: Vec<Weak<BTreeSet<OutboxId>>>,
    pub(super) table: Table,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) last_outbox_id: OutboxId,
    pub(super) commit_count: u64,
    pub(super) faults: InjectedFaults,
    notifications: Option<broadcast::Sender<Notification>>,
}

/// The failures that a test has requested.
#[derive(Default)]
pub(super) struct InjectedFaults {
    pub(super) is_unavailable: bool,
    pub(super) failing_commit_count: usize,
    pub(super) failing_staging_count: usize,
}

/// The source of the [`StoreError::Busy`] of a commit that another transaction made fail.
#[derive(Debug)]
pub(super) struct ConflictError(&'static str);

impl fmt::Display for ConflictError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; try again", self.0)
    }
}

impl std::error::Error for ConflictError {}

pub(super) fn create_conflict_error(cause: &'static str) -> StoreError {
    StoreError::Busy(Box::new(ConflictError(cause)))
}

/// Fails with `cause` and decrements `remaining_count`, unless that is 0.
pub(super) fn inject_fault(remaining_count: &mut usize, cause: &'static str) -> Result<(), StoreError> {
    if *remaining_count == 0 {
        return Ok(());
    }
    *remaining_count -= 1;
    Err(StoreError::Unavailable(cause.into()))
}

impl State {
    pub(super) fn subscribe_notifications(&mut self) -> broadcast::Receiver<Notification> {
        self.notifications.get_or_insert_with(|| broadcast::Sender::new(256)).subscribe()
    }

    pub(super) fn notify(&self, notification: Notification) {
        if let Some(sender) = &self.notifications {
            // It fails only if there is no receiver.
            let _ = sender.send(notification);
        }
    }

    pub(super) fn update_consumer(&mut self, id: &SubscriberId, update: &ConsumerUpdate, now: OffsetDateTime) -> bool {
        if !self.consumers.update(id, update, self.log.get_bounds().pruned, now) {
            return false;
        }
        match update {
            ConsumerUpdate::Reset { position, deleted_states } => {
                self.rows.delete_where(id, |row| row.entry.position > *position && deleted_states.contains(&row.state));
            }
            ConsumerUpdate::Remove => self.rows.delete_where(id, |_| true),
            ConsumerUpdate::SetPaused(_) | ConsumerUpdate::SetTypes { .. } | ConsumerUpdate::SetToken(_) => {}
        }
        self.notify(Notification::Control);
        true
    }

    /// Fails while an open transaction has updated the consumer.
    pub(super) fn require_unlocked(&mut self, id: &SubscriberId) -> Result<(), StoreError> {
        self.locked_consumers.retain(|lock| lock.strong_count() > 0);
        if self.locked_consumers.iter().filter_map(Weak::upgrade).any(|locked_id| *locked_id == *id) {
            return Err(StoreError::Busy("an open transaction has updated the consumer; try again".into()));
        }
        Ok(())
    }

    /// Whether each of `updates` would be applied, one after another. It writes nothing.
    pub(super) fn accepts_updates<'a>(
        &self,
        updates: impl IntoIterator<Item = (&'a SubscriberId, &'a ConsumerUpdate)>,
    ) -> bool {
        let (mut consumers, pruned) = (self.consumers.clone(), self.log.get_bounds().pruned);
        updates.into_iter().all(|(id, update)| consumers.update(id, update, pruned, self.clock.now()))
    }

    /// The outcome that `commit` would have now. It writes nothing.
    pub(super) fn check_fence(&self, commit: &CheckpointCommit) -> CommitOutcome {
        if !self.log.has_anchor(commit.anchor) {
            return CommitOutcome::LeaseLost;
        }
        self.consumers.check_fence(commit)
    }

    /// [`check_fence`](Self::check_fence) for a commit that is part of a transaction.
    pub(super) fn check_transaction_fence(&mut self, commit: &CheckpointCommit) -> CommitOutcome {
        if self.consumers.is_paused(&commit.subscriber) || self.require_unlocked(&commit.subscriber).is_err() {
            return CommitOutcome::Paused;
        }
        self.check_fence(commit)
    }

    /// The caller has called [`check_fence`](Self::check_fence) under the same lock.
    pub(super) fn write_checkpoint(&mut self, commit: &CheckpointCommit, now: OffsetDateTime) {
        self.consumers.write_lanes(commit, now);
        for write in &commit.writes {
            // The event may have become a tombstone since the caller read it.
            if let DeliveryWrite::Upsert(entry, status) = write
                && status.can_refer_to_log()
                && let Some(stored) =
                    self.log.get_by_id(entry.id).filter(|stored| stored.event.get_tombstone().is_some())
            {
                self.rows.write(&commit.subscriber, &DeliveryWrite::Upsert(stored.clone(), status.clone()));
            } else {
                self.rows.write(&commit.subscriber, write);
            }
        }
        if commit.lanes.iter().any(|lane| lane.releases_lane) {
            self.notify(Notification::Control);
        }
    }
}
