//! Opens connections, and explains why a file cannot be opened.

use super::{create_misconfigured_error, create_unavailable_error, monitor};
use crate::{
    error::{Error, Result},
    schema,
    sql::ConnectionExt,
};
use rusqlite::{Connection, ErrorCode, OpenFlags};
use sendoff_core::StoreError;
use std::{
    path::Path,
    time::{Duration, Instant},
};

/// Without `fullfsync`, a commit on macOS stops in the drive's cache. Other systems ignore it.
pub(super) const DURABILITY_PRAGMAS: &str = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON";

const NO_WAL: &str = "cannot use a write-ahead log; move it to a local disk";
const INCOMPLETE: &str = "was replaced by a file that is not a complete database; finish or repeat the restore";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OpenMode {
    Create,
    Existing,
    /// The file has replaced an open one, and a copy into it may be in progress.
    Replacement,
}

/// Opens the file without reading it, and so without opening its WAL.
pub(super) fn open_connection(path: &Path, busy_timeout: Duration, mode: OpenMode) -> Result<Connection> {
    let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    flags.set(OpenFlags::SQLITE_OPEN_CREATE, mode == OpenMode::Create);
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(busy_timeout)?;
    connection.set_prepared_statement_cache_capacity(128);
    Ok(connection)
}

/// Opens the store's first connection to a file, and puts the file in WAL mode.
pub(super) fn open_first_connection(path: &Path, busy_timeout: Duration, mode: OpenMode) -> Result<Connection> {
    let connection = open_connection(path, busy_timeout, mode)?;
    monitor::wait_for_stale_wal_removal(path, busy_timeout)?;
    if mode == OpenMode::Replacement {
        require_complete_file(&connection, path)?;
    }
    enter_wal_mode(&connection, path, busy_timeout)?;
    connection.execute_batch(DURABILITY_PRAGMAS)?;
    schema::read_version(&connection)?;
    Ok(connection)
}

/// SQLite reports missing pages as corruption, but would initialize an empty file and accept a partial last page.
fn require_complete_file(connection: &Connection, path: &Path) -> Result<()> {
    let file_size = path.metadata()?.len();
    let page_count = connection.query_value::<u32>("PRAGMA page_count", [])?.unwrap_or(0);
    let page_size = connection.query_value::<u32>("PRAGMA page_size", [])?.unwrap_or(0);
    if file_size == 0 || page_count == 0 || !file_size.is_multiple_of(page_size.into()) {
        return Err(create_unavailable_error(path, INCOMPLETE).into());
    }
    Ok(())
}

fn enter_wal_mode(connection: &Connection, path: &Path, busy_timeout: Duration) -> Result<()> {
    let deadline = Instant::now() + busy_timeout;
    loop {
        match connection.query_row("PRAGMA journal_mode = WAL", [], |row| row.get::<_, String>(0)) {
            Ok(mode) if mode == "wal" => return Ok(()),
            Ok(_) => return Err(create_misconfigured_error(path, NO_WAL).into()),
            // Of two connections that race to switch, one fails at once, whatever its busy timeout.
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2));
            }
            Err(error) => return Err(error.into()),
        }
    }
}

pub(super) fn explain_open_error(error: Error, path: &Path, mode: OpenMode) -> StoreError {
    let Error::Sqlite(cause) = &error else { return error.into() };
    let problem = match cause.sqlite_error_code() {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) if mode == OpenMode::Replacement => INCOMPLETE,
        Some(ErrorCode::NotADatabase) => "is not a SQLite database; name another file",
        _ if path.is_dir() => "is a directory; name a file in it",
        _ if !path.parent().is_some_and(Path::is_dir) => "is in a directory that does not exist; create the directory",
        _ if mode == OpenMode::Existing && !path.exists() => {
            "does not exist; check the path, or use mode=rwc to create it"
        }
        Some(ErrorCode::CannotOpen) => "cannot be opened; let this user write to it and to its directory",
        _ => return error.into(),
    };
    // A restore may not have finished, and the next call opens the file again.
    let create_error =
        if mode == OpenMode::Replacement { create_unavailable_error } else { create_misconfigured_error };
    create_error(path, problem)
}
