//! outbox-core with outbox-postgres: one relay to one `Transport`, so no fan-out.

use anyhow::Result;
use harness::{Contender, Event, Job, Tally, count, crate_file, events, insert_order, postgres_pool, setting};
use outbox_core::{NoIdempotency, OutboxConfig, OutboxError, OutboxManagerBuilder, OutboxService, Transport};
use outbox_postgres::{PostgresOutbox, PostgresWriter};
use sqlx08 as sqlx;
use std::{ops::Range, sync::Arc};
use tokio::sync::watch;

struct Handler(&'static Tally);

#[async_trait::async_trait]
impl Transport<Event> for Handler {
    async fn publish(&self, event: outbox_core::Event<Event>) -> Result<(), OutboxError> {
        self.0.record(0, event.payload.as_value().id);
        Ok(())
    }
}

struct Outbox {
    pool: sqlx::PgPool,
    config: Arc<OutboxConfig<Event>>,
    service: OutboxService<PostgresWriter, NoIdempotency, Event>,
    shutdown: watch::Sender<bool>,
}

impl Contender for Outbox {
    async fn install(job: &Job) -> Result<()> {
        let migration = crate_file("outbox-postgres-0.3.0/migrations/20260213152819_init.sql")?;
        sqlx::raw_sql(&migration).execute(&postgres_pool!(job)).await?;
        Ok(())
    }

    async fn connect(job: &Job) -> Result<Self> {
        let mut config = OutboxConfig::default();
        config.batch_size = setting("OUTBOX_BATCH", 1000);
        let config = Arc::new(config);
        let service = OutboxService::new(Arc::new(PostgresWriter), config.clone());
        Ok(Self { pool: postgres_pool!(job), config, service, shutdown: watch::Sender::new(false) })
    }

    async fn write(&self, order: bool, ids: Range<u64>) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        if order {
            insert_order!(&mut *transaction);
        }
        for event in events(ids) {
            self.service.add_event(Event::TYPE, event, None, &mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    async fn stored(&self) -> Result<u64> {
        Ok(count!(&self.pool, "SELECT count(*) FROM outbox_events"))
    }

    async fn subscribe(&self, tally: &'static Tally) -> Result<()> {
        let manager = OutboxManagerBuilder::new()
            .storage(Arc::new(PostgresOutbox::new(self.pool.clone(), self.config.clone())))
            .publisher(Arc::new(Handler(tally)))
            .config(self.config.clone())
            .shutdown_rx(self.shutdown.subscribe())
            .build()?;
        tokio::spawn(async move { manager.run().await.expect("the manager runs") });
        Ok(())
    }

    async fn acknowledged(&self, deliveries: u64) -> Result<bool> {
        Ok(count!(&self.pool, "SELECT count(*) FROM outbox_events WHERE status = 'Sent'") == deliveries)
    }
}

fn main() {
    harness::main::<Outbox>()
}
