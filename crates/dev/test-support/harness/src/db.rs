use crate::{App, TIMEOUT, wait_until};
use anyhow::Result;
use sendoff::{
    Routing, Sendoff, SendoffBuilder,
    memory::{MemoryBus, MemoryStore},
};
use sendoff_test_support::{PgBouncer, ScratchDatabase};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};
use std::{path::PathBuf, sync::Arc, time::Duration};
use tempfile::TempDir;
use tokio::sync::OnceCell;

/// An empty database for one test, deleted on drop. A method for one adapter panics on the others.
pub struct Db {
    /// The URL of the store. For the memory store it is a placeholder that opens another store.
    pub url: String,
    backend: Backend,
    application_tables: OnceCell<()>,
}

enum Backend {
    Memory(MemoryStore),
    Sqlite(TempDir),
    Postgres { _pooler: Option<PgBouncer>, scratch: ScratchDatabase },
}

const SQLITE_FILE_NAME: &str = "test.db";

impl Db {
    fn new(url: String, backend: Backend) -> Self {
        Self { url, backend, application_tables: OnceCell::new() }
    }

    /// A memory store.
    pub fn memory() -> Self {
        Self::new("memory://".into(), Backend::Memory(MemoryStore::new()))
    }

    /// A SQLite file that does not exist yet.
    pub fn sqlite() -> Self {
        let directory = TempDir::new().unwrap();
        Self::new(format!("sqlite://{}/{SQLITE_FILE_NAME}", directory.path().display()), Backend::Sqlite(directory))
    }

    /// A database on the shared PostgreSQL server.
    pub fn postgres() -> Self {
        Self::on_server(&sendoff_test_support::postgres_url())
    }

    /// A database on the PostgreSQL server at `server_url`.
    pub fn on_server(server_url: &str) -> Self {
        let scratch = ScratchDatabase::on(server_url);
        Self::new(scratch.url(), Backend::Postgres { _pooler: None, scratch })
    }

    /// A PostgreSQL database behind PgBouncer.
    pub fn pgbouncer() -> Self {
        let scratch = ScratchDatabase::new();
        let pooler = PgBouncer::start(&scratch.url());
        Self::new(pooler.url(), Backend::Postgres { _pooler: Some(pooler), scratch })
    }

    /// A PostgreSQL database whose default isolation level is `serializable`.
    pub fn serializable() -> Self {
        let db = Self::postgres();
        db.set_default("default_transaction_isolation = serializable");
        db
    }

    /// Whether the adapter is PostgreSQL.
    pub fn is_postgres(&self) -> bool {
        matches!(self.backend, Backend::Postgres { .. })
    }

    /// Whether the adapter is SQLite.
    pub fn is_sqlite(&self) -> bool {
        matches!(self.backend, Backend::Sqlite(_))
    }

    /// Whether the adapter is the memory store.
    pub fn is_memory(&self) -> bool {
        matches!(self.backend, Backend::Memory(_))
    }

    /// The memory store, for its clock and its injected failures.
    pub fn memory_store(&self) -> &MemoryStore {
        let Backend::Memory(store) = &self.backend else { panic!("the database is not a memory store") };
        store
    }

    /// The path of the SQLite file.
    pub fn sqlite_path(&self) -> PathBuf {
        let Backend::Sqlite(directory) = &self.backend else { panic!("the database is not SQLite") };
        directory.path().join(SQLITE_FILE_NAME)
    }

    /// The PostgreSQL database, bypassing any pooler.
    pub fn scratch_database(&self) -> &ScratchDatabase {
        let Backend::Postgres { scratch, .. } = &self.backend else { panic!("the database is not PostgreSQL") };
        scratch
    }

    /// The URL with one more query parameter, given as `name=value`.
    pub fn url_with(&self, parameter: &str) -> String {
        format!("{}{}{parameter}", self.url, if self.url.contains('?') { '&' } else { '?' })
    }

    /// A builder whose handle shares only the database with other handles, like that of another process.
    pub async fn builder(&self) -> Result<SendoffBuilder> {
        match &self.backend {
            Backend::Memory(store) => Ok(Sendoff::builder().store(Arc::new(store.clone()))),
            _ => Ok(sendoff::builder(&self.url).await?),
        }
    }

    /// A new handle with no bus. It creates no table.
    pub async fn open(&self) -> Result<Sendoff> {
        Ok(self.builder().await?.build()?)
    }

    /// A new handle with no bus, after creating sendoff's tables and the application's.
    pub async fn open_migrated(&self) -> Result<Sendoff> {
        let sendoff = self.open().await?;
        sendoff.migrate().await?;
        self.create_application_tables().await?;
        Ok(sendoff)
    }

