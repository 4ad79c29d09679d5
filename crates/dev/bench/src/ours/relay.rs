//! From the outbox to a Redis stream.

use super::{
    contender::{Ours, with_parameter},
    per_second,
};
use anyhow::{Context, Result};
use redis::{AsyncCommands, aio::MultiplexedConnection};
use sendoff::{Sendoff, ports::EventBus};
use sendoff_bench_harness::{BATCH, Event, Figures, Job, Tally, figures, until};
use std::{sync::Arc, time::Instant};

/// The Redis server to use, in place of one that the driver starts.
pub const REDIS_URL_VAR: &str = "SENDOFF_BENCH_REDIS_URL";

type Fields = Vec<(String, String)>;

/// A stream of this run's own.
struct Stream {
    key: String,
    bus: Arc<dyn EventBus>,
    redis: MultiplexedConnection,
}

impl Stream {
    async fn new(job: &Job) -> Result<Self> {
        let (url, key) = (std::env::var(REDIS_URL_VAR)?, format!("sendoff-bench:{:016x}", fastrand::u64(..)));
        // Nothing reads the stream, so the bus would be full at its default length.
        let room = with_parameter(&url, "max_len", &(job.events + 1).max(1_000_000).to_string())?;
        let bus = sendoff::open_bus(&with_parameter(&room, "stream", &key)?).await?;
        let without_timeout = redis::AsyncConnectionConfig::new().set_response_timeout(None);
        let redis = redis::Client::open(url)?.get_multiplexed_async_connection_with_config(&without_timeout).await?;
        Ok(Self { key, bus, redis })
    }

    /// Deletes the stream and returns its entries, having verified that they are the job's events.
    async fn take(&mut self, job: &Job) -> Result<Vec<Fields>> {
        let entries: Vec<(String, Fields)> = self.redis.xrange_all(&self.key).await?;
        let () = self.redis.del(&self.key).await?;
        let tally = Tally::new(job.events, 1, job.keys);
        for (_, fields) in &entries {
            let (_, payload) = fields.iter().find(|(name, _)| name == "payload").context("an entry has no payload")?;
            tally.record(0, serde_json::from_str::<Event>(payload)?.id);
        }
        tally.verify()?;
        Ok(entries.into_iter().map(|(_, fields)| fields).collect())
    }
}

pub async fn relay(ours: &Ours, job: &Job) -> Result<Figures> {
    let mut stream = Stream::new(job).await?;
    let sendoff = Sendoff::builder().store(ours.sendoff.store()?.clone()).bus(stream.bus.clone()).build()?;
    let start = Instant::now();
    let worker = sendoff.worker().start().await?;
    // Redis is much cheaper to poll than the checkpoints.
    until(job.events, async || Ok(stream.redis.xlen(&stream.key).await?)).await?;
    let end = until(job.events, async || ours.processed().await).await?;
    worker.stop().await;
    stream.take(job).await?;
    Ok(figures([("events_per_s", per_second(job.events, start, end))]))
}

/// The relay's ceiling: the entries that the bus writes, as commands built beforehand, a batch to a pipeline.
pub async fn bare_xadd(ours: &Ours, job: &Job) -> Result<Figures> {
    let mut stream = Stream::new(job).await?;
    stream.bus.publish(&ours.events(0..job.events)?).await?;
    let mut pipelines = Vec::new();
    for batch in stream.take(job).await?.chunks(BATCH as usize) {
        let mut pipeline = redis::pipe();
        for fields in batch {
            pipeline.xadd(&stream.key, "*", fields).ignore();
        }
        pipelines.push(pipeline);
    }
    let start = Instant::now();
    for pipeline in &pipelines {
        pipeline.exec_async(&mut stream.redis).await?;
    }
    let end = Instant::now();
    stream.take(job).await?;
    Ok(figures([("events_per_s", per_second(job.events, start, end))]))
}
