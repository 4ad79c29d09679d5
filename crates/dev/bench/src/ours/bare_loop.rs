//! A drain loop with no library: a table with a `published_at` column, and one durable `UPDATE` for each event.

use super::{contender::Ours, per_second};
use anyhow::Result;
use sendoff::{postgres::sqlx, sqlite::rusqlite::Connection};
use sendoff_bench_harness::{BATCH, Event, Figures, Job, Tally, figures};
use std::time::Instant;

const CREATE_TABLE: &str = "
    CREATE TABLE bare_outbox (id bigint PRIMARY KEY, payload text NOT NULL, published_at timestamptz);
    CREATE INDEX bare_outbox_pending ON bare_outbox (id) WHERE published_at IS NULL";
const INSERT: &str = "INSERT INTO bare_outbox (id, payload) VALUES ($1, $2)";
const SELECT_PENDING: &str = "SELECT id, payload FROM bare_outbox WHERE published_at IS NULL ORDER BY id LIMIT $1";
const MARK_PUBLISHED: &str = "UPDATE bare_outbox SET published_at = current_timestamp WHERE id = $1";

pub async fn drain_table(ours: &Ours, job: &Job) -> Result<Figures> {
    let tally = Tally::new(job.events, 1, None);
    let build_row = |id| Ok((id as i64, serde_json::to_string(&Event::new(id))?));
    let rows = (0..job.events).map(build_row).collect::<Result<Vec<_>>>()?;
    let handle = |payload: &str| serde_json::from_str(payload).map(|event: Event| tally.record(0, event.id));
    let started_at = match ours.pool() {
        Ok(pool) => drain_postgres(pool, rows, handle).await?,
        Err(_) => drain_sqlite(&job.url, rows, handle)?,
    };
    let rate = per_second(job.events, started_at, Instant::now());
    tally.verify()?;
    Ok(figures([("deliveries_per_s", rate)]))
}

/// Returns when the table was filled. It keeps one connection, which spares it the pool's checks.
async fn drain_postgres(
    pool: &sqlx::PgPool,
    rows: Vec<(i64, String)>,
    handle: impl Fn(&str) -> serde_json::Result<()>,
) -> Result<Instant> {
    let mut transaction = pool.begin().await?;
    sqlx::raw_sql(CREATE_TABLE).execute(&mut *transaction).await?;
    for (id, payload) in rows {
        sqlx::query(INSERT).bind(id).bind(payload).execute(&mut *transaction).await?;
    }
    sqlx::raw_sql("ANALYZE bare_outbox").execute(&mut *transaction).await?;
    transaction.commit().await?;
    let (mut connection, started_at) = (pool.acquire().await?, Instant::now());
    loop {
        let select = sqlx::query_as(SELECT_PENDING).bind(BATCH as i64);
        let pending: Vec<(i64, String)> = select.fetch_all(&mut *connection).await?;
        if pending.is_empty() {
            return Ok(started_at);
        }
        for (id, payload) in pending {
            handle(&payload)?;
            sqlx::query(MARK_PUBLISHED).bind(id).execute(&mut *connection).await?;
        }
    }
}

/// Returns when the table was filled. It blocks, which spares it the switch to another thread.
fn drain_sqlite(
    url: &str,
    rows: Vec<(i64, String)>,
    handle: impl Fn(&str) -> serde_json::Result<()>,
) -> Result<Instant> {
    let mut connection = Connection::open(url.replacen("sqlite:", "file:", 1))?;
    connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")?;
    let transaction = connection.transaction()?;
    transaction.execute_batch(CREATE_TABLE)?;
    for row in rows {
        transaction.prepare_cached(INSERT)?.execute(row)?;
    }
    transaction.commit()?;
    let (mut select, mut mark) = (connection.prepare(SELECT_PENDING)?, connection.prepare(MARK_PUBLISHED)?);
    let started_at = Instant::now();
    loop {
        let pending =
            select.query_map([BATCH as i64], |row| row.try_into())?.collect::<Result<Vec<(i64, String)>, _>>()?;
        if pending.is_empty() {
            return Ok(started_at);
        }
        for (id, payload) in pending {
            handle(&payload)?;
            mark.execute([id])?;
        }
    }
}
