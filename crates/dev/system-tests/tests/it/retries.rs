//! The failure policy: attempts, backoff, concurrency, a handler's answers, and slowing down.

use crate::support::*;
use sendoff::{Failure, RetryPolicy};
use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Instant,
};

fn build_failing_subscriber() -> Subscriber {
    Subscriber::new("main", Start::Beginning, async |_| Err("down".into()))
}

fn get_backoff(row: &Failure) -> Duration {
    (row.due_at.unwrap() - row.last_failed_at.unwrap()).unsigned_abs()
}

#[track_caller]
fn assert_jittered(rows: &[Failure], full: Duration) {
    let slack = Duration::from_millis(1);
    let waits: BTreeSet<_> = rows.iter().map(get_backoff).collect();
    assert!(waits.iter().all(|wait| (full / 2 - slack..=full + slack).contains(wait)), "{waits:?} for {full:?}");
    assert!(waits.iter().any(|&wait| wait < full * 3 / 4) && waits.iter().any(|&wait| wait > full * 3 / 4));
}

on!(every store => attempts_are_numbered_and_end_in_a_dead_letter);
async fn attempts_are_numbered_and_end_in_a_dead_letter(db: &Db) -> Result<()> {
    let (sendoff, seen) = (db.open_migrated().await?, Arc::new(Mutex::new(Vec::new())));
    publish(&sendoff, [build_event("a")]).await?;
    let log = seen.clone();
    let main = Subscriber::new("main", Start::Beginning, move |_| {
        let attempt = sendoff::attempt().unwrap();
        log.lock().unwrap().push(attempt);
        async move { if attempt == 2 { panic!("a panic is a failure") } else { Err(format!("no {attempt}").into()) } }
    });
    let worker = sendoff.worker().subscribe(main.retry(fast_retries(4)));
    worker.clone().run_until_idle().await?;
    assert_eq!(describe_deliveries(&sendoff).await?, ["a dead 4"]);
    assert_eq!(list_dead_letters(&sendoff).await?[0].error.as_deref(), Some("no 4"));
    sendoff.dlq().replay(&FailureFilter::default()).await?;
    worker.run_until_idle().await?;
    assert_eq!(*seen.lock().unwrap(), [1, 2, 3, 4, 1, 2, 3, 4], "a replay starts a fresh budget");
    Ok(())
}

on!(every store => retry_waits_between_half_and_all_of_its_delay);
async fn retry_waits_between_half_and_all_of_its_delay(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..60)).await?;
    let worker = sendoff.worker().subscribe(build_failing_subscriber().retry(RetryPolicy::default().backoff(HOUR)));
    worker.clone().run_due().await?;
    worker.run_due().await?;
    let rows = list_deliveries(&sendoff).await?;
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.attempts)), [1; 60], "a restart must not hurry a retry");
    assert_jittered(&rows, HOUR);
    Ok(())
}

on!(memory => backoff_doubles_up_to_its_cap);
async fn backoff_doubles_up_to_its_cap(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..60)).await?;
    let policy = RetryPolicy::default().backoff(HOUR).max_backoff(5 * HOUR);
    for hours in [1, 2, 4, 5, 5] {
        sendoff.worker().subscribe(build_failing_subscriber().retry(policy)).run_due().await?;
        assert_jittered(&list_deliveries(&sendoff).await?, hours * HOUR);
        db.memory_store().advance_clock(hours * HOUR);
    }
    Ok(())
}

on!(memory => defaults_retry_a_blip_within_a_second_and_ride_out_an_hour);
async fn defaults_retry_a_blip_within_a_second_and_ride_out_an_hour(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, [build_keyed_event("k", "first"), build_keyed_event("k", "second")]).await?;
    let began = sendoff.store()?.get_time().await?;
    sendoff.worker().subscribe(build_failing_subscriber()).run_due().await?;
    let first = list_deliveries(&sendoff).await?.remove(0);
    assert!(get_backoff(&first) <= SECOND * 2u32.pow(first.attempts - 1));
    // The worst case: each retry runs the moment that it is due.
    loop {
        assert_eq!(list_dead_letters(&sendoff).await?, []);
        let due = list_deliveries(&sendoff).await?[0].due_at.unwrap();
        db.memory_store().advance_clock((due - sendoff.store()?.get_time().await?).try_into().unwrap_or_default());
        if due > began + HOUR {
            break;
        }
        sendoff.worker().subscribe(build_failing_subscriber()).run_due().await?;
    }
    sendoff.worker().subscribe(probe.main()).run_due().await?;
    assert_eq!(probe.labels(), ["first", "second"]);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    Ok(())
}

on!(every store => permanent_gives_up_at_once_and_later_spends_no_attempt);
async fn permanent_gives_up_at_once_and_later_spends_no_attempt(db: &Db) -> Result<()> {
    let (sendoff, probe, calls) = (db.open_migrated().await?, Probe::default(), Arc::new(AtomicUsize::new(0)));
    publish(&sendoff, [build_event("dead"), build_keyed_event("k", "later"), build_keyed_event("k", "behind")]).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_due().await?;
    assert_eq!(describe_deliveries(&sendoff).await?, ["behind held 0", "dead dead 1", "later retrying 0"]);
    let put_off = list_deliveries(&sendoff).await?.into_iter().find(|row| row.state == FailureState::Retrying).unwrap();
    assert!(get_backoff(&put_off).abs_diff(HOUR) < SECOND);

    publish(&sendoff, [build_keyed_event("j", "shy"), build_keyed_event("j", "next")]).await?;
    let shy = probe.main_with(move |_| {
        let ready = calls.fetch_add(1, SeqCst) >= 5;
        async move { if ready { Ok(()) } else { Err(HandlerError::later(Duration::from_millis(5))) } }
    });
    let _worker = sendoff.worker().subscribe(shy.retry(fast_retries(1))).start().await?;
    assert_eq!(probe.wait_for(2).await?, ["shy", "next"]);
    Ok(())
}

