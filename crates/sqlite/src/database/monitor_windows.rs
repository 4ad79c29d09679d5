//! Windows does not let a file that SQLite has open be renamed or deleted, so there is no replacement to detect.

use super::open_file::FileStatus;
use crate::error::Result;
use rusqlite::Connection;
use std::{path::Path, time::Duration};

pub(super) struct FileMonitor;

impl FileMonitor {
    pub(super) fn new(_path: &Path, _connection: &Connection) -> Result<Self> {
        Ok(Self)
    }

    pub(super) fn get_status(&mut self) -> Result<FileStatus> {
        Ok(FileStatus::Current)
    }

    pub(super) fn is_overwritten(&self) -> bool {
        false
    }

    pub(super) fn remove_stale_wal(&self) -> Result<()> {
        Ok(())
    }

    pub(super) fn allows_checkpoint_on_close(&self) -> Result<bool> {
        Ok(true)
    }
}

pub(super) fn has_moved(_connection: &Connection) -> Result<bool> {
    Ok(false)
}

pub(super) fn wait_for_stale_wal_removal(_path: &Path, _timeout: Duration) -> Result<()> {
    Ok(())
}
