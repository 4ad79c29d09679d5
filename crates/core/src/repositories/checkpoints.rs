use crate::{Consumer, Entry, Error, LastEvent, OffsetDateTime, Position, SubscriberId, TypeFilter, lag::Lag};
use async_trait::async_trait;
use std::time::Duration;

/// The progress of every consumer. Any may be read; a hand-written loop writes its own.
///
/// Every method is safe to call from many tasks and processes at once. Only a reset moves a position back.
#[async_trait]
pub trait CheckpointRepository: Send + Sync {
    /// One consumer's checkpoint in the log. After a restore, a loop must read it before it can save again.
    async fn get_checkpoint(&self, subscriber: &str) -> Result<Option<Checkpoint>, Error>;

    /// Every consumer's checkpoint in the log, sorted by id.
    async fn get_all_checkpoints(&self) -> Result<Vec<Checkpoint>, Error>;

    /// Stores that a loop has finished the log up to and including `position`. A `last_event` that differs from the
    /// stored one replaces it and adds one to `events_processed`.
    ///
    /// The first save registers the loop, which then holds retention back. It fails with
    /// [`HistoryChanged`](crate::StoreError::HistoryChanged) if a restore has replaced events that were read since the
    /// loop last called [`get_checkpoint`](Self::get_checkpoint) or [`get_position`](Self::get_position).
    async fn save_checkpoint(
        &self,
        subscriber: &str,
        position: Position,
        last_event: Option<LastEvent>,
    ) -> Result<Saved, Error>;

    /// The position that a loop has saved in an external source.
    async fn get_source_position(&self, subscriber: &str) -> Result<Option<u64>, Error>;

    /// Stores a loop's position in an external source, such as a broker's offset. It is independent of the log: it is
    /// never [`Saved::Ahead`], registers no consumer and does not hold retention back.
    async fn save_source_position(&self, subscriber: &str, position: u64) -> Result<Saved, Error>;

    /// Moves a consumer to the beginning of the log with nothing counted, and deletes its source position. False if it
    /// had neither.
    ///
    /// A hand-written loop keeps its open dead letters. A worker's subscriber loses those of the events that it will
    /// read again.
    async fn reset_checkpoint(&self, subscriber: &str) -> Result<bool, Error>;

    /// How far a consumer is behind: in its own types, or in those of them that are also among `types`.
    ///
    /// Events that wait for a retry or behind their key count. Dead letters do not, and a delayed event counts from
    /// its `deliver_at`.
    async fn get_lag_metrics(&self, subscriber: &str, types: Option<&TypeFilter>) -> Result<Option<Lag>, Error>;

    /// The consumers that have stored no progress for `age`, although an event has waited for them that long or
    /// their lag is [unknown](Lag::oldest_unknown).
    async fn get_stale_subscribers(&self, age: Duration) -> Result<Vec<Checkpoint>, Error> {
        let now = OffsetDateTime::now_utc();
        let mut stale = Vec::new();
        for checkpoint in self.get_all_checkpoints().await? {
            let lag = self.get_lag_metrics(&checkpoint.subscriber, None).await?;
            if checkpoint.is_older_than(age, now) && lag.is_some_and(|lag| lag.oldest >= Some(age)) {
                stale.push(checkpoint);
            }
        }
        Ok(stale)
    }

    /// One consumer's position in the log.
    async fn get_position(&self, subscriber: &str) -> Result<Option<Position>, Error> {
        Ok(self.get_checkpoint(subscriber).await?.map(|checkpoint| checkpoint.position))
    }

    /// [Saves](Self::save_checkpoint) that a loop has handled `entry` and finished everything before it. A repeat is
    /// not counted twice.
    async fn update_checkpoint(&self, subscriber: &str, entry: &Entry) -> Result<Saved, Error> {
        if entry.position == 0 {
            let message = "`entry.position` is 0, so the entry is not from the log; use `save_source_position`";
            return Err(Error::Misconfigured(message.into()));
        }
        self.save_checkpoint(subscriber, entry.position, Some(entry.into())).await
    }

    /// [Saves](Self::save_checkpoint) that a loop has finished the log up to and including `position`.
    async fn save_position(&self, subscriber: &str, position: Position) -> Result<Saved, Error> {
        self.save_checkpoint(subscriber, position, None).await
    }
}

/// One consumer's progress in the log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Checkpoint {
    /// Whose it is.
    pub subscriber: SubscriberId,
    /// Everything up to and including this position is finished, or has a row of its own.
    pub position: Position,
    /// The event handled last.
    pub last_event: Option<LastEvent>,
    /// How many events were handled.
    pub events_processed: u64,
    /// When progress was last stored.
    pub updated_at: OffsetDateTime,
}

impl Checkpoint {
    pub(super) fn is_older_than(&self, age: Duration, now: OffsetDateTime) -> bool {
        crate::lag::measure_age(now, self.updated_at) >= age
    }
}

impl From<&Consumer> for Checkpoint {
    fn from(consumer: &Consumer) -> Self {
        let lanes = consumer.lanes.iter();
        Self {
            subscriber: consumer.id.clone(),
            position: consumer.position(),
            last_event: lanes.clone().filter_map(|lane| lane.last_event.clone()).max_by_key(|event| event.position),
            events_processed: lanes.clone().map(|lane| lane.processed).sum(),
            updated_at: lanes.map(|lane| lane.updated_at).max().unwrap_or(OffsetDateTime::UNIX_EPOCH),
        }
    }
}

/// The result of a request to move a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Saved {
    /// It is stored.
    Done,
    /// The stored position, which this is, is higher. It stays.
    Behind(Position),
    /// The head of the log, which this is, is lower. Saving would skip events that are yet to be published.
    Ahead(Position),
}
