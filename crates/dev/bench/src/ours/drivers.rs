//! One writer, which takes turns between the drivers, and between a row alone and a row with an event.

use super::contender::Ours;
use anyhow::{Result, ensure};
use deadpool_postgres::tokio_postgres::{self, NoTls};
use diesel::{Connection, connection::SimpleConnection};
use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};
use sea_orm::{ConnectionTrait, TransactionTrait};
use sendoff::{Envelope, Sendoff, postgres::sqlx, sqlite::rusqlite};
use sendoff_bench_harness::{Contender, Figures, Job};
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

const INSERT_ORDER: &str = "INSERT INTO orders (customer, total) VALUES (42, 1999)";
/// Transactions of one kind in a row, since a connection that has been idle answers more slowly.
const RUN_LENGTH: usize = 20;

#[allow(clippy::large_enum_variant, reason = "there is one value for each driver")]
enum Writer {
    Sqlx(sqlx::PgPool),
    SqlxSqlite(sqlx::SqlitePool),
    TokioPostgres(tokio_postgres::Client),
    Deadpool(deadpool_postgres::Object),
    Diesel(diesel::PgConnection),
    DieselSqlite(diesel::SqliteConnection),
    DieselAsync(AsyncPgConnection),
    SeaOrm(sea_orm::DatabaseConnection),
    Rusqlite(rusqlite::Connection),
}

/// For a driver whose transaction is a value with an async `commit`.
macro_rules! write_and_commit {
    ($sendoff:expr, $event:expr, $transaction:ident = $begin:expr, $insert:expr) => {{
        let mut $transaction = $begin.await?;
        $insert.await?;
        $sendoff.publish_many_on_commit(&mut $transaction, $event).await?;
        $transaction.commit().await?
    }};
}

impl Writer {
    async fn connect_all(url: &str) -> Result<Vec<(&'static str, Self)>> {
        let sea_orm = ("sea_orm_us", Self::SeaOrm(sea_orm::Database::connect(url).await?));
        if let Some(path) = url.strip_prefix("sqlite://").and_then(|rest| rest.split('?').next()) {
            return Ok(vec![
                ("sqlx_us", Self::SqlxSqlite(sqlx::SqlitePool::connect(url).await?)),
                ("rusqlite_us", Self::Rusqlite(rusqlite::Connection::open(path)?)),
                ("diesel_us", Self::DieselSqlite(diesel::SqliteConnection::establish(path)?)),
                sea_orm,
            ]);
        }
        let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
        tokio::spawn(connection);
        let pool = deadpool_postgres::Pool::builder(deadpool_postgres::Manager::new(url.parse()?, NoTls)).build()?;
        Ok(vec![
            ("sqlx_us", Self::Sqlx(sqlx::PgPool::connect(url).await?)),
            ("tokio_postgres_us", Self::TokioPostgres(client)),
            ("deadpool_us", Self::Deadpool(pool.get().await?)),
            ("diesel_us", Self::Diesel(diesel::PgConnection::establish(url)?)),
            ("diesel_async_us", Self::DieselAsync(AsyncPgConnection::establish(url).await?)),
            sea_orm,
        ])
    }

    /// The durations of as many transactions without an event as there are `events`, and then of one with each.
    async fn time_orders(mut self, sendoff: Sendoff, events: Vec<Envelope>) -> Result<(Self, Vec<Duration>)> {
        let mut durations = Vec::new();
        for event in [vec![None; events.len()], events.into_iter().map(Some).collect()].concat() {
            let started_at = Instant::now();
            self.write_order(&sendoff, event).await?;
            durations.push(started_at.elapsed());
        }
        Ok((self, durations))
    }

    async fn write_order(&mut self, sendoff: &Sendoff, event: Option<Envelope>) -> Result<()> {
        match self {
            Self::Sqlx(pool) => write_and_commit!(
                sendoff,
                event,
                transaction = pool.begin(),
                sqlx::query(INSERT_ORDER).execute(&mut *transaction)
            ),
            Self::SqlxSqlite(pool) => write_and_commit!(
                sendoff,
                event,
                transaction = pool.begin(),
                sqlx::query(INSERT_ORDER).execute(&mut *transaction)
            ),
            Self::TokioPostgres(client) => write_and_commit!(
                sendoff,
                event,
                transaction = client.transaction(),
                transaction.batch_execute(INSERT_ORDER)
            ),
            Self::Deadpool(client) => write_and_commit!(
                sendoff,
                event,
                transaction = client.transaction(),
                transaction.batch_execute(INSERT_ORDER)
            ),
            Self::SeaOrm(pool) => write_and_commit!(
                sendoff,
                event,
                transaction = pool.begin(),
                transaction.execute_unprepared(INSERT_ORDER)
            ),
            Self::Diesel(connection) => connection.transaction(|connection| {
                connection.batch_execute(INSERT_ORDER)?;
                anyhow::Ok(sendoff.publish_many_on_commit_blocking(connection, event)?)
            })?,
            Self::DieselSqlite(connection) => connection.transaction(|connection| {
                connection.batch_execute(INSERT_ORDER)?;
                anyhow::Ok(sendoff.publish_many_on_commit_blocking(connection, event)?)
            })?,
            Self::DieselAsync(connection) => {
                let write = async |connection: &mut AsyncPgConnection| {
                    connection.batch_execute(INSERT_ORDER).await?;
                    anyhow::Ok(sendoff.publish_many_on_commit(connection, event).await?)
                };
                connection.transaction(write).await?;
            }
            Self::Rusqlite(connection) => {
                let transaction = connection.transaction()?;
                transaction.prepare_cached(INSERT_ORDER)?.execute(())?;
                sendoff.publish_many_on_commit_blocking(&transaction, event)?;
                transaction.commit()?;
            }
        }
        Ok(())
    }
}

/// For each driver, the median time of a transaction with an event less that of one without, in microseconds.
pub async fn measure_overheads(ours: &Ours, job: &Job) -> Result<Figures> {
    let mut writers = VecDeque::from(Writer::connect_all(&job.url).await?);
    let mut durations = vec![[Vec::new(), Vec::new()]; writers.len()];
    let (deadline, mut event_count) = (Instant::now() + Duration::from_secs_f64(job.seconds), 0);
    while Instant::now() < deadline {
        for [alone, with_event] in &mut durations {
            let (figure, writer) = writers.pop_front().expect("each writer is put back");
            let events = ours.events(event_count..event_count + RUN_LENGTH as u64)?;
            event_count += RUN_LENGTH as u64;
            // In a task, as a request's handler is. The main thread would pay for waking a thread at each statement.
            let (writer, durations) = tokio::spawn(writer.time_orders(ours.sendoff.clone(), events)).await??;
            alone.extend(&durations[..RUN_LENGTH]);
            with_event.extend(&durations[RUN_LENGTH..]);
            writers.push_back((figure, writer));
        }
    }
    let stored_count = ours.stored().await?;
    ensure!(stored_count == event_count, "{event_count} events were published, and {stored_count} stored");
    let find_median_micros = |mut durations: Vec<Duration>| {
        durations.sort();
        durations[durations.len() / 2].as_secs_f64() * 1e6
    };
    let overheads =
        durations.into_iter().map(|[alone, with_event]| find_median_micros(with_event) - find_median_micros(alone));
    let figures: Figures = writers.iter().map(|&(figure, _)| figure.into()).zip(overheads).collect();
    ensure!(figures.values().all(|overhead| *overhead > 0.0), "the time of a commit hides the overheads: {figures:?}");
    Ok(figures)
}
