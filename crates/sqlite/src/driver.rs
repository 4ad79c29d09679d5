//! Writing in a transaction of any SQLite driver. A [`Driver`] only runs a statement.

use crate::{SqliteStore, error::create_corrupt_error, event_log, inbox, tombstones};
use sendoff_core::{CancelTarget, Cancellation, Envelope, Notification, StagedEvent, StoreError, SubscriberId};
use serde::de::DeserializeOwned;
use std::path::Path;
use tokio::sync::MutexGuard;
use uuid::Uuid;

pub use crate::error::convert_driver_error;

/// A driver's connection, inside the application's transaction. Each `?` in `sql` takes the next of `values`.
#[allow(async_fn_in_trait, reason = "a blocking driver's futures are not `Send`")]
pub trait Driver {
    /// Whether other statements can run on the connection between those of one call. Such a call takes no savepoint,
    /// since a rollback to it would undo them too.
    const IS_SHARED: bool = false;

    /// Runs a statement that returns no rows. If it writes rows, the result is their count.
    async fn execute(&mut self, sql: &str, values: &[Value<'_>]) -> Result<u64, StoreError>;

    /// Runs an `INSERT`, and returns the connection's last rowid.
    async fn insert_rows(&mut self, sql: &str, values: &[Value<'_>]) -> Result<i64, StoreError>;

    /// Runs a query, and returns its result: one row with one column, of type `TEXT` and named `value`.
    async fn query_text(&mut self, sql: &str, values: &[Value<'_>]) -> Result<String, StoreError>;

    /// Whether the connection is in a transaction, which an error can end without the driver's knowledge. SQL shows it
    /// only in that `BEGIN` fails. A shared connection must run nothing else between the two statements.
    async fn is_in_transaction(&mut self) -> Result<bool, StoreError> {
        if self.execute("BEGIN", &[]).await.is_err() {
            return Ok(true);
        }
        self.execute("ROLLBACK", &[]).await.map(|_| false)
    }
}

/// The value of a placeholder.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "each variant is named for its SQL type")]
pub enum Value<'a> {
    Integer(Option<i64>),
    Text(Option<&'a str>),
    Blob(&'a [u8]),
    /// A blob of 16 bytes.
    Uuid([u8; 16]),
}

impl From<i64> for Value<'_> {
    fn from(number: i64) -> Self {
        Self::Integer(Some(number))
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(Some(text))
    }
}

impl From<Uuid> for Value<'_> {
    fn from(id: Uuid) -> Self {
        Self::Uuid(id.into_bytes())
    }
}

/// Runs a query whose value is JSON.
pub(crate) async fn query_json<T: DeserializeOwned>(
    driver: &mut impl Driver,
    sql: &str,
    values: &[Value<'_>],
) -> Result<T, StoreError> {
    Ok(serde_json::from_str(&driver.query_text(sql, values).await?).map_err(create_corrupt_error)?)
}

/// Takes the write lock if the caller has not. Read before it, the clock could fall as positions rise.
pub(crate) async fn lock_database(driver: &mut impl Driver) -> Result<(), StoreError> {
    driver.execute("DELETE FROM sendoff_fingerprints WHERE 0", &[]).await.map(drop)
}

impl SqliteStore {
    /// [`Joined::stage`](sendoff_core::Joined::stage) through `driver`.
    pub async fn stage_through(
        &self,
        driver: &mut impl Driver,
        events: &[Envelope],
    ) -> Result<Vec<StagedEvent>, StoreError> {
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let call = self.begin_call(driver).await?;
        let result = event_log::stage_events(driver, &self.database.clock, events).await;
        let staged = call.finish(driver, result).await?;
        let _ = self.notifications.send(Notification::Staged);
        Ok(staged)
    }

    /// [`Joined::cancel_events`](sendoff_core::Joined::cancel_events) through `driver`.
    pub async fn cancel_through(
        &self,
        driver: &mut impl Driver,
        target: &CancelTarget,
    ) -> Result<Cancellation, StoreError> {
        let call = self.begin_call(driver).await?;
        let result = tombstones::cancel_events(driver, &self.database.clock, target).await;
        call.finish(driver, result).await
    }

    /// [`Joined::record_in_inbox`](sendoff_core::Joined::record_in_inbox) through `driver`.
    pub async fn record_in_inbox_through(
        &self,
        driver: &mut impl Driver,
        consumer: &SubscriberId,
        event_id: Uuid,
    ) -> Result<bool, StoreError> {
        let call = self.begin_call(driver).await?;
        let result = inbox::insert_record(driver, &self.database.clock, consumer, event_id).await;
        call.finish(driver, result).await
    }

    /// Takes the write lock, and fails unless `driver` is in a transaction on the store's file.
    async fn begin_call<D: Driver>(&self, driver: &mut D) -> Result<Call<'_>, StoreError> {
        // Outside a transaction, an event would commit without the caller's work.
        if !driver.is_in_transaction().await? {
            let problem =
                "the connection has no open transaction: begin one, or roll back the one that SQLite has ended";
            return Err(StoreError::Misconfigured(problem.to_owned()));
        }
        // First, because a read before the first write could make that write fail as busy.
        let locked = lock_database(driver).await;
        match driver.query_text("SELECT file AS value FROM pragma_database_list WHERE name = 'main'", &[]).await {
            Ok(path) => self.database.require_same_path(Path::new(&path)).map_err(StoreError::from).and(locked),
            Err(error) => locked.and(Err(error)),
        }?;
        if D::IS_SHARED {
            // Only one connection has the write lock, so this never waits for another transaction.
            return Ok(Call::Serialized { _guard: self.shared_call_lock.lock().await });
        }
        driver.execute("SAVEPOINT sendoff_atomic", &[]).await?;
        Ok(Call::InSavepoint)
    }
}

/// A call through a driver that has begun.
enum Call<'a> {
    InSavepoint,
    /// It excludes the other calls on a [shared](Driver::IS_SHARED) connection.
    Serialized {
        _guard: MutexGuard<'a, ()>,
    },
}

impl Call<'_> {
    async fn finish<T>(self, driver: &mut impl Driver, result: Result<T, StoreError>) -> Result<T, StoreError> {
        let Self::InSavepoint = self else { return result };
        // This fails if SQLite has rolled the whole transaction back.
        if result.is_err() && driver.execute("ROLLBACK TO sendoff_atomic", &[]).await.is_err() {
            return result;
        }
        let released = driver.execute("RELEASE sendoff_atomic", &[]).await;
        result.and_then(|value| released.map(|_| value))
    }
}
