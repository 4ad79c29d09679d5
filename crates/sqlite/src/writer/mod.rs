//! The one connection that writes. A dedicated thread owns it, and serves requests in order of arrival.
//!
//! A request is a [`Writer::write`] or an [`OpenTransaction`]. Consecutive writes share a commit, because their callers
//! see no result before it is durable. So do consecutive grouped transactions, whose callers withhold their results
//! until then. Any other open transaction never shares one.

mod connection;
mod group;
mod guard;
mod lock;
mod open_transaction;
mod request;
mod server;

pub(crate) use open_transaction::OpenTransaction;
pub(crate) use request::{PendingNotifications, SqlOrigin};

use crate::{
    database::Database,
    error::{Result, create_closed_error},
};
use request::{Request, RequestKind};
use rusqlite::Connection;
use sendoff_core::{Notification, StoreError};
use server::Server;
use std::{
    sync::{
        Arc, PoisonError, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};
use tokio::sync::{broadcast, watch};

/// The handle on the writer's thread, which ends once this is closed or dropped and the last request is served.
pub(crate) struct Writer {
    queue: RwLock<Option<mpsc::Sender<Request>>>,
    busy_timeout: Duration,
    is_failing: Arc<AtomicBool>,
    thread_exit: watch::Sender<()>,
}

impl Writer {
    pub(crate) fn start(database: Arc<Database>, notifications: broadcast::Sender<Notification>) -> Result<Self> {
        let (queue, requests) = mpsc::channel();
        let (thread_exit, exit_guard) = watch::channel(());
        let (busy_timeout, is_failing) = (database.busy_timeout, Arc::new(AtomicBool::new(false)));
        let server = Server { database, requests, next_request: None, notifications, is_failing: is_failing.clone() };
        std::thread::Builder::new()
            .name("sendoff-sqlite".to_owned())
            .spawn(move || {
                server.database.clock.clone().run_in_scope(|| server.run());
                drop(exit_guard);
            })
            .map_err(|error| StoreError::Unavailable(error.into()))?;
        Ok(Self { queue: RwLock::new(Some(queue)), busy_timeout, is_failing, thread_exit })
    }

    /// Waits for the write lock, which the returned transaction holds.
    pub(crate) async fn begin(&self) -> Result<OpenTransaction, StoreError> {
        let (transaction, steps) = OpenTransaction::new();
        self.submit(RequestKind::Transaction(steps)).await?;
        Ok(transaction)
    }

    /// Runs `work` atomically, and returns once it is durable.
    pub(crate) async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection, &mut PendingNotifications) -> Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (work, output) = request::box_work(work);
        self.submit(RequestKind::Write(work)).await?;
        output.receive().await.unwrap_or(Err(StoreError::RolledBack))
    }

    async fn submit(&self, kind: RequestKind) -> Result<(), StoreError> {
        let (request, response) = Request::new(kind, self.busy_timeout);
        self.enqueue(request)?;
        response.receive().await
    }

    fn enqueue(&self, request: Request) -> Result<(), StoreError> {
        let queue = self.queue.read().unwrap_or_else(PoisonError::into_inner);
        queue.as_ref().and_then(|queue| queue.send(request).ok()).ok_or_else(create_closed_error)
    }

    /// Whether the last attempt to write failed with `StoreError::Unavailable`.
    pub(crate) fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    pub(crate) async fn close(&self) {
        self.queue.write().unwrap_or_else(PoisonError::into_inner).take();
        // A transaction that the caller still holds keeps the thread, and must not hang the shutdown.
        let _ = tokio::time::timeout(self.busy_timeout.max(Duration::from_secs(1)), self.thread_exit.closed()).await;
    }
}
