//! A transaction that the store begins and commits.

use crate::{
    PostgresStore,
    checkpoint_commit::{Committer, has_released_lanes, has_two_statements},
    database::Database,
    error::{convert_commit_error, convert_connect_error, convert_statement_error},
    insert_statement::count_statement_events,
    notifier::Notifier,
    staging::Statements,
    values::Columns,
};
use async_trait::async_trait;
use sendoff_core::{
    CancelTarget, Cancellation, CheckpointCommit, CommitOutcome, ConsumerUpdate, Envelope, Notification, OutboxId,
    StagedEvent, StoreError, SubscriberId, Transaction, TransactionKind,
};
use sqlx::{AssertSqlSafe, Executor, PgConnection, Postgres, SqlSafeStr};
use std::{
    fmt,
    sync::{Arc, OnceLock},
};
use uuid::Uuid;

/// What [`PostgresStore`] begins. It lends its connection for the application's own SQL.
///
/// ```no_run
/// use sendoff_core::{Envelope, TransactionKind, Store};
/// use sendoff_postgres::PostgresTransaction;
///
/// # async fn example(store: &dyn Store) -> Result<(), Box<dyn std::error::Error>> {
/// let mut transaction = store.begin(TransactionKind::Application).await?;
/// let connection = transaction.as_adapter::<PostgresTransaction>()?.connection();
/// sqlx::query("insert into orders (id) values (7)").execute(connection).await?;
/// transaction.stage(&[Envelope::new("order.created", &7)?]).await?;
/// transaction.commit().await?;
/// # Ok(())
/// # }
/// ```
pub struct PostgresTransaction {
    inner: sqlx::Transaction<'static, Postgres>,
    database: Arc<Database>,
    notifier: Arc<Notifier>,
    kind: TransactionKind,
    /// The application may have queued deferred constraints and triggers.
    has_lent_connection: bool,
    pending_progress: Option<PendingProgress>,
    /// True if the last statement was the store's own, and succeeded.
    known_not_aborted: bool,
    /// How many savepoints were open when a write of several statements was interrupted.
    partial_write_depth: Option<usize>,
    savepoint_depth: usize,
    /// `None` until events are staged. False if the commit rate was too high to wake the readers for this commit.
    wakes_readers: Option<bool>,
    /// Events were staged without a notification or in a large batch, so the notifier must follow the commit.
    needs_notifier: bool,
    has_control_change: bool,
}

/// A checkpoint commit that was stored in `pending_progress`, because the transaction reads a snapshot.
struct PendingProgress {
    id: Uuid,
    commit: CheckpointCommit,
    versions: Arc<OnceLock<Vec<u64>>>,
}

/// A successor finds a worker's transactions by this lock.
fn build_worker_lock_sql(kind: TransactionKind) -> String {
    match kind {
        TransactionKind::Application | TransactionKind::Grouped => String::new(),
        TransactionKind::Delivery(worker) => {
            format!("select pg_advisory_xact_lock_shared(uuid_hash_extended('{worker}', 0));")
        }
    }
}

impl PostgresTransaction {
    /// The connection, inside the transaction. Leave the commit to [`Transaction::commit`].
    pub fn connection(&mut self) -> &mut PgConnection {
        self.has_lent_connection = true;
        self.start_statement()
    }

    fn start_statement(&mut self) -> &mut PgConnection {
        self.known_not_aborted = false;
        &mut self.inner
    }

