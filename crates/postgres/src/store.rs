use crate::{
    PostgresTransaction,
    clock::ServerClock,
    database::Database,
    delivery_permits::get_or_create_permits,
    error::classify_conflict,
    listener::Listener,
    notifier::Notifier,
    schema::{DEFAULT_SCHEMA, Schema},
    url_config::UrlConfig,
    values::{to_interval, to_row_count},
};
use async_trait::async_trait;
use sendoff_core::{
    Conflict, Expirable, Notification, OutboxId, Store, StoreError, SubscriberId, Transaction, TransactionKind,
    repositories::LoopState,
};
use sqlx::{AssertSqlSafe, PgPool};
use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};
use time::OffsetDateTime;
use tokio::{
    runtime::Handle,
    sync::{Mutex, Semaphore, broadcast},
    task::{AbortHandle, JoinSet},
    time::timeout,
};
use uuid::Uuid;

/// For each step of closing, which a silent server or a transaction that is still open would block indefinitely.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

const FIND_INBOX_RECORDS: &str = "
    select id from (select distinct unnest($2)) requested (id),
      lateral (select from sendoff.inbox where consumer = $1 and event_id = requested.id offset 0) found";

/// A store in one schema of a PostgreSQL database.
///
/// Opening one needs no tables and creates none: that is [`migrate`](Store::migrate). It fails if the server cannot
/// be reached, or if a newer release has migrated the schema.
pub struct PostgresStore {
    /// Declared first, so that it is dropped before the pool.
    delivery_permits: Arc<Semaphore>,
    pub(crate) database: Arc<Database>,
    pub(crate) notifier: Arc<Notifier>,
    /// Aborts the notifier when it is dropped.
    notifier_task: Mutex<JoinSet<()>>,
    /// Empty until the first `subscribe_notifications`, and `None` if there will be no listener.
    listener_task: OnceLock<Option<AbortHandle>>,
    listen_url: Option<UrlConfig>,
    runtime: Handle,
    loop_state: LoopState,
    clock: ServerClock,
    owns_pool: bool,
    /// The URL has `schema=public`, which may have been written for Prisma and not for sendoff.
    url_names_public_schema: bool,
}

impl PostgresStore {
    /// Opens the store at a `postgres://` URL, with a pool of its own.
    ///
    /// Beside libpq's parameters, the URL takes `schema` (`sendoff` by default), `max_connections` (20) and
    /// [`listen_url`](Self::with_listen_url). A parameter that is unknown, or asks for protection that the driver
    /// cannot give, is refused by name.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        let config = UrlConfig::parse(url)?;
        let listen_url = config.get_listen_url().map(UrlConfig::parse_listen_url).transpose()?;
        let mut store = Self::open(config.create_pool().await?, config.schema.clone(), config.names_pooler()).await?;
        store.listen_url = listen_url;
        store.owns_pool = true;
        store.url_names_public_schema = config.schema.name() == "public";
        if store.database.is_pooled {
            let options = store.pool().connect_options().as_ref().clone();
            store.pool().set_connect_options(options.statement_cache_capacity(0));
        }
        Ok(store)
    }

    /// Opens the store on the application's own pool, in the schema [`DEFAULT_SCHEMA`]. It never closes the pool.
    ///
    /// The store's own connections copy the pool's options, TLS included, and run its `after_connect` hook.
    /// [`resolve_connect_options`](crate::resolve_connect_options) gives a pool the checks of
    /// [`connect`](Self::connect).
    pub async fn from_pool(pool: PgPool) -> Result<Self, StoreError> {
        Self::from_pool_in_schema(pool, DEFAULT_SCHEMA).await
    }

    /// [`from_pool`](Self::from_pool) with another schema: up to 55 ASCII letters, digits, `_` and `-`. Case matters.
    pub async fn from_pool_in_schema(pool: PgPool, schema: &str) -> Result<Self, StoreError> {
        Self::open(pool, Schema::new(schema)?, false).await
    }

    /// Makes a worker `LISTEN` at `url`, a direct URL of the same database, while all else goes through a pooler.
    ///
    /// It fails only if `url` is not valid. A worker that cannot listen there logs a warning, and polls.
    ///
    /// ```no_run
    /// # async fn example(pool: sqlx::PgPool) -> Result<(), sendoff_core::StoreError> {
    /// let store = sendoff_postgres::PostgresStore::from_pool(pool).await?;
    /// let store = store.with_listen_url("postgres://app@primary:5432/shop")?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn with_listen_url(mut self, url: &str) -> Result<Self, StoreError> {
        self.listen_url = Some(UrlConfig::parse_listen_url(url)?);
        Ok(self)
    }

    /// The pool that transactions come from, for the application's own queries too.
    pub fn pool(&self) -> &PgPool {
        &self.database.pool
    }

    async fn open(pool: PgPool, schema: Schema, assume_pooled: bool) -> Result<Self, StoreError> {
        let database = Arc::new(Database::open(pool, schema, assume_pooled).await?);
        let notifier = Arc::new(Notifier::default());
        let mut notifier_task = JoinSet::new();
        notifier_task.spawn(notifier.clone().run(database.clone()));
        let store = Self {
            delivery_permits: get_or_create_permits(&database.pool),
            database,
            notifier,
            notifier_task: Mutex::new(notifier_task),
            listener_task: OnceLock::new(),
            listen_url: None,
            runtime: Handle::current(),
            loop_state: LoopState::default(),
            clock: ServerClock::default(),
            owns_pool: false,
            url_names_public_schema: false,
        };
        store.database.require_supported_schema().await?;
        Ok(store)
    }

    /// Prisma drops the tables of `public` that its models lack, and Supabase serves that schema over HTTP.
    async fn require_tables_in_public_schema(&self) -> Result<(), StoreError> {
        let sql = "select to_regclass('public.format_version') is not null and to_regclass('public.seal') is not null";
        if self.database.fetch_value(self.database.build_query(sql)).await? {
            return Ok(());
        }
        Err(StoreError::Misconfigured(format!(
            "`schema=public` in the database URL would create sendoff's tables among the application's, where other \
             tools may drop or expose them; remove the parameter to use the schema `{DEFAULT_SCHEMA}`"
        )))
    }

    fn stop_listening(&self) {
        if let Some(listener) = self.listener_task.get_or_init(|| None) {
            listener.abort();
        }
    }
}

