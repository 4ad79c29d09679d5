//! The store's own connections, in two pools beside the application's.
//!
//! An sqlx pool pings each connection that it gets back, which doubles the round trips. So one only opens them here.

use crate::{database::Priority, error::convert_connect_error};
use sendoff_core::StoreError;
use sqlx::{
    ConnectOptions, Connection, PgConnection, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use std::{
    sync::{
        MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};
use tokio::{
    sync::{Mutex, Semaphore, SemaphorePermit},
    time::timeout,
};

pub(crate) const MAX_IDLE_WITHOUT_PING: Duration = Duration::from_secs(2);
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Pools {
    /// The source of the connect options, whose credentials may change.
    application: PgPool,
    application_name: Option<String>,
    /// Opens connections with the application's `after_connect` hook, and keeps none.
    connector: PgPool,
    /// One connection, for every statement until [`enable_bulk_pool`](Self::enable_bulk_pool).
    liveness: Pool,
    /// Two connections, so that a read can overlap a checkpoint commit.
    bulk: Pool,
    is_bulk_enabled: AtomicBool,
    is_overflow_enabled: AtomicBool,
    /// True from a lost connection until a new one succeeds.
    may_be_unreachable: AtomicBool,
    reachability_check: Mutex<()>,
}

impl Pools {
    pub fn new(application: &PgPool, application_name: Option<String>) -> Self {
        let connector = build_sibling_options(application)
            .max_connections(3)
            .acquire_slow_threshold(Duration::MAX)
            .connect_lazy_with(application.connect_options().as_ref().clone());
        Self {
            application: application.clone(),
            application_name,
            connector,
            liveness: Pool::new(1),
            bulk: Pool::new(2),
            is_bulk_enabled: AtomicBool::new(false),
            is_overflow_enabled: AtomicBool::new(false),
            may_be_unreachable: AtomicBool::new(false),
            reachability_check: Mutex::new(()),
        }
    }

    pub fn enable_bulk_pool(&self) {
        self.is_bulk_enabled.store(true, SeqCst);
    }

    /// From now on, a statement uses the bulk pool if it would otherwise wait. For a long scan outside a worker.
    pub fn enable_overflow(&self) {
        self.is_overflow_enabled.store(true, SeqCst);
    }

    /// Also returns whether the connection is new.
    pub async fn acquire(&self, priority: Priority) -> Result<(ConnectionGuard<'_>, bool), StoreError> {
        let is_bulk = match self.is_bulk_enabled.load(SeqCst) {
            true => matches!(priority, Priority::Bulk),
            false => self.is_overflow_enabled.load(SeqCst) && self.liveness.permits.available_permits() == 0,
        };
        let pool = if is_bulk { &self.bulk } else { &self.liveness };
        let create_error = |_| StoreError::Busy("all of the store's own connections are in use".into());
        timeout(ACQUIRE_TIMEOUT, self.acquire_from(pool)).await.map_err(create_error)?
    }

    async fn acquire_from<'a>(&self, pool: &'a Pool) -> Result<(ConnectionGuard<'a>, bool), StoreError> {
        let permit =
            pool.permits.acquire().await.map_err(|_| StoreError::Unavailable("the store was closed".into()))?;
        let idle = pool.lock_idle().pop();
        if let Some((mut connection, released_at)) = idle {
            if released_at.elapsed() < MAX_IDLE_WITHOUT_PING || ping_connection(&mut connection).await.is_ok() {
                return Ok((ConnectionGuard { connection, pool, _permit: permit }, false));
            }
            self.drop_idle();
        }
        // Boxed, or every operation's future would be as large as a TLS handshake's.
        let connection = Box::pin(self.open_connection()).await?;
        Ok((ConnectionGuard { connection, pool, _permit: permit }, true))
    }

    async fn open_connection(&self) -> Result<PgConnection, StoreError> {
        loop {
            // The driver would warn of a slow migration or seal with its whole SQL. The runtime times every store call.
            let mut options = self.application.connect_options().as_ref().clone().disable_statement_logging();
            if let Some(application_name) = &self.application_name {
                options = options.application_name(application_name);
            }
            self.check_reachability(&options).await?;
            self.connector.set_connect_options(options);
            match self.connector.acquire().await {
                Ok(connection) => return Ok(connection.detach()),
                Err(sqlx::Error::PoolTimedOut) => self.may_be_unreachable.store(true, SeqCst),
                Err(error) => return Err(convert_connect_error(error, &self.connector.connect_options())),
            }
        }
    }

    /// A pool retries a refused connection until its timeout, and hides the cause.
    async fn check_reachability(&self, options: &PgConnectOptions) -> Result<(), StoreError> {
        if !self.may_be_unreachable.load(SeqCst) {
            return Ok(());
        }
        let _lock = self.reachability_check.lock().await;
        if self.may_be_unreachable.load(SeqCst) {
            // The socket is closed even if the Terminate message cannot be sent.
            let _ = connect_directly(options.clone()).await?.close().await;
            self.may_be_unreachable.store(false, SeqCst);
        }
        Ok(())
    }

    /// Whatever broke one connection has probably broken them all.
    pub fn drop_idle(&self) {
        self.may_be_unreachable.store(true, SeqCst);
        self.liveness.lock_idle().clear();
        self.bulk.lock_idle().clear();
    }

    pub async fn close(&self) {
        tokio::join!(self.liveness.close(), self.bulk.close());
    }
}

struct Pool {
    size: u32,
    permits: Semaphore,
    /// With the time of its release. The last one is used first, because its server process is in the CPU's caches.
    idle: std::sync::Mutex<Vec<(PgConnection, Instant)>>,
}

impl Pool {
    fn new(size: u32) -> Self {
        Self { size, permits: Semaphore::new(size as usize), idle: <_>::default() }
    }

    fn lock_idle(&self) -> MutexGuard<'_, Vec<(PgConnection, Instant)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the connections that are in use. If it is cancelled, the pool is closed all the same.
    async fn close(&self) {
        let close_permits = ClosePermits(&self.permits);
        let _all_permits = self.permits.acquire_many(self.size).await;
        drop(close_permits);
        let idle = std::mem::take(&mut *self.lock_idle());
        for (connection, _) in idle {
            // The socket is closed even if the Terminate message cannot be sent.
            let _ = connection.close().await;
        }
    }
}

/// Closes the semaphore when it is dropped.
struct ClosePermits<'a>(&'a Semaphore);

