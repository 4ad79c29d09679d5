//! The rules for a driver's own transaction, on a blocking driver for the memory store, with and without defects.

use crate::decorated_store::{Recorder, decorate_store};
use futures_util::FutureExt;
use sendoff_core::*;
use sendoff_memory::MemoryStore;
use sendoff_testkit::conformance::{Blocking, Driver, JoinedRule};
use std::any::Any;

/// Not `MemoryStore` itself, which the suite passes as a store of another type.
type Adapter = Decorated<Recorder>;

#[derive(Clone, Copy, PartialEq)]
enum Defect {
    None,
    StagesInItsOwnTransaction,
    DowncastsWithoutUnwrapping,
    AcceptsAnyStore,
}

struct MemoryDriver {
    store: MemoryStore,
    defect: Defect,
}

struct Connection {
    transaction: Box<dyn Transaction>,
    defect: Defect,
}

impl Connection {
    fn check_store(&self, store: &dyn Store) -> Result<(), StoreError> {
        match self.defect {
            Defect::AcceptsAnyStore => Ok(()),
            Defect::DowncastsWithoutUnwrapping if !(store as &dyn Any).is::<Adapter>() => {
                Err(StoreError::Misconfigured("wrong store".into()))
            }
            _ => store.as_adapter::<Adapter>().map(drop),
        }
    }
}

/// Polls a future of the memory store, which yields at most once.
fn poll_to_completion<F: Future + Unpin>(mut future: F) -> F::Output {
    (&mut future).now_or_never().or_else(|| future.now_or_never()).expect("the second poll completes")
}

impl JoinedBlocking<Adapter> for &mut Connection {
    fn stage(self, store: &dyn Store, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        assert!(tokio::runtime::Handle::try_current().is_err(), "`Blocking` calls it outside the runtime");
        self.check_store(store)?;
        if self.defect == Defect::StagesInItsOwnTransaction {
            return poll_to_completion(Box::pin(idempotency::append_events(store, events)));
        }
        // It may wait for another transaction's idempotency key.
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(self.transaction.stage_idempotent(events))
    }

    fn cancel_events(self, store: &dyn Store, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        self.check_store(store)?;
        poll_to_completion(self.transaction.cancel_events(target))
    }

    fn record_in_inbox(self, store: &dyn Store, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError> {
        self.check_store(store)?;
        poll_to_completion(self.transaction.record_in_inbox(consumer, event_id))
    }
}

#[async_trait]
impl Driver for MemoryDriver {
    type Adapter = Adapter;
    type Transaction = Blocking<Connection>;

    async fn begin(&self) -> Result<Self::Transaction, BoxError> {
        let transaction = self.store.begin(TransactionKind::Application).await?;
        Ok(Blocking(Connection { transaction, defect: self.defect }))
    }

    async fn commit(connection: Self::Transaction) -> Result<(), BoxError> {
        Ok(connection.0.transaction.commit().await?)
    }

    async fn rollback(connection: Self::Transaction) -> Result<(), BoxError> {
        Ok(connection.0.transaction.rollback().await?)
    }

    async fn execute(connection: &mut Self::Transaction, sql: &str) -> Result<(), BoxError> {
        let transaction = &mut connection.0.transaction;
        if sql.starts_with("RELEASE") {
            return Ok(transaction.release_savepoint().await?);
        }
        if sql.starts_with("ROLLBACK") {
            transaction.rollback_savepoint().await?;
        }
        // `ROLLBACK TO` leaves its savepoint open, so both remaining statements end by opening one.
        Ok(transaction.savepoint().await?)
    }
}

fn create_store_and_driver(defect: Defect) -> (Adapter, MemoryDriver) {
    let store = MemoryStore::new();
    (decorate_store(store.clone()), MemoryDriver { store, defect })
}

sendoff_testkit::joined_conformance!(async || create_store_and_driver(Defect::None));

#[test]
fn each_defect_fails_its_rule() {
    for (defect, name) in [
        (Defect::StagesInItsOwnTransaction, "joined_writes_roll_back_with_the_driver"),
        (Defect::DowncastsWithoutUnwrapping, "joined_transaction_accepts_a_decorated_store"),
        (Defect::AcceptsAnyStore, "joined_transaction_rejects_another_adapter"),
    ] {
        let rule = JoinedRule::named(name).expect("the rule is in the suite");
        let result = std::panic::catch_unwind(|| rule.check(async || create_store_and_driver(defect)));
        assert!(result.is_err(), "`{name}` did not detect the defect");
    }
}