    fn get_statements(&mut self) -> Statements<'_> {
        Statements::new(&self.database, &mut *self.inner)
    }

    pub(crate) async fn begin(store: &PostgresStore, kind: TransactionKind) -> Result<Self, StoreError> {
        let pool = store.pool();
        let begin = match kind {
            TransactionKind::Application | TransactionKind::Grouped => "begin".into_sql_str(),
            TransactionKind::Delivery(_) => {
                AssertSqlSafe(format!("begin; {}", build_worker_lock_sql(kind))).into_sql_str()
            }
        };
        let inner = pool.begin_with(begin).await.map_err(|error| match error {
            // Below `max_connections`, the pool was waiting for the server and not for a connection in use.
            sqlx::Error::PoolTimedOut if pool.size() >= pool.options().get_max_connections() => {
                convert_statement_error(error)
            }
            error => convert_connect_error(error, &pool.connect_options()),
        })?;
        Ok(Self {
            inner,
            database: store.database.clone(),
            notifier: store.notifier.clone(),
            kind,
            has_lent_connection: false,
            pending_progress: None,
            known_not_aborted: true,
            partial_write_depth: None,
            savepoint_depth: 0,
            wakes_readers: None,
            needs_notifier: false,
            has_control_change: false,
        })
    }

    async fn execute(&mut self, sql: String) -> Result<(), StoreError> {
        self.start_statement().execute(AssertSqlSafe(sql)).await.map_err(convert_statement_error)?;
        self.known_not_aborted = true;
        Ok(())
    }

    /// Until [`finish_write`](Self::finish_write), a commit must not store a part of the write.
    fn start_write(&mut self, has_several_statements: bool) -> Option<usize> {
        let previous_depth = self.partial_write_depth;
        if has_several_statements {
            self.partial_write_depth.get_or_insert(self.savepoint_depth);
        }
        self.known_not_aborted = false;
        previous_depth
    }

    fn finish_write(&mut self, previous_depth: Option<usize>) {
        self.partial_write_depth = previous_depth;
        self.known_not_aborted = true;
    }

    /// Runs in the transaction that was chained to the commit. It need not be durable: the lane's next owner would find
    /// the pending progress, and this one the lower version.
    async fn merge_pending_progress(&mut self, pending: &PendingProgress) -> Result<CommitOutcome, StoreError> {
        self.execute("set transaction isolation level read committed; set local synchronous_commit = off".into())
            .await?;
        let committer = Committer::PendingProgress(pending.id);
        let outcome = self.database.write_checkpoint(&mut self.inner, &pending.commit, committer).await?;
        self.execute("commit and chain".into()).await?;
        Ok(outcome)
    }

    fn get_savepoint_name(&self) -> Result<String, StoreError> {
        match self.savepoint_depth {
            0 => Err(StoreError::Misconfigured("no savepoint is open".to_owned())),
            depth => Ok(format!("sendoff_{depth}")),
        }
    }
}

#[async_trait]
impl Transaction for PostgresTransaction {
    async fn stage(&mut self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
        Ok(self.stage_idempotent(events).await?.into_iter().filter_map(StagedEvent::get_outbox_id).collect())
    }

    async fn stage_idempotent(&mut self, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let previous_depth = self.start_write(count_statement_events(events) < events.len());
        let wakes_readers = *self.wakes_readers.get_or_insert_with(|| self.notifier.admit_notification());
        let notification_payload = wakes_readers.then(|| self.database.sender_id.to_string());
        let staged = self.get_statements().stage_events(events, notification_payload.as_deref()).await?;
        // A rollback to a savepoint discards a notification only together with the events that it was sent for.
        self.needs_notifier |= staged.needs_notifier();
        self.finish_write(previous_depth);
        Ok(staged.events)
    }

    async fn cancel_events(&mut self, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        self.known_not_aborted = false;
        let cancellation = self.get_statements().cancel_events(target).await?;
        self.known_not_aborted = true;
        Ok(cancellation)
    }

