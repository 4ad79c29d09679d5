use crate::{
    ConsumerStore, DeliveryStore, Envelope, EventLog, LeaseStore, OutboxId, Position, SettingStore, StoreError,
    SubscriberId, TrailStore, Transaction, WorkerId, repositories::LoopState,
};
use async_trait::async_trait;
use std::{any::Any, error::Error, sync::Arc, time::Duration};
use time::OffsetDateTime;
use tokio::sync::{Semaphore, broadcast};
use uuid::Uuid;

/// One database that supplies every storage port, so that they can share a commit.
///
/// Each method of each port is one atomic operation, safe to call from many tasks and processes at once. Dropping
/// its future leaves it done or not done, and no transaction open. Times come from the store's own clock. A method
/// that only reads never waits for an open [`Transaction`].
#[async_trait]
pub trait Store: EventLog + ConsumerStore + DeliveryStore + LeaseStore + SettingStore + TrailStore + Any {
    /// Creates or upgrades the tables. Safe to repeat and to race.
    ///
    /// It restores what the store needs in tables that were emptied, or fails if that could skip or repeat events.
    async fn migrate(&self) -> Result<(), StoreError>;

    /// Succeeds if the store answers, takes writes, and has the schema that this code needs.
    async fn check_health(&self) -> Result<(), StoreError>;

    /// Starts a transaction. It needs none of sendoff's tables until a method that uses them is called.
    async fn begin(&self, kind: TransactionKind) -> Result<Box<dyn Transaction>, StoreError>;

    /// Appends `events` to the outbox in a transaction of their own, and returns their ids once they are durable.
    async fn append_events(&self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
        let mut transaction = self.begin(TransactionKind::Application).await?;
        let ids = transaction.stage(events).await?;
        transaction.commit().await?;
        Ok(ids)
    }

    /// The store's clock.
    async fn get_time(&self) -> Result<OffsetDateTime, StoreError>;

    /// [`get_time`](Self::get_time) to within one round trip, for an adapter that can then save that round trip.
    async fn estimate_time(&self) -> Result<OffsetDateTime, StoreError> {
        self.get_time().await
    }

    /// Those of `event_ids` that a committed [`Transaction::record_in_inbox`] named for `consumer`, in any order.
    async fn find_inbox_records(&self, consumer: &SubscriberId, event_ids: &[Uuid]) -> Result<Vec<Uuid>, StoreError>;

    /// Deletes up to `limit` records that are at least `age` old, and returns how many.
    async fn delete_expired(&self, records: Expirable, age: Duration, limit: usize) -> Result<u64, StoreError>;

    /// Makes a [`Tombstone::Erased`](crate::Tombstone::Erased) of the entries `outbox_ids`, in the log and in every
    /// delivery row. It also clears the error of those rows, and of the trail records of `event_ids`.
    ///
    /// It is safe to repeat, and need not be atomic. The provided method fails.
    async fn erase_events(&self, _outbox_ids: &[OutboxId], _event_ids: &[Uuid]) -> Result<(), StoreError> {
        Err(StoreError::from_missing_method("erase_events"))
    }

    /// A field of the adapter, in which the [repositories](crate::repositories) keep their state.
    fn get_loop_state(&self) -> &LoopState;

    /// Says when there may be work. Notifications may be lost or repeated: readers poll as well.
    ///
    /// The provided method sends none. If you override it, every change made through this value must send one.
    fn subscribe_notifications(&self) -> broadcast::Receiver<Notification> {
        broadcast::channel(1).1
    }

    /// Whether [`notify_workers`](Self::notify_workers) in any process reaches this value's receivers. If not, a worker
    /// polls for what that call announces.
    fn has_remote_notifications(&self) -> bool {
        self.get_inner().is_some_and(Store::has_remote_notifications)
    }

    /// Sends [`Notification::Control`] to every process, in a store that can. The provided method sends none.
    async fn notify_workers(&self) -> Result<(), StoreError> {
        match self.get_inner() {
            Some(inner) => inner.notify_workers().await,
            None => Ok(()),
        }
    }

    /// The conflict that `error` itself, not its source, reports. It may be the driver's error for a handler's statement.
    fn classify_conflict(&self, error: &(dyn Error + 'static)) -> Option<Conflict> {
        self.get_inner()?.classify_conflict(error)
    }

    /// A worker holds one of these permits for each [`TransactionKind::Delivery`] transaction. They keep handlers from
    /// exhausting a connection pool that the application shares.
    fn get_delivery_permits(&self) -> Option<&Arc<Semaphore>> {
        self.get_inner()?.get_delivery_permits()
    }

    /// The store that this one wraps. A driver's transaction finds its adapter through it.
    fn get_inner(&self) -> Option<&dyn Store> {
        None
    }

    /// Finishes background work, such as notifying other processes of the last commit, and closes what the store opened.
    async fn close(&self) {}
}

/// Why a transaction is begun.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TransactionKind {
    /// For the application's own work, at the database's default isolation.
    Application,
    /// As `Application`, for a caller that can repeat its work, and reveals nothing that it has read until
    /// [`Transaction::commit`] or [`Transaction::rollback`] has returned.
    ///
    /// A store may therefore run it after others whose commit it will share, and let it read their writes. Both calls
    /// then return only once those writes are durable, or fail with [`StoreError::GroupAborted`].
    Grouped,
    /// For a transactional handler of this worker, at the same isolation. It will call
    /// [`Transaction::commit_checkpoint`]. Where the store can, it ends the transaction when another worker takes over
    /// this one's lanes.
    Delivery(WorkerId),
}

/// A failure that concurrent transactions caused, so that the same work can succeed when it is repeated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Conflict {
    /// The database ended the transaction to break a deadlock.
    Deadlock,
    /// A lock was not granted in time.
    LockTimeout,
    /// Another transaction changed what this one had read.
    Serialization,
    /// No connection of a pool became free in time.
    PoolTimeout,
}

impl Conflict {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::Deadlock, Self::LockTimeout, Self::Serialization, Self::PoolTimeout];

    /// Its name in logs and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Deadlock => "deadlock",
            Self::LockTimeout => "lock_timeout",
            Self::Serialization => "serialization",
            Self::PoolTimeout => "pool_timeout",
        }
    }
}

/// A reason to query the store now instead of at the next poll.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notification {
    /// The log can be read up to this position.
    Head(Position),
    /// Events were committed, and may have no positions yet. Others may commit just afterwards with no notification.
    Committed,
    /// Events were staged in a transaction whose commit the store will not see.
    Staged,
    /// A worker joined or left, lanes were released, or an operator changed a subscriber or a dead letter.
    Control,
}

/// The records that are deleted by age alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expirable {
    /// Rows of the [`DeliveryStore`] that have a `resolved_at` and no `due_at`, by `resolved_at`.
    Resolved,
    /// Inbox records, by when they were made.
    Inbox,
    /// Idempotency keys, by when they were recorded.
    IdempotencyKeys,
    /// Records of the [`TrailStore`], by when they were stored.
    Trail,
}
