//! Plain SQL on either database, through the drivers alone. Every value is an integer, so none needs binding.

use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool, Row, postgres::PgPoolOptions};
use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
    time::Duration,
};
use tokio::task::block_in_place;

/// The publisher processes change the entities from 1 to this. Each of those changes has a follow-up event.
pub const ENTITIES: i64 = 200;
/// Only bursts change these, so a burst waits for no transaction that is held open. Their changes have no follow-up event.
pub const BURST_ENTITIES: RangeInclusive<i64> = ENTITIES + 1..=ENTITIES + 30;
/// Only imports change these. Their changes have no follow-up event either.
pub const IMPORT_ENTITIES: RangeInclusive<i64> = ENTITIES + 31..=ENTITIES + 78;

pub type Rows = Vec<Vec<i64>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    Postgres,
    Sqlite,
}

#[derive(Clone)]
pub enum Database {
    Postgres(PgPool),
    Sqlite(PathBuf),
}

/// A driver's own transaction. Dropping it rolls it back.
pub enum Transaction {
    Postgres(sqlx::Transaction<'static, sqlx::Postgres>),
    Sqlite(rusqlite::Connection),
}

impl Database {
    pub fn at(url: &str) -> anyhow::Result<Self> {
        Ok(match url.strip_prefix("sqlite://") {
            Some(path) => Self::Sqlite(path.split_once('?').map_or(path, |(path, _)| path).into()),
            None => Self::Postgres(PgPoolOptions::new().acquire_timeout(Duration::from_secs(5)).connect_lazy(url)?),
        })
    }

    pub fn engine(&self) -> Engine {
        if matches!(self, Self::Postgres(_)) { Engine::Postgres } else { Engine::Sqlite }
    }

    /// On SQLite, this takes the write lock.
    pub async fn begin(&self) -> anyhow::Result<Transaction> {
        self.begin_with(open_sqlite).await
    }

    /// [`begin`](Self::begin), on an SQLite connection from `open`.
    pub async fn begin_with(
        &self,
        open: fn(&Path) -> rusqlite::Result<rusqlite::Connection>,
    ) -> anyhow::Result<Transaction> {
        match self {
            Self::Postgres(pool) => Ok(Transaction::Postgres(pool.begin().await?)),
            Self::Sqlite(path) => block_in_place(|| {
                let connection = open(path)?;
                connection.execute_batch("begin immediate")?;
                Ok(Transaction::Sqlite(connection))
            }),
        }
    }

    /// Returns the first value of the first row of `sql`, without taking SQLite's write lock.
    pub async fn query_integer(&self, sql: String) -> anyhow::Result<i64> {
        let rows = match self {
            Self::Postgres(pool) => query_postgres(&mut *pool.acquire().await?, sql).await?,
            Self::Sqlite(path) => block_in_place(|| query_sqlite(&open_sqlite(path)?, &sql))?,
        };
        Ok(rows[0][0])
    }

    pub async fn create_tables(&self) -> anyhow::Result<()> {
        let entity_count = IMPORT_ENTITIES.end();
        let serial = if self.engine() == Engine::Postgres { "bigserial" } else { "integer" };
        let mut transaction = self.begin().await?;
        for statement in [
            "create table entity (id bigint primary key, version bigint not null)",
            "create table change (id bigint primary key, entity bigint not null, version bigint not null)",
            // With no constraint to refuse a wrong effect, the checker gets to see it.
            &format!(
                "create table effect (turn {serial} primary key, subscriber bigint not null, change bigint not null)"
            ),
            "create table projection (subscriber bigint, entity bigint, primary key (subscriber, entity))",
            &format!(
                "with recursive ids (id) as (select 1 union all select id + 1 from ids where id < {entity_count})
                 insert into entity select id, 0 from ids"
            ),
        ] {
            transaction.query(statement.to_owned()).await?;
        }
        transaction.commit().await
    }
}

impl Transaction {
    pub async fn query(&mut self, sql: String) -> anyhow::Result<Rows> {
        Ok(match self {
            Self::Postgres(transaction) => query_postgres(transaction, sql).await?,
            Self::Sqlite(connection) => block_in_place(|| query_sqlite(connection, &sql))?,
        })
    }

    pub async fn commit(self) -> anyhow::Result<()> {
        match self {
            Self::Postgres(transaction) => transaction.commit().await?,
            Self::Sqlite(connection) => block_in_place(|| connection.execute_batch("commit"))?,
        }
        Ok(())
    }
}

pub async fn query_postgres(connection: &mut PgConnection, sql: String) -> sqlx::Result<Rows> {
    let rows = connection.fetch_all(AssertSqlSafe(sql)).await?;
    rows.iter().map(|row| (0..row.len()).map(|column| row.try_get(column)).collect()).collect()
}

pub fn open_sqlite(path: &Path) -> rusqlite::Result<rusqlite::Connection> {
    let connection = rusqlite::Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(30))?;
    Ok(connection)
}

/// The connection polls for a lock every millisecond. With the default backoff, busy writers can starve it.
pub fn open_sqlite_without_backoff(path: &Path) -> rusqlite::Result<rusqlite::Connection> {
    let mut connection = rusqlite::Connection::open(path)?;
    connection.busy_handler(Some(|attempt_count| {
        std::thread::sleep(Duration::from_millis(1));
        attempt_count < 60_000
    }))?;
    Ok(connection)
}

pub fn query_sqlite(connection: &rusqlite::Connection, sql: &str) -> rusqlite::Result<Rows> {
    let mut statement = connection.prepare(sql)?;
    let columns = statement.column_count();
    statement.query_map([], |row| (0..columns).map(|column| row.get(column)).collect())?.collect()
}
