//! Rate limits and concurrency limits, of a subscriber and of each tenant, across workers.

use crate::support::*;
use sendoff::{HandlerResult, Rate, WaitReason};
use sendoff_testkit::TestApp;
use std::time::Instant;
use tokio::time::timeout;

const TENANTS: [&str; 2] = ["a", "b"];
const RATE: Rate = Rate::per_second(40);
const INTERVAL: Duration = Duration::from_millis(25);
/// The starts of 100 ms at `RATE`, and one more.
const BURST: usize = 5;
const MAX_CALL_COUNT: usize = 3;
const HOURLY: Rate = Rate::new(1, HOUR);
const LIMITS: [WaitReason; 4] =
    [WaitReason::RateLimit, WaitReason::TenantRateLimit, WaitReason::GlobalConcurrency, WaitReason::TenantConcurrency];

/// Sets the limit that the [`WaitReason`] `$limit` names on a durable or a bus subscriber.
macro_rules! set_limit {
    ($subscriber:expr, $limit:expr) => {
        match $limit {
            WaitReason::RateLimit => $subscriber.rate_limit(RATE),
            WaitReason::TenantRateLimit => $subscriber.tenant_rate_limit(RATE),
            WaitReason::GlobalConcurrency => $subscriber.global_concurrency(MAX_CALL_COUNT),
            _ => $subscriber.tenant_concurrency(MAX_CALL_COUNT),
        }
    };
}

/// Checks the calls of workers that started after `started_at`. A slow machine can only delay a call.
#[track_caller]
fn assert_within_limit(log: &CallLog, limit: WaitReason, started_at: Instant) {
    let calls = log.list_calls(|_| true);
    assert!(calls.iter().all(|call| call.attempt == 1), "waiting for the {limit} spent an attempt");
    for calls in list_limited_calls(log, limit) {
        for (index, call) in calls.iter().enumerate() {
            let is_within_limit = match limit {
                WaitReason::GlobalConcurrency => call.running_count <= MAX_CALL_COUNT,
                WaitReason::TenantConcurrency => call.tenant_running_count <= MAX_CALL_COUNT,
                _ => call.started_at - started_at >= INTERVAL * index as u32,
            };
            assert!(is_within_limit, "call {index} exceeded the {limit}");
        }
    }
}

/// One list for each set of calls that `limit` applies to.
fn list_limited_calls(log: &CallLog, limit: WaitReason) -> Vec<Vec<Call>> {
    match limit {
        WaitReason::RateLimit | WaitReason::GlobalConcurrency => vec![log.list_calls(|_| true)],
        _ => TENANTS.map(|tenant| log.list_calls(|call| call.tenant == tenant)).into(),
    }
}

/// Checks that no time without calls, such as a takeover, is made up for later.
#[track_caller]
fn assert_no_long_burst(calls: &[Call], worker_count: usize) {
    // A worker that is descheduled between its grant and its handler starts that grant late.
    let max_burst = BURST * (worker_count + 1);
    for (index, first) in calls.iter().enumerate() {
        for (excess_count, last) in (1..).zip(calls.iter().skip(index + max_burst)) {
            assert!(last.started_at - first.started_at >= INTERVAL * excess_count, "a burst began at call {index}");
        }
    }
}

async fn handle_slowly(log: CallLog, events: Vec<Envelope>) -> HandlerResult {
    let _guard = log.record_call(&events);
    sleep(Duration::from_millis(20)).await;
    Ok(())
}

async fn publish_for_each_tenant(sendoff: &Sendoff, event_count: usize) -> Result<()> {
    publish(sendoff, TENANTS.iter().flat_map(|tenant| build_tenant_events(tenant, 0..event_count, 97))).await
}

async fn wait_for_more_calls(log: &CallLog) -> Result<()> {
    log.wait_for_calls(log.count_calls(|_| true) + 10, |_| true).await
}