    async fn record_in_inbox(&mut self, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError> {
        self.known_not_aborted = false;
        let is_first = self.get_statements().record_in_inbox(consumer, event_id).await?;
        self.known_not_aborted = true;
        Ok(is_first)
    }

    async fn commit_checkpoint(&mut self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        if self.has_lent_connection {
            // Deferred triggers take row locks, which must come before the lanes' locks as the handler's others do.
            self.start_statement().execute("set constraints all immediate").await.map_err(convert_commit_error)?;
        }
        let (id, previous_depth) = (Uuid::new_v4(), self.start_write(has_two_statements(commit)));
        let outcome = self.database.write_checkpoint(&mut self.inner, commit, Committer::Handler(id)).await?;
        self.finish_write(previous_depth);
        if matches!(&outcome, CommitOutcome::Committed { versions } if versions.len() < commit.lanes.len()) {
            let commit = CheckpointCommit {
                types: None,
                lanes: commit.lanes.clone(),
                writes: Vec::new(),
                subscriber: commit.subscriber.clone(),
                ..*commit
            };
            self.pending_progress = Some(PendingProgress { id, commit, versions: Arc::default() });
        }
        self.has_control_change |= has_released_lanes(commit, &outcome);
        Ok(outcome)
    }

    async fn update_consumer(&mut self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError> {
        self.execute("set transaction isolation level read committed".into()).await?;
        let previous_depth = self.start_write(false);
        let write = self.database.write_consumer_update(&mut self.inner, id, update);
        let is_updated = write.await.map_err(convert_statement_error)?;
        self.finish_write(previous_depth);
        self.has_control_change |= is_updated;
        Ok(is_updated)
    }

    async fn clear_inbox(&mut self, consumer: &SubscriberId) -> Result<u64, StoreError> {
        let query = self.database.build_query("delete from sendoff.inbox where consumer = $1").bind(consumer.as_str());
        let result = self.start_statement().execute(query).await.map_err(convert_statement_error)?;
        self.known_not_aborted = true;
        Ok(result.rows_affected())
    }

    async fn lock_shared_commit(&mut self, consumer: &SubscriberId) -> Result<bool, StoreError> {
        let sql = "select sendoff.lock_shared_commit($1), current_setting('lock_timeout'),
                          current_setting('transaction_isolation') in ('repeatable read', 'serializable')";
        let query = self.database.build_query(sql).bind(consumer.as_str());
        let row = self.start_statement().fetch_one(query).await.map_err(convert_statement_error)?;
        self.known_not_aborted = true;
        let mut columns = Columns::new(&row);
        let (key, lock_timeout, has_snapshot): (Option<i64>, &str, bool) =
            (columns.get()?, columns.get()?, columns.get()?);
        if let Some(key) = key
            && has_snapshot
        {
            // The snapshot predates the commit that this one waited for, so a session lock carries the lock into a new
            // transaction. It is one message in which nothing waits, so a pooler cannot give that session to others.
            self.execute(format!(
                "select pg_advisory_lock('{key}'::bigint); commit and chain;
                 select pg_advisory_xact_lock('{key}'::bigint), pg_advisory_unlock('{key}'::bigint);
                 set local lock_timeout = '{lock_timeout}'; {}",
                build_worker_lock_sql(self.kind)
            ))
            .await?;
        }
        Ok(key.is_some())
    }

    fn get_deferred_versions(&mut self) -> Option<Arc<OnceLock<Vec<u64>>>> {
        self.pending_progress.as_ref().map(|pending| pending.versions.clone())
    }

    async fn savepoint(&mut self) -> Result<(), StoreError> {
        self.execute(format!("savepoint sendoff_{}", self.savepoint_depth + 1)).await?;
        self.savepoint_depth += 1;
        Ok(())
    }

    async fn release_savepoint(&mut self) -> Result<(), StoreError> {
        self.execute(format!("release {}", self.get_savepoint_name()?)).await?;
        self.savepoint_depth -= 1;
        self.partial_write_depth = self.partial_write_depth.map(|depth| depth.min(self.savepoint_depth));
        Ok(())
    }

    async fn rollback_savepoint(&mut self) -> Result<(), StoreError> {
        self.execute(format!("rollback to {0}; release {0}", self.get_savepoint_name()?)).await?;
        self.savepoint_depth -= 1;
        self.partial_write_depth = self.partial_write_depth.filter(|&depth| depth <= self.savepoint_depth);
        Ok(())
    }

    async fn commit(mut self: Box<Self>) -> Result<(), StoreError> {
        if self.partial_write_depth.is_some() {
            return Err(StoreError::RolledBack);
        }
        // PostgreSQL accepts the COMMIT of a transaction that is aborted or ended, but refuses a SAVEPOINT.
        if self.known_not_aborted && self.pending_progress.is_none() {
            self.inner.commit().await.map_err(convert_commit_error)?;
        } else {
            // The chain leaves the driver an empty transaction to roll back when it is dropped.
            self.inner
                .execute("savepoint sendoff_abort_check; commit and chain")
                .await
                .map_err(convert_commit_error)?;
            // The effects are durable, so a failure here only leaves the versions unset.
            if let Some(pending) = self.pending_progress.take()
                && let Ok(CommitOutcome::Committed { versions }) = self.merge_pending_progress(&pending).await
            {
                pending.versions.get_or_init(|| versions);
            }
        }
        if self.wakes_readers == Some(true) {
            self.database.notify_locally(Notification::Committed);
        }
        if self.needs_notifier {
            self.notifier.record_commit();
        }
        if self.has_control_change {
            self.database.notify_locally(Notification::Control);
        }
        Ok(())
    }

    async fn rollback(self: Box<Self>) -> Result<(), StoreError> {
        match self.inner.rollback().await.map_err(convert_statement_error) {
            Err(error @ StoreError::Unavailable(_)) => Err(error),
            // Any other error is that of a cancelled statement, and the drop has queued the rollback again.
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for PostgresTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresTransaction").finish_non_exhaustive()
    }
}
