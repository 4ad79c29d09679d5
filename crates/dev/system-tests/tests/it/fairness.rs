//! Tenants share a subscriber's concurrency and window, however their events are ordered in the log.

use crate::support::*;
use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    time::Instant,
};

/// The subscriber `main`, with one probe for the tenant `small` and one for all others.
#[derive(Clone, Default)]
struct Import {
    big: Probe,
    small: Probe,
    is_fast: Arc<AtomicBool>,
    slow_call_count: Arc<AtomicUsize>,
}

impl Import {
    /// Until `is_fast` is set each call is slower than the last, so that 250 of them would exceed [`TIMEOUT`].
    fn build_subscriber(&self) -> Subscriber {
        let import = self.clone();
        let handler = move |event: Envelope| {
            let import = import.clone();
            async move {
                if !import.is_fast.load(SeqCst) {
                    sleep(Duration::from_millis(20) * (import.slow_call_count.fetch_add(1, SeqCst) as u32 + 5)).await;
                }
                let probe = if event.tenant_id() == Some("small") { import.small } else { import.big };
                probe.record(event);
                Ok(())
            }
        };
        Subscriber::new("main", Start::Beginning, handler).concurrency(2)
    }

    async fn finish_backlog(&self, sendoff: &Sendoff, big_count: usize, small_count: usize) -> Result<()> {
        self.is_fast.store(true, SeqCst);
        wait_until_finished(sendoff).await?;
        assert_once_in_key_order(&self.big.events(), big_count);
        assert_once_in_key_order(&self.small.events(), small_count);
        assert_eq!(list_deliveries(sendoff).await?, []);
        Ok(())
    }
}

/// A small tenant publishes behind a big one: before a restart of the worker, during it, and after it.
async fn overtake_import(db: &Db, key_count: usize) -> Result<()> {
    let (sendoff, import) = (db.open_migrated().await?, Import::default());
    publish(&sendoff, build_large_events("big", 0..LARGE_BACKLOG_COUNT, key_count)).await?;
    publish(&sendoff, build_tenant_events("small", 0..1, key_count)).await?;
    let worker = start_worker(db, import.build_subscriber()).await?;
    import.small.wait_for(1).await?;
    let status = get_subscriber_status(&sendoff, "main").await?;
    assert_eq!((status.retrying, status.held_keys), (0, 0), "nothing has failed");
    worker.stop().await;

    publish(&sendoff, build_tenant_events("small", 1..2, key_count)).await?;
    let _worker = start_worker(db, import.build_subscriber()).await?;
    import.small.wait_for(2).await?;
    publish(&sendoff, build_tenant_events("small", 2..3, key_count)).await?;
    import.small.wait_for(3).await?;
    import.finish_backlog(&sendoff, LARGE_BACKLOG_COUNT, 3).await
}

on!(every store => small_tenant_overtakes_events_with_no_key);
async fn small_tenant_overtakes_events_with_no_key(db: &Db) -> Result<()> {
    overtake_import(db, 0).await
}

on!(every store => small_tenant_overtakes_events_with_few_keys);
async fn small_tenant_overtakes_events_with_few_keys(db: &Db) -> Result<()> {
    overtake_import(db, 5).await
}

on!(every store => small_tenant_overtakes_events_with_distinct_keys);
async fn small_tenant_overtakes_events_with_distinct_keys(db: &Db) -> Result<()> {
    overtake_import(db, LARGE_BACKLOG_COUNT).await
}

on!(every store => small_tenant_overtakes_in_every_worker);
async fn small_tenant_overtakes_in_every_worker(db: &Db) -> Result<()> {
    const BIG_COUNT: usize = 2 * LARGE_BACKLOG_COUNT;
    let (sendoff, import) = (db.open_migrated().await?, Import::default());
    let mut workers = start_workers(db, &import.build_subscriber(), 2).await?;
    publish(&sendoff, build_large_events("big", 0..BIG_COUNT, 1000)).await?;
    publish(&sendoff, build_tenant_events("small", 0..16, 16)).await?;
    import.small.wait_for(16).await?;
    workers.remove(0).stop().await;
    import.finish_backlog(&sendoff, BIG_COUNT, 16).await
}

on!(every store => small_tenant_overtakes_after_its_own_events_became_rows);
async fn small_tenant_overtakes_after_its_own_events_became_rows(db: &Db) -> Result<()> {
    let (sendoff, import) = (db.open_migrated().await?, Import::default());
    publish(&sendoff, build_large_events("big", 0..LARGE_BACKLOG_COUNT, 0)).await?;
    publish(&sendoff, build_large_events("small", 0..LARGE_BACKLOG_COUNT, 0)).await?;
    let worker = start_worker(db, import.build_subscriber()).await?;
    let has_rows_of_both = async || Ok(get_subscriber_status(&sendoff, "main").await?.held > 1000);
    wait_until("both tenants have rows", has_rows_of_both).await?;
    worker.stop().await;

    // The next worker does not know the tenant of a row before it has read that row.
    let (big_count, small_count) = (import.big.count(), import.small.count());
    let _worker = start_worker(db, import.build_subscriber()).await?;
    import.big.wait_for(big_count + 3).await?;
    import.small.wait_for(small_count + 3).await.map(drop)
}

