//! How much of a limit is used, by how much it is exceeded, and what limits for many tenants cost.

use super::{SUBSCRIBER_ID, Workers};
use crate::ours::{contender::Ours, operations::publish_all, per_second};
use anyhow::Result;
use sendoff::{
    Rate, Start, Subscriber,
    ports::{hash_key, select_lane},
};
use sendoff_bench_harness::{Event, Figures, Job, figures, read_peak_memory, until};
use serde::{Deserialize, Serialize};
use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};
use tokio::time::sleep;

const WORKER_COUNT: usize = 3;
const STARTS_PER_SECOND: u32 = 200;
/// The burst that `Subscriber::rate_limit` documents: 100 ms' worth of starts.
pub const RATE_LIMIT_BURST: f64 = STARTS_PER_SECOND as f64 / 10.0;
/// Below the default concurrency of one worker, so that the owner of one lane can use all of it.
const MAX_CALL_COUNT: usize = 12;
const HANDLER_TIME: Duration = Duration::from_millis(50);

/// Which of the subscriber's lanes have events.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Lanes {
    One,
    All,
}

/// One call of the handler, in seconds since the first call started.
struct Call {
    start: f64,
    end: f64,
}

pub async fn measure_rate_limit(ours: &Ours, job: &Job, lanes: Lanes) -> Result<Figures> {
    let rate = f64::from(STARTS_PER_SECOND);
    let set_limit = |subscriber: Subscriber| subscriber.rate_limit(Rate::per_second(STARTS_PER_SECOND));
    let calls = record_calls(ours, job, lanes, rate, set_limit).await?;
    let start_count = calls.iter().filter(|call| call.start < job.seconds).count();
    Ok(figures([
        ("used_percent", 100.0 * start_count as f64 / (rate * job.seconds)),
        ("excess_count", find_max_burst(&calls, rate)),
    ]))
}

pub async fn measure_concurrency_limit(ours: &Ours, job: &Job, lanes: Lanes) -> Result<Figures> {
    let max_rate = MAX_CALL_COUNT as f64 / HANDLER_TIME.as_secs_f64();
    let set_limit = |subscriber: Subscriber| subscriber.global_concurrency(MAX_CALL_COUNT);
    let calls = record_calls(ours, job, lanes, max_rate, set_limit).await?;
    let busy_seconds: f64 = calls.iter().map(|call| call.end.min(job.seconds) - call.start.min(job.seconds)).sum();
    Ok(figures([
        ("used_percent", 100.0 * busy_seconds / (MAX_CALL_COUNT as f64 * job.seconds)),
        ("excess_count", find_max_overlap(&calls).saturating_sub(MAX_CALL_COUNT) as f64),
    ]))
}

/// Runs a backlog of twice what `max_rate` allows in the job's seconds. Returns the calls, ordered by their start.
async fn record_calls(
    ours: &Ours,
    job: &Job,
    lanes: Lanes,
    max_rate: f64,
    set_limit: impl FnOnce(Subscriber) -> Subscriber,
) -> Result<Vec<Call>> {
    static SPANS: Mutex<Vec<(Instant, Instant)>> = Mutex::new(Vec::new());
    let lock_spans = || SPANS.lock().expect("no holder of the lock panics");
    let subscriber = Subscriber::new(SUBSCRIBER_ID, Start::Beginning, move |_| async move {
        let started_at = Instant::now();
        sleep(HANDLER_TIME).await;
        lock_spans().push((started_at, Instant::now()));
        Ok(())
    });
    let workers = Workers::start(job, WORKER_COUNT, set_limit(subscriber)).await?;
    let is_in_lanes = |key: &String| {
        lanes == Lanes::All || select_lane(hash_key(Some(key), Default::default()), workers.lane_count) == 0
    };
    let event_count = (2.0 * max_rate * job.seconds).ceil() as u64;
    let keys: Vec<_> =
        (0..).map(|index| format!("key-{index}")).filter(is_in_lanes).take(event_count as usize).collect();
    publish_all(ours, event_count, |id| Ok(ours.event(id).key(&keys[id as usize]).build()?)).await?;
    until(1, async || Ok(lock_spans().len() as u64)).await?;
    sleep(Duration::from_secs_f64(job.seconds)).await;
    workers.stop().await;

    let mut spans = lock_spans().clone();
    spans.sort();
    let to_seconds = |instant: Instant| (instant - spans[0].0).as_secs_f64();
    Ok(spans.iter().map(|&(start, end)| Call { start: to_seconds(start), end: to_seconds(end) }).collect())
}

/// The most starts that any period has beyond its share at `rate`.
fn find_max_burst(calls: &[Call], rate: f64) -> f64 {
    let (mut burst, mut max_burst, mut previous_start) = (0.0, 0.0, 0.0);
    for call in calls {
        burst = f64::max(burst - (call.start - previous_start) * rate, 0.0) + 1.0;
        max_burst = burst.max(max_burst);
        previous_start = call.start;
    }
    max_burst
}

fn find_max_overlap(calls: &[Call]) -> usize {
    let count_running = |time| calls.iter().filter(|call| (call.start..call.end).contains(&time)).count();
    calls.iter().map(|call| count_running(call.start)).max().unwrap_or(0)
}

/// Drains with both tenant limits, until the backlog or the job's seconds end.
pub async fn drain_with_tenant_limits(ours: &Ours, job: &Job) -> Result<Figures> {
    let call_count = Arc::<AtomicU64>::default();
    let counter = call_count.clone();
    let subscriber = Subscriber::new(SUBSCRIBER_ID, Start::Beginning, move |event| {
        counter.fetch_add(1, Relaxed);
        async move { Ok(event.decode::<Event>().map(drop)?) }
    });
    let subscriber = subscriber.tenant_rate_limit(Rate::per_second(10)).tenant_concurrency(2);
    let started_at = Instant::now();
    let _worker = ours.sendoff.worker().subscribe(subscriber).start().await?;
    let is_finished = || call_count.load(Relaxed) >= job.events || started_at.elapsed().as_secs_f64() >= job.seconds;
    let ended_at = until(1, async || Ok(is_finished().into())).await?;
    let call_count = call_count.load(Relaxed);
    let mut measured = figures([
        ("deliveries_per_s", per_second(call_count, started_at, ended_at)),
        ("handled_percent", 100.0 * call_count as f64 / job.events as f64),
    ]);
    measured.extend(read_peak_memory().map(|bytes| ("peak_rss_mib".to_owned(), bytes / f64::from(1 << 20))));
    Ok(measured)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_calls(starts: &[f64]) -> Vec<Call> {
        starts.iter().map(|&start| Call { start, end: start + 1.0 }).collect()
    }

    #[test]
    fn idle_time_does_not_offset_a_later_burst() {
        assert_eq!(find_max_burst(&create_calls(&[0.0, 0.5, 1.0]), 2.0), 1.0);
        assert_eq!(find_max_burst(&create_calls(&[0.0, 9.0, 9.0, 9.0, 9.5]), 2.0), 3.0);
    }

    #[test]
    fn consecutive_calls_do_not_overlap() {
        assert_eq!(find_max_overlap(&create_calls(&[0.0, 1.0, 2.0])), 1);
        assert_eq!(find_max_overlap(&create_calls(&[0.0, 0.5, 0.75, 1.5])), 3);
    }
}