#[async_trait]
impl Store for PostgresStore {
    async fn migrate(&self) -> Result<(), StoreError> {
        if self.url_names_public_schema {
            self.require_tables_in_public_schema().await?;
        }
        self.database.migrate().await
    }

    async fn check_health(&self) -> Result<(), StoreError> {
        self.database.check_health().await
    }

    async fn begin(&self, kind: TransactionKind) -> Result<Box<dyn Transaction>, StoreError> {
        Ok(Box::new(PostgresTransaction::begin(self, kind).await?))
    }

    async fn get_time(&self) -> Result<OffsetDateTime, StoreError> {
        self.clock.read_time(&self.database).await
    }

    async fn estimate_time(&self) -> Result<OffsetDateTime, StoreError> {
        self.clock.estimate_time(&self.database).await
    }

    fn subscribe_notifications(&self) -> broadcast::Receiver<Notification> {
        let receiver = self.database.notifications.subscribe();
        let spawn_listener = || {
            let listener = Listener::new(self.database.clone(), self.notifier.clone(), self.listen_url.clone());
            self.runtime.spawn(listener.run()).abort_handle()
        };
        self.listener_task.get_or_init(|| {
            // Every worker subscribes, and a process that only publishes never does.
            self.database.pools.enable_bulk_pool();
            self.has_remote_notifications().then(spawn_listener)
        });
        receiver
    }

    fn has_remote_notifications(&self) -> bool {
        !self.database.is_pooled || self.listen_url.is_some()
    }

    async fn notify_workers(&self) -> Result<(), StoreError> {
        self.database.notify_locally(Notification::Control);
        self.database.execute(self.database.build_control_query("select pg_notify($1, $2)")).await
    }

    async fn find_inbox_records(&self, consumer: &SubscriberId, event_ids: &[Uuid]) -> Result<Vec<Uuid>, StoreError> {
        let query = self.database.build_query(FIND_INBOX_RECORDS).bind(consumer.as_str()).bind(event_ids);
        self.database.fetch_all(query, |columns| columns.get()).await
    }

    async fn delete_expired(&self, records: Expirable, age: Duration, limit: usize) -> Result<u64, StoreError> {
        let (table, time, condition) = match records {
            Expirable::Resolved => ("failure", "resolved_at", "due_at is null"),
            Expirable::Inbox => ("inbox", "recorded_at", "true"),
            Expirable::IdempotencyKeys => ("idempotency_key", "recorded_at", "true"),
            Expirable::Trail => ("trail", "recorded_at", "true"),
        };
        let query = self.database.build_query(AssertSqlSafe(format!(
            "with deleted as (
               delete from sendoff.{table} where ctid = any (array(
                 select ctid from sendoff.{table} where {time} <= statement_timestamp() - $1 and {condition}
                 order by {time} limit $2 for update skip locked)) returning true
             ) select count(*) from deleted"
        )));
        self.database.fetch_value(query.bind(to_interval(age)).bind(to_row_count(limit))).await.map(i64::unsigned_abs)
    }

    async fn erase_events(&self, outbox_ids: &[OutboxId], event_ids: &[Uuid]) -> Result<(), StoreError> {
        self.database.erase_events(outbox_ids, event_ids).await
    }

    fn get_delivery_permits(&self) -> Option<&Arc<Semaphore>> {
        Some(&self.delivery_permits)
    }

    fn classify_conflict(&self, error: &(dyn std::error::Error + 'static)) -> Option<Conflict> {
        classify_conflict(error)
    }

    fn get_loop_state(&self) -> &LoopState {
        &self.loop_state
    }

    async fn close(&self) {
        self.stop_listening();
        self.notifier.close();
        let mut notifier_task = self.notifier_task.lock().await;
        let _ = timeout(CLOSE_TIMEOUT, notifier_task.join_next()).await;
        notifier_task.shutdown().await;
        let _ = timeout(CLOSE_TIMEOUT, self.database.pools.close()).await;
        if self.owns_pool {
            let _ = timeout(CLOSE_TIMEOUT, self.pool().close()).await;
        }
    }
}

impl Drop for PostgresStore {
    fn drop(&mut self) {
        self.stop_listening();
    }
}

/// Leaves out the pool's options, which hold the password.
impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").field("schema", &self.database.schema.name()).finish_non_exhaustive()
    }
}
