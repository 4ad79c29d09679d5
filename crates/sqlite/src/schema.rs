use crate::{error::Result, sql::ConnectionExt};
use rusqlite::Connection;
use sendoff_core::{SchemaVersion, StoreError};
use sendoff_migrations::SQLITE;

pub(crate) const VERSION: u32 = SQLITE.len() as u32;

/// The SQL that creates or upgrades sendoff's tables, for an application's own migration tool.
///
/// It neither begins nor commits a transaction, and is safe to apply twice.
pub fn migration_sql() -> String {
    SQLITE.join("\n")
}

fn has_table(connection: &Connection, name: &str) -> Result<bool> {
    Ok(connection.query_value::<bool>("SELECT 1 FROM sqlite_master WHERE name = ?", [name])?.is_some())
}

/// The version in the file. An error if its format does not support this code.
pub(crate) fn read_version(connection: &Connection) -> Result<SchemaVersion> {
    if !has_table(connection, "sendoff_migrations")? {
        return Ok(SchemaVersion::default());
    }
    let format = connection.query_value("SELECT max(version) FROM sendoff_migrations", [])?.unwrap_or(0);
    let mut version = SchemaVersion { format, oldest_supported: format };
    if has_table(connection, "sendoff_compatibility")? {
        let sql = "SELECT oldest_supported FROM sendoff_compatibility WHERE version = ?";
        version.oldest_supported = connection.query_value(sql, [format])?.unwrap_or(format);
    }
    version.require_supported(VERSION)?;
    Ok(version)
}

/// Whether `migrate` has nothing to do.
pub(crate) fn is_current(connection: &Connection) -> Result<bool> {
    if read_version(connection)?.format < VERSION {
        return Ok(false);
    }
    require_consistent_tables(connection).map(|()| true)
}

fn require_consistent_tables(connection: &Connection) -> Result<()> {
    let sql = "SELECT 1 FROM sendoff_consumers FULL JOIN sendoff_checkpoints ON subscriber = id
               WHERE id IS NULL OR subscriber IS NULL";
    if connection.query_value::<bool>(sql, [])?.is_some() {
        let cause = "the tables `sendoff_consumers` and `sendoff_checkpoints` do not list the same consumers";
        return Err(StoreError::from_inconsistent_tables(cause).into());
    }
    Ok(())
}

pub(crate) fn require_current(connection: &Connection) -> Result<()> {
    Ok(read_version(connection)?.require_usable(VERSION)?)
}

/// Rewrites a row with its own value, to test whether the file accepts writes.
pub(crate) fn probe_write(connection: &Connection) -> Result<()> {
    connection.execute_cached("REPLACE INTO sendoff_migrations SELECT max(version) FROM sendoff_migrations", [])?;
    Ok(())
}

/// The caller holds the write lock, so the version cannot change after it is read.
pub(crate) fn migrate(connection: &Connection) -> Result<()> {
    for script in SQLITE.iter().skip(read_version(connection)?.format as usize) {
        connection.execute_batch(script)?;
    }
    require_consistent_tables(connection)
}
