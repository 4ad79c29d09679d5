use super::{Handler, Setup, Via, payloads::Document};
use anyhow::{Context, Result, ensure};
use sendoff::{
    Envelope, EnvelopeBuilder, HandlerError, RunningWorker, Sendoff, Start, Subscriber, UnitOfWork,
    postgres::{PostgresStore, PostgresUnit, sqlx},
    sqlite::SqliteUnit,
};
use sendoff_bench_harness::{Contender, Event, INSERT_ORDER, Job, SQLITE_ORDERS, Tally, count, insert_order};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use std::{ops::Range, sync::OnceLock};

const INSERT_EFFECTS: &str = "INSERT INTO orders (customer, total) SELECT unnest($1::bigint[]), 1999";
const PUBLISH: &str = "SELECT sendoff.publish($1, $2)";
const PUBLISH_MANY: &str = "SELECT sendoff.publish_many(ARRAY[$1], $2)";

pub struct Ours {
    pub sendoff: Sendoff,
    job: Job,
    setup: Setup,
    bodies: Vec<Box<RawValue>>,
    /// One event type, or one for each narrow subscriber.
    types: Vec<String>,
    worker: OnceLock<RunningWorker>,
}

impl Ours {
    /// The application's pool, on PostgreSQL.
    pub fn pool(&self) -> Result<&sqlx::PgPool> {
        Ok(self.sendoff.store()?.as_adapter::<PostgresStore>()?.pool())
    }

    pub fn event(&self, id: u64) -> EnvelopeBuilder<'_> {
        let event_type = &self.types[id as usize % self.types.len()];
        let builder = match self.bodies.len() {
            0 => Envelope::builder(event_type, &Event::new(id)),
            count => Envelope::builder(event_type, &Document { id, body: &self.bodies[id as usize % count] }),
        };
        let builder = match self.setup.tenant_count {
            Some(tenant_count) => builder.tenant_id(format!("tenant-{}", id % tenant_count)),
            None => builder,
        };
        let builder = if self.setup.has_request_ids {
            builder.metadata_value(Envelope::REQUEST_ID, &format!("request-{id}"))
        } else {
            builder
        };
        match self.job.keys {
            Some(keys) => builder.key(format!("order-{}", id % keys)),
            None => builder,
        }
    }

    pub fn events(&self, ids: Range<u64>) -> Result<Vec<Envelope>> {
        ids.map(|id| Ok(self.event(id).build()?)).collect()
    }

    /// How many deliveries the store records as done.
    pub async fn processed(&self) -> Result<u64> {
        Ok(self.sendoff.checkpoints().get_all_checkpoints().await?.iter().map(|it| it.events_processed).sum())
    }

    /// Fails unless each of `events` has inserted exactly one row.
    pub async fn verify_effects(&self, events: u64) -> Result<()> {
        let rows = count!(self.pool()?, "SELECT count(*) FROM orders");
        let distinct = count!(self.pool()?, "SELECT count(DISTINCT customer) FROM orders");
        ensure!(rows == events && distinct == events, "{events} events left {rows} rows, {distinct} of them distinct");
        Ok(())
    }

    fn subscriber(&self, name: String, number: usize, tally: &'static Tally) -> Subscriber {
        let (large, fail_one_in) = (!self.bodies.is_empty(), self.setup.fail_one_in);
        let handle = move |event: &Envelope| {
            let id = if large { event.decode::<Document<IgnoredAny>>()?.id } else { event.decode::<Event>()?.id };
            if fail_one_in.is_some_and(|period| id.is_multiple_of(period)) && sendoff::attempt() == Some(1) {
                return Err(HandlerError::retry("the first attempt fails"));
            }
            tally.record(number, id);
            Ok(id as i64)
        };
        match self.setup.handler {
            Handler::Each => {
                Subscriber::new(name, Start::Beginning, move |event| async move { handle(&event).map(drop) })
            }
            Handler::Transactional => Subscriber::transactional(name, Start::Beginning, move |unit, event| {
                Box::pin(async move { Ok(insert_effect(unit, handle(&event)?).await?) })
            }),
            Handler::TransactionalBatch => {
                Subscriber::transactional_batch(name, Start::Beginning, move |unit, events| {
                    Box::pin(async move {
                        let ids = events.iter().map(handle).collect::<Result<Vec<_>, _>>()?;
                        sqlx::query(INSERT_EFFECTS).bind(ids).execute(unit.postgres()?).await?;
                        Ok(())
                    })
                })
            }
        }
    }

    async fn write_in_unit(&self, order: bool, events: Vec<Envelope>) -> Result<()> {
        let mut unit = self.sendoff.begin().await?;
        self.insert_order_in_unit(&mut unit, order).await?;
        Ok(self.sendoff.publish_many_committing(unit, events).await?)
    }

    async fn write_in_closure(&self, order: bool, events: Vec<Envelope>) -> Result<()> {
        let write = async |unit: &mut UnitOfWork| {
            self.insert_order_in_unit(unit, order).await?;
            Ok(self.sendoff.publish_many_on_commit(unit, events).await?)
        };
        self.sendoff.transact(write).await
    }

    async fn insert_order_in_unit(&self, unit: &mut UnitOfWork, order: bool) -> Result<()> {
        if order && self.job.url.starts_with("postgres") {
            insert_order!(unit.postgres()?);
        } else if order && self.job.url.starts_with("sqlite") {
            unit.sqlite(|connection| connection.prepare_cached(INSERT_ORDER)?.execute((42, 1999))).await?;
        }
        Ok(())
    }
}

