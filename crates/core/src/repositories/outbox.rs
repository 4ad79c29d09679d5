use super::Marked;
use crate::{Entry, Envelope, Error, OffsetDateTime, OutboxId, Position, StoreError};
use async_trait::async_trait;
use std::time::Duration;

/// An outbox as one drain sees it: each entry is pending, published or failed. It does not order by key.
///
/// Every method is safe to call from many tasks and processes at once. Report an outage as
/// [`StoreError::Unavailable`] or [`StoreError::Busy`], which a [`DrainLoop`](super::DrainLoop) retries.
///
/// On a [`Store`](crate::Store) it is the drain named `outbox`. The drain registers when it first fetches or marks
/// entries, and then holds retention back. After a restore, the ids that it had fetched are [`Marked::Unknown`] until
/// it fetches them again.
#[async_trait]
pub trait OutboxRepository: Send + Sync {
    /// Adds all of `events` or none, and returns their ids in the same order. An event added twice is two entries.
    async fn add_events(&self, events: Vec<Envelope>) -> Result<Vec<OutboxId>, Error>;

    /// Up to `limit` pending entries that are due and unclaimed, oldest first.
    ///
    /// No other call returns them for `hold`, or until they are [retried](Self::increment_retry), so concurrent loops
    /// get disjoint batches. A zero `hold` claims nothing.
    async fn claim_pending_events(&self, limit: usize, hold: Duration) -> Result<Vec<OutboxEntry>, Error>;

    /// Marks pending entries as published, in any order. Returns one result for each of `ids`, in their order.
    async fn mark_many_published(&self, ids: &[OutboxId]) -> Result<Vec<Marked<EntryStatus>>, Error>;

    /// Counts a failed attempt at a pending entry, which stays pending, and ends any claim on it.
    async fn increment_retry(&self, id: OutboxId, error: &str) -> Result<Marked<EntryStatus>, Error>;

    /// Marks a pending entry as failed. On a store it becomes a dead letter of this drain.
    async fn mark_failed(&self, id: OutboxId, error: &str) -> Result<Marked<EntryStatus>, Error>;

    /// Makes a failed entry pending again, with a `retry_count` of 0.
    async fn requeue(&self, id: OutboxId) -> Result<Marked<EntryStatus>, Error>;

    /// [Requeues](Self::requeue) every failed entry, and returns how many.
    async fn requeue_failed(&self) -> Result<u64, Error>;

    /// One entry, unless it is unknown or was cleaned up. It changes nothing.
    async fn get_entry(&self, id: OutboxId) -> Result<Option<OutboxEntry>, Error>;

    /// The counts. It changes nothing.
    async fn get_stats(&self) -> Result<OutboxStats, Error>;

    /// Deletes entries that were published at least `age` ago, and returns how many.
    ///
    /// A store deletes from the oldest end of its log, and stops at an entry that any consumer has yet to read.
    async fn cleanup_published(&self, age: Duration) -> Result<u64, Error>;

    /// Up to `limit` entries of the log above the position `after`, for a loop that keeps a
    /// [checkpoint](super::CheckpointRepository). The provided method fails, for an outbox that has no log.
    ///
    /// It registers nothing, and returns delayed events too. Fewer than `limit` does not mean that there are no more.
    /// It fails once with [`StoreError::HistoryChanged`] if a restore has replaced events since the last read of the
    /// log or of a checkpoint. `after` may then be past unread events.
    async fn read(&self, after: Position, limit: usize) -> Result<Vec<Entry>, Error> {
        let _ = (after, limit);
        Err(Error::Misconfigured("this outbox does not implement `read`; use `get_pending_events`".into()))
    }

    /// [`add_events`](Self::add_events) for one event.
    async fn add_event(&self, event: Envelope) -> Result<OutboxId, Error> {
        take_single("add_events", self.add_events(vec![event]).await?)
    }

    /// [`claim_pending_events`](Self::claim_pending_events) without a claim.
    async fn get_pending_events(&self, limit: usize) -> Result<Vec<OutboxEntry>, Error> {
        self.claim_pending_events(limit, Duration::ZERO).await
    }

    /// [`mark_many_published`](Self::mark_many_published) for one entry.
    async fn mark_published(&self, id: OutboxId) -> Result<Marked<EntryStatus>, Error> {
        take_single("mark_many_published", self.mark_many_published(&[id]).await?)
    }
}

fn take_single<T>(method: &str, mut results: Vec<T>) -> Result<T, Error> {
    let create_error = || StoreError::Misconfigured(format!("`{method}` returned no result for one input")).into();
    results.pop().ok_or_else(create_error)
}

/// An entry's status in one drain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EntryStatus {
    /// It has yet to be published.
    Pending,
    /// It was marked as published.
    Published,
    /// It was marked as failed. It is kept until it is requeued or resolved.
    Failed,
}

/// An owned copy of an entry, with its state in one drain.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OutboxEntry {
    /// The id to mark it by.
    pub id: OutboxId,
    /// Its position in the log; 0 if it is in none.
    pub position: Position,
    /// The event.
    pub event: Envelope,
    /// When it was added.
    pub created_at: OffsetDateTime,
    /// When it was marked as published; `None` in any other status.
    ///
    /// A store keeps no row for most entries, only 48 times for ranges of positions. The value is exact for a drain's
    /// first 48 writes and for an entry that had an error. Otherwise it may be that of a neighbouring entry that was
    /// published later. It is never too early.
    pub published_at: Option<OffsetDateTime>,
    /// Its status.
    pub status: EntryStatus,
    /// How often [`increment_retry`](OutboxRepository::increment_retry) was called since it was added or requeued.
    pub retry_count: u32,
    /// The last error given for it.
    pub last_error: Option<String>,
}

impl OutboxEntry {
    /// A pending entry that has had no attempt and has no position.
    pub fn new(id: OutboxId, event: Envelope, created_at: OffsetDateTime) -> Self {
        let status = EntryStatus::Pending;
        Self { id, position: 0, event, created_at, published_at: None, status, retry_count: 0, last_error: None }
    }
}

impl From<&OutboxEntry> for Entry {
    fn from(entry: &OutboxEntry) -> Self {
        Self { id: entry.id, position: entry.position, stored_at: entry.created_at, event: entry.event.clone() }
    }
}

/// One drain's counts, over the entries that are still kept.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct OutboxStats {
    /// Entries yet to be published, claimed and delayed ones included.
    pub pending: u64,
    /// Entries marked as published.
    pub published: u64,
    /// Entries marked as failed.
    pub failed: u64,
    /// When the oldest pending entry was added.
    pub oldest_pending: Option<OffsetDateTime>,
    /// The mean `retry_count` of the pending entries; 0 if there are none.
    pub mean_retries: f64,
}
