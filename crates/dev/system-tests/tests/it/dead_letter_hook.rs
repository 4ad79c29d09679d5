//! `Worker::on_dead_letter`.

use crate::support::*;
use sendoff::{DeadLetter, HandlerResult, memory::MemoryBus, with_state};
use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

/// Each call as `SUBSCRIBER LABEL ATTEMPTS ERROR IS_ON_BUS`.
type Calls = Arc<Mutex<Vec<String>>>;

async fn record_call(
    calls: Calls,
    DeadLetter { subscriber, event, attempts, error, is_on_bus, .. }: DeadLetter,
) -> HandlerResult {
    calls.lock().unwrap().push(format!("{subscriber} {} {attempts} {error} {is_on_bus}", get_label(&event)));
    Ok(())
}

on!(every store => hook_gets_each_dead_letter_once_after_it_is_stored);
async fn hook_gets_each_dead_letter_once_after_it_is_stored(db: &Db) -> Result<()> {
    let (sendoff, calls) = (db.open_migrated().await?, Calls::default());
    publish(&sendoff, ["dead1", "ok", "dead2"].map(build_event)).await?;
    let fail_in_transaction = async |_: &mut sendoff::UnitOfWork, event: Envelope| -> Result<()> {
        anyhow::ensure!(get_label(&event) != "ok", "always");
        Ok(())
    };
    let transactional = Subscriber::from_fn("unit", Start::Beginning, fail_in_transaction).retry(fast_retries(3));
    let record_if_stored = async |(sendoff, calls): (Sendoff, Calls), dead_letter: DeadLetter| -> Result<()> {
        let rows = list_dead_letters(&sendoff).await?;
        anyhow::ensure!(rows.iter().any(|row| row.entry.event == dead_letter.event));
        Ok(record_call(calls, dead_letter).await?)
    };
    let worker = sendoff.worker().subscribe(Probe::default().main_failing_by_label()).subscribe(transactional);
    worker.on_dead_letter(with_state((sendoff, calls.clone()), record_if_stored)).run_until_idle().await?;
    let expected = ["main dead1 1 refused false", "main dead2 1 refused false", "unit ok 3 always false"];
    assert_eq!(sorted(calls.lock().unwrap().clone()), expected);
    Ok(())
}

on!(memory => hook_is_not_called_while_the_commit_fails);
async fn hook_is_not_called_while_the_commit_fails(db: &Db) -> Result<()> {
    let (calls, probe, is_failing) = (Calls::default(), Probe::default(), Arc::new(AtomicBool::new(true)));
    let (handled, should_fail) = (probe.clone(), is_failing.clone());
    let sendoff = intercept_store(&db.open_migrated().await?, move |method| {
        let fails = method == "commit_checkpoint" && handled.count() > 0 && should_fail.load(Relaxed);
        if fails { Err(sendoff::StoreError::Unavailable("injected".into())) } else { Ok(()) }
    })?;
    publish(&sendoff, [build_event("dead")]).await?;
    let handler = probe.record_calls(|_| Err(HandlerError::permanent("refused")));
    let subscriber = Subscriber::new("main", Start::Beginning, handler);
    let worker = sendoff.worker().subscribe(subscriber).on_dead_letter(with_state(calls.clone(), record_call));
    let worker = worker.start().await?;
    wait_until("the commit has failed", async || Ok(worker.problem().is_some())).await?;
    assert_eq!(*calls.lock().unwrap(), NO_LABELS);

    is_failing.store(false, Relaxed);
    worker.idle().await;
    worker.stop().await;
    assert_eq!(*calls.lock().unwrap(), ["main dead 1 refused false"]);
    Ok(())
}

on!(memory => hook_gets_the_dead_letters_of_the_relay_and_of_bus_subscribers);
async fn hook_gets_the_dead_letters_of_the_relay_and_of_bus_subscribers(db: &Db) -> Result<()> {
    let (bus, calls) = (MemoryBus::new(), Calls::default());
    bus.refuse(|event| get_label(event) == "refused");
    let sendoff = db.builder().await?.bus(Arc::new(bus)).build()?;
    publish(&sendoff, ["refused", "dead", "ok"].map(build_event)).await?;
    let worker = (sendoff.worker().relay_retry(fast_retries(2)))
        .listen(BusSubscriber::from_fn("listener", fail_by_label))
        .listen(BusSubscriber::from_fn("lossy", fail_by_label).best_effort());
    worker.on_dead_letter(with_state(calls.clone(), record_call)).run_until_idle().await?;
    let calls = sorted(calls.lock().unwrap().clone());
    let [listener, relay] = &calls[..] else { panic!("expected two calls: {calls:?}") };
    assert_eq!(listener, "listener dead 1 refused true");
    assert!(relay.starts_with("relay:") && relay.contains(" refused 2 ") && relay.ends_with(" false"), "{relay}");
    Ok(())
}

on!(memory => hook_that_panics_fails_or_hangs_does_not_stop_delivery);
async fn hook_that_panics_fails_or_hangs_does_not_stop_delivery(db: &Db) -> Result<()> {
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    let hook = async |gate: Gate, dead_letter: DeadLetter| -> HandlerResult {
        match &*get_label(&dead_letter.event) {
            "dead-panic" => panic!("the hook panicked"),
            "dead-error" => Err("the pager is down".into()),
            _ => gate.pass().await,
        }
    };
    let subscriber = probe.main_failing_by_label().concurrency(1);
    let worker = sendoff.worker().subscribe(subscriber).on_dead_letter(with_state(gate.clone(), hook));
    let worker = worker.grace(Duration::from_millis(10)).start().await?;
    publish(&sendoff, ["dead-panic", "dead-error", "dead-hang"].map(build_event)).await?;
    gate.wait_for_arrival().await?;

    publish(&sendoff, ["dead-queued", "ok"].map(build_event)).await?;
    worker.idle().await;
    worker.stop().await;
    assert_eq!(probe.labels(), ["ok"]);
    assert_eq!(list_dead_letters(&sendoff).await?.len(), 4);
    Ok(())
}