impl Drop for ClosePermits<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Closes its connection unless that is released: the next user would wait for the response to a cancelled statement.
pub(crate) struct ConnectionGuard<'a> {
    connection: PgConnection,
    pool: &'a Pool,
    _permit: SemaphorePermit<'a>,
}

impl ConnectionGuard<'_> {
    pub fn get_mut(&mut self) -> &mut PgConnection {
        &mut self.connection
    }

    pub fn release(self) {
        if !self.pool.permits.is_closed() {
            self.pool.lock_idle().push((self.connection, Instant::now()));
        }
    }
}

/// Never `Ok(false)`, on which a pool would wait for a graceful close.
pub(crate) async fn ping_connection(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let response = timeout(PING_TIMEOUT, connection.ping()).await;
    response.map_err(std::io::Error::from)?.map(|()| true)
}

/// The options of `pool`, hooks included, without its background tasks.
pub(crate) fn build_sibling_options(pool: &PgPool) -> PgPoolOptions {
    pool.options().clone().min_connections(0).idle_timeout(None).max_lifetime(None).acquire_timeout(CONNECT_TIMEOUT)
}

/// Makes one attempt, outside any pool.
pub(crate) async fn connect_directly(options: PgConnectOptions) -> Result<PgConnection, StoreError> {
    let result = timeout(CONNECT_TIMEOUT, options.connect()).await.unwrap_or(Err(sqlx::Error::PoolTimedOut));
    result.map_err(|error| convert_connect_error(error, &options))
}
