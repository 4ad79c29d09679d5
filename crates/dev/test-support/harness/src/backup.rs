use crate::Db;
use anyhow::Result;
use rusqlite::{MAIN_DB, backup::Progress};
use tempfile::NamedTempFile;

/// A copy of a test's database, which can be restored in place while connections to it stay open.
pub enum Backup {
    /// A copy of the file.
    Sqlite(NamedTempFile),
    /// The output of `pg_dump`.
    Postgres(String),
}

impl Backup {
    /// Copies `db`, which must be SQLite or PostgreSQL.
    pub fn create(db: &Db) -> Result<Self> {
        if db.is_postgres() {
            return Ok(Self::Postgres(sendoff_test_support::dump(&db.url)));
        }
        let file = NamedTempFile::new()?;
        db.connect_sqlite()?.backup(MAIN_DB, file.path(), None::<fn(Progress)>)?;
        Ok(Self::Sqlite(file))
    }

    /// Replaces the database's content atomically.
    pub fn restore(&self, db: &Db) -> Result<()> {
        match self {
            Self::Sqlite(file) => db.connect_sqlite()?.restore(MAIN_DB, file.path(), None::<fn(Progress)>)?,
            Self::Postgres(dump) => {
                // The timeout makes a worker, and not the restore, the victim of a deadlock.
                let drop_all = "set deadlock_timeout = '1h'; \
                                drop schema sendoff cascade; drop table if exists effect, tally";
                sendoff_test_support::restore(&db.url, &format!("begin; {drop_all};\n{dump}\ncommit;"));
            }
        }
        Ok(())
    }
}

/// What `pg_dump --schema-only` gives: a dump with no rows and no sequence values.
pub fn dump_schema(url: &str) -> String {
    let (mut schema, mut is_in_copy) = (String::new(), false);
    for line in sendoff_test_support::dump(url).split_inclusive('\n') {
        is_in_copy |= line.starts_with("COPY ");
        if !is_in_copy && !line.starts_with("SELECT pg_catalog.setval") {
            schema += line;
        }
        is_in_copy &= line != "\\.\n";
    }
    schema
}
