//! How long events wait behind a backlog of another tenant, or of failing keys.

use super::SUBSCRIBER_ID;
use crate::ours::{contender::Ours, operations::publish_all};
use anyhow::{Context, Result, ensure};
use sendoff::{HandlerError, Rate, Start, Subscriber};
use sendoff_bench_harness::{Event, Figures, Job, figures, percentile};
use serde::{Deserialize, Serialize};
use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};
use tokio::{
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    time::{sleep, timeout_at},
};

const HANDLER_TIME: Duration = Duration::from_millis(100);
const BACKLOG_RATE_LIMIT: Rate = Rate::per_second(10);
const LATER_EVENT_COUNT: u64 = 20;
const HEALTHY_KEY_COUNT: u64 = 100;
/// A run fails if an expected event has not started this long after the worker did.
const RUN_TIMEOUT: Duration = Duration::from_secs(18);

/// Which limit of 10/s the subscriber has.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum BacklogLimit {
    None,
    Subscriber,
    Tenant,
}

/// The start times that a handler reports.
struct HandlerStarts {
    receiver: UnboundedReceiver<Instant>,
    worker_started_at: Instant,
}

impl HandlerStarts {
    /// Waits for the next start, and returns the milliseconds from `since` to it.
    async fn measure_next(&mut self, since: Instant) -> Result<f64> {
        let received = timeout_at((self.worker_started_at + RUN_TIMEOUT).into(), self.receiver.recv()).await;
        let started_at = received.ok().flatten();
        let started_at = started_at.with_context(|| format!("an event had not started after {RUN_TIMEOUT:?}"))?;
        Ok((started_at - since).as_secs_f64() * 1e3)
    }
}

/// The first event is timed from the start of the worker, and each later one from the start of its transaction.
pub async fn measure_small_tenant(ours: &Ours, job: &Job, limit: BacklogLimit) -> Result<Figures> {
    static BACKLOG_START_COUNT: AtomicU64 = AtomicU64::new(0);
    let backlog_size = job.events;
    let publish_event = async |index: u64| {
        let event = ours.event(backlog_size + index).tenant_id("small").build()?;
        anyhow::Ok(ours.sendoff.publish(event).await.into_result()?)
    };
    let (sender, receiver) = unbounded_channel();
    let subscriber = Subscriber::new(SUBSCRIBER_ID, Start::Beginning, move |event| {
        let sender = sender.clone();
        async move {
            if event.decode::<Event>()?.id < backlog_size {
                BACKLOG_START_COUNT.fetch_add(1, Relaxed);
            } else {
                sender.send(Instant::now())?;
            }
            sleep(HANDLER_TIME).await;
            Ok(())
        }
    });
    let subscriber = match limit {
        BacklogLimit::None => subscriber,
        BacklogLimit::Subscriber => subscriber.rate_limit(BACKLOG_RATE_LIMIT),
        BacklogLimit::Tenant => subscriber.tenant_rate_limit(BACKLOG_RATE_LIMIT),
    };
    publish_event(0).await?;

    let mut starts = HandlerStarts { receiver, worker_started_at: Instant::now() };
    let _worker = ours.sendoff.worker().subscribe(subscriber).start().await?;
    let first_ms = starts.measure_next(starts.worker_started_at).await?;
    let mut later_millis = Vec::new();
    for index in 1..=LATER_EVENT_COUNT {
        // The backlog's handlers finish together, so the events must arrive at every phase of `HANDLER_TIME`.
        sleep(HANDLER_TIME + HANDLER_TIME.mul_f64(index as f64 / LATER_EVENT_COUNT as f64)).await;
        let published_at = Instant::now();
        publish_event(index).await?;
        later_millis.push(starts.measure_next(published_at).await?);
    }
    let start_count = BACKLOG_START_COUNT.load(Relaxed);
    ensure!(start_count < backlog_size, "the backlog of {backlog_size} events ended too early; raise --scale");
    Ok(figures([
        ("first_start_ms", first_ms),
        ("later_start_p50_ms", percentile(&later_millis, 50)),
        ("later_start_max_ms", percentile(&later_millis, 100)),
        ("backlog_start_count", start_count as f64),
    ]))
}

/// Every event of the job fails. The healthy ones behind them are timed from the start of the worker.
pub async fn measure_healthy_keys(ours: &Ours, job: &Job) -> Result<Figures> {
    let failing_count = job.events;
    publish_all(ours, HEALTHY_KEY_COUNT, |index| Ok(ours.event(failing_count + index).build()?)).await?;
    let (sender, receiver) = unbounded_channel();
    let subscriber = Subscriber::new(SUBSCRIBER_ID, Start::Beginning, move |event| {
        let sender = sender.clone();
        async move {
            if event.decode::<Event>()?.id < failing_count {
                return Err(HandlerError::retry("the webhook returned 500"));
            }
            Ok(sender.send(Instant::now())?)
        }
    });

    let mut starts = HandlerStarts { receiver, worker_started_at: Instant::now() };
    let _worker = ours.sendoff.worker().subscribe(subscriber).start().await?;
    let mut millis = Vec::new();
    for _ in 0..HEALTHY_KEY_COUNT {
        millis.push(starts.measure_next(starts.worker_started_at).await?);
    }
    Ok(figures([("first_start_ms", percentile(&millis, 0)), ("last_start_ms", percentile(&millis, 100))]))
}