on!(every store => tenants_with_backlogs_get_even_shares_of_the_concurrency);
async fn tenants_with_backlogs_get_even_shares_of_the_concurrency(db: &Db) -> Result<()> {
    let (sendoff, log) = (db.open_migrated().await?, CallLog::default());
    let tenants = ["a", "b", "c", "d"];
    publish(&sendoff, tenants.iter().flat_map(|tenant| build_tenant_events(tenant, 0..50, 50))).await?;
    let handler_log = log.clone();
    let main = Subscriber::new("main", Start::Beginning, move |event| {
        handler_log.record_call([&event]);
        std::future::pending()
    });
    let _worker = start_worker(db, main.timeout(HOUR)).await?;
    log.wait_for_calls(16, |_| true).await?;
    assert_eq!(tenants.map(|tenant| log.count_calls(|call| call.tenant == tenant)), [4; 4]);
    Ok(())
}

on!(every store => tenant_with_slow_handlers_leaves_executors_to_others);
async fn tenant_with_slow_handlers_leaves_executors_to_others(db: &Db) -> Result<()> {
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    publish(&sendoff, [build_tenant_events("slow", 0..100, 0), build_tenant_events("fast", 0..300, 0)].concat())
        .await?;
    let handler_gate = gate.clone();
    let main = probe.main_with(move |event| {
        let gate = handler_gate.clone();
        async move {
            if event.tenant_id() == Some("slow") {
                return gate.pass().await;
            }
            sleep(Duration::from_millis(1)).await;
            Ok(())
        }
    });
    let _worker = start_worker(db, main.timeout(HOUR)).await?;
    probe.wait_for(300).await?;
    wait_until("the only tenant left has every executor", async || Ok(gate.arrival_count() == 16)).await
}

on!(every store => key_with_events_of_several_tenants_stays_in_order);
async fn key_with_events_of_several_tenants_stays_in_order(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let build_event = |number: usize| {
        let tenant = ["big", "big", "big", "paused", "flaky"][number % 5];
        let payload = build_large_payload(number);
        let builder = Envelope::builder_raw("plain", &payload);
        builder.key((number % 97).to_string()).tenant_id(tenant).build().unwrap()
    };
    publish(&sendoff, (0..LARGE_BACKLOG_COUNT).map(build_event)).await?;
    let (is_fast, pause_count) = (Arc::new(AtomicBool::new(false)), AtomicUsize::new(0));
    let handler_is_fast = is_fast.clone();
    let main = probe.main_with(move |event| {
        let is_selected = get_label(&event).parse::<usize>().unwrap() % 100 < 5;
        let result = match event.tenant_id() {
            Some("flaky") if is_selected && sendoff::attempt() == Some(1) => Err("down".into()),
            Some("paused") if is_selected && pause_count.fetch_add(1, SeqCst) % 2 == 0 => {
                Err(HandlerError::pause_tenant(Duration::from_millis(20)))
            }
            _ => Ok(()),
        };
        let is_fast = handler_is_fast.load(SeqCst);
        async move {
            if !is_fast {
                sleep(SECOND).await;
            }
            result
        }
    });
    let main = main.retry(fast_retries(2));
    let _first = start_worker(db, main.clone()).await?;
    wait_until("events are rows", async || Ok(get_subscriber_status(&sendoff, "main").await?.held > 100)).await?;
    is_fast.store(true, SeqCst);
    let _second = start_worker(db, main).await?;
    wait_until_finished(&sendoff).await?;
    assert_once_in_key_order(&probe.events(), LARGE_BACKLOG_COUNT);
    Ok(())
}

/// The labels in the order in which one executor handles them. The tenants are `x` and `y`, and the types `a` and `b`.
async fn list_handled_labels(db: &Db, configure: impl FnOnce(Subscriber) -> Subscriber) -> Result<String> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let build_event = |label: &str| Envelope::builder(&label[1..2], label).tenant_id(&label[..1]).build().unwrap();
    publish(&sendoff, ["xa1", "xa2", "xb3", "ya4", "yb5", "yb6"].map(build_event)).await?;
    sendoff.worker().subscribe(configure(probe.main().concurrency(1))).run_due().await?;
    Ok(probe.labels().join(" "))
}

on!(every store => tenants_take_turns_by_default);
async fn tenants_take_turns_by_default(db: &Db) -> Result<()> {
    assert_eq!(list_handled_labels(db, |main| main).await?, "xa1 ya4 xa2 yb5 xb3 yb6");
    Ok(())
}

