//! The database's path, and the file that is at that path now.
//!
//! SQLite connections stay on the file that they opened, so a restore by `mv` or `rm` would leave them writing to an
//! unlinked one. Every read and write therefore starts from [`Database::get_current_file`].

mod connect;
#[cfg_attr(not(unix), path = "database/monitor_windows.rs")]
mod monitor;
mod open_file;
#[cfg(unix)]
mod overwrite;
#[cfg(unix)]
mod wal_files;

pub(crate) use open_file::OpenFile;

use crate::error::{Result, create_closed_error};
use connect::OpenMode;
use open_file::FileStatus;
use rusqlite::Connection;
use sendoff_core::StoreError;
use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

/// What the caller asked to open.
pub(crate) struct OpenOptions {
    path: PathBuf,
    pub(crate) create: bool,
    pub(crate) busy_timeout: Duration,
}

impl OpenOptions {
    pub(crate) fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), create: true, busy_timeout: Duration::from_secs(5) }
    }
}

pub(crate) struct Database {
    /// Absolute, because the working directory may change. Symbolic links are not resolved, because they may too.
    pub(crate) path: PathBuf,
    pub(crate) busy_timeout: Duration,
    pub(crate) clock: crate::clock::Clock,
    /// `None` once the store is closed.
    file: Mutex<Option<Arc<OpenFile>>>,
}

impl Database {
    pub(crate) fn open(OpenOptions { path, create, busy_timeout }: OpenOptions) -> Result<Self, StoreError> {
        if path == Path::new(":memory:") {
            return Err(create_in_memory_error());
        }
        let path = std::path::absolute(path)
            .map_err(|_| StoreError::Misconfigured("name a database file, as in sqlite://app.db".to_owned()))?;
        let file = OpenFile::open(&path, busy_timeout, if create { OpenMode::Create } else { OpenMode::Existing })?;
        Ok(Self { path, busy_timeout, clock: Default::default(), file: Mutex::new(Some(Arc::new(file))) })
    }

    /// Returns the file that is at the path, which it opens if the previous one was replaced.
    pub(crate) fn get_current_file(&self) -> Result<Arc<OpenFile>> {
        let mut file = self.lock_file();
        let file = file.as_mut().ok_or_else(create_closed_error)?;
        match file.check()? {
            FileStatus::Replaced => *file = Arc::new(file.open_replacement()?),
            status => status.require_current(&self.path)?,
        }
        Ok(file.clone())
    }

    /// Requires the application's `connection` to be on the file at the path: no worker reads any other.
    pub(crate) fn require_same_file(&self, connection: &Connection) -> Result<()> {
        let connection_path = Path::new(connection.path().unwrap_or_default());
        self.require_same_path(connection_path)?;
        if monitor::has_moved(connection)? {
            let problem = "was replaced or deleted after this connection opened it; open a new connection";
            return Err(create_unavailable_error(&self.path, problem).into());
        }
        Ok(())
    }

    /// [`require_same_file`](Self::require_same_file), as far as the path of a connection shows it.
    pub(crate) fn require_same_path(&self, connection_path: &Path) -> Result<()> {
        let is_same_path = connection_path == self.path
            || matches!((connection_path.canonicalize(), self.path.canonicalize()), (Ok(left), Ok(right)) if left == right);
        if !is_same_path {
            let problem = "holds the store, but this connection is to another database; open both on one file";
            return Err(create_misconfigured_error(&self.path, problem).into());
        }
        let Some(file) = self.lock_file().clone() else { return Ok(()) };
        match file.check()? {
            // The connection is on the new file. Reopening here could wait for the lock that it holds.
            FileStatus::Replaced => Ok(()),
            status => status.require_current(&self.path),
        }
    }

    /// Blocks: closing the last connection checkpoints the WAL.
    pub(crate) fn close(&self) {
        self.lock_file().take();
    }

    fn lock_file(&self) -> MutexGuard<'_, Option<Arc<OpenFile>>> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn create_misconfigured_error(path: &Path, problem: &str) -> StoreError {
    StoreError::Misconfigured(format!("{path:?} {problem}"))
}

fn create_unavailable_error(path: &Path, problem: &str) -> StoreError {
    StoreError::Unavailable(format!("{path:?} {problem}").into())
}

pub(crate) fn create_in_memory_error() -> StoreError {
    StoreError::Misconfigured(
        "an in-memory SQLite database cannot be shared between connections; name a file, or use the memory:// store"
            .to_owned(),
    )
}
