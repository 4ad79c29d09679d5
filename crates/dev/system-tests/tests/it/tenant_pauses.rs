//! A handler pauses one tenant, as after an HTTP 429.

use crate::support::*;
use sendoff::{HandlerResult, WaitReason};
use sendoff_testkit::TestApp;
use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Instant,
};
use tokio::time::timeout;

/// Pauses the tenant `limited` for `duration` at its first event, and otherwise succeeds.
fn pause_once(log: &CallLog, duration: Duration) -> impl Fn(Envelope) -> std::future::Ready<HandlerResult> + use<> {
    let (log, has_paused) = (log.clone(), AtomicBool::new(false));
    move |event| {
        log.record_call([&event]);
        let pauses = event.tenant_id() == Some("limited") && !has_paused.swap(true, SeqCst);
        std::future::ready(if pauses { Err(HandlerError::pause_tenant(duration)) } else { Ok(()) })
    }
}

fn is_limited(call: &Call) -> bool {
    call.tenant == "limited"
}

/// With one executor, no other call of the tenant is running when the pause begins.
fn build_subscriber(probe: &Probe, log: &CallLog, duration: Duration) -> Subscriber {
    probe.main_with(pause_once(log, duration)).concurrency(1).retry(fast_retries(1))
}

async fn wait_until_status_shows_pause(sendoff: &Sendoff) -> Result<()> {
    let shows_pause =
        async || Ok(get_subscriber_status(sendoff, "main").await?.waiting_for == [WaitReason::TenantPause]);
    wait_until("status names the pause", shows_pause).await
}

on!(every store => pause_lasts_its_duration_and_spends_no_attempt);
async fn pause_lasts_its_duration_and_spends_no_attempt(db: &Db) -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(700);
    let (sendoff, probe, log) = (db.open_migrated().await?, Probe::default(), CallLog::default());
    publish(&sendoff, build_tenant_events("limited", 0..50, 5)).await?;
    sendoff.worker().subscribe(build_subscriber(&probe, &log, PAUSE)).run_until_idle().await?;
    assert_once_in_key_order(&probe.events(), 50);
    let calls = log.list_calls(|call| call.attempt == 1);
    assert_eq!(calls.len(), 51);
    assert!(calls[1].started_at - calls[0].started_at >= PAUSE);
    Ok(())
}

on!(every store => other_tenants_go_on_and_the_pause_survives_a_restart);
async fn other_tenants_go_on_and_the_pause_survives_a_restart(db: &Db) -> Result<()> {
    let (sendoff, probe, log) = (db.open_migrated().await?, Probe::default(), CallLog::default());
    let main = build_subscriber(&probe, &log, HOUR);
    publish(&sendoff, build_large_events("limited", 0..LARGE_BACKLOG_COUNT, 0)).await?;
    for round in 0..2 {
        publish(&sendoff, build_tenant_events("other", round * 50..round * 50 + 50, 5)).await?;
        timeout(TIMEOUT, db.open().await?.worker().subscribe(main.clone()).run_due()).await??;
        assert_once_in_key_order(&probe.events(), round * 50 + 50);
    }
    let _worker = start_worker(db, main).await?;
    wait_until_status_shows_pause(&sendoff).await?;
    let status = get_subscriber_status(&sendoff, "main").await?;
    assert_eq!((status.retrying, status.dead, log.count_calls(is_limited)), (0, 0, 1));
    Ok(())
}

on!(every store => pause_reaches_workers_that_were_idle);
async fn pause_reaches_workers_that_were_idle(db: &Db) -> Result<()> {
    let (sendoff, probe, log) = (db.open_migrated().await?, Probe::default(), CallLog::default());
    let _workers = start_workers(db, &build_subscriber(&probe, &log, HOUR), 3).await?;
    publish(&sendoff, build_tenant_events("other", 0..97, 97)).await?;
    probe.wait_for(97).await?;
    // Long enough for every worker to stop reading the stored pauses.
    sleep(2 * SECOND).await;
    publish(&sendoff, build_tenant_events("limited", 0..1, 0)).await?;
    wait_until_status_shows_pause(&sendoff).await?;
    publish(&sendoff, [build_tenant_events("limited", 1..98, 97), build_tenant_events("other", 97..194, 97)].concat())
        .await?;
    probe.wait_for(194).await?;
    assert_eq!(log.count_calls(is_limited), 1);
    Ok(())
}

