//! A worker over time, with failing handlers, and under an operator.

use super::{contender::Ours, per_second};
use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use sendoff::{
    Envelope, FailureFilter, HandlerError, OffsetDateTime, Start, Subscriber, Uuid, admin::Retention, postgres::sqlx,
};
use sendoff_bench_harness::{
    BATCH, Contender, Event, Figures, Job, Tally, count, drain, figures, insert_order, latency, publish, settle,
    sustain, until,
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};
use tokio::time::sleep;

const STATEMENTS: &str =
    "SELECT sum(calls)::bigint FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'";

/// What a worker costs once it has handled a few events and had time to back off.
pub async fn idle(ours: &Arc<Ours>, job: &Job) -> Result<Figures> {
    let (pool, window) = (ours.pool()?, Duration::from_secs_f64(job.seconds));
    sqlx::query("CREATE EXTENSION pg_stat_statements").execute(pool).await?;
    sustain(ours, job).await?;
    sleep(window / 3).await;
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (statements, used, start) = (count!(pool, STATEMENTS), cpu()?, Instant::now());
    sleep(window).await;
    let (used, end) = (cpu()? - used, Instant::now());
    Ok(figures([
        ("cpu_percent", 100.0 * used.div_duration_f64(end - start)),
        ("queries_per_s", per_second(count!(pool, STATEMENTS) - statements, start, end)),
    ]))
}

/// Latency while an open writer and an open snapshot keep vacuum from removing anything.
pub async fn soak(ours: &Arc<Ours>, job: &Job) -> Result<Figures> {
    let mut writer = ours.pool()?.begin().await?;
    insert_order!(&mut *writer);
    let mut snapshot = ours.pool()?.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
    count!(&mut *snapshot, "SELECT count(*) FROM orders");
    let figures = latency(ours, job).await?;
    // These fail if the server has ended either early.
    writer.commit().await?;
    snapshot.commit().await?;
    Ok(figures)
}

pub async fn publish_all(ours: &Ours, count: u64, event: impl Fn(u64) -> Result<Envelope>) -> Result<()> {
    for first in (0..count).step_by(BATCH as usize) {
        let events = (first..count.min(first + BATCH)).map(&event).collect::<Result<Vec<_>>>()?;
        ours.sendoff.publish_many(events).await.into_result()?;
    }
    Ok(())
}

/// sendoff's own share of publish to handler: the envelopes are built beforehand, and the handler decodes nothing.
pub async fn prebuilt(ours: &Ours, job: &Job) -> Result<Figures> {
    let build = |id| ours.event(id).event_id(Uuid::from_u64_pair(0, id)).build();
    let events = (0..job.events).map(build).collect::<Result<Vec<_>, _>>()?;
    let tally = Tally::new(job.events, 1, None).leak();
    let subscriber = Subscriber::new("counter", Start::Beginning, move |event| async move {
        tally.record(0, event.event_id().as_u64_pair().1);
        Ok(())
    });
    let start = Instant::now();
    let _worker = ours.sendoff.worker().subscribe(subscriber).start().await?;
    publish_all(ours, job.events, |id| Ok(events[id as usize].clone())).await?;
    let (_, end) = settle(ours, tally).await?;
    Ok(figures([("deliveries_per_s", per_second(job.events, start, end))]))
}

/// A subscriber sets aside the job's events, due tomorrow, and then handles a tenth as many live ones.
pub async fn delayed(ours: &Arc<Ours>, job: &Job) -> Result<Figures> {
    let live = Job { events: job.events.div_ceil(10), ..job.clone() };
    let tomorrow = OffsetDateTime::now_utc() + Duration::from_secs(24 * 3600);
    // Their ids are beyond the tally's, so it fails if one is delivered.
    publish_all(ours, job.events, |id| Ok(ours.event(live.events + id).deliver_at(tomorrow).build()?)).await?;
    let (tally, checkpoints, start) =
        (Tally::new(live.events, 1, None).leak(), ours.sendoff.checkpoints(), Instant::now());
    ours.subscribe(tally).await?;
    let position = async || Ok(checkpoints.get_all_checkpoints().await?.iter().map(|it| it.position).sum());
    let set_aside = until(job.events, position).await?;
    publish(ours, &live, true).await?;
    let (_, end) = settle(&**ours, tally).await?;
    Ok(figures([
        ("set_aside_per_s", per_second(job.events, start, set_aside)),
        ("deliveries_per_s", per_second(live.events, set_aside, end)),
    ]))
}

/// Waits for `count` dead letters. Counting them is costly, so it begins once as many `refusals` have been made.
pub async fn until_dead(ours: &Ours, count: u64, refusals: &AtomicU64) -> Result<Instant> {
    until(count, async || Ok(refusals.load(Relaxed))).await?;
    until(count, async || Ok(ours.sendoff.dlq().count(&FailureFilter::default()).await?)).await
}

/// A whole backlog becomes dead letters, which are replayed once the handler is mended.
pub async fn replay(ours: &Ours, job: &Job) -> Result<Figures> {
    static IS_FIXED: AtomicBool = AtomicBool::new(false);
    static REFUSALS: AtomicU64 = AtomicU64::new(0);
    let tally = Tally::new(job.events, 1, None).leak();
    let subscriber = Subscriber::new("broken", Start::Beginning, move |event| async move {
        if !IS_FIXED.load(Relaxed) {
            REFUSALS.fetch_add(1, Relaxed);
            return Err(HandlerError::permanent("the handler is broken"));
        }
        tally.record(0, event.decode::<Event>()?.id);
        Ok(())
    });
    let start = Instant::now();
    let _worker = ours.sendoff.worker().subscribe(subscriber).start().await?;
    let dead = until_dead(ours, job.events, &REFUSALS).await?;
    IS_FIXED.store(true, Relaxed);
    let replaying = Instant::now();
    let (replayed, replay_ms) = timed(ours.sendoff.dlq().replay(&FailureFilter::default())).await?;
    ensure!(replayed == job.events, "{replayed} of {} dead letters were replayed", job.events);
    let (_, end) = settle(ours, tally).await?;
    Ok(figures([
        ("dead_per_s", per_second(job.events, start, dead)),
        ("replay_ms", replay_ms),
        ("deliveries_per_s", per_second(job.events, replaying, end)),
    ]))
}

/// Prunes a backlog that has been handled.
pub async fn retention(ours: &Ours, job: &Job) -> Result<Figures> {
    drain(ours, job).await?;
    // A store may keep its newest events whatever their age, so these must not be the backlog's.
    ours.sendoff.publish(Envelope::new("bench.ended", &())?).await.into_result()?;
    let (admin, start) = (ours.sendoff.admin(), Instant::now());
    admin.status().await?;
    let pruned = admin.maintain(&Retention { events: Duration::ZERO, ..Retention::default() }).await?.events;
    ensure!(pruned >= job.events, "{pruned} of {} events were pruned", job.events);
    Ok(figures([("events_per_s", per_second(pruned, start, Instant::now()))]))
}

/// The answer, and the milliseconds that it took.
pub async fn timed<T>(call: impl Future<Output = Result<T, sendoff::Error>>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((call.await?, start.elapsed().as_secs_f64() * 1e3))
}
