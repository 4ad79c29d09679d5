//! While nearly all of a tenant's attempts fail, its retries slow down. Nothing else does.

use crate::support::*;
use std::time::Instant;

/// More retries than a window holds.
const BROKEN_COUNT: usize = 5500;

/// Fails every attempt of the tenant `broken` or of no tenant, and the first of the tenant `flaky`.
fn build_subscriber(log: &CallLog) -> Subscriber {
    let log = log.clone();
    let main = Subscriber::new("main", Start::Beginning, move |event| {
        log.record_call([&event]);
        let fails = event.tenant_id() != Some("flaky") || sendoff::attempt() == Some(1);
        async move { if fails { Err("down".into()) } else { Ok(()) } }
    });
    main.retry(RetryPolicy::default().backoff(HOUR))
}

/// Runs the first attempt of each of `events`, and makes their retries due.
async fn fail_first_attempts(db: &Db, sendoff: &Sendoff, events: Vec<Envelope>) -> Result<()> {
    let (log, event_count) = (CallLog::default(), events.len());
    publish(sendoff, events).await?;
    sendoff.worker().subscribe(build_subscriber(&log)).run_due().await?;
    assert_eq!(log.count_calls(|_| true), event_count);
    db.age_deliveries(2 * HOUR).await
}

/// Each worker fails 50 times, with up to 16 more calls running, before it slows to 16 probes every 5 s.
#[track_caller]
fn assert_throttled(retry_count: usize, worker_count: usize, started_at: Instant) {
    let pause_count = started_at.elapsed().as_secs() as usize / 5;
    let max_count = worker_count * (50 + 16 + 16 * (pause_count + 1));
    assert!(retry_count <= max_count, "{retry_count} retries ran, and at most {max_count} were expected");
}

on!(every store => failing_keys_delay_healthy_ones_by_one_attempt_each);
async fn failing_keys_delay_healthy_ones_by_one_attempt_each(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, (0..1000).map(|n| build_keyed_event(&format!("failing-{n}"), "failing"))).await?;
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    let main = probe.main_with(async |event| if get_label(&event) == "failing" { Err("down".into()) } else { Ok(()) });
    // If first attempts were throttled, those of the failing keys would take longer than `TIMEOUT`.
    let _worker = start_worker(db, main).await?;
    assert_once_in_order(&probe.wait_for(200).await?, 200);
    Ok(())
}

on!(every store => outage_slows_retries_but_not_first_attempts);
async fn outage_slows_retries_but_not_first_attempts(db: &Db) -> Result<()> {
    let (sendoff, log) = (db.open_migrated().await?, CallLog::default());
    let build_events = |count: usize| Vec::from_iter((0..count).map(|n| build_event(&n.to_string())));
    fail_first_attempts(db, &sendoff, build_events(BROKEN_COUNT)).await?;
    let started_at = Instant::now();
    let _worker = start_worker(db, build_subscriber(&log)).await?;
    log.wait_for_calls(50, |call| call.attempt == 2).await?;
    publish(&sendoff, build_events(1000)).await?;
    log.wait_for_calls(1000, |call| call.attempt == 1).await?;
    assert_throttled(log.count_calls(|call| call.attempt > 1), 1, started_at);
    Ok(())
}

async fn retry_behind_broken_tenant(db: &Db, worker_count: usize) -> Result<()> {
    let (sendoff, log) = (db.open_migrated().await?, CallLog::default());
    fail_first_attempts(db, &sendoff, build_tenant_events("broken", 0..BROKEN_COUNT, BROKEN_COUNT)).await?;
    let (main, started_at) = (build_subscriber(&log), Instant::now());
    let _workers = start_workers(db, &main.retry(RetryPolicy::default().backoff(SECOND)), worker_count).await?;
    publish(&sendoff, build_tenant_events("flaky", 0..500, 0)).await?;
    log.wait_for_calls(500, |call| call.tenant == "flaky" && call.attempt == 2).await?;
    // The pauses are of at least 1 s, 2 s and 4 s, and then of 5 s.
    assert_throttled(log.count_calls(|call| call.tenant == "broken"), worker_count, started_at - 10 * SECOND);
    Ok(())
}

on!(every store => failures_of_one_tenant_slow_only_its_own_retries);
async fn failures_of_one_tenant_slow_only_its_own_retries(db: &Db) -> Result<()> {
    retry_behind_broken_tenant(db, 1).await
}

on!(every store => failures_of_one_tenant_slow_only_its_own_retries_in_every_worker);
async fn failures_of_one_tenant_slow_only_its_own_retries_in_every_worker(db: &Db) -> Result<()> {
    retry_behind_broken_tenant(db, 2).await
}

on!(memory => run_due_returns_while_retries_are_throttled);
async fn run_due_returns_while_retries_are_throttled(db: &Db) -> Result<()> {
    let (sendoff, log) = (db.open_migrated().await?, CallLog::default());
    fail_first_attempts(db, &sendoff, build_tenant_events("broken", 0..BROKEN_COUNT, 0)).await?;
    let started_at = Instant::now();
    tokio::time::timeout(TIMEOUT, sendoff.worker().subscribe(build_subscriber(&log)).run_due()).await??;
    assert_throttled(log.count_calls(|_| true), 1, started_at);
    Ok(())
}