/// The row that a transactional handler writes for the event `id`.
pub async fn insert_effect(unit: &mut UnitOfWork, id: i64) -> Result<()> {
    sqlx::query(INSERT_ORDER).bind(id).bind(1999_i64).execute(unit.postgres()?).await?;
    Ok(())
}

impl Contender for Ours {
    async fn install(job: &Job) -> Result<()> {
        let sendoff = sendoff::connect(&job.url).await?;
        sendoff.migrate().await?;
        if job.url.starts_with("sqlite") {
            let mut unit = sendoff.begin().await?;
            unit.sqlite(|connection| connection.execute_batch(SQLITE_ORDERS)).await?;
            unit.commit().await?;
        }
        sendoff.close().await;
        Ok(())
    }

    async fn connect(job: &Job) -> Result<Self> {
        let setup = Setup::deserialize(&job.setup)?;
        let mut url = job.url.clone();
        if url.starts_with("postgres") {
            url = with_parameter(&url, "max_connections", &job.connections().to_string())?;
        }
        let builder = sendoff::builder(&url).await?;
        let sendoff = if setup.trail { builder.trail() } else { builder }.build()?;
        if url.starts_with("memory") {
            sendoff.migrate().await?;
        }
        let types = match setup.narrow {
            Some(count) => (0..count).map(|number| format!("shop{number}.{}", Event::TYPE)).collect(),
            None => vec![Event::TYPE.to_owned()],
        };
        Ok(Self { sendoff, job: job.clone(), bodies: setup.payloads.bodies()?, setup, types, worker: OnceLock::new() })
    }

    async fn write(&self, order: bool, ids: Range<u64>) -> Result<()> {
        if matches!(self.setup.via, Via::UnitOfWork) {
            return self.write_in_unit(order, self.events(ids)?).await;
        }
        if matches!(self.setup.via, Via::Closure) {
            return self.write_in_closure(order, self.events(ids)?).await;
        }
        let mut transaction = self.pool()?.begin().await?;
        if order {
            insert_order!(&mut *transaction);
        }
        if matches!(self.setup.via, Via::SqlFunction) {
            let payloads = ids.map(|id| serde_json::to_string(&Event::new(id))).collect::<Result<Vec<_>, _>>()?;
            let query = match &payloads[..] {
                [payload] => sqlx::query(PUBLISH).bind(Event::TYPE).bind(payload),
                _ => sqlx::query(PUBLISH_MANY).bind(Event::TYPE).bind(&payloads),
            };
            query.execute(&mut *transaction).await?;
        } else {
            self.sendoff.publish_many_on_commit(&mut transaction, self.events(ids)?).await?;
        }
        Ok(transaction.commit().await?)
    }

    async fn stored(&self) -> Result<u64> {
        Ok(self.sendoff.admin().status().await?.outbox.events)
    }

    async fn subscribe(&self, tally: &'static Tally) -> Result<()> {
        let mut worker = self.sendoff.worker();
        for number in 0..self.job.subscribers {
            // Narrow subscribers get each event once between them, so the tally sees them as one.
            for event_type in &self.types {
                let subscriber = self.subscriber(format!("{event_type}-{number}"), number, tally);
                worker = worker.subscribe(subscriber.types([event_type]));
            }
        }
        self.worker.set(worker.start().await?).ok().context("subscribed twice")
    }

    // `RunningWorker::idle` would hurry the last write of progress, which a worker in service does not do.
    async fn acknowledged(&self, deliveries: u64) -> Result<bool> {
        let done = self.processed().await? >= deliveries;
        if done && self.setup.handler != Handler::Each {
            self.verify_effects(deliveries).await?;
        }
        Ok(done)
    }
}

pub fn with_parameter(url: &str, name: &str, value: &str) -> Result<String> {
    Ok(url::Url::parse_with_params(url, [(name, value)])?.into())
}
