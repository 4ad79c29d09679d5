//! The messages between a caller and the writer's thread.

use super::open_transaction::StepQueue;
use crate::error::{Result, create_closed_error};
use rusqlite::Connection;
use sendoff_core::StoreError;
use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};
use tokio::sync::oneshot;

/// Even with `busy_timeout=0`, an idle writer thread needs time to wake.
const MIN_QUEUE_TIMEOUT: Duration = Duration::from_millis(100);

/// Who wrote the SQL that a [`Work`] runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SqlOrigin {
    Store,
    /// It may not end the transaction.
    Application,
}

/// The notifications to send after the commit.
#[derive(Default)]
pub(crate) struct PendingNotifications {
    pub(crate) has_staged_events: bool,
    pub(crate) has_control_change: bool,
}

pub(super) type Reply = oneshot::Sender<Result<(), StoreError>>;

/// Sends its result to a [`WorkOutput`], and returns whether it succeeded.
pub(super) type Work = Box<dyn FnOnce(&Connection, &mut PendingNotifications) -> bool + Send>;

pub(super) struct WorkOutput<T>(oneshot::Receiver<std::thread::Result<Result<T>>>);

pub(super) fn box_work<T: Send + 'static>(
    work: impl FnOnce(&Connection, &mut PendingNotifications) -> Result<T> + Send + 'static,
) -> (Work, WorkOutput<T>) {
    let (sender, receiver) = oneshot::channel();
    let work: Work = Box::new(move |connection, pending| {
        let result = catch_unwind(AssertUnwindSafe(|| work(connection, pending)));
        let succeeded = matches!(result, Ok(Ok(_)));
        let _ = sender.send(result);
        succeeded
    });
    (work, WorkOutput(receiver))
}

impl<T> WorkOutput<T> {
    /// Resumes a panic of the work. `None` if the writer dropped it unrun, because its transaction was rolled back.
    pub(super) async fn receive(self) -> Option<Result<T, StoreError>> {
        let result = self.0.await.ok()?;
        Some(result.unwrap_or_else(|panic| resume_unwind(panic)).map_err(StoreError::from))
    }
}

pub(super) enum RequestKind {
    /// The reply follows the commit.
    Write(Work),
    /// The reply follows `BEGIN`.
    Transaction(StepQueue),
    /// The same, for a transaction that may share its commit with the grouped ones next to it in the queue.
    Grouped(StepQueue),
}

/// An entry in the writer's queue.
pub(super) struct Request {
    pub(super) kind: RequestKind,
    pub(super) reply: Reply,
    /// When the wait for the write lock ends.
    pub(super) deadline: Instant,
    /// Set by the writer when it starts the request, or by the caller when it times out. The first to set it wins.
    claimed: Arc<AtomicBool>,
}

impl Request {
    pub(super) fn new(kind: RequestKind, busy_timeout: Duration) -> (Self, Response) {
        let (reply, receiver) = oneshot::channel();
        let claimed = Arc::new(AtomicBool::new(false));
        let response =
            Response { receiver, claimed: claimed.clone(), queue_timeout: busy_timeout.max(MIN_QUEUE_TIMEOUT) };
        (Self { kind, reply, deadline: Instant::now() + busy_timeout, claimed }, response)
    }

    /// False if the caller has timed out or was cancelled.
    pub(super) fn claim(&self) -> bool {
        !self.reply.is_closed() && !self.claimed.swap(true, SeqCst)
    }
}

/// The caller's side of a [`Request`].
pub(super) struct Response {
    receiver: oneshot::Receiver<Result<(), StoreError>>,
    claimed: Arc<AtomicBool>,
    queue_timeout: Duration,
}

impl Response {
    pub(super) async fn receive(mut self) -> Result<(), StoreError> {
        let reply = match tokio::time::timeout(self.queue_timeout, &mut self.receiver).await {
            Ok(reply) => reply,
            Err(_) if self.claimed.swap(true, SeqCst) => self.receiver.await,
            Err(_) => {
                return Err(StoreError::Busy(
                    "another transaction kept SQLite's write lock past the busy timeout".into(),
                ));
            }
        };
        reply.map_err(|_| create_closed_error())?
    }
}
