//! Presents a driver's transaction as a [`Transaction`], so that the store's own rules apply to it.

use crate::conformance::store::support::TestStore;
use sendoff_core::*;
use std::sync::Arc;

/// How an application uses a database driver, for [`joined_conformance!`](crate::joined_conformance).
///
/// It connects to the database of the store that the factory returns with it.
#[async_trait]
pub trait Driver: Send + Sync + 'static {
    /// The store's type.
    type Adapter;
    /// The driver's transaction, or a connection that has one open. Wrap a [`JoinedBlocking`] one in [`Blocking`].
    type Transaction: Joined<Self::Adapter> + 'static;

    /// Begins a transaction.
    async fn begin(&self) -> Result<Self::Transaction, BoxError>;

    /// Commits `transaction`.
    async fn commit(transaction: Self::Transaction) -> Result<(), BoxError>;

    /// Rolls `transaction` back.
    async fn rollback(transaction: Self::Transaction) -> Result<(), BoxError>;

    /// Executes `SAVEPOINT name`, `RELEASE SAVEPOINT name` or `ROLLBACK TO SAVEPOINT name`.
    async fn execute(transaction: &mut Self::Transaction, sql: &str) -> Result<(), BoxError>;
}

/// Makes a [`Joined`] of a [`JoinedBlocking`]. Each call runs on a thread that has no async runtime.
pub struct Blocking<T>(pub T);

impl<T: Send> Blocking<T> {
    fn run_on_thread<R: Send>(&mut self, call: impl FnOnce(&mut T) -> R + Send) -> R {
        let transaction = &mut self.0;
        let result = std::thread::scope(|scope| scope.spawn(move || call(transaction)).join());
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

#[async_trait]
impl<Adapter, T: Send> Joined<Adapter> for Blocking<T>
where
    for<'a> &'a mut T: JoinedBlocking<Adapter>,
{
    async fn stage(&mut self, store: &dyn Store, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        self.run_on_thread(|transaction| transaction.stage(store, events))
    }

    async fn cancel_events(&mut self, store: &dyn Store, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        self.run_on_thread(|transaction| transaction.cancel_events(store, target))
    }

    async fn record_in_inbox(
        &mut self,
        store: &dyn Store,
        consumer: &SubscriberId,
        event_id: Uuid,
    ) -> Result<bool, StoreError> {
        self.run_on_thread(|transaction| transaction.record_in_inbox(store, consumer, event_id))
    }
}

/// A store whose `begin` starts a transaction of the driver, and passes `store` to its [`Joined`] methods.
pub(super) struct DriverStore<D> {
    pub(super) driver: Arc<D>,
    pub(super) store: TestStore,
}

impl<D: Driver> StoreDecorator for DriverStore<D> {
    fn get_inner(&self) -> &dyn Store {
        &*self.store
    }

    async fn begin(&self, _: TransactionKind) -> Result<Box<dyn Transaction>, StoreError> {
        let inner = self.driver.begin().await.map_err(StoreError::Rejected)?;
        Ok(Box::new(DriverTransaction::<D> { inner, store: self.store.clone(), savepoint_depth: 0 }))
    }
}

struct DriverTransaction<D: Driver> {
    inner: D::Transaction,
    store: TestStore,
    savepoint_depth: usize,
}

impl<D: Driver> DriverTransaction<D> {
    /// Executes `command` on the innermost savepoint.
    async fn execute_savepoint_command(&mut self, command: &str) -> Result<(), StoreError> {
        let sql = format!("{command} conformance_{}", self.savepoint_depth);
        D::execute(&mut self.inner, &sql).await.map_err(StoreError::Rejected)
    }
}

#[async_trait]
impl<D: Driver> Transaction for DriverTransaction<D> {
    async fn stage(&mut self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
        Ok(self.stage_idempotent(events).await?.into_iter().filter_map(StagedEvent::get_outbox_id).collect())
    }

    async fn stage_idempotent(&mut self, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        self.inner.stage(&*self.store, events).await
    }

    async fn cancel_events(&mut self, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        self.inner.cancel_events(&*self.store, target).await
    }

    async fn record_in_inbox(&mut self, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError> {
        self.inner.record_in_inbox(&*self.store, consumer, event_id).await
    }

    async fn commit_checkpoint(&mut self, _: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        Err(StoreError::Misconfigured("a driver's transaction cannot commit a checkpoint".into()))
    }

    async fn update_consumer(&mut self, _: &SubscriberId, _: &ConsumerUpdate) -> Result<bool, StoreError> {
        Err(StoreError::Misconfigured("a driver's transaction cannot update a consumer".into()))
    }

    async fn clear_inbox(&mut self, _: &SubscriberId) -> Result<u64, StoreError> {
        Err(StoreError::Misconfigured("a driver's transaction cannot clear an inbox".into()))
    }

    async fn savepoint(&mut self) -> Result<(), StoreError> {
        self.savepoint_depth += 1;
        self.execute_savepoint_command("SAVEPOINT").await
    }

    async fn release_savepoint(&mut self) -> Result<(), StoreError> {
        self.execute_savepoint_command("RELEASE SAVEPOINT").await?;
        self.savepoint_depth -= 1;
        Ok(())
    }

    async fn rollback_savepoint(&mut self) -> Result<(), StoreError> {
        self.execute_savepoint_command("ROLLBACK TO SAVEPOINT").await?;
        self.release_savepoint().await
    }

    async fn commit(self: Box<Self>) -> Result<(), StoreError> {
        D::commit(self.inner).await.map_err(StoreError::Rejected)
    }

    async fn rollback(self: Box<Self>) -> Result<(), StoreError> {
        D::rollback(self.inner).await.map_err(StoreError::Rejected)
    }
}
