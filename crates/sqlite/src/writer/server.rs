//! The loop of the writer's thread.

use super::{
    connection::{WorkOutcome, WriteConnection},
    open_transaction::{Step, StepQueue},
    request::{Reply, Request, RequestKind},
};
use crate::{database::Database, error::Result};
use sendoff_core::{Notification, StoreError};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{Receiver, RecvTimeoutError, TryRecvError},
    },
    time::{Duration, Instant},
};
use tokio::sync::broadcast;

/// A transaction's next step usually arrives sooner than a sleeping thread wakes, and the lock is held meanwhile.
const SPIN_DURATION: Duration = Duration::from_micros(100);
/// How often a waiting thread checks the file. Until a check, the WAL of a replaced file stays beside the new one.
const FILE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Why a transaction has no further work.
pub(super) enum TransactionEnd {
    Commit(Reply),
    Rollback(Reply),
    Dropped,
    TimedOut,
    /// SQLite rolled back its whole transaction.
    RolledBack,
}

pub(super) struct Server {
    pub(super) database: Arc<Database>,
    pub(super) requests: Receiver<Request>,
    /// The request that ended a group.
    pub(super) next_request: Option<Request>,
    pub(super) notifications: broadcast::Sender<Notification>,
    pub(super) is_failing: Arc<AtomicBool>,
}

impl Server {
    pub(super) fn run(mut self) {
        let mut connection = None;
        loop {
            match self.next_request.take().map_or_else(|| self.requests.recv_timeout(FILE_CHECK_INTERVAL), Ok) {
                Ok(request) if request.claim() => self.serve_request(&mut connection, request),
                Ok(_cancelled) => {}
                Err(RecvTimeoutError::Timeout) => {
                    // The next request reports an error. Closing the connection releases a replaced file.
                    if let Ok(file) = self.database.get_current_file() {
                        connection.take_if(|connection| !connection.uses_file(&file));
                    }
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn serve_request(&mut self, connection: &mut Option<WriteConnection>, request: Request) {
        match (self.begin(connection, request.deadline), request.kind) {
            (Ok(connection), RequestKind::Write(work)) => self.serve_writes(connection, work, request.reply),
            (Ok(connection), RequestKind::Transaction(steps)) => {
                let _ = request.reply.send(Ok(()));
                self.serve_transaction(connection, &steps);
            }
            (Ok(connection), RequestKind::Grouped(steps)) => self.serve_grouped(connection, steps, request.reply),
            (Err(error), _) => drop(request.reply.send(self.record_result(Err(error)))),
        }
    }

    /// Begins a transaction on the file that is at the path, for which it opens a connection if `slot` has none.
    fn begin<'a>(&self, slot: &'a mut Option<WriteConnection>, deadline: Instant) -> Result<&'a mut WriteConnection> {
        let file = self.database.get_current_file()?;
        let connection = match slot.take().filter(|connection| connection.uses_file(&file)) {
            Some(connection) => slot.insert(connection),
            None => slot.insert(WriteConnection::open(file, self.notifications.clone())?),
        };
        connection.begin(deadline)?;
        Ok(connection)
    }

    fn serve_transaction(&self, connection: &mut WriteConnection, steps: &StepQueue) {
        match self.run_steps(connection, steps, None) {
            TransactionEnd::Commit(reply) => drop(reply.send(self.record_result(connection.commit()))),
            TransactionEnd::Rollback(reply) => {
                connection.rollback();
                let _ = reply.send(Ok(()));
            }
            TransactionEnd::Dropped | TransactionEnd::TimedOut => connection.rollback(),
            TransactionEnd::RolledBack => {}
        }
    }

    /// Runs a transaction's work until it ends. None starts after `deadline`.
    pub(super) fn run_steps(
        &self,
        connection: &mut WriteConnection,
        steps: &StepQueue,
        deadline: Option<Instant>,
    ) -> TransactionEnd {
        loop {
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let step = receive_step(&steps.receiver, timeout.unwrap_or(FILE_CHECK_INTERVAL));
            let is_overdue = deadline.is_some_and(|deadline| deadline <= Instant::now());
            match step {
                Ok(Step::Commit(reply)) => return TransactionEnd::Commit(reply),
                Ok(Step::Rollback(reply)) => return TransactionEnd::Rollback(reply),
                Err(RecvTimeoutError::Disconnected) => return TransactionEnd::Dropped,
                step if is_overdue => {
                    // Before `step` is dropped, which makes its caller read the flag.
                    steps.set_group_aborted();
                    drop(step);
                    return TransactionEnd::TimedOut;
                }
                Ok(Step::Run(origin, work)) => {
                    if let WorkOutcome::RolledBack { .. } = connection.run(origin, work) {
                        return TransactionEnd::RolledBack;
                    }
                }
                Err(RecvTimeoutError::Timeout) => drop(self.database.get_current_file()),
            }
        }
    }

    /// Updates `is_failing` from the result of a commit, or the error of a `BEGIN`.
    pub(super) fn record_result(&self, result: Result<()>) -> Result<(), StoreError> {
        let result = result.map_err(StoreError::from);
        if matches!(result, Ok(()) | Err(StoreError::Unavailable(_))) {
            self.is_failing.store(result.is_err(), Relaxed);
        }
        result
    }
}

fn receive_step(steps: &Receiver<Step>, timeout: Duration) -> Result<Step, RecvTimeoutError> {
    let started_at = Instant::now();
    while started_at.elapsed() < SPIN_DURATION {
        match steps.try_recv() {
            Err(TryRecvError::Empty) => std::thread::yield_now(),
            result => return result.map_err(|_| RecvTimeoutError::Disconnected),
        }
    }
    steps.recv_timeout(timeout)
}
