//! A projection whose transactions contend for a few rows.

use super::{SUBSCRIBER_ID, Workers};
use crate::ours::{contender::Ours, per_second};
use anyhow::{Result, ensure};
use sendoff::{
    Start, Subscriber, UnitOfWork,
    postgres::{
        PostgresUnit,
        sqlx::{self, Connection},
    },
    sqlite::SqliteUnit,
};
use sendoff_bench_harness::{Event, Figures, Job, count, figures, until};
use std::time::{Duration, Instant};

const SHARED_ROW_COUNT: i64 = 20;
/// A run that takes longer is rated by the events that it has handled until then.
const MAX_RUN_TIME: Duration = Duration::from_secs(15);
const UPSERT: &str = "INSERT INTO orders (id, customer, total) VALUES ($1, 0, 1)
    ON CONFLICT (id) DO UPDATE SET total = orders.total + 1";
const SUM_TOTALS: &str = "SELECT CAST(coalesce(sum(total), 0) AS bigint) FROM orders";
const COUNT_OTHER_SESSIONS: &str = "SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()";
const COUNT_DEADLOCKS: &str = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()";

/// The events are published in one transaction once the workers share the lanes, and timed from its commit.
pub async fn measure_upserts(
    ours: &Ours,
    job: &Job,
    worker_count: usize,
    configure: impl FnOnce(Subscriber) -> Subscriber,
) -> Result<Figures> {
    let is_postgres = job.url.starts_with("postgres");
    let subscriber = Subscriber::transactional(SUBSCRIBER_ID, Start::Beginning, move |unit, event| {
        Box::pin(async move {
            let row_id = fastrand::Rng::with_seed(event.decode::<Event>()?.id).i64(0..SHARED_ROW_COUNT);
            Ok(upsert_row(unit, is_postgres, row_id).await?)
        })
    });
    let workers = Workers::start(job, worker_count, configure(subscriber)).await?;
    ours.sendoff.publish_many(ours.events(0..job.events)?).await.into_result()?;
    let started_at = Instant::now();
    let mut processed_count = 0;
    let ended_at = until(1, async || {
        processed_count = ours.processed().await?;
        Ok((processed_count >= job.events || started_at.elapsed() >= MAX_RUN_TIME).into())
    })
    .await?;
    workers.stop().await;

    let (expected_count, effect_count) = (ours.processed().await?, sum_totals(ours, is_postgres).await?);
    ensure!(effect_count == expected_count, "{expected_count} handled events made {effect_count} upserts");
    let mut measured = figures([("deliveries_per_s", per_second(processed_count, started_at, ended_at))]);
    if is_postgres {
        ours.sendoff.close().await;
        measured.insert("deadlock_count".to_owned(), count_deadlocks(&job.url).await? as f64);
    }
    Ok(measured)
}

async fn upsert_row(unit: &mut UnitOfWork, is_postgres: bool, row_id: i64) -> Result<()> {
    if is_postgres {
        sqlx::query(UPSERT).bind(row_id).execute(unit.postgres()?).await?;
    } else {
        unit.sqlite(move |connection| connection.prepare_cached(UPSERT)?.execute([row_id])).await?;
    }
    Ok(())
}

async fn sum_totals(ours: &Ours, is_postgres: bool) -> Result<u64> {
    if is_postgres {
        return Ok(count!(ours.pool()?, SUM_TOTALS));
    }
    let mut unit = ours.sendoff.begin().await?;
    let sum: i64 = unit.sqlite(|connection| connection.query_row(SUM_TOTALS, [], |row| row.get(0))).await?;
    Ok(sum.try_into()?)
}

/// The server's own count. It waits for the other sessions to end, because they report their statistics late.
async fn count_deadlocks(url: &str) -> Result<u64> {
    let mut connection = sqlx::PgConnection::connect(url).await?;
    until(1, async || Ok((count!(&mut connection, COUNT_OTHER_SESSIONS) == 0).into())).await?;
    Ok(count!(&mut connection, COUNT_DEADLOCKS))
}
