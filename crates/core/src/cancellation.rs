//! Cancelling delayed events.
//!
//! The transaction that cancels an event may still be open when that event becomes due. So a consumer delivers a
//! delayed event only after [`list_uncancelled`](crate::DeliveryStore::list_uncancelled) has returned it.

use crate::{DueQuery, DueRows, Entry, Envelope, InvalidInput, OutboxId, Store, StoreError, limits};
use serde::Serialize;
use std::{collections::HashSet, time::Duration};
use uuid::Uuid;

/// Which delayed events to cancel.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CancelTarget {
    /// The one with this id.
    EventId(Uuid),
    /// Every one with this ordering key.
    Key(String),
}

impl CancelTarget {
    /// Fails for a key that no event can have.
    pub fn validate(&self) -> Result<(), InvalidInput> {
        match self {
            Self::EventId(_) => Ok(()),
            Self::Key(key) => limits::check_text("key", key, limits::KEY_CHARS),
        }
    }

    /// Whether it names `event`.
    pub fn matches(&self, event: &Envelope) -> bool {
        match self {
            Self::EventId(event_id) => event.event_id() == *event_id,
            Self::Key(key) => event.key() == Some(key),
        }
    }
}

/// What a cancel found. Both counts are 0 if no such event was delayed, or if it was cancelled before or is pruned.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[must_use = "it may have been too late"]
pub struct Cancellation {
    /// The events that no consumer gets once the transaction commits.
    pub cancelled_count: u64,
    /// The events whose `deliver_at` had come, and that are or will be delivered.
    pub too_late_count: u64,
}

impl Cancellation {
    /// Whether it found delayed events, and all of them were due.
    pub fn is_too_late(&self) -> bool {
        self.cancelled_count == 0 && self.too_late_count > 0
    }
}

impl Entry {
    /// Whether its event was stored before its `deliver_at`, so that there was a time when it could be cancelled.
    #[inline]
    pub fn is_cancellable(&self) -> bool {
        self.event.is_delayed(self.stored_at) && self.event.get_tombstone().is_none()
    }
}

/// The ids of those of the due `entries` that were cancelled after they were read, or that are being cancelled.
pub(crate) async fn find_cancelled(
    store: &dyn Store,
    entries: impl IntoIterator<Item = &Entry>,
) -> Result<HashSet<OutboxId>, StoreError> {
    let ids = Vec::from_iter(entries.into_iter().filter(|entry| entry.is_cancellable()).map(|entry| entry.id));
    if ids.is_empty() {
        return Ok(HashSet::new());
    }
    let uncancelled_ids = HashSet::<OutboxId>::from_iter(store.list_uncancelled(&ids).await?);
    Ok(ids.into_iter().filter(|id| !uncancelled_ids.contains(id)).collect())
}

/// The result of [`list_deliverable_rows`].
pub struct DeliverableRows {
    /// If a row was left out, `next_due_at` is no later than just after that was decided. The transaction that cancels
    /// it may roll back at any time, and an event that is stored after that must not overtake it.
    pub due: DueRows,
    /// A due row was left out, because it is being cancelled.
    pub has_open_cancellation: bool,
}

/// [`list_due`](crate::DeliveryStore::list_due) without the rows that are being cancelled.
pub async fn list_deliverable_rows(store: &dyn Store, query: &DueQuery<'_>) -> Result<DeliverableRows, StoreError> {
    let mut excluded = query.excluded.to_vec();
    let mut recheck_at = None;
    loop {
        let mut due = store.list_due(&DueQuery { excluded: &excluded, ..*query }).await?;
        let delayed_entries = Vec::from_iter(due.rows.iter().filter(|_| query.is_delayed).map(|row| &row.entry));
        let cancelled_ids = find_cancelled(store, delayed_entries).await?;
        if cancelled_ids.is_empty() {
            due.next_due_at = due.next_due_at.into_iter().chain(recheck_at).min();
            return Ok(DeliverableRows { due, has_open_cancellation: recheck_at.is_some() });
        }
        recheck_at.get_or_insert(due.now + Duration::from_micros(1));
        excluded.extend(cancelled_ids);
    }
}
