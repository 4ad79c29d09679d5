use crate::{
    clock, consumer_store,
    error::classify_error,
    inbox,
    joined::{stage_atomically, write_atomically},
    sql::{ConnectionExt, run_in_savepoint},
    tombstones,
    writer::{OpenTransaction, SqlOrigin},
};
use async_trait::async_trait;
use rusqlite::Connection;
use sendoff_core::{
    CancelTarget, Cancellation, CheckpointCommit, CommitOutcome, ConsumerUpdate, Envelope, OutboxId, StagedEvent,
    StoreError, SubscriberId, Transaction,
};
use std::fmt;
use uuid::Uuid;

/// A transaction that a [`SqliteStore`](crate::SqliteStore) began. It holds the file's only write lock, so keep it
/// short, and never await another write to the store while it is open.
///
/// Unless it is [grouped](sendoff_core::TransactionKind::Grouped), it shares its SQLite transaction with no other caller:
/// it reads only committed data and its own writes, and no other writer can roll it back.
pub struct SqliteTransaction {
    pub(crate) transaction: OpenTransaction,
}

impl SqliteTransaction {
    /// Calls `f` with the connection, off the async threads, inside this transaction.
    ///
    /// An error of `f` is the source of a [`StoreError::Rejected`], unless it says that the database is busy,
    /// unavailable or corrupt. A panic in `f` resumes in the caller. Neither undoes the statements before it. `BEGIN`,
    /// `COMMIT` and `ROLLBACK` are refused as not authorized; savepoints work. Once a statement has made SQLite roll
    /// back, nothing more is written, and every later call and the commit give [`StoreError::RolledBack`].
    ///
    /// ```
    /// use sendoff_core::{Envelope, Store, TransactionKind};
    /// use sendoff_sqlite::{SqliteStore, SqliteTransaction};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), sendoff_core::BoxError> {
    /// # let directory = tempfile::tempdir()?;
    /// # let store = SqliteStore::open(directory.path().join("shop.db")).await?;
    /// # store.migrate().await?;
    /// let mut transaction = store.begin(TransactionKind::Application).await?;
    /// let sqlite = transaction.as_adapter::<SqliteTransaction>()?;
    /// sqlite.call(|db| db.execute_batch("CREATE TABLE orders (id); INSERT INTO orders VALUES (7)")).await?;
    /// transaction.stage(&[Envelope::new("order.created", &7)?]).await?;
    /// transaction.commit().await?;
    /// # Ok(()) }
    /// ```
    pub async fn call<T: Send + 'static>(
        &mut self,
        f: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.transaction.run(SqlOrigin::Application, |connection, _| Ok(f(connection).map_err(classify_error)?)).await
    }

    async fn execute(&mut self, statements: &'static [&str]) -> Result<(), StoreError> {
        let work = |connection: &Connection| {
            statements.iter().try_for_each(|sql| connection.execute_cached(sql, []).map(drop))
        };
        self.transaction.run(SqlOrigin::Store, move |connection, _| Ok(work(connection)?)).await
    }
}

#[async_trait]
impl Transaction for SqliteTransaction {
    async fn stage(&mut self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
        Ok(self.stage_idempotent(events).await?.into_iter().filter_map(StagedEvent::get_outbox_id).collect())
    }

    async fn stage_idempotent(&mut self, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        let events = events.to_vec();
        let staged = self.transaction.run(SqlOrigin::Store, move |connection, pending| {
            pending.has_staged_events |= !events.is_empty();
            stage_atomically(connection, &events)
        });
        staged.await
    }

    async fn cancel_events(&mut self, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        let target = target.clone();
        let cancellation = self.transaction.run(SqlOrigin::Store, move |connection, _| {
            write_atomically(connection, async |driver| {
                tombstones::cancel_events(driver, &clock::get_current(), &target).await
            })
        });
        cancellation.await
    }

    async fn record_in_inbox(&mut self, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError> {
        let consumer = consumer.clone();
        let is_first = self.transaction.run(SqlOrigin::Store, move |connection, _| {
            write_atomically(connection, async |driver| {
                inbox::insert_record(driver, &clock::get_current(), &consumer, event_id).await
            })
        });
        is_first.await
    }

    async fn commit_checkpoint(&mut self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        let commit = commit.clone();
        let outcome = self.transaction.run(SqlOrigin::Store, move |connection, pending| {
            if consumer_store::is_paused(connection, &commit.subscriber)? {
                return Ok(CommitOutcome::Paused);
            }
            run_in_savepoint(connection, || consumer_store::commit_checkpoint(connection, pending, &commit))
        });
        outcome.await
    }

    async fn update_consumer(&mut self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError> {
        let (id, update) = (id.clone(), update.clone());
        let is_updated = self.transaction.run(SqlOrigin::Store, move |connection, pending| {
            run_in_savepoint(connection, || consumer_store::update_and_notify(connection, pending, &id, update))
        });
        is_updated.await
    }

    async fn clear_inbox(&mut self, consumer: &SubscriberId) -> Result<u64, StoreError> {
        let consumer = consumer.clone();
        self.transaction.run(SqlOrigin::Store, move |connection, _| inbox::delete_records(connection, &consumer)).await
    }

    async fn savepoint(&mut self) -> Result<(), StoreError> {
        self.execute(&["SAVEPOINT sendoff_nested"]).await
    }

    async fn release_savepoint(&mut self) -> Result<(), StoreError> {
        self.execute(&["RELEASE sendoff_nested"]).await
    }

    async fn rollback_savepoint(&mut self) -> Result<(), StoreError> {
        self.execute(&["ROLLBACK TO sendoff_nested", "RELEASE sendoff_nested"]).await
    }

    async fn commit(self: Box<Self>) -> Result<(), StoreError> {
        self.transaction.commit().await
    }

    async fn rollback(self: Box<Self>) -> Result<(), StoreError> {
        self.transaction.rollback().await
    }
}

impl fmt::Debug for SqliteTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteTransaction").finish_non_exhaustive()
    }
}
