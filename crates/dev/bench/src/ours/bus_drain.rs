//! From a Redis stream to a bus subscriber.

use super::{
    REDIS_URL_VAR,
    contender::{Ours, with_parameter},
    per_second,
};
use anyhow::Result;
use redis::{AsyncCommands, streams::StreamInfoGroupsReply};
use sendoff::{BusSubscriber, Sendoff};
use sendoff_bench_harness::{BATCH, Event, Figures, Job, Tally, figures, until};
use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

/// Handles a backlog. The time includes starting the subscriber and acknowledging the last entry.
pub async fn drain_bus(ours: &Ours, job: &Job) -> Result<Figures> {
    static CALL_COUNT: AtomicU64 = AtomicU64::new(0);
    let url = std::env::var(REDIS_URL_VAR)?;
    let stream_key = format!("sendoff-bench:{:016x}", fastrand::u64(..));
    let bus = sendoff::open_bus(&with_parameter(&url, "stream", &stream_key)?).await?;
    for batch in ours.events(0..job.events)?.chunks(BATCH as usize) {
        bus.publish(batch).await?;
    }
    let mut redis = redis::Client::open(url)?.get_multiplexed_async_connection().await?;
    let sendoff = Sendoff::builder().bus(bus).build()?;
    let tally = Tally::new(job.events, 1, job.keys).leak();
    let subscriber = BusSubscriber::new("counter", move |event| async move {
        tally.record(0, event.decode::<Event>()?.id);
        CALL_COUNT.fetch_add(1, Relaxed);
        Ok(())
    });

    let started_at = Instant::now();
    let worker = sendoff.worker().listen(subscriber).start().await?;
    until(job.events, async || Ok(CALL_COUNT.load(Relaxed))).await?;
    let acknowledged_at = until(1, async || {
        let reply: StreamInfoGroupsReply = redis.xinfo_groups(&stream_key).await?;
        Ok(reply.groups.iter().all(|group| group.pending == 0).into())
    })
    .await?;
    worker.stop().await;
    let () = redis.del(&stream_key).await?;
    tally.verify()?;
    Ok(figures([("deliveries_per_s", per_second(job.events, started_at, acknowledged_at))]))
}
