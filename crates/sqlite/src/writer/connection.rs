//! The writing connection, and the statements that control its transaction.

use super::{
    guard::TransactionGuard,
    lock::WriteLock,
    request::{PendingNotifications, SqlOrigin, Work},
};
use crate::{database::OpenFile, error::Result, event_log, sql::ConnectionExt};
use rusqlite::Connection;
use sendoff_core::Notification;
use std::{mem, sync::Arc, time::Instant};
use tokio::sync::broadcast;

// The comments keep an application's `COMMIT` from hitting these in the statement cache, which skips the authorizer.
const COMMIT: &str = "COMMIT -- sendoff";
const ROLLBACK: &str = "ROLLBACK -- sendoff";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WorkOutcome {
    Succeeded,
    /// The transaction is still open.
    Failed,
    /// SQLite rolled back the whole transaction.
    RolledBack {
        /// The work ignored the error of the statement that caused it.
        work_succeeded: bool,
    },
}

pub(super) struct WriteConnection {
    connection: Connection,
    guard: TransactionGuard,
    lock: WriteLock,
    pending: PendingNotifications,
    notifications: broadcast::Sender<Notification>,
    /// Declared after `connection`, because the file's own connection must be the last to close.
    file: Arc<OpenFile>,
}

impl WriteConnection {
    pub(super) fn open(file: Arc<OpenFile>, notifications: broadcast::Sender<Notification>) -> Result<Self> {
        let mut connection = file.open_writer()?;
        let (lock, guard) = (WriteLock::new(&mut connection)?, TransactionGuard::install(&mut connection)?);
        Ok(Self { connection, guard, lock, pending: PendingNotifications::default(), notifications, file })
    }

    pub(super) fn uses_file(&self, file: &Arc<OpenFile>) -> bool {
        Arc::ptr_eq(&self.file, file)
    }

    pub(super) fn begin(&mut self, deadline: Instant) -> Result<()> {
        self.pending = PendingNotifications::default();
        self.lock.acquire(&self.connection, deadline).inspect_err(|_| self.rollback())?;
        Ok(())
    }

    pub(super) fn run(&mut self, origin: SqlOrigin, work: Work) -> WorkOutcome {
        self.guard.set_application_sql(origin == SqlOrigin::Application);
        let succeeded = work(&self.connection, &mut self.pending);
        self.guard.set_application_sql(false);
        if self.guard.take_rollback() || self.connection.is_autocommit() {
            // The application's SQL may have opened another transaction since, with `SAVEPOINT`.
            self.rollback();
            return WorkOutcome::RolledBack { work_succeeded: succeeded };
        }
        if succeeded { WorkOutcome::Succeeded } else { WorkOutcome::Failed }
    }

    /// Runs `work` in a savepoint, which is rolled back if `work` fails.
    pub(super) fn run_atomically(&mut self, work: Work) -> Result<WorkOutcome> {
        self.open_savepoint()?;
        let outcome = self.run(SqlOrigin::Store, work);
        match outcome {
            WorkOutcome::Succeeded => self.release_savepoint()?,
            WorkOutcome::Failed => self.rollback_savepoint()?,
            WorkOutcome::RolledBack { .. } => {}
        }
        Ok(outcome)
    }

    /// Starts one member of a group.
    pub(super) fn open_savepoint(&self) -> Result<()> {
        self.execute("SAVEPOINT sendoff_member -- sendoff")
    }

    /// Also closes the savepoints that the member left open.
    pub(super) fn release_savepoint(&self) -> Result<()> {
        self.execute("RELEASE sendoff_member -- sendoff")
    }

    pub(super) fn rollback_savepoint(&self) -> Result<()> {
        self.execute("ROLLBACK TO sendoff_member -- sendoff")?;
        self.release_savepoint()
    }

    /// `Ok` means that the transaction is durable in the file that is at the database's path.
    pub(super) fn commit(&mut self) -> Result<()> {
        // Before, because a commit can start a checkpoint, which would write old pages into an overwritten file.
        self.file.require_current().and_then(|()| self.execute(COMMIT)).inspect_err(|_| self.rollback())?;
        self.lock.record_release();
        self.file.require_current()?;
        let PendingNotifications { has_staged_events, has_control_change } = mem::take(&mut self.pending);
        if has_staged_events {
            // Queried, because a savepoint may have rolled back the ids that staging returned.
            let _ = self
                .notifications
                .send(event_log::get_head(&self.connection).map_or(Notification::Staged, Notification::Head));
        }
        if has_control_change {
            let _ = self.notifications.send(Notification::Control);
        }
        Ok(())
    }

    pub(super) fn rollback(&mut self) {
        if !self.connection.is_autocommit() {
            // If this fails, so does the next `BEGIN`, which returns the error and calls this again.
            let _ = self.execute(ROLLBACK);
        }
        self.guard.take_rollback();
        self.lock.record_release();
    }

    fn execute(&self, sql: &str) -> Result<()> {
        self.connection.execute_cached(sql, [])?;
        Ok(())
    }
}