async fn check_limit_across_workers(db: &Db, limit: WaitReason) -> Result<()> {
    let (sendoff, log, started_at) = (db.open_migrated().await?, CallLog::default(), Instant::now());
    publish_for_each_tenant(&sendoff, 4000).await?;
    let build_subscriber = |probe: &Probe| {
        let log = log.clone();
        let main = probe.main_with(move |event| handle_slowly(log.clone(), vec![event]));
        // Most events wait for longer than the timeout, and one failure would make a dead letter.
        set_limit!(main, limit).timeout(SECOND / 2).retry(fast_retries(1))
    };
    let probes: [Probe; 3] = Default::default();
    let crashing = db.open().await?.worker().subscribe(build_subscriber(&probes[0])).lease(2 * SECOND).start().await?;
    wait_for_more_calls(&log).await?;
    let stopping = start_worker(db, build_subscriber(&probes[1])).await?;
    let surviving = start_worker(db, build_subscriber(&probes[2])).await?;
    for probe in &probes {
        probe.wait_for(probe.count() + 5).await?;
    }
    stopping.stop().await;
    wait_for_more_calls(&log).await?;
    drop(crashing);
    wait_until_balanced(&sendoff, 1).await?;
    wait_for_more_calls(&log).await?;
    let shows_limit = async || Ok(get_subscriber_status(&sendoff, "main").await?.waiting_for == [limit]);
    wait_until("status names the limit", shows_limit).await?;
    surviving.stop().await;

    assert_within_limit(&log, limit, started_at);
    if matches!(limit, WaitReason::RateLimit | WaitReason::TenantRateLimit) {
        list_limited_calls(&log, limit).iter().for_each(|calls| assert_no_long_burst(calls, 3));
    }
    let status = get_subscriber_status(&sendoff, "main").await?;
    assert_eq!((status.retrying, status.dead), (0, 0));
    Ok(())
}

on!(every store => rate_limit_holds_while_workers_join_stop_and_crash);
async fn rate_limit_holds_while_workers_join_stop_and_crash(db: &Db) -> Result<()> {
    check_limit_across_workers(db, WaitReason::RateLimit).await
}

on!(every store => tenant_rate_limit_holds_while_workers_join_stop_and_crash);
async fn tenant_rate_limit_holds_while_workers_join_stop_and_crash(db: &Db) -> Result<()> {
    check_limit_across_workers(db, WaitReason::TenantRateLimit).await
}

on!(every store => global_concurrency_holds_while_workers_join_stop_and_crash);
async fn global_concurrency_holds_while_workers_join_stop_and_crash(db: &Db) -> Result<()> {
    check_limit_across_workers(db, WaitReason::GlobalConcurrency).await
}

on!(every store => tenant_concurrency_holds_while_workers_join_stop_and_crash);
async fn tenant_concurrency_holds_while_workers_join_stop_and_crash(db: &Db) -> Result<()> {
    check_limit_across_workers(db, WaitReason::TenantConcurrency).await
}

/// A subscriber whose calls never return.
fn build_hanging_subscriber(log: &CallLog) -> Subscriber {
    let log = log.clone();
    let main = Subscriber::new("main", Start::Beginning, move |event| {
        let guard = log.record_call([&event]);
        async move {
            let _guard = guard;
            std::future::pending().await
        }
    });
    main.timeout(HOUR)
}

on!(every store => whole_concurrency_limit_is_used_by_one_lane_and_passed_on_at_a_stop);
async fn whole_concurrency_limit_is_used_by_one_lane_and_passed_on_at_a_stop(db: &Db) -> Result<()> {
    let (sendoff, log) = (db.open_migrated().await?, CallLog::default());
    let main = build_hanging_subscriber(&log).lanes(1).global_concurrency(5).tenant_concurrency(3);
    // With this lease, permits that a stop did not release would never expire.
    let build_worker = async || anyhow::Ok(db.open().await?.worker().subscribe(main.clone()).lease(HOUR));
    let first = build_worker().await?.grace(Duration::ZERO).start().await?;
    publish_for_each_tenant(&sendoff, 20).await?;
    log.wait_for_calls(5, |_| true).await?;
    let _second = build_worker().await?.start().await?;
    first.stop().await;
    log.wait_for_calls(10, |_| true).await?;
    assert_eq!(log.count_calls(|call| call.running_count > 5 || call.tenant_running_count > 3), 0);
    Ok(())
}

on!(every store => tenant_at_its_concurrency_limit_delays_no_other);
async fn tenant_at_its_concurrency_limit_delays_no_other(db: &Db) -> Result<()> {
    let (sendoff, log) = (db.open_migrated().await?, CallLog::default());
    publish(&sendoff, build_large_events("big", 0..LARGE_BACKLOG_COUNT, 0)).await?;
    publish(&sendoff, build_tenant_events("small", 0..10, 0)).await?;
    let _worker = start_worker(db, build_hanging_subscriber(&log).tenant_concurrency(2)).await?;
    log.wait_for_calls(2, |call| call.tenant == "small").await?;
    assert_eq!(log.count_calls(|_| true), 4);
    Ok(())
}

