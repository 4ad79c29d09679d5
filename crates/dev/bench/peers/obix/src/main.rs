//! obix: one singleton subscriber, a checkpointed job, for each subscriber.

use anyhow::{Context, Result};
use es_entity::AtomicOperation;
use harness::{Contender, Event, Job, Tally, count, crate_file, events, insert_order, postgres_pool, setting};
use obix::{EventCtx, EventDelivery, Handled, MailboxConfig, Outbox, OutboxEventJobConfig};
use sqlx08 as sqlx;
use std::{ops::Range, sync::OnceLock, time::Duration};

struct Obix {
    pool: sqlx::PgPool,
    outbox: Outbox<Event>,
    subscribers: usize,
    batch: usize,
    running: OnceLock<(job::Jobs, Vec<obix::Subscription<Event, obix::InsertOrder>>)>,
}

struct Subscriber(usize, &'static Tally);

impl obix::SingletonSubscriber<Event> for Subscriber {
    type Batch = ();

    async fn handle_persistent<'a>(
        &self,
        context: EventCtx<'a, ()>,
        event: &EventDelivery<Event, obix::InsertOrder>,
    ) -> Result<Handled<'a>, Box<dyn std::error::Error + Send + Sync>> {
        let Some(payload) = &event.payload else { return Ok(context.skip()) };
        self.1.record(self.0, payload.id);
        // A checkpoint for each batch, where `consume` would commit for each event.
        Ok(context.collect_with(|_| ()))
    }
}

impl Contender for Obix {
    async fn install(job: &Job) -> Result<()> {
        let pool = postgres_pool!(job);
        for file in ["20250904065521_job_setup.sql", "20251204130225_obix_setup.sql"] {
            sqlx::raw_sql(&crate_file(&format!("obix-0.16.0/migrations/{file}"))?).execute(&pool).await?;
        }
        Ok(())
    }

    async fn connect(job: &Job) -> Result<Self> {
        let (batch, cache) = if job.subscribers > 1 { (1000, 10_000) } else { (5000, 20_000) };
        let pool = postgres_pool!(job);
        let config = MailboxConfig::builder()
            .event_buffer_size(setting("OBIX_BUFFER", batch))
            .event_cache_size(setting("OBIX_CACHE", cache))
            .backfill_page_size(setting("OBIX_PAGE", batch))
            .notify_debounce(Duration::from_millis(setting("OBIX_DEBOUNCE_MS", 1)))
            .build();
        let outbox = Outbox::init(&pool, config).await?;
        let batch = setting("OBIX_BATCH", batch);
        Ok(Self { pool, outbox, subscribers: job.subscribers, batch, running: OnceLock::new() })
    }

    async fn write(&self, order: bool, ids: Range<u64>) -> Result<()> {
        let mut operation = self.outbox.begin_op().await?;
        if order {
            insert_order!(operation.as_executor());
        }
        self.outbox.publish_all_persisted(&mut operation, events(ids)).await?;
        Ok(operation.commit().await?)
    }

    async fn stored(&self) -> Result<u64> {
        Ok(count!(&self.pool, "SELECT count(*) FROM persistent_outbox_events WHERE payload IS NOT NULL"))
    }

    async fn subscribe(&self, tally: &'static Tally) -> Result<()> {
        let mut jobs = job::Jobs::init(job::JobSvcConfig::builder().pool(self.pool.clone()).build()?).await?;
        let mut subscriptions = Vec::new();
        for number in 0..self.subscribers {
            let name = job::JobType::new(format!("s{number}").leak());
            let config = OutboxEventJobConfig::new(name).with_max_batch_size(self.batch);
            let subscriber = Subscriber(number, tally);
            subscriptions.push(self.outbox.register_singleton_subscriber(&mut jobs, config, subscriber).await?);
        }
        jobs.start_poll().await?;
        self.running.set((jobs, subscriptions)).ok().context("subscribed twice")
    }

    async fn acknowledged(&self, deliveries: u64) -> Result<bool> {
        let mut done = 0;
        for subscription in &self.running.get().context("not subscribed")?.1 {
            done += u64::from(subscription.load().await?.checkpoint());
        }
        Ok(done >= deliveries)
    }
}

fn main() {
    harness::main::<Obix>()
}