on!(every store => pause_reaches_workers_that_are_busy);
async fn pause_reaches_workers_that_are_busy(db: &Db) -> Result<()> {
    let (sendoff, probe, log) = (db.open_migrated().await?, Probe::default(), CallLog::default());
    let handler = pause_once(&log, HOUR);
    let main = probe.main_with(move |event| {
        let result = handler(event);
        async move {
            sleep(Duration::from_millis(50)).await;
            result.await
        }
    });
    let _workers = start_workers(db, &main.concurrency(1), 2).await?;
    // Without the pause, the other worker's share would last longer than `TIMEOUT`.
    publish(&sendoff, build_tenant_events("limited", 0..6000, 0)).await?;
    wait_until_status_shows_pause(&sendoff).await?;
    wait_until("no worker has started an event for a second", async || {
        Ok(log.list_calls(is_limited).last().is_some_and(|call| call.started_at + SECOND < Instant::now()))
    })
    .await
}

on!(alone => advancing_the_clock_ends_a_pause);
async fn advancing_the_clock_ends_a_pause() -> Result<()> {
    let (app, probe, log) = (TestApp::new(), Probe::default(), CallLog::default());
    publish(app.sendoff(), [build_tenant_events("limited", 0..3, 1), build_tenant_events("other", 3..5, 1)].concat())
        .await?;
    let worker = app.sendoff().worker().subscribe(build_subscriber(&probe, &log, HOUR));
    for expected_labels in ["3 4", "3 4", "3 4 0 1 2"] {
        timeout(TIMEOUT, app.run_until_idle(&worker)).await?;
        assert_eq!(probe.labels().join(" "), expected_labels);
        assert_eq!(app.retrying().await, []);
        app.advance(HOUR * 2 / 3);
    }
    Ok(())
}

on!(every store => pause_of_the_events_with_no_tenant_survives_a_restart);
async fn pause_of_the_events_with_no_tenant_survives_a_restart(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, build_numbered_events("plain", 0..10)).await?;
    let main = Subscriber::new("main", Start::Beginning, probe.record_calls(|_| Err(HandlerError::pause_tenant(HOUR))));
    for _ in 0..2 {
        timeout(TIMEOUT, sendoff.worker().subscribe(main.clone().concurrency(1)).run_due()).await??;
        assert_eq!(probe.count(), 1);
    }
    Ok(())
}

on!(every store => transactional_handler_that_pauses_leaves_no_effect);
async fn transactional_handler_that_pauses_leaves_no_effect(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_tenant_events("limited", 100..200, 5), build_tenant_events("other", 0..100, 5)].concat())
        .await?;
    let main = Subscriber::transactional("main", Start::Beginning, |unit, event| {
        Box::pin(async move {
            record_effect(unit, get_label(&event)).await?;
            if event.tenant_id() == Some("limited") { Err(HandlerError::pause_tenant(HOUR)) } else { Ok(()) }
        })
    });
    timeout(TIMEOUT, sendoff.worker().subscribe(main).run_due()).await??;
    assert_eq!(sorted(db.list_effects().await?), sorted((0..100).map(|n| n.to_string()).collect()));
    assert_eq!(list_deliveries(&sendoff).await?, []);
    Ok(())
}

on!(every bus => bus_subscriber_with_no_store_pauses_a_tenant);
async fn bus_subscriber_with_no_store_pauses_a_tenant(bus: &Bus) -> Result<()> {
    let (sendoff, probe, log) = (bus.open().await?, Probe::default(), CallLog::default());
    let main = BusSubscriber::new("main", probe.record_successes(pause_once(&log, HOUR)));
    let _worker = sendoff.worker().listen(main).start().await?;
    publish(&sendoff, [build_tenant_events("limited", 50..100, 5), build_tenant_events("other", 0..50, 5)].concat())
        .await?;
    probe.wait_for(50).await?;
    assert_once_in_key_order(&probe.events(), 50);
    assert_eq!(log.count_calls(is_limited), 1);
    Ok(())
}
