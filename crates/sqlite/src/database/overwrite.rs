//! Detects a write to an open database file that did not come from SQLite, such as `cp backup.db app.db`.
//!
//! In WAL mode only a checkpoint writes to that file, and every checkpoint, in any process, shows in the `-shm` file.
//! A change of content between two samples with the same idle [`CheckpointState`] is therefore an overwrite. One that
//! coincides with a checkpoint, or keeps the [`Fingerprint`], is not detected.

use super::wal_files::FileId;
use crate::sql::ConnectionExt;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, OpenFlags};
use std::{
    fs::{File, Metadata},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt},
    },
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::SystemTime,
};

// Offsets in the WAL-index header, which SQLite's file format documents.
const SALT_OFFSET: usize = 32;
const BACKFILL_OFFSET: usize = 96;
const BACKFILL_ATTEMPTED_OFFSET: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CheckpointState {
    /// Changes when the WAL restarts, which resets the counter.
    salt: [u8; 8],
    backfilled_frame_count: [u8; 4],
}

/// Tells a write from a `touch`.
struct Fingerprint {
    file_size: u64,
    /// The schema cookie and the number of free pages. `None` if they could not be read.
    header: Option<[i64; 2]>,
}

struct Sample {
    checkpoint: CheckpointState,
    fingerprint: Fingerprint,
}

pub(super) struct OverwriteDetector {
    /// Opens the database file alone, without its WAL and without locks.
    immutable_uri: String,
    shm: Arc<File>,
    size_and_mtime: (u64, Option<SystemTime>),
    /// `None` while a checkpoint is incomplete.
    sample: Option<Sample>,
}

impl OverwriteDetector {
    pub(super) fn new(database_path: &Path, shm_path: &Path) -> io::Result<Self> {
        let encoded_path = percent_encode(database_path.as_os_str().as_bytes(), NON_ALPHANUMERIC);
        let immutable_uri = format!("file:{encoded_path}?immutable=1");
        let mut detector = Self { immutable_uri, shm: open_shm(shm_path)?, size_and_mtime: (0, None), sample: None };
        detector.detect_overwrite(detector.read_checkpoint_state(), &database_path.metadata()?);
        Ok(detector)
    }

    /// `None` if a checkpoint is running or was interrupted, or none has run since SQLite recovered the WAL.
    pub(super) fn read_checkpoint_state(&self) -> Option<CheckpointState> {
        let mut header = [0; BACKFILL_ATTEMPTED_OFFSET + 4];
        self.shm.read_exact_at(&mut header, 0).ok()?;
        let salt = *header[SALT_OFFSET..].first_chunk()?;
        let backfilled_frame_count = *header[BACKFILL_OFFSET..].first_chunk()?;
        // A checkpoint raises the attempted count before its first write, and the other one after its last.
        let is_idle = header[BACKFILL_ATTEMPTED_OFFSET..] == backfilled_frame_count;
        is_idle.then_some(CheckpointState { salt, backfilled_frame_count })
    }

    /// Whether the size or the modification time changed since the last `detect_overwrite`.
    pub(super) fn is_modified(&self, metadata: &Metadata) -> bool {
        get_size_and_mtime(metadata) != self.size_and_mtime
    }

    /// Compares the file with the last sample, and takes a new one. `checkpoint` was read before `metadata`.
    pub(super) fn detect_overwrite(&mut self, checkpoint: Option<CheckpointState>, metadata: &Metadata) -> bool {
        if !self.is_modified(metadata) && checkpoint == self.sample.as_ref().map(|sample| sample.checkpoint) {
            return false;
        }
        self.size_and_mtime = get_size_and_mtime(metadata);
        let previous = self.sample.take();
        self.sample = checkpoint.map(|checkpoint| Sample {
            checkpoint,
            fingerprint: Fingerprint { file_size: metadata.len(), header: self.read_header() },
        });
        let (Some(previous), Some(current)) = (previous, &self.sample) else { return false };
        // Read again, because a checkpoint may have started after `checkpoint` was read.
        self.read_checkpoint_state() == Some(previous.checkpoint) && previous.fingerprint.differs(&current.fingerprint)
    }

    /// Reads through SQLite, which defers closing a descriptor while this process has locks on the file.
    fn read_header(&self) -> Option<[i64; 2]> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(&self.immutable_uri, flags).ok()?;
        let read_pragma = |sql| connection.query_value(sql, []).ok().flatten();
        Some([read_pragma("PRAGMA schema_version")?, read_pragma("PRAGMA freelist_count")?])
    }
}

impl Fingerprint {
    fn differs(&self, other: &Self) -> bool {
        self.file_size != other.file_size || self.header.zip(other.header).is_some_and(|(left, right)| left != right)
    }
}

fn get_size_and_mtime(metadata: &Metadata) -> (u64, Option<SystemTime>) {
    (metadata.len(), metadata.modified().ok())
}

/// Returns this process's one descriptor for the `-shm` file at `path`.
///
/// Closing a descriptor would release the POSIX locks of every SQLite connection in this process. Each therefore stays
/// open until a later call finds that its file was unlinked.
fn open_shm(path: &Path) -> io::Result<Arc<File>> {
    static OPEN_FILES: Mutex<Vec<(FileId, Arc<File>)>> = Mutex::new(Vec::new());
    let mut open_files = OPEN_FILES.lock().unwrap_or_else(PoisonError::into_inner);
    open_files.retain(|(_, file)| !file.metadata().is_ok_and(|metadata| metadata.nlink() == 0));
    let id = FileId::from(&path.metadata()?);
    if let Some((_, file)) = open_files.iter().find(|(open_id, _)| *open_id == id) {
        return Ok(file.clone());
    }
    let file = Arc::new(File::open(path)?);
    open_files.push((id, file.clone()));
    Ok(file)
}
