use crate::{
    SqliteTransaction, clock,
    database::{Database, OpenOptions, create_in_memory_error},
    error::Result,
    expiry, inbox,
    joined::stage_atomically,
    readers::{Readers, run_blocking},
    schema, url,
    writer::{OpenTransaction, Writer},
};
use async_trait::async_trait;
use rusqlite::Connection;
use sendoff_core::{
    Conflict, Envelope, Expirable, Notification, OutboxId, StagedEvent, Store, StoreError, SubscriberId, Transaction,
    TransactionKind, from_unix_micros, repositories::LoopState,
};
use std::{fmt, path::Path, sync::Arc, time::Duration};
use time::OffsetDateTime;
use tokio::sync::broadcast;
use uuid::Uuid;

/// A store in a SQLite file. Clones share its connections.
///
/// Opening puts the file in WAL mode, needs no tables and creates none: call [`Store::migrate`], or apply
/// [`migration_sql`](crate::migration_sql). Writes go through one connection with `synchronous = FULL` and foreign keys
/// on, in order of arrival, and give [`StoreError::Busy`] if the wait for the lock exceeds the busy timeout.
///
/// # Replacing the file
///
/// The store follows its path. If another file is renamed to it, or the file is deleted and created again, the store
/// discards the old WAL and reopens its connections. A transaction that was open, and any call while the file is
/// missing or incomplete, gives [`StoreError::Unavailable`]. So does every call once the store finds that the file
/// was overwritten in place, or that its `-wal` or `-shm` file was deleted: SQLite supports neither on an open file.
#[derive(Clone)]
pub struct SqliteStore {
    pub(crate) database: Arc<Database>,
    pub(crate) readers: Readers,
    pub(crate) writer: Arc<Writer>,
    pub(crate) notifications: broadcast::Sender<Notification>,
    /// Held during a call through a [shared](crate::driver::Driver::IS_SHARED) connection.
    pub(crate) shared_call_lock: Arc<tokio::sync::Mutex<()>>,
    loop_state: Arc<LoopState>,
}

impl SqliteStore {
    /// Opens the file at `path`, or creates it. The busy timeout is 5 seconds.
    ///
    /// As in rusqlite, a `path` that starts with `file:` is a URI.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let options = url::parse_file_name(path.as_ref())?;
        run_blocking(|| Self::start(options)).await
    }

    /// Opens `sqlite://PATH` or `sqlite:PATH`, as sqlx does, or a `file:PATH` URI, as SQLite and Prisma do. The path is
    /// percent-encoded, and may be relative to the working directory.
    ///
    /// | Parameter | Default | Meaning |
    /// |---|---|---|
    /// | `mode` | `rwc` | `rwc` creates a missing file, and `rw` refuses to |
    /// | `busy_timeout` | `5000` | How many milliseconds a write waits for the lock |
    /// | `socket_timeout` | | Prisma's name for that timeout, in seconds |
    ///
    /// `cache` and Prisma's pool parameters are ignored. Any other parameter that would have an effect is refused.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        let options = url::parse(url)?;
        run_blocking(|| Self::start(options)).await
    }

    /// Opens the file that `connection` is on, with connections of its own. It blocks, and needs no async runtime.
    ///
    /// Call it outside a transaction, which would keep the file from entering WAL mode.
    pub fn from_connection(connection: &Connection) -> Result<Self, StoreError> {
        let path = connection.path().filter(|path| !path.is_empty()).ok_or_else(create_in_memory_error)?;
        Ok(Self::start(OpenOptions::new(path))?)
    }

    /// Sets this store's clock ahead of the system's, for a test. Other stores on the same file keep their clocks.
    pub fn set_clock_offset(&self, offset: Duration) {
        self.database.clock.set_offset(offset);
        let _ = self.notifications.send(Notification::Control);
    }

    fn start(options: OpenOptions) -> Result<Self> {
        let database = Arc::new(Database::open(options)?);
        let notifications = broadcast::Sender::new(256);
        let writer = Arc::new(Writer::start(database.clone(), notifications.clone())?);
        let readers = Readers::new(database.clone());
        Ok(Self {
            database,
            readers,
            writer,
            notifications,
            shared_call_lock: Arc::default(),
            loop_state: Arc::default(),
        })
    }
}

#[async_trait]
impl Store for SqliteStore {
    async fn migrate(&self) -> Result<(), StoreError> {
        if self.readers.read(schema::is_current).await? {
            return Ok(());
        }
        self.writer.write(|connection, _| schema::migrate(connection)).await
    }

    async fn check_health(&self) -> Result<(), StoreError> {
        let path = self.database.path.clone();
        let checked = self.readers.read(move |connection| {
            if connection.is_readonly("main")? {
                return Err(StoreError::Unavailable(format!("{path:?} is read-only").into()).into());
            }
            schema::require_current(connection)
        });
        checked.await?;
        // A write at every check would queue behind handlers, and report a busy store as unhealthy.
        if self.writer.is_failing() {
            self.writer.write(|connection, _| schema::probe_write(connection)).await?;
        }
        Ok(())
    }

    async fn begin(&self, kind: TransactionKind) -> Result<Box<dyn Transaction>, StoreError> {
        let transaction = match kind {
            TransactionKind::Grouped => OpenTransaction::new_grouped(self.writer.clone()),
            TransactionKind::Application | TransactionKind::Delivery(_) => self.writer.begin().await?,
        };
        Ok(Box::new(SqliteTransaction { transaction }))
    }

    /// Concurrent calls share a commit.
    async fn append_events(&self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
        let events = events.to_vec();
        let ids = self.writer.write(move |connection, pending| {
            pending.has_staged_events |= !events.is_empty();
            Ok(stage_atomically(connection, &events)?.into_iter().filter_map(StagedEvent::get_outbox_id).collect())
        });
        ids.await
    }

    async fn get_time(&self) -> Result<OffsetDateTime, StoreError> {
        Ok(from_unix_micros(self.database.clock.run_in_scope(clock::now)))
    }

    fn classify_conflict(&self, error: &(dyn std::error::Error + 'static)) -> Option<Conflict> {
        crate::error::classify_conflict(error)
    }

    async fn erase_events(&self, outbox_ids: &[OutboxId], event_ids: &[Uuid]) -> Result<(), StoreError> {
        let (outbox_ids, event_ids) = (outbox_ids.to_vec(), event_ids.to_vec());
        self.writer
            .write(move |connection, _| crate::tombstones::erase_events(connection, &outbox_ids, &event_ids))
            .await
    }

    fn get_loop_state(&self) -> &LoopState {
        &self.loop_state
    }

    fn subscribe_notifications(&self) -> broadcast::Receiver<Notification> {
        self.notifications.subscribe()
    }

    async fn find_inbox_records(&self, consumer: &SubscriberId, event_ids: &[Uuid]) -> Result<Vec<Uuid>, StoreError> {
        let (consumer, event_ids) = (consumer.clone(), event_ids.to_vec());
        self.readers.read(move |connection| inbox::find_records(connection, &consumer, event_ids)).await
    }

    async fn delete_expired(&self, records: Expirable, age: Duration, limit: usize) -> Result<u64, StoreError> {
        self.writer.write(move |connection, _| expiry::delete_expired(connection, records, age, limit)).await
    }

    async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
        let database = self.database.clone();
        // An error means that the runtime is shutting down. The connections then close when the store is dropped.
        let _ = tokio::task::spawn_blocking(move || database.close()).await;
    }
}

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteStore").field("path", &self.database.path).finish_non_exhaustive()
    }
}
