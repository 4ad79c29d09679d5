//! Compares an open database file and its WAL with what is at their paths.
//!
//! Nothing here opens the database file: closing any descriptor of it releases this process's POSIX locks on it.

use super::{
    create_misconfigured_error, create_unavailable_error,
    open_file::FileStatus,
    overwrite::OverwriteDetector,
    wal_files::{FileId, WalFiles, find_file_id, find_metadata},
};
use crate::error::Result;
use rusqlite::{Connection, FileControl, MAIN_DB};
use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub(super) struct FileMonitor {
    path: PathBuf,
    /// `path` with symbolic links resolved, from which SQLite derives the WAL's path.
    resolved_path: PathBuf,
    id: FileId,
    wal_files: WalFiles,
    detector: OverwriteDetector,
    /// Never reset once the content at the inode is not what the WAL was written for.
    overwrite: Option<Overwrite>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Overwrite {
    Confirmed,
    /// The file changed after `-wal` or `-shm` was deleted. A process with new ones may have checkpointed.
    Suspected,
}

impl FileMonitor {
    /// `connection` has read the file in WAL mode.
    pub(super) fn new(path: &Path, connection: &Connection) -> Result<Self> {
        let resolved_path = path.canonicalize()?;
        let id = FileId::from(&resolved_path.metadata()?);
        let Some(wal_files) = WalFiles::open(&resolved_path)?.filter(WalFiles::has_shm) else {
            let problem = "lost its -wal or -shm file; close every connection to it";
            return Err(create_unavailable_error(path, problem).into());
        };
        let detector = OverwriteDetector::new(&resolved_path, &wal_files.shm_path)?;
        if has_moved(connection)? {
            return Err(create_unavailable_error(path, "was replaced while it was being opened; retry").into());
        }
        wal_files.record_owner(id);
        Ok(Self { path: path.to_owned(), resolved_path, id, wal_files, detector, overwrite: None })
    }

    pub(super) fn get_status(&mut self) -> Result<FileStatus> {
        // Read before the file's metadata, as `OverwriteDetector` requires.
        let checkpoint = self.detector.read_checkpoint_state();
        let Some(metadata) = find_metadata(&self.path)? else { return Ok(FileStatus::Missing) };
        if FileId::from(&metadata) != self.id {
            return Ok(FileStatus::Replaced);
        }
        let has_wal = self.wal_files.are_at_paths()?;
        if self.overwrite.is_none() {
            self.overwrite = if has_wal {
                self.detector.detect_overwrite(checkpoint, &metadata).then_some(Overwrite::Confirmed)
            } else {
                self.detector.is_modified(&metadata).then_some(Overwrite::Suspected)
            };
        }
        Ok(match self.overwrite {
            Some(_) => FileStatus::Overwritten,
            None if has_wal => FileStatus::Current,
            None => FileStatus::WalDeleted,
        })
    }

    pub(super) fn is_overwritten(&self) -> bool {
        self.overwrite.is_some()
    }

    /// Unlinks `-wal` and `-shm` if they are beside a file that they do not belong to. SQLite would apply them to it.
    pub(super) fn remove_stale_wal(&self) -> Result<()> {
        // If only a symbolic link changed, the old file is still valid at `resolved_path`.
        if self.overwrite == Some(Overwrite::Confirmed) || find_file_id(&self.resolved_path)? != Some(self.id) {
            self.wal_files.remove()?;
        }
        Ok(())
    }

    /// True for a deleted WAL too, whose commits a checkpoint saves.
    pub(super) fn allows_checkpoint_on_close(&self) -> Result<bool> {
        Ok(!self.is_overwritten() && (self.wal_files.are_at_paths()? || !self.wal_files.is_any_wal_at_path()?))
    }
}

/// Whether the file that `connection` has open is no longer at its path.
pub(super) fn has_moved(connection: &Connection) -> Result<bool> {
    let mut has_moved = 0;
    connection.file_control(Some(MAIN_DB), FileControl::HasMoved(&mut has_moved))?;
    Ok(has_moved != 0)
}

/// Keeps a new connection from applying the WAL of a file that was at `path` before.
///
/// A store that has the old file open removes that WAL. Inode numbers alone do not justify deleting commits here.
pub(super) fn wait_for_stale_wal_removal(path: &Path, timeout: Duration) -> Result<()> {
    let (path, deadline) = (path.canonicalize()?, Instant::now() + timeout);
    let metadata = path.metadata()?;
    while let Some(wal_files) = WalFiles::open(&path)?
        && wal_files.has_other_owner(FileId::from(&metadata))
    {
        if metadata.len() == 0 {
            // SQLite deletes the `-wal` of an empty database too, but would keep using the `-shm`.
            return Ok(wal_files.remove()?);
        }
        if Instant::now() >= deadline {
            let problem = "has a -wal file that belongs to a database file that was replaced; after a restore, delete \
                           the -wal and -shm files; if they do belong to this file, run `PRAGMA wal_checkpoint` on it \
                           in the sqlite3 shell";
            return Err(create_misconfigured_error(&path, problem).into());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
