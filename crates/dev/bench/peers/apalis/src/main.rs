//! apalis on SQLite, with one worker.

use anyhow::{Context, Result};
use apalis::prelude::*;
use apalis_sqlite::{Config, SqliteStorage, callback::HookCallbackListener};
use futures::StreamExt;
use harness::{Contender, Event, Job, SQLITE_ORDERS, Tally, count, events, insert_order, setting};
use sqlx09 as sqlx;
use std::{ops::Range, sync::OnceLock, time::Duration};
use tokio::sync::Mutex;

const QUEUE: &str = "events";

/// A worker whose handler captures it cannot be shown to be `Send`.
static TALLY: OnceLock<&Tally> = OnceLock::new();

async fn handle(event: Event) -> Result<(), BoxDynError> {
    TALLY.get().ok_or("not subscribed")?.record(0, event.id);
    Ok(())
}

struct Apalis {
    pool: sqlx::SqlitePool,
    listener: Mutex<Option<HookCallbackListener>>,
    /// Writers queue here, which is faster than SQLite's sleeping busy handler.
    writer: Mutex<()>,
}

impl Contender for Apalis {
    async fn install(job: &Job) -> Result<()> {
        // A pool of its own, because `setup` sets synchronous=OFF on the connection that it gets.
        let pool = sqlx::SqlitePool::connect(&job.url).await?;
        SqliteStorage::setup(&pool).await?;
        sqlx::query(SQLITE_ORDERS).execute(&pool).await?;
        pool.close().await;
        Ok(())
    }

    async fn connect(job: &Job) -> Result<Self> {
        let (pool, listener) = SqliteStorage::connect_with_callback(&job.url)?;
        let options = (*pool.connect_options()).clone().synchronous(sqlx::sqlite::SqliteSynchronous::Full);
        pool.set_connect_options(options.pragma("cache_size", "64000").pragma("temp_store", "MEMORY"));
        // As the driver does on PostgreSQL.
        sqlx::query("ANALYZE").execute(&pool).await?;
        Ok(Self { pool, listener: Mutex::new(Some(listener)), writer: Mutex::new(()) })
    }

    async fn write(&self, order: bool, ids: Range<u64>) -> Result<()> {
        let task = |event: &Event| Ok(TaskBuilder::new(serde_json::to_vec(event)?).build());
        let tasks = events(ids).iter().map(task).collect::<Result<Vec<Task<Vec<u8>>>>>()?;
        let _turn = self.writer.lock().await;
        let mut transaction = self.pool.begin_with("BEGIN IMMEDIATE").await?;
        if order {
            insert_order!(&mut *transaction);
        }
        apalis_sqlite::queries::push_tasks(&mut *transaction, QUEUE, &tasks).await?;
        Ok(transaction.commit().await?)
    }

    async fn stored(&self) -> Result<u64> {
        Ok(count!(&self.pool, "SELECT count(*) FROM Jobs"))
    }

    async fn subscribe(&self, tally: &'static Tally) -> Result<()> {
        TALLY.set(tally).ok().context("subscribed twice")?;
        let batch = setting("APALIS_BATCH", 1000);
        let config = Config::default().queue(QUEUE).batch_size(batch).lock_tasks(setting("APALIS_LOCK_TASKS", false));
        let listener = self.listener.lock().await.take().context("subscribed twice")?;
        let poll = Duration::from_millis(setting("APALIS_POLL_MS", 10));
        let strategy = Strategy::new().stream(listener.ready_chunks(batch)).interval(poll);
        let backend = SqliteStorage::<Event>::new(&self.pool).with_config(config).poll_with_strategy(strategy);
        let worker = WorkerBuilder::new("worker").backend(backend).build(handle);
        tokio::spawn(async move { worker.run().await.expect("the worker runs") });
        Ok(())
    }

    async fn acknowledged(&self, deliveries: u64) -> Result<bool> {
        Ok(count!(&self.pool, "SELECT count(*) FROM Jobs WHERE status = 'Done'") == deliveries)
    }
}

fn main() {
    harness::main::<Apalis>()
}