on!(every store => group_by_replaces_the_tenant);
async fn group_by_replaces_the_tenant(db: &Db) -> Result<()> {
    let labels = list_handled_labels(db, |main| main.group_by(|event| Some(event.event_type().to_owned()))).await?;
    assert_eq!(labels, "xa1 xb3 xa2 yb5 ya4 yb6");
    Ok(())
}

on!(memory => group_by_that_panics_loses_no_event);
async fn group_by_that_panics_loses_no_event(db: &Db) -> Result<()> {
    assert_eq!(list_handled_labels(db, |main| main.group_by(|_| panic!("no group"))).await?, "xa1 xa2 xb3 ya4 yb5 yb6");
    Ok(())
}

on!(every store => without_fairness_keeps_the_order_of_the_log);
async fn without_fairness_keeps_the_order_of_the_log(db: &Db) -> Result<()> {
    assert_eq!(list_handled_labels(db, Subscriber::without_fairness).await?, "xa1 xa2 xb3 ya4 yb5 yb6");
    Ok(())
}

on!(every store => sequential_order_wins_over_fairness);
async fn sequential_order_wins_over_fairness(db: &Db) -> Result<()> {
    assert_eq!(list_handled_labels(db, |main| main.order(Order::Sequential)).await?, "xa1 xa2 xb3 ya4 yb5 yb6");
    Ok(())
}

/// Drains more than a window of events with a handler that returns at once, and checks that none became a row.
async fn assert_fast_drain_writes_no_rows(db: &Db, tenant_count: usize) -> Result<()> {
    let (sendoff, log) = (db.open_migrated().await?, CallLog::default());
    let events =
        (0..LONG_BACKLOG_COUNT).flat_map(|n| build_tenant_events(&(n % tenant_count).to_string(), n..n + 1, 97));
    publish(&sendoff, events).await?;
    // Only this call reads a held row back.
    let has_read_rows = Arc::new(AtomicBool::new(false));
    let interceptor_flag = has_read_rows.clone();
    let observed = intercept_store(&sendoff, move |method| {
        interceptor_flag.fetch_or(method == "list_queued", SeqCst);
        Ok(())
    })?;
    let handler_log = log.clone();
    let main = Subscriber::new("main", Start::Beginning, move |event| {
        handler_log.record_call([&event]);
        async { Ok(()) }
    });
    let mut start_times = vec![Instant::now()];
    observed.worker().subscribe(main).run_until_idle().await?;
    start_times.extend(log.list_calls(|_| true).iter().map(|call| call.started_at));
    assert_eq!(start_times.len(), LONG_BACKLOG_COUNT + 1);
    // An overloaded machine makes any handler slow, and rows are then correct.
    let was_slow = start_times.windows(3000).any(|times| times[2999] - times[0] >= Duration::from_millis(150));
    assert!(was_slow || !has_read_rows.load(SeqCst), "rows were written for a fast handler");
    Ok(())
}

on!(every store => fast_handler_with_one_tenant_writes_no_rows);
async fn fast_handler_with_one_tenant_writes_no_rows(db: &Db) -> Result<()> {
    assert_fast_drain_writes_no_rows(db, 1).await
}

on!(every store => fast_handler_with_many_tenants_writes_no_rows);
async fn fast_handler_with_many_tenants_writes_no_rows(db: &Db) -> Result<()> {
    assert_fast_drain_writes_no_rows(db, 1000).await
}

async fn assert_slow_drain_writes_no_rows(
    db: &Db,
    events: Vec<Envelope>,
    configure: impl FnOnce(Subscriber) -> Subscriber,
) -> Result<()> {
    let (sendoff, import) = (db.open_migrated().await?, Import::default());
    publish(&sendoff, events).await?;
    let worker = start_worker(db, configure(import.build_subscriber())).await?;
    // These take a second, which is several times what the worker needs to find its window congested.
    import.big.wait_for(10).await?;
    worker.stop().await;
    assert_eq!(list_deliveries(&sendoff).await?.len(), 0);
    Ok(())
}

on!(every store => slow_handler_with_no_tenant_writes_no_rows);
async fn slow_handler_with_no_tenant_writes_no_rows(db: &Db) -> Result<()> {
    assert_slow_drain_writes_no_rows(db, build_numbered_events("plain", 0..LONG_BACKLOG_COUNT), |main| main).await
}

on!(every store => slow_handler_without_fairness_writes_no_rows);
async fn slow_handler_without_fairness_writes_no_rows(db: &Db) -> Result<()> {
    let events = build_large_events("big", 0..LARGE_BACKLOG_COUNT, 97);
    assert_slow_drain_writes_no_rows(db, events, Subscriber::without_fairness).await
}

on!(every store => slow_handler_with_a_backlog_that_fits_the_window_writes_no_rows);
async fn slow_handler_with_a_backlog_that_fits_the_window_writes_no_rows(db: &Db) -> Result<()> {
    assert_slow_drain_writes_no_rows(db, build_tenant_events("big", 0..8000, 97), |main| main).await
}
