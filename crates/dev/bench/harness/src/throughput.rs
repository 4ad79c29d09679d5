//! The workloads that measure a rate.

use crate::{Contender, Figures, Job, Tally, figures};
use anyhow::{Result, bail, ensure};
use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};
use tokio::{task::JoinSet, time::sleep};

/// The events in a batch.
pub const BATCH: u64 = 1000;
const WARM_UP: Duration = Duration::from_millis(400);
/// A run that makes no progress for this long has failed.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Runs the job's writers, each committing the ids that `next` hands out, until it hands out none.
async fn writers<C, F>(contender: &Arc<C>, job: &Job, order: bool, next: F) -> Result<()>
where
    C: Contender,
    F: Fn() -> Option<Range<u64>> + Send + Sync + 'static,
{
    let (next, mut tasks) = (Arc::new(next), JoinSet::new());
    for _ in 0..job.writers {
        let (contender, next) = (contender.clone(), next.clone());
        tasks.spawn(async move {
            while let Some(ids) = next() {
                contender.write(order, ids).await?;
            }
            Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect()
}

/// Publishes the job's events with its writers, each transaction with a business row if `order`.
pub async fn publish<C: Contender>(contender: &Arc<C>, job: &Job, order: bool) -> Result<()> {
    let (next, events, size) = (AtomicU64::new(0), job.events, job.per_transaction);
    let next =
        move || Some(next.fetch_add(size, Relaxed)).filter(|&id| id < events).map(|id| id..events.min(id + size));
    writers(contender, job, order, next).await
}

pub(crate) async fn preload<C: Contender>(contender: &Arc<C>, job: &Job) -> Result<Figures> {
    let start = Instant::now();
    publish(contender, &Job { writers: 1, ..job.clone() }, false).await?;
    Ok(figures([("preloaded_per_s", job.events as f64 / start.elapsed().as_secs_f64())]))
}

pub(crate) async fn write<C: Contender>(contender: &Arc<C>, job: &Job) -> Result<Figures> {
    let (begun, size) = (Arc::new(AtomicU64::new(0)), job.per_transaction);
    let pass = async |length: Duration| {
        let (first, start, counter) = (begun.load(Relaxed), Instant::now(), begun.clone());
        let next =
            move || (start.elapsed() < length).then(|| counter.fetch_add(1, Relaxed) * size).map(|id| id..id + size);
        writers(contender, job, true, next).await?;
        anyhow::Ok((begun.load(Relaxed) - first) as f64 / start.elapsed().as_secs_f64())
    };
    pass(WARM_UP).await?;
    let rate = pass(Duration::from_secs_f64(job.seconds)).await?;
    let (written, stored) = (begun.load(Relaxed) * size, contender.stored().await?);
    ensure!(stored == written, "{written} events were committed, and {stored} are stored");
    Ok(figures([("transactions_per_s", rate), ("events_per_s", rate * size as f64)]))
}

/// Handles a backlog. The time includes starting the subscribers and storing their progress.
pub async fn drain<C: Contender>(contender: &C, job: &Job) -> Result<Figures> {
    deliver(contender, job, async { Ok(()) }).await
}

/// Publishes the job's events while they are handled.
pub async fn sustain<C: Contender>(contender: &Arc<C>, job: &Job) -> Result<Figures> {
    deliver(&**contender, job, publish(contender, job, true)).await
}

async fn deliver<C: Contender>(contender: &C, job: &Job, publish: impl Future<Output = Result<()>>) -> Result<Figures> {
    let tally = Tally::new(job.events, job.subscribers, job.keys).leak();
    let start = Instant::now();
    contender.subscribe(tally).await?;
    let started = start.elapsed();
    publish.await?;
    let (handled, acknowledged) = settle(contender, tally).await?;
    let seconds = (acknowledged - start).as_secs_f64();
    let mut measured = figures([
        ("deliveries_per_s", tally.deliveries() as f64 / seconds),
        ("seconds", seconds),
        ("start_ms", started.as_secs_f64() * 1e3),
        ("last_acknowledgement_ms", (acknowledged - handled).as_secs_f64() * 1e3),
        ("duplicates", tally.duplicates() as f64),
    ]);
    let mebibytes = |peak| (peak - tally.bytes() as f64) / f64::from(1 << 20);
    measured.extend(read_peak_memory().map(|peak| ("peak_rss_mib".to_owned(), mebibytes(peak))));
    Ok(measured)
}

/// Waits for every delivery and verifies them. Returns when the last was handled, and when it was acknowledged.
pub async fn settle<C: Contender>(contender: &C, tally: &Tally) -> Result<(Instant, Instant)> {
    let handled = until(tally.deliveries(), async || Ok(tally.handled())).await;
    tally.verify()?;
    let acknowledged = until(1, async || Ok(contender.acknowledged(tally.deliveries()).await?.into())).await;
    Ok((handled?, acknowledged.map_err(|error| error.context("waiting for the acknowledgements"))?))
}

/// Polls `progress` until it reaches `goal`, and fails if it stalls. Returns when the last poll began, so that its
/// cost is charged to no one.
pub async fn until(goal: u64, mut progress: impl AsyncFnMut() -> Result<u64>) -> Result<Instant> {
    let (mut best, mut moved) = (0, Instant::now());
    loop {
        let at = Instant::now();
        match progress().await? {
            reached if reached >= goal => return Ok(at),
            reached if reached > best => (best, moved) = (reached, at),
            _ if at - moved > STALL_TIMEOUT => bail!("stalled at {best} of {goal} for {STALL_TIMEOUT:?}"),
            _ => {}
        }
        sleep(Duration::from_millis(2)).await;
    }
}

/// This process's peak resident memory in bytes, on Linux.
pub fn read_peak_memory() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<f64>().ok()? * 1024.0)
}