    /// Like [`open_migrated`](Self::open_migrated), with a new in-process bus.
    pub async fn open_app(&self, routing: Routing) -> Result<App> {
        let app = App::new(self.builder().await?.routing(routing), MemoryBus::new()).await?;
        app.migrate().await?;
        self.create_application_tables().await?;
        Ok(app)
    }

    /// Creates the table `effect`, and `tally` with one row. Only the first call has an effect.
    pub async fn create_application_tables(&self) -> Result<()> {
        let id_type = match self.backend {
            Backend::Memory(_) => return Ok(()),
            Backend::Sqlite(_) => "integer",
            Backend::Postgres { .. } => "bigserial",
        };
        let sql = format!(
            "create table effect (id {id_type} primary key, label text);
             create table tally (n integer);
             insert into tally values (0)"
        );
        self.application_tables.get_or_try_init(|| self.execute(&sql)).await?;
        Ok(())
    }

    /// The labels that committed transactions have [recorded](crate::record_effect), in order.
    pub async fn list_effects(&self) -> Result<Vec<String>> {
        match &self.backend {
            Backend::Memory(store) => Ok(store.list("effect")),
            _ => self.query_column("select label from effect order by id").await,
        }
    }

    /// A new connection to the PostgreSQL database, bypassing any pooler.
    pub async fn connect_postgres(&self) -> Result<PgConnection> {
        Ok(PgConnection::connect(&self.scratch_database().url()).await?)
    }

    /// A new connection to the SQLite file.
    pub fn connect_sqlite(&self) -> Result<rusqlite::Connection> {
        let connection = rusqlite::Connection::open(self.sqlite_path())?;
        connection.busy_timeout(TIMEOUT)?;
        Ok(connection)
    }

    /// Runs the statements of `sql` on a new connection.
    pub async fn execute(&self, sql: &str) -> Result<()> {
        if self.is_sqlite() {
            Ok(self.connect_sqlite()?.execute_batch(sql)?)
        } else {
            self.query_column(sql).await.map(drop)
        }
    }

    /// The first column of each row of `sql`, as text.
    pub async fn query_column(&self, sql: &str) -> Result<Vec<String>> {
        if self.is_sqlite() {
            let connection = self.connect_sqlite()?;
            return Ok(connection.prepare(sql)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?);
        }
        let mut connection = self.connect_postgres().await?;
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut connection).await?;
        connection.close().await?;
        Ok(rows.iter().map(|row| row.get_unchecked(0)).collect())
    }

    /// Moves the times in every delivery row back by `age`. The memory store advances its clock instead.
    pub async fn age_deliveries(&self, age: Duration) -> Result<()> {
        let (table, interval) = match &self.backend {
            Backend::Memory(store) => {
                store.advance_clock(age);
                return Ok(());
            }
            Backend::Sqlite(_) => ("sendoff_deliveries", age.as_micros().to_string()),
            Backend::Postgres { .. } => ("sendoff.failure", format!("interval '{} s'", age.as_secs())),
        };
        let columns = ["due_at", "first_failed_at", "last_failed_at", "resolved_at"];
        let assignments = columns.map(|column| format!("{column} = {column} - {interval}"));
        self.execute(&format!("update {table} set {}", assignments.join(", "))).await
    }

    /// Makes at least the next insert into the outbox fail.
    pub async fn break_staging(&self) -> Result<()> {
        match &self.backend {
            Backend::Memory(store) => store.fail_next_stagings(1),
            Backend::Sqlite(_) => self.execute("alter table sendoff_outbox rename to renamed").await?,
            Backend::Postgres { .. } => self.execute("alter schema sendoff rename to renamed").await?,
        }
        Ok(())
    }

    /// Changes a PostgreSQL setting, given as `name = value`, for future sessions.
    pub fn set_default(&self, setting: &str) {
        let scratch = self.scratch_database();
        scratch.psql(&format!("alter database {} set {setting}", scratch.name()));
    }

    /// Waits until no other session of this PostgreSQL database matches `condition` in `pg_stat_activity`.
    pub async fn wait_until_no_session(&self, condition: &str) -> Result<()> {
        let sql = format!(
            "select query from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()
               and backend_type = 'client backend' and {condition}"
        );
        wait_until(&format!("no session has {condition}"), async || Ok(self.query_column(&sql).await?.is_empty())).await
    }

    /// Evaluates `expression` on `pg_stat_user_tables`. A session reports when it ends, so close every handle first.
    pub async fn get_table_statistic(&self, table: &str, expression: &str) -> Result<u64> {
        self.wait_until_no_session("true").await?;
        let sql = format!("select {expression} from pg_stat_user_tables where relid = 'sendoff.{table}'::regclass");
        Ok(self.query_column(&sql).await?[0].parse()?)
    }
}
