//! River, on PostgreSQL or on SQLite as the URL says.

use anyhow::Result;
use harness::{Contender, Event, Job, SQLITE_ORDERS, Step, Tally, count, insert_order, postgres_pool, setting};
use riverqueue::{
    Client, ClientBuilder, InsertOpts, JobArgs, QueueConfig, WorkContext, WorkOutcome, Workers,
    database::{DatabaseTransactionExecutor, begin_postgres, begin_sqlite_write},
    migrate::{PostgresMigrator, SqliteMigrator},
};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use std::{ops::Range, sync::OnceLock, time::Duration};
use tokio::sync::Mutex;

const STORED: &str = "SELECT count(*) FROM river_job";
const COMPLETED: &str = "SELECT CASE WHEN EXISTS (SELECT 1 FROM river_job WHERE state = 'running') THEN 0
                         ELSE (SELECT count(*) FROM river_job WHERE state = 'completed') END";

/// A client takes its workers before there is a tally to give them.
static TALLY: OnceLock<&Tally> = OnceLock::new();

/// Serialises exactly as `Event` does.
#[derive(serde::Serialize, serde::Deserialize)]
struct Args(Event);

impl JobArgs for Args {
    const KIND: &'static str = "event";
}

async fn work(_: WorkContext, job: riverqueue::Job<Args>) -> Result<WorkOutcome, std::io::Error> {
    TALLY.get().expect("the client has started").record(0, job.args.0.id);
    Ok(WorkOutcome::Complete)
}

struct River(Client);

impl River {
    /// For throughput, the settings of River's own benchmark; for latency, the shortest waits.
    fn new(builder: ClientBuilder, job: &Job) -> Result<Self> {
        let (concurrency, notify, cooldown, poll) = match job.step {
            Step::Latency | Step::LatencyApart | Step::Produce if job.url.starts_with("sqlite") => (100, 100, 1, 1),
            Step::Latency | Step::LatencyApart | Step::Produce => (100, 1, 1, 20),
            _ => (2000, 100, 2, 20),
        };
        let millis = |name, best| Duration::from_millis(setting(name, best));
        let mut workers = Workers::new();
        workers.add_fn(work)?;
        let queue = QueueConfig::new(setting("RIVER_WORKERS", concurrency))
            .with_fetch_cooldown(millis("RIVER_COOLDOWN_MS", cooldown))
            .with_fetch_poll_interval(millis("RIVER_POLL_MS", poll));
        // The client's cooldown only paces notifications of inserts; the queue's paces fetches.
        let builder = builder.workers(workers).fetch_cooldown(millis("RIVER_NOTIFY_MS", notify));
        Ok(Self(builder.queue("default", queue).build()?))
    }

    async fn insert<'t>(&'t self, into: impl DatabaseTransactionExecutor<'t> + Send, ids: Range<u64>) -> Result<()> {
        if ids.end - ids.start == 1 {
            self.0.insert(Args(Event::new(ids.start))).tx(into).await?;
        } else {
            let jobs: Vec<_> = ids.map(|id| (Args(Event::new(id)), InsertOpts::default())).collect();
            self.0.insert_many(jobs).tx(into).await?;
        }
        Ok(())
    }

    async fn start(&self, tally: &'static Tally) -> Result<()> {
        TALLY.get_or_init(|| tally);
        let mut run = self.0.start()?;
        run.wait_ready().await?;
        run.detach();
        Ok(())
    }
}

struct Postgres {
    pool: sqlx::PgPool,
    river: River,
}

impl Contender for Postgres {
    async fn install(job: &Job) -> Result<()> {
        PostgresMigrator::new(postgres_pool!(job)).migrate_up().await?;
        Ok(())
    }

    async fn connect(job: &Job) -> Result<Self> {
        let pool = postgres_pool!(job);
        Ok(Self { river: River::new(Client::builder(pool.clone()), job)?, pool })
    }

    async fn write(&self, order: bool, ids: Range<u64>) -> Result<()> {
        let mut transaction = begin_postgres(&self.pool).await?;
        if order {
            insert_order!(&mut *transaction);
        }
        self.river.insert(&mut transaction, ids).await?;
        Ok(transaction.commit().await?)
    }

    async fn stored(&self) -> Result<u64> {
        Ok(count!(&self.pool, STORED))
    }

    async fn subscribe(&self, tally: &'static Tally) -> Result<()> {
        self.river.start(tally).await
    }

    async fn acknowledged(&self, deliveries: u64) -> Result<bool> {
        Ok(count!(&self.pool, COMPLETED) == deliveries)
    }
}

struct Sqlite {
    pool: sqlx::SqlitePool,
    river: River,
    /// Writers queue here, which is faster than SQLite's sleeping busy handler.
    writer: Mutex<()>,
}

async fn sqlite_pool(job: &Job) -> Result<sqlx::SqlitePool> {
    let options = (job.url.parse::<SqliteConnectOptions>()?)
        .journal_mode(SqliteJournalMode::Wal)
        .busy_timeout(Duration::from_secs(5))
        .synchronous(SqliteSynchronous::Full)
        .pragma("cache_size", "64000")
        .pragma("temp_store", "MEMORY");
    let pool = SqlitePoolOptions::new().max_connections(job.connections()).test_before_acquire(false);
    Ok(pool.connect_with(options).await?)
}

impl Contender for Sqlite {
    async fn install(job: &Job) -> Result<()> {
        let pool = sqlite_pool(job).await?;
        SqliteMigrator::new(pool.clone()).migrate_up().await?;
        sqlx::query(SQLITE_ORDERS).execute(&pool).await?;
        pool.close().await;
        Ok(())
    }

    async fn connect(job: &Job) -> Result<Self> {
        let pool = sqlite_pool(job).await?;
        Ok(Self { river: River::new(Client::builder(pool.clone()), job)?, pool, writer: Mutex::new(()) })
    }

    async fn write(&self, order: bool, ids: Range<u64>) -> Result<()> {
        let _turn = self.writer.lock().await;
        let mut transaction = begin_sqlite_write(&self.pool).await?;
        if order {
            insert_order!(&mut *transaction);
        }
        self.river.insert(&mut transaction, ids).await?;
        Ok(transaction.commit().await?)
    }

    async fn stored(&self) -> Result<u64> {
        Ok(count!(&self.pool, STORED))
    }

    async fn subscribe(&self, tally: &'static Tally) -> Result<()> {
        self.river.start(tally).await
    }

    async fn acknowledged(&self, deliveries: u64) -> Result<bool> {
        Ok(count!(&self.pool, COMPLETED) == deliveries)
    }
}

fn main() {
    match Job::given() {
        Ok(job) if job.url.starts_with("sqlite") => harness::main::<Sqlite>(),
        _ => harness::main::<Postgres>(),
    }
}
