//! Writing in the application's own rusqlite transaction.

use crate::{
    SqliteStore, clock,
    driver::{Driver, Value, lock_database},
    error::{Error, Result},
    event_log, inbox,
    sql::run_in_savepoint,
    tombstones,
};
use rusqlite::{CachedStatement, Connection};
use sendoff_core::{
    CancelTarget, Cancellation, Envelope, JoinedBlocking, Notification, StagedEvent, Store, StoreError, SubscriberId,
    run_blocking,
};
use uuid::Uuid;

/// `ToSql` differs between the supported versions of rusqlite, so [`Value`] does not implement it.
pub(crate) fn prepare_bound<'a>(
    connection: &'a Connection,
    sql: &str,
    values: &[Value<'_>],
) -> Result<CachedStatement<'a>> {
    let mut statement = connection.prepare_cached(sql)?;
    for (number, value) in (1..).zip(values) {
        match value {
            Value::Integer(integer) => statement.raw_bind_parameter::<usize, _>(number, integer),
            Value::Text(text) => statement.raw_bind_parameter(number, text),
            Value::Blob(bytes) => statement.raw_bind_parameter(number, bytes),
            Value::Uuid(bytes) => statement.raw_bind_parameter(number, bytes),
        }?;
    }
    Ok(statement)
}

pub(crate) struct Rusqlite<'a>(&'a Connection);

impl Driver for Rusqlite<'_> {
    async fn execute(&mut self, sql: &str, values: &[Value<'_>]) -> Result<u64, StoreError> {
        Ok(prepare_bound(self.0, sql, values)?.raw_execute().map_err(Error::from)? as u64)
    }

    async fn insert_rows(&mut self, sql: &str, values: &[Value<'_>]) -> Result<i64, StoreError> {
        self.execute(sql, values).await?;
        Ok(self.0.last_insert_rowid())
    }

    async fn query_text(&mut self, sql: &str, values: &[Value<'_>]) -> Result<String, StoreError> {
        let mut statement = prepare_bound(self.0, sql, values)?;
        let mut rows = statement.raw_query();
        let text = rows.next().and_then(|row| row.ok_or(rusqlite::Error::QueryReturnedNoRows)?.get(0));
        Ok(text.map_err(Error::from)?)
    }
}

/// Runs `write` on `connection` under the write lock, and keeps all of its writes or none.
pub(crate) fn write_atomically<T>(
    connection: &Connection,
    write: impl AsyncFnOnce(&mut Rusqlite<'_>) -> Result<T, StoreError>,
) -> Result<T> {
    let lock_and_write = async {
        let mut driver = Rusqlite(connection);
        lock_database(&mut driver).await?;
        write(&mut driver).await
    };
    run_in_savepoint(connection, || Ok(run_blocking(lock_and_write)?))
}

/// Stages `events` on a connection of the store's own.
pub(crate) fn stage_atomically(connection: &Connection, events: &[Envelope]) -> Result<Vec<StagedEvent>> {
    if events.is_empty() {
        return Ok(Vec::new());
    }
    write_atomically(connection, async |driver| event_log::stage_events(driver, &clock::get_current(), events).await)
}

/// Outside a transaction, each call commits by itself.
impl JoinedBlocking<SqliteStore> for &Connection {
    fn stage(self, store: &dyn Store, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        let store = store.as_adapter::<SqliteStore>()?;
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let clock = &store.database.clock;
        let staged =
            write_to_store_file(store, self, async |driver| event_log::stage_events(driver, clock, events).await)?;
        let _ = store.notifications.send(Notification::Staged);
        Ok(staged)
    }

    fn cancel_events(self, store: &dyn Store, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        let store = store.as_adapter::<SqliteStore>()?;
        let clock = &store.database.clock;
        write_to_store_file(store, self, async |driver| tombstones::cancel_events(driver, clock, target).await)
    }

    fn record_in_inbox(self, store: &dyn Store, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError> {
        let store = store.as_adapter::<SqliteStore>()?;
        let clock = &store.database.clock;
        write_to_store_file(store, self, async |driver| inbox::insert_record(driver, clock, consumer, event_id).await)
    }
}

macro_rules! join_through_connection {
    ($get_connection:path => $($reference:ty),*) => {$(
        impl JoinedBlocking<SqliteStore> for $reference {
            fn stage(self, store: &dyn Store, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
                $get_connection(self)?.stage(store, events)
            }

            fn cancel_events(self, store: &dyn Store, target: &CancelTarget) -> Result<Cancellation, StoreError> {
                $get_connection(self)?.cancel_events(store, target)
            }

            fn record_in_inbox(self, store: &dyn Store, consumer: &SubscriberId, id: Uuid) -> Result<bool, StoreError> {
                $get_connection(self)?.record_in_inbox(store, consumer, id)
            }
        }
    )*};
}

join_through_connection!(Result::<&Connection, StoreError>::Ok => &mut Connection);
join_through_connection!(require_open_transaction => &rusqlite::Transaction<'_>, &mut rusqlite::Transaction<'_>);
join_through_connection!(require_open_transaction => &rusqlite::Savepoint<'_>, &mut rusqlite::Savepoint<'_>);

/// Runs `write`, and succeeds only if `connection` is on the file at the store's path.
fn write_to_store_file<T>(
    store: &SqliteStore,
    connection: &Connection,
    write: impl AsyncFnOnce(&mut Rusqlite<'_>) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    store.database.require_same_file(connection)?;
    let value = write_atomically(connection, write)?;
    if connection.is_autocommit() {
        // The write has committed, and may have waited for the lock while the file was replaced.
        store.database.require_same_file(connection)?;
    }
    Ok(value)
}

/// Once SQLite has rolled the caller's work back, an event would commit without it.
fn require_open_transaction(connection: &Connection) -> Result<&Connection, StoreError> {
    if connection.is_autocommit() { Err(StoreError::RolledBack) } else { Ok(connection) }
}