on!(every store => small_tenant_overtakes_behind_a_rate_limit);
async fn small_tenant_overtakes_behind_a_rate_limit(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, build_large_events("big", 0..LARGE_BACKLOG_COUNT, 0)).await?;
    publish(&sendoff, build_tenant_events("small", 0..1, 0)).await?;
    let _worker = start_worker(db, probe.main().rate_limit(Rate::per_second(1))).await?;
    let has_run = async || Ok(probe.events().iter().any(|event| event.tenant_id() == Some("small")));
    wait_until("the small tenant's event has run", has_run).await
}

on!(every store => rate_limit_survives_a_restart_and_run_due_returns);
async fn rate_limit_survives_a_restart_and_run_due_returns(db: &Db) -> Result<()> {
    let (sendoff, total, per_tenant) = (db.open_migrated().await?, Probe::default(), Probe::default());
    publish(&sendoff, build_large_events("big", 0..LARGE_BACKLOG_COUNT, 97)).await?;
    publish(&sendoff, build_tenant_events("small", 0..2, 0)).await?;
    for _ in 0..2 {
        let worker = db.open().await?.worker().subscribe(total.subscriber("total").rate_limit(HOURLY));
        timeout(TIMEOUT, worker.subscribe(per_tenant.main().tenant_rate_limit(HOURLY)).run_due()).await??;
        assert_eq!((total.count(), per_tenant.count()), (1, 2));
    }
    Ok(())
}

on!(alone => advancing_the_clock_gives_a_rate_limit_its_next_start);
async fn advancing_the_clock_gives_a_rate_limit_its_next_start() -> Result<()> {
    let (app, probe) = (TestApp::new(), Probe::default());
    publish_for_each_tenant(app.sendoff(), 3).await?;
    let worker = app.sendoff().worker().subscribe(probe.main().tenant_rate_limit(HOURLY));
    for expected_count in [2, 4, 6] {
        timeout(TIMEOUT, app.run_until_idle(&worker)).await?;
        assert_eq!(probe.count(), expected_count);
        app.advance(HOUR);
    }
    assert_eq!(get_subscriber_status(app.sendoff(), "main").await?.waiting_for, []);
    Ok(())
}

on!(every store => status_names_a_limit_for_as_long_as_events_wait);
async fn status_names_a_limit_for_as_long_as_events_wait(db: &Db) -> Result<()> {
    let (sendoff, log) = (db.open_migrated().await?, CallLog::default());
    publish(&sendoff, build_numbered_events("plain", 0..50)).await?;
    let worker = sendoff.worker().subscribe(build_hanging_subscriber(&log).global_concurrency(1));
    let _worker = worker.subscribe(Probe::default().subscriber("rate").rate_limit(HOURLY)).start().await?;
    for _ in 0..2 {
        wait_until("status names both limits", async || {
            let reasons = sendoff.admin().status().await?.subscribers.into_iter().map(|status| status.waiting_for);
            Ok(reasons.eq([[WaitReason::GlobalConcurrency], [WaitReason::RateLimit]]))
        })
        .await?;
        // As when the reasons expire.
        for (name, _) in sendoff.store()?.list_settings("waiting/").await? {
            sendoff.store()?.put_setting(&name, None).await?;
        }
    }
    Ok(())
}

/// For each limit, two workers handle 16 events of each tenant with the subscriber that `build_subscriber` returns.
async fn check_each_limit(db: &Db, build_subscriber: impl Fn(String, CallLog) -> Subscriber) -> Result<()> {
    let (first, second) = (db.open_migrated().await?, db.open().await?);
    for limit in LIMITS {
        let (log, id) = (CallLog::default(), format!("{limit:?}"));
        let subscriber = set_limit!(build_subscriber(id.clone(), log.clone()), limit).max_batch(2);
        let mut workers = Vec::new();
        for sendoff in [&first, &second] {
            workers.push(sendoff.worker().subscribe(subscriber.clone()).start().await?);
        }
        let started_at = Instant::now();
        publish_for_each_tenant(&first, 16).await?;
        wait_until("all have run", async || Ok(get_subscriber_status(&first, &id).await?.processed == 32)).await?;
        assert_within_limit(&log, limit, started_at);
    }
    Ok(())
}

on!(every store => limits_apply_to_a_batch_handler);
async fn limits_apply_to_a_batch_handler(db: &Db) -> Result<()> {
    check_each_limit(db, |id, log| Subscriber::batch(id, Start::Now, move |events| handle_slowly(log.clone(), events)))
        .await
}

