//! Creates and restores backups, and finds exactly which changes a restore destroys.
//!
//! Each method lists the table `change` at a moment after which no other change can commit before the restore.

use crate::{schedule::RestoreMethod, sql};
use anyhow::{Context, ensure};
use rusqlite::backup::StepResult;
use sendoff_test_support::{Postgres, psql};
use std::path::{Path, PathBuf};

const LIST_CHANGES: &str = "select id from change";

pub enum Backup {
    /// The output of `pg_dump`.
    Dump(String),
    /// A copy of the data directory, which [`Postgres`] keeps.
    DataDirectory,
    SqliteFile {
        database_path: PathBuf,
        backup_path: PathBuf,
    },
}

impl Backup {
    pub fn create(method: RestoreMethod, database: &sql::Database, server: Option<&Postgres>) -> anyhow::Result<Self> {
        Ok(match (method, database, server) {
            (RestoreMethod::Logical, _, Some(server)) => Self::Dump(sendoff_test_support::dump(&server.url())),
            (RestoreMethod::Physical, _, Some(server)) => {
                server.create_base_backup();
                Self::DataDirectory
            }
            (RestoreMethod::BackupApi, sql::Database::Sqlite(database_path), _) => {
                let backup_path = database_path.with_extension("backup");
                copy_sqlite_database(database_path, &backup_path, || Ok(()))?;
                Self::SqliteFile { database_path: database_path.clone(), backup_path }
            }
            _ => anyhow::bail!("the restore method {method:?} does not apply to {:?}", database.engine()),
        })
    }
}

/// Drops and loads every table in one transaction. Returns the ids of the changes that it replaced.
pub fn restore_dump(url: &str, dump: &str) -> anyhow::Result<Vec<i64>> {
    let script = format!(
        "begin;
         lock table change;
         {LIST_CHANGES};
         \\o /dev/null
         drop schema sendoff, public cascade;
         create schema public;
         {dump}
         commit;"
    );
    parse_ids(&psql(url, &script))
}

/// Makes every later change fail on a server that is about to be replaced. Returns the ids of its changes.
pub fn reject_further_changes(url: &str) -> anyhow::Result<Vec<i64>> {
    let constraint = "alter table change add constraint server_is_being_replaced check (false) not valid";
    parse_ids(&psql(url, &format!("{constraint}; {LIST_CHANGES};")))
}

/// Overwrites the database through SQLite's backup API. Returns the ids of the changes that it replaced.
pub fn restore_sqlite_file(database_path: &Path, backup_path: &Path) -> anyhow::Result<Vec<i64>> {
    copy_sqlite_database(backup_path, database_path, || list_sqlite_changes(database_path))
}

/// Returns the ids of the changes that the database at `url` holds.
pub fn list_changes(url: &str) -> anyhow::Result<Vec<i64>> {
    match sql::Database::at(url)? {
        sql::Database::Postgres(_) => parse_ids(&psql(url, LIST_CHANGES)),
        sql::Database::Sqlite(path) => list_sqlite_changes(&path),
    }
}

fn list_sqlite_changes(path: &Path) -> anyhow::Result<Vec<i64>> {
    Ok(sql::query_sqlite(&sql::open_sqlite(path)?, LIST_CHANGES)?.concat())
}

/// Calls `on_locked` while it holds the write lock of `target_path`, whose readers still see the old content.
fn copy_sqlite_database<T>(
    source_path: &Path,
    target_path: &Path,
    on_locked: impl FnOnce() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let (source, mut target) = (sql::open_sqlite(source_path)?, sql::open_sqlite_without_backoff(target_path)?);
    let copy = rusqlite::backup::Backup::new(&source, &mut target)?;
    let first_step = copy.step(1)?;
    ensure!(first_step == StepResult::More, "cannot lock {}: {first_step:?}", target_path.display());
    let output = on_locked()?;
    let last_step = copy.step(-1)?;
    ensure!(last_step == StepResult::Done, "cannot copy {}: {last_step:?}", source_path.display());
    Ok(output)
}

fn parse_ids(psql_output: &str) -> anyhow::Result<Vec<i64>> {
    psql_output.lines().map(|line| line.parse().with_context(|| format!("{line:?} is not a change id"))).collect()
}