on!(every store => concurrency_is_reached_and_never_passed);
async fn concurrency_is_reached_and_never_passed(db: &Db) -> Result<()> {
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let state = (gate.clone(), running, most.clone());
    let main = probe.main_with(move |_| {
        let (gate, running, most) = state.clone();
        async move {
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            gate.pass().await?;
            sleep(Duration::from_millis(1)).await;
            running.fetch_sub(1, SeqCst);
            Ok(())
        }
    });
    let worker = sendoff.worker().subscribe(main.concurrency(5)).start().await?;
    wait_until("five run at once", async || Ok(gate.arrival_count() >= 5)).await?;
    gate.open();
    worker.idle().await;
    assert_eq!(most.load(SeqCst), 5);
    assert_once_in_order(&probe.labels(), 200);
    Ok(())
}

on!(every store => outage_slows_retries_to_probes_until_one_succeeds);
async fn outage_slows_retries_to_probes_until_one_succeeds(db: &Db) -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(100);
    let (sendoff, probe, retry_times) = (db.open_migrated().await?, Probe::default(), Arc::new(Mutex::new(Vec::new())));
    publish(&sendoff, (0..2000).map(|n| build_event(&n.to_string()))).await?;
    let handler_retry_times = retry_times.clone();
    let main = probe.main_with(move |_| {
        let mut retry_times = handler_retry_times.lock().unwrap();
        let is_down = retry_times.len() < 170;
        retry_times.extend((is_down && sendoff::attempt() > Some(1)).then(Instant::now));
        async move { if is_down { Err("down".into()) } else { Ok(()) } }
    });
    let policy = RetryPolicy::default().backoff(2 * PAUSE).max_backoff(2 * PAUSE);
    sendoff.worker().subscribe(main.retry(policy)).run_until_idle().await?;
    assert_eq!(probe.count(), 2000);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    // Probes come sixteen at a time. A slow machine can only make this longer.
    let retry_times = retry_times.lock().unwrap();
    assert!(retry_times[169] - retry_times[70] >= 3 * PAUSE, "the retries were not spaced out");
    Ok(())
}

on!(memory => steady_share_of_failures_does_not_slow_retries);
async fn steady_share_of_failures_does_not_slow_retries(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let policy = RetryPolicy::default().backoff(HOUR);
    publish(&sendoff, (0..4000).map(|n| build_event(&n.to_string()))).await?;
    sendoff.worker().subscribe(build_failing_subscriber().retry(policy)).run_due().await?;
    db.age_deliveries(HOUR).await?;
    let call_count = AtomicUsize::new(0);
    let main = probe.main_with(move |_| {
        let succeeds = call_count.fetch_add(1, SeqCst).is_multiple_of(5);
        async move { if succeeds { Ok(()) } else { Err("no".into()) } }
    });
    // Throttled, it would pause for five seconds two hundred times.
    let _worker = sendoff.worker().subscribe(main.retry(policy)).start().await?;
    probe.wait_for(800).await.map(drop)
}

on!(every store => unavailable_spends_nothing_and_shows_as_the_workers_problem);
async fn unavailable_spends_nothing_and_shows_as_the_workers_problem(db: &Db) -> Result<()> {
    let (sendoff, probe, down) = (db.open_migrated().await?, Probe::default(), Arc::new(AtomicBool::new(true)));
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    let state = down.clone();
    let main = probe.main_with(move |_| {
        let down = state.load(SeqCst);
        async move { if down { Err(HandlerError::unavailable("the mail server is down")) } else { Ok(()) } }
    });
    let worker = sendoff.worker().subscribe(main.retry(fast_retries(1))).start().await?;
    wait_until("it says why", async || Ok(worker.problem().as_deref() == Some("the mail server is down"))).await?;
    down.store(false, SeqCst);
    worker.idle().await;
    assert_once_in_order(&probe.labels(), 200);
    assert_eq!((worker.problem(), list_deliveries(&sendoff).await?), (None, vec![]));
    Ok(())
}

on!(memory => handler_that_began_before_an_outage_does_not_end_it);
async fn handler_that_began_before_an_outage_does_not_end_it(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let (early, recovery) = (Gate::default(), Gate::default());
    let (gates, failed) = ((early.clone(), recovery.clone()), AtomicBool::new(false));
    let subscriber = probe.main_with(move |event| {
        let is_early = get_label(&event) == "early";
        let fails = !is_early && !failed.swap(true, SeqCst);
        let gate = if is_early { gates.0.clone() } else { gates.1.clone() };
        async move { if fails { Err(HandlerError::unavailable("it is down")) } else { gate.pass().await } }
    });
    let worker = sendoff.worker().subscribe(subscriber.timeout(HOUR)).start().await?;
    publish(&sendoff, [build_keyed_event("a", "early")]).await?;
    early.wait_for_arrival().await?;
    publish(&sendoff, [build_keyed_event("b", "late")]).await?;
    wait_until("it reports the outage", async || Ok(worker.problem().is_some())).await?;

    early.open();
    wait_until("the early event is done", async || Ok(get_subscriber_status(&sendoff, "main").await?.processed == 1))
        .await?;
    assert_eq!(worker.problem().as_deref(), Some("it is down"));
    recovery.open();
    worker.idle().await;
    assert_eq!(worker.problem(), None);
    Ok(())
}
