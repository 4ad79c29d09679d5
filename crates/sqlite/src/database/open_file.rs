//! One database file that the store has open, whether or not it is still at its path.

use super::{
    connect::{self, DURABILITY_PRAGMAS, OpenMode},
    create_unavailable_error,
    monitor::FileMonitor,
};
use crate::error::Result;
use rusqlite::{Connection, config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE};
use sendoff_core::StoreError;
use std::{
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

/// Lets a restore script finish: in `mv backup.db app.db; rm -f app.db-*`, the `rm` must not find the new file's WAL.
const REOPEN_DELAY: Duration = Duration::from_millis(250);

/// How an open file relates to what is at its path.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(unix), expect(dead_code))]
pub(super) enum FileStatus {
    Current,
    Missing,
    /// The path names another inode.
    Replaced,
    /// The inode is the same, and something other than SQLite wrote to it.
    Overwritten,
    /// The inode is the same, and the `-wal` or `-shm` file is not.
    WalDeleted,
}

impl FileStatus {
    pub(super) fn require_current(self, path: &Path) -> Result<()> {
        // The last two need a restart. SQLite keeps one `-shm` mapping for each inode in a process, so a new connection
        // would share the stale mapping of any other, and the store cannot close the application's connections.
        let problem = match self {
            Self::Current => return Ok(()),
            Self::Missing => "does not exist any more; restore it",
            Self::Replaced => "was replaced during this transaction; retry it",
            Self::Overwritten => {
                "was overwritten in place while it was open, which can corrupt it; stop every process that uses it, \
                 delete its -wal and -shm files, repeat the restore, and restart"
            }
            Self::WalDeleted => {
                "lost its -wal or -shm file while it was open; stop every process that uses it, and restart"
            }
        };
        Err(create_unavailable_error(path, problem).into())
    }
}

/// The owner of every connection to the file holds this too, so `State::connection` closes last.
pub(crate) struct OpenFile {
    path: PathBuf,
    busy_timeout: Duration,
    idle_readers: Mutex<Vec<Connection>>,
    state: Mutex<State>,
    reopen_at: OnceLock<Instant>,
}

struct State {
    /// Keeps the inode numbers that `monitor` compares from being reused, and is the only one to checkpoint on close.
    connection: Connection,
    monitor: FileMonitor,
}

impl OpenFile {
    pub(super) fn open(path: &Path, busy_timeout: Duration, mode: OpenMode) -> Result<Self, StoreError> {
        let state = State::open(path, busy_timeout, mode);
        let state = Mutex::new(state.map_err(|error| connect::explain_open_error(error, path, mode))?);
        Ok(Self {
            path: path.to_owned(),
            busy_timeout,
            idle_readers: Mutex::default(),
            state,
            reopen_at: OnceLock::new(),
        })
    }

    /// Opens the file that has replaced this one. Blocks until [`REOPEN_DELAY`] after the first call.
    pub(super) fn open_replacement(&self) -> Result<Self, StoreError> {
        let reopen_at = self.reopen_at.get_or_init(|| Instant::now() + REOPEN_DELAY);
        std::thread::sleep(reopen_at.saturating_duration_since(Instant::now()));
        Self::open(&self.path, self.busy_timeout, OpenMode::Replacement)
    }

    /// Returns the status, after separating the WAL from a file that it no longer belongs to.
    pub(super) fn check(&self) -> Result<FileStatus> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner).check()
    }

    pub(crate) fn require_current(&self) -> Result<()> {
        self.check()?.require_current(&self.path)
    }

    pub(crate) fn open_writer(&self) -> Result<Connection> {
        self.open_connection(&format!(
            "{DURABILITY_PRAGMAS}; PRAGMA foreign_keys = ON; PRAGMA cache_size = -8192;
             PRAGMA journal_size_limit = 67108864"
        ))
    }

    pub(crate) fn take_reader(&self) -> Result<Connection> {
        let idle_reader = self.lock_idle_readers().pop();
        idle_reader.map_or_else(|| self.open_connection("PRAGMA query_only = ON"), Ok)
    }

    pub(crate) fn return_reader(&self, connection: Connection) {
        self.lock_idle_readers().push(connection);
    }

    fn open_connection(&self, pragmas: &str) -> Result<Connection> {
        let connection = connect::open_connection(&self.path, self.busy_timeout, OpenMode::Existing)?;
        connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        // SQLite opens the database by name above, and the WAL by name at the first read. Both must be this file's.
        self.require_current()?;
        connection.execute_batch(&format!("{pragmas}; PRAGMA schema_version"))?;
        self.require_current()?;
        Ok(connection)
    }

    fn lock_idle_readers(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle_readers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn open(path: &Path, busy_timeout: Duration, mode: OpenMode) -> Result<Self> {
        let connection = connect::open_first_connection(path, busy_timeout, mode)?;
        let monitor = FileMonitor::new(path, &connection)?;
        connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        // `check` must not wait for a transaction that is open on a replaced file.
        connection.busy_timeout(Duration::ZERO)?;
        Ok(Self { connection, monitor })
    }

    fn check(&mut self) -> Result<FileStatus> {
        let status = self.monitor.get_status()?;
        if matches!(status, FileStatus::Missing | FileStatus::Replaced) && !self.monitor.is_overwritten() {
            // A file that was renamed keeps its last commits. This writes through descriptors, never by name.
            let _ = self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
        }
        // A missing file may be renamed back, and then needs its WAL.
        if matches!(status, FileStatus::Replaced | FileStatus::Overwritten) {
            self.monitor.remove_stale_wal()?;
        }
        Ok(status)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let Ok(status) = self.check() else { return };
        if status == FileStatus::Missing {
            let _ = self.monitor.remove_stale_wal();
        }
        // The checkpoint on close also unlinks `-wal` and `-shm` by name. SQLite itself skips it for a moved file.
        if self.monitor.allows_checkpoint_on_close().unwrap_or(false) {
            let _ = self.connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false);
        }
    }
}
