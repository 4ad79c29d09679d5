use crate::{
    CancelTarget, Cancellation, CheckpointCommit, CommitOutcome, ConsumerUpdate, Envelope, OutboxId, StagedEvent,
    Store, StoreError, SubscriberId,
};
use async_trait::async_trait;
use std::{
    any::Any,
    pin::pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker},
};
use uuid::Uuid;

/// A transaction that the store began and will commit. Dropping it rolls it back.
///
/// An adapter's own type also lends its connection, which callers reach by downcasting.
#[async_trait]
pub trait Transaction: Any + Send {
    /// Appends `events` to the outbox, in order, and returns their ids. No one sees them before the commit.
    ///
    /// None of them has an idempotency key.
    async fn stage(&mut self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError>;

    /// [`stage`](Self::stage), which also records each idempotency key, and leaves out an event whose key is recorded.
    ///
    /// If an open transaction has recorded the key, it waits for that one to end. A key is never recorded without its
    /// event, and is not stored as a part of it. The provided method fails.
    async fn stage_idempotent(&mut self, _events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        Err(StoreError::from_missing_method("stage_idempotent"))
    }

    /// Cancels the events of `target` whose `deliver_at` is ahead: those in the log, in this transaction and in rows.
    ///
    /// Each becomes a [`Tombstone::Cancelled`](crate::Tombstone::Cancelled), and its `Delayed` rows are deleted. A
    /// `Delayed` row that is upserted for it later has the tombstone. It reads the clock only once
    /// [`list_uncancelled`](crate::DeliveryStore::list_uncancelled) cannot return the event. The provided method fails.
    async fn cancel_events(&mut self, _target: &CancelTarget) -> Result<Cancellation, StoreError> {
        Err(StoreError::from_missing_method("cancel_events"))
    }

    /// Notes that `consumer` has processed the event. False if that was noted before.
    ///
    /// Of two transactions that race to note the same pair, at most one both gets true and commits.
    async fn record_in_inbox(&mut self, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError>;

    /// [`ConsumerStore::commit_checkpoint`](crate::ConsumerStore::commit_checkpoint), as a part of this transaction.
    ///
    /// It is the last call before the commit. It also refuses a [paused](CommitOutcome::Paused) consumer. If it says
    /// `Committed`, the commit succeeds only if no one took the lanes or updated the consumer in between. A caller that
    /// freezes here must not keep a successor from the lanes, where the store can help it.
    ///
    /// The transaction may read a snapshot, so the caller takes the anchor and each `min_version` before it begins.
    /// Other checkpoint commits of the lanes since then must not make it fail. Of a [`LaneCommit`](crate::LaneCommit),
    /// only `finished` is certain to survive a crash during the commit.
    async fn commit_checkpoint(&mut self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError>;

    /// [`ConsumerStore::update_consumer`](crate::ConsumerStore::update_consumer), as a part of this transaction.
    ///
    /// If it returns true, no other transaction stores a checkpoint of the consumer until this one ends: one that has
    /// passed the fence has committed or will fail, and a later one waits or is refused.
    ///
    /// Make it the first call. The rest of the transaction must see the effects of the commits that it waited for, so
    /// on PostgreSQL it selects read committed, which fails after a query at another isolation level.
    async fn update_consumer(&mut self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError>;

    /// Deletes every inbox record of `consumer`, and returns how many.
    async fn clear_inbox(&mut self, consumer: &SubscriberId) -> Result<u64, StoreError>;

    /// Opens a savepoint. They nest.
    async fn savepoint(&mut self) -> Result<(), StoreError>;

    /// Closes the innermost savepoint and keeps its work.
    async fn release_savepoint(&mut self) -> Result<(), StoreError>;

    /// Closes the innermost savepoint and undoes its work, which also recovers from a failed statement in it.
    async fn rollback_savepoint(&mut self) -> Result<(), StoreError>;

    /// Commits, open savepoints included. `Ok` means durable: if the database rolled back instead, it is an error.
    async fn commit(self: Box<Self>) -> Result<(), StoreError>;

    /// Rolls back. An error means that the connection was lost.
    async fn rollback(self: Box<Self>) -> Result<(), StoreError>;

    /// Makes this the only *shared commit* of `consumer` in any process: a transaction with the effects of several
    /// events, which takes row locks in no particular order. False if another has kept that role for about a second.
    ///
    /// It is the first call. From then on, a wait for a row lock must fail before the database would look for a deadlock.
    /// A store that runs one transaction at a time needs no override.
    async fn lock_shared_commit(&mut self, consumer: &SubscriberId) -> Result<bool, StoreError> {
        match self.get_inner() {
            Some(inner) => inner.lock_shared_commit(consumer).await,
            None => Ok(true),
        }
    }

    /// Where [`commit`](Self::commit) will put the lanes' versions, if `commit_checkpoint` could not return them. If it
    /// succeeds and puts none, the caller reloads its checkpoint.
    fn get_deferred_versions(&mut self) -> Option<Arc<OnceLock<Vec<u64>>>> {
        self.get_inner()?.get_deferred_versions()
    }

    /// The transaction that this one wraps. Callers find the adapter's connection through it.
    fn get_inner(&mut self) -> Option<&mut dyn Transaction> {
        None
    }
}

/// A driver's own transaction, which sendoff writes in and never commits.
///
/// `Adapter` is the store's type. It lets an adapter crate implement this trait for a type of its driver. A `store`
/// of another type is [`StoreError::Misconfigured`].
#[async_trait]
pub trait Joined<Adapter>: Send {
    /// As [`Transaction::stage_idempotent`].
    async fn stage(&mut self, store: &dyn Store, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError>;

    /// As [`Transaction::cancel_events`].
    async fn cancel_events(&mut self, _store: &dyn Store, _target: &CancelTarget) -> Result<Cancellation, StoreError> {
        Err(StoreError::from_missing_method("cancel_events"))
    }

    /// As [`Transaction::record_in_inbox`].
    async fn record_in_inbox(
        &mut self,
        store: &dyn Store,
        consumer: &SubscriberId,
        event_id: Uuid,
    ) -> Result<bool, StoreError>;
}

/// [`Joined`] for a blocking driver. It needs no async runtime.
///
/// It is implemented for a reference, since one driver writes through `&` and another through `&mut`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a transaction of a blocking driver",
    label = "expected `&transaction` for rusqlite, or `&mut *connection` for Diesel",
    note = "pass a rusqlite `Transaction`, `Savepoint` or `Connection`, with sendoff's feature `sqlite`",
    note = "or pass Diesel's own connection, not its pool's, with the feature `diesel-postgres` or `diesel-sqlite`",
    note = "for a `UnitOfWork` or an async driver's transaction, call the method without `_blocking`"
)]
pub trait JoinedBlocking<Adapter>: Sized {
    /// As [`Transaction::stage_idempotent`].
    fn stage(self, store: &dyn Store, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError>;

    /// As [`Transaction::cancel_events`].
    fn cancel_events(self, _store: &dyn Store, _target: &CancelTarget) -> Result<Cancellation, StoreError> {
        Err(StoreError::from_missing_method("cancel_events"))
    }

    /// As [`Transaction::record_in_inbox`].
    fn record_in_inbox(self, store: &dyn Store, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError>;
}

/// Runs a future that never waits, so that a blocking driver can share its logic with async ones.
///
/// # Panics
///
/// If the future waits.
pub fn run_blocking<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("the future of a blocking driver waited"),
    }
}

impl dyn Store {
    /// The adapter `T` that this store is or wraps, for implementing [`Joined`].
    pub fn as_adapter<T: Store>(&self) -> Result<&T, StoreError> {
        match (self as &dyn Any).downcast_ref() {
            Some(adapter) => Ok(adapter),
            None => self.get_inner().ok_or_else(create_adapter_error::<T>)?.as_adapter(),
        }
    }
}

impl dyn Transaction {
    /// The adapter's own transaction `T` that this one is or wraps, which lends its connection.
    pub fn as_adapter<T: Transaction>(&mut self) -> Result<&mut T, StoreError> {
        if (self as &dyn Any).is::<T>() {
            return (self as &mut dyn Any).downcast_mut().ok_or_else(create_adapter_error::<T>);
        }
        self.get_inner().ok_or_else(create_adapter_error::<T>)?.as_adapter()
    }
}

fn create_adapter_error<T>() -> StoreError {
    let expected = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
    StoreError::Misconfigured(format!("this call needs a {expected}, but the store is on another kind of database"))
}
