//! The time from the end of a handler until `wait_until_handled` returns.

use super::contender::Ours;
use anyhow::{Context, Result};
use sendoff::{Start, Subscriber};
use sendoff_bench_harness::{Figures, Job, figures, percentile};
use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tokio::time::sleep;

const SUBSCRIBER: &str = "projection";
const TIMEOUT: Duration = Duration::from_secs(30);
/// Longer than a worker commits promptly after a request, so that the next wait needs a request of its own.
const COLD_INTERVAL: Duration = Duration::from_millis(1100);
/// One wait in this many is a cold one.
const COLD_PERIOD: u64 = 40;

pub async fn measure_waits(ours: &Ours, job: &Job) -> Result<Figures> {
    let handled_at = Arc::new(Mutex::new(None));
    let recorded_at = handled_at.clone();
    let subscriber = Subscriber::new(SUBSCRIBER, Start::Beginning, move |_| {
        *recorded_at.lock().expect("no holder panics") = Some(Instant::now());
        async { Ok(()) }
    });
    // With its own store and connections, the worker has no shortcut that one in another process lacks.
    let worker_handle = match job.url.starts_with("memory") {
        true => ours.sendoff.clone(),
        false => sendoff::connect(&job.url).await?,
    };
    let worker = worker_handle.worker().subscribe(subscriber).start().await?;
    let (mut warm_millis, mut cold_millis) = (Vec::new(), Vec::new());
    for id in 0..job.events.max(2) {
        let is_cold = id % COLD_PERIOD == 0;
        if is_cold {
            sleep(COLD_INTERVAL).await;
            // After an idle period, the first event's progress is committed at once, and the second's is delayed.
            ours.sendoff.publish(ours.event(id)).await.into_result()?;
            sleep(Duration::from_millis(300)).await;
        }
        let event = ours.event(id).build()?;
        let event_id = event.event_id();
        ours.sendoff.publish(event).await.into_result()?;
        ours.sendoff.wait_until_handled(SUBSCRIBER, event_id, TIMEOUT).await?;
        let handled_at = handled_at.lock().expect("no holder panics").take().context("the wait returned too early")?;
        let millis = if is_cold { &mut cold_millis } else { &mut warm_millis };
        millis.push(handled_at.elapsed().as_secs_f64() * 1e3);
    }
    worker.stop().await;
    Ok(figures([
        ("p50_ms", percentile(&warm_millis, 50)),
        ("p99_ms", percentile(&warm_millis, 99)),
        ("cold_p50_ms", percentile(&cold_millis, 50)),
    ]))
}