on!(every store => limits_apply_to_a_transactional_handler);
async fn limits_apply_to_a_transactional_handler(db: &Db) -> Result<()> {
    check_each_limit(db, |id, log| {
        Subscriber::transactional(id, Start::Now, move |unit, event| {
            let log = log.clone();
            Box::pin(async move {
                record_effect(unit, get_label(&event)).await?;
                handle_slowly(log, vec![event]).await
            })
        })
    })
    .await?;
    assert_eq!(db.list_effects().await?.len(), 32 * LIMITS.len());
    Ok(())
}

on!(memory, sqlite, postgres + redis => limits_apply_across_the_replicas_of_a_bus_subscriber);
async fn limits_apply_across_the_replicas_of_a_bus_subscriber(db: &Db) -> Result<()> {
    let stream = RedisStream::start("");
    let (publisher, handles) =
        (stream.open().await?, [stream.open_with_store(db).await?, stream.open_with_store(db).await?]);
    for limit in LIMITS {
        let log = CallLog::default();
        let handler_log = log.clone();
        let main =
            BusSubscriber::new(format!("{limit:?}"), move |event| handle_slowly(handler_log.clone(), vec![event]));
        let main = set_limit!(main.start(Start::Now).concurrency(8), limit);
        let mut workers = Vec::new();
        for sendoff in &handles {
            workers.push(sendoff.worker().listen(main.clone()).without_relay().start().await?);
        }
        let started_at = Instant::now();
        // In several calls, so that each replica receives some.
        for _ in 0..4 {
            publish_for_each_tenant(&publisher, 4).await?;
        }
        log.wait_for_calls(32, |_| true).await?;
        assert_within_limit(&log, limit, started_at);
    }
    Ok(())
}

on!(alone => bus_subscriber_with_a_limit_needs_a_store);
async fn bus_subscriber_with_a_limit_needs_a_store() -> Result<()> {
    let sendoff = Bus::memory().open().await?;
    for limit in LIMITS {
        let started = sendoff.worker().listen(set_limit!(Probe::default().bus_subscriber("main"), limit)).start().await;
        assert!(matches!(started, Err(Error::Misconfigured(text)) if text.contains("store")), "{limit}");
    }
    Ok(())
}

on!(memory => invalid_limit_fails_the_start_and_registers_nothing);
async fn invalid_limit_fails_the_start_and_registers_nothing(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let cases = [
        (probe.main().rate_limit(Rate::per_second(0)), "`rate_limit`"),
        (probe.main().rate_limit(Rate::new(1, Duration::MAX)), "`rate_limit`"),
        (probe.main().tenant_rate_limit(Rate::new(1, Duration::ZERO)), "`tenant_rate_limit`"),
        (probe.main().global_concurrency(0), "`global_concurrency`"),
        (probe.main().tenant_concurrency(0), "`tenant_concurrency`"),
        (probe.main().tenant_concurrency(1).without_fairness(), "`without_fairness`"),
    ];
    for (subscriber, setting) in cases {
        let started = sendoff.worker().subscribe(subscriber).start().await;
        assert!(matches!(started, Err(Error::Misconfigured(text)) if text.contains(setting)), "{setting}");
    }
    assert!(matches!("20 per second".parse::<Rate>(), Err(Error::Misconfigured(text)) if text.contains("20/s")));
    assert!(sendoff.admin().status().await?.subscribers.is_empty());
    Ok(())
}

on!(memory => largest_limits_let_every_event_run);
async fn largest_limits_let_every_event_run(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let rate = Rate::new(u32::MAX, Duration::from_nanos(1));
    publish_for_each_tenant(&sendoff, 500).await?;
    let main = probe.main().rate_limit(rate).tenant_rate_limit(rate);
    let _worker = start_worker(db, main.global_concurrency(usize::MAX).tenant_concurrency(usize::MAX)).await?;
    probe.wait_for(1000).await.map(drop)
}

on!(every store => each_of_many_tenants_gets_its_own_limits);
async fn each_of_many_tenants_gets_its_own_limits(db: &Db) -> Result<()> {
    const TENANT_COUNT: usize = 1200;
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, (0..TENANT_COUNT).flat_map(|n| build_tenant_events(&n.to_string(), 0..2, 0))).await?;
    let main = probe.main().tenant_rate_limit(HOURLY).tenant_concurrency(1);
    timeout(TIMEOUT, sendoff.worker().subscribe(main).run_due()).await??;
    assert_eq!(probe.labels(), ["0"; TENANT_COUNT]);
    Ok(())
}
