use super::{ClockOffset, read_log, run_blocking};
use crate::{
    TestApp,
    test_database::{Clock, TestDatabase},
};
use sendoff_core::{BoxError, Envelope, Store};
use sendoff_sqlite::SqliteStore;
use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tempfile::TempDir;

struct ScratchFile {
    clock_offset: ClockOffset,
    store: Arc<SqliteStore>,
    path: PathBuf,
    _directory: TempDir,
}

impl ScratchFile {
    async fn create() -> Result<Self, BoxError> {
        let directory = TempDir::new()?;
        let path = directory.path().join("test.db");
        let store = Arc::new(SqliteStore::open(&path).await?);
        store.migrate().await?;
        Ok(Self { clock_offset: ClockOffset::default(), store, path, _directory: directory })
    }
}

impl TestDatabase for ScratchFile {
    fn share_clock(&self) -> Clock {
        self.clock_offset.share_clock()
    }

    fn advance_clock(&self, duration: Duration) -> Result<(), BoxError> {
        self.store.set_clock_offset(self.clock_offset.add_duration(duration));
        Ok(())
    }

    fn list_events(&self) -> Result<Vec<Envelope>, BoxError> {
        Ok(run_blocking(read_log(&*self.store))?)
    }
}

impl TestApp {
    /// An app on a temporary SQLite file that has sendoff's tables. Dropping the app deletes the file.
    ///
    /// # Panics
    ///
    /// If the file cannot be created.
    pub async fn on_sqlite() -> Self {
        let file = crate::app::expect_success(ScratchFile::create().await, "creating the SQLite file");
        Self::on_database(file.store.clone(), file)
    }

    /// The SQLite file, for the application's own connections. It panics on another store.
    #[track_caller]
    pub fn sqlite_path(&self) -> &Path {
        &self.get_database::<ScratchFile>("`sqlite_path` needs `TestApp::on_sqlite`").path
    }
}
