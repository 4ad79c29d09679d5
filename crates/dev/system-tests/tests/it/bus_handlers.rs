//! A bus subscriber has the same kinds of handler, orders and retry state as a durable one.

use crate::support::*;
use sendoff::{HandlerResult, Payload, Upgrades};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, sync::Mutex, time::Instant};

/// A handle on which `main` is subscribed, so that the bus keeps what is published before the next worker starts.
async fn open_subscribed(bus: &Bus) -> Result<Sendoff> {
    let sendoff = bus.open().await?;
    sendoff.worker().listen(Probe::default().bus_subscriber("main")).run_until_idle().await?;
    Ok(sendoff)
}

/// Each dead letter of the bus as `LABEL ATTEMPTS`, sorted.
async fn describe_dead_letters(sendoff: &Sendoff) -> Result<Vec<String>> {
    let letters = sendoff.bus()?.list_dead_letters(None, 100).await?;
    Ok(sorted(letters.iter().map(|it| format!("{} {}", get_label(it.event.as_ref().unwrap()), it.attempts)).collect()))
}

fn fail_number_7(event: &Envelope) -> HandlerResult {
    if get_label(event) == "7" { Err("rejected".into()) } else { Ok(()) }
}

/// Dollars at version 1, and cents at version 2.
#[derive(Serialize, Deserialize)]
struct Paid(u64);

impl Payload for Paid {
    const EVENT_TYPE: &str = "paid";
    const SCHEMA_VERSION: u32 = 2;

    fn upgrades() -> Upgrades {
        Upgrades::new().from(1, |dollars: u64| dollars * 100)
    }
}

on!(every bus => typed_handler_gets_upgraded_payloads_of_its_type);
async fn typed_handler_gets_upgraded_payloads_of_its_type(bus: &Bus) -> Result<()> {
    let (sendoff, amounts) = (bus.open().await?, Arc::new(Mutex::new(Vec::new())));
    let handler_amounts = amounts.clone();
    let main = BusSubscriber::typed("main", move |Paid(cents), _| {
        handler_amounts.lock().unwrap().push(cents);
        async { Ok(()) }
    });
    let worker = sendoff.worker().listen(main).start().await?;
    let events = [
        Envelope::builder("paid", &3).schema_version(1).key("k").build()?,
        build_typed_event("refunded", "other"),
        Envelope::builder("paid", "undecodable").schema_version(2).key("k").build()?,
        Envelope::of(&Paid(7)).key("k").build()?,
    ];
    publish(&sendoff, events).await?;
    worker.idle().await;
    assert_eq!(*amounts.lock().unwrap(), [300, 7]);
    assert_eq!(describe_dead_letters(&sendoff).await?, ["undecodable 1"]);
    Ok(())
}

on!(every bus => batch_has_at_most_max_batch_events_and_a_result_for_each);
async fn batch_has_at_most_max_batch_events_and_a_result_for_each(bus: &Bus) -> Result<()> {
    let (sendoff, probe) = (open_subscribed(bus).await?, Probe::default());
    publish(&sendoff, build_numbered_events("plain", 0..300)).await?;
    let (recorded, batches) = (probe.clone(), Arc::new(Mutex::new(Vec::new())));
    let handler_batches = batches.clone();
    let main = BusSubscriber::batch("main", move |events: Vec<Envelope>| {
        handler_batches.lock().unwrap().push(events.clone());
        let results = Vec::from_iter(events.into_iter().map(|it| fail_number_7(&it).map(|()| recorded.record(it))));
        async { Ok(results) }
    });
    sendoff.worker().listen(main.max_batch(40).retry(fast_retries(2))).run_until_idle().await?;
    assert_eq!(describe_dead_letters(&sendoff).await?, ["7 2"]);
    assert_eq!(sorted(probe.labels()), sorted((0..300).filter(|&n| n != 7).map(|n| n.to_string()).collect()));
    let batches = batches.lock().unwrap();
    assert_eq!(batches.iter().map(Vec::len).max(), Some(40));
    assert!(batches.iter().all(|batch| BTreeSet::from_iter(batch.iter().map(Envelope::key)).len() == batch.len()));
    Ok(())
}

on!(every bus => whole_keys_batches_a_keys_events_in_order_and_isolates_a_failure);
async fn whole_keys_batches_a_keys_events_in_order_and_isolates_a_failure(bus: &Bus) -> Result<()> {
    let (sendoff, probe) = (open_subscribed(bus).await?, Probe::default());
    publish(&sendoff, (0..100).map(|number| build_keyed_event("k", &number.to_string()))).await?;
    let (recorded, max_size) = (probe.clone(), Arc::new(Mutex::new(0)));
    let handler_max_size = max_size.clone();
    let main = BusSubscriber::batch("main", move |events: Vec<Envelope>| {
        let mut max_size = handler_max_size.lock().unwrap();
        *max_size = events.len().max(*max_size);
        let result = events.iter().try_for_each(fail_number_7);
        if result.is_ok() {
            events.into_iter().for_each(|event| recorded.record(event));
        }
        async { result }
    });
    sendoff.worker().listen(main.whole_keys().retry(fast_retries(1))).run_until_idle().await?;
    assert!(*max_size.lock().unwrap() > 1);
    assert_eq!(probe.labels(), Vec::from_iter((0..100).filter(|&n| n != 7).map(|n| n.to_string())));
    assert_eq!(describe_dead_letters(&sendoff).await?, ["7 1"]);
    Ok(())
}

on!(every bus => unordered_events_of_one_key_run_concurrently);
async fn unordered_events_of_one_key_run_concurrently(bus: &Bus) -> Result<()> {
    let (sendoff, gate) = (bus.open().await?, Gate::default());
    let handler_gate = gate.clone();
    let main = BusSubscriber::new("main", move |_| handler_gate.clone().pass()).order(Order::Unordered);
    let _worker = sendoff.worker().listen(main.concurrency(3).timeout(HOUR)).start().await?;
    publish(&sendoff, ["a", "b", "c"].map(|label| build_keyed_event("k", label))).await?;
    wait_until("all three are running", async || Ok(gate.arrival_count() == 3)).await
}

on!(every bus => sequential_follows_the_bus_across_keys_and_retries);
async fn sequential_follows_the_bus_across_keys_and_retries(bus: &Bus) -> Result<()> {
    let (sendoff, probe) = (open_subscribed(bus).await?, Probe::default());
    let handler = probe.record_successes(async |event| {
        tokio::task::yield_now().await;
        let fails = event.decode::<usize>()? % 70 == 0 && sendoff::attempt() == Some(1);
        if fails { Err("transient".into()) } else { Ok(()) }
    });
    publish(&sendoff, build_numbered_events("plain", 0..300)).await?;
    let main = BusSubscriber::new("main", handler).order(Order::Sequential).retry(fast_retries(2));
    sendoff.worker().listen(main).run_until_idle().await?;
    assert_eq!(probe.labels(), Vec::from_iter((0..300).map(|number| number.to_string())));
    Ok(())
}

/// Sends each event several times, to a worker that is restarted in between.
async fn assert_deduplicates(db: &Db, bus: &Bus) -> Result<()> {
    db.open_migrated().await?;
    let (publisher, [each, batch]) = (bus.open().await?, <[Probe; 2]>::default());
    let handler = each.record_calls(|_| if sendoff::attempt() == Some(1) { Err("transient".into()) } else { Ok(()) });
    let each_subscriber = BusSubscriber::new("each", handler).retry(fast_retries(2)).concurrency(4);
    let recorded = batch.clone();
    let batch_subscriber = BusSubscriber::batch("batch", move |events: Vec<Envelope>| {
        events.into_iter().for_each(|event| recorded.record(event));
        async { Ok(()) }
    });
    let worker = db.builder().await?.bus(bus.connect().await?).build()?.worker().without_relay();
    let worker = worker.listen(each_subscriber.deduplicate()).listen(batch_subscriber.deduplicate());
    let (a, b) = (build_keyed_event("j", "a"), build_keyed_event("k", "b"));
    for _ in 0..2 {
        let running = worker.clone().start().await?;
        publish(&publisher, [&a, &a, &b, &b, &a].map(Envelope::clone)).await?;
        running.idle().await;
        running.stop().await;
    }
    assert_eq!(sorted(each.labels()), ["a", "a", "b", "b"], "each event has one failed and one successful attempt");
    assert_eq!(sorted(batch.labels()), ["a", "b"]);
    Ok(())
}

on!(every store => deduplicate_skips_repeats_on_the_memory_bus);
async fn deduplicate_skips_repeats_on_the_memory_bus(db: &Db) -> Result<()> {
    assert_deduplicates(db, &Bus::memory()).await
}

on!(memory, sqlite, postgres + redis => deduplicate_skips_repeats_on_redis);
async fn deduplicate_skips_repeats_on_redis(db: &Db) -> Result<()> {
    assert_deduplicates(db, &Bus::redis()).await
}

on!(every bus => deduplicate_without_a_store_is_rejected);
async fn deduplicate_without_a_store_is_rejected(bus: &Bus) -> Result<()> {
    let worker = bus.open().await?.worker().listen(Probe::default().bus_subscriber("main").deduplicate());
    let error = worker.run_due().await.unwrap_err().to_string();
    assert!(error.contains("store"), "{error}");
    Ok(())
}

on!(every bus => attempts_and_backoff_survive_a_restart);
async fn attempts_and_backoff_survive_a_restart(bus: &Bus) -> Result<()> {
    const BACKOFF: Duration = Duration::from_secs(2);
    let calls = Arc::new(Mutex::new(Vec::new()));
    let handler_calls = calls.clone();
    let main = BusSubscriber::new("main", move |_| {
        handler_calls.lock().unwrap().push((sendoff::attempt(), Instant::now()));
        async { Err("rejected".into()) }
    });
    let main = main.retry(RetryPolicy::default().max_attempts(2).backoff(BACKOFF));
    let sendoff = bus.open().await?;
    let first = sendoff.worker().listen(main.clone()).start().await?;
    publish(&sendoff, [build_event("a")]).await?;
    wait_until("the first attempt has started", async || Ok(!calls.lock().unwrap().is_empty())).await?;
    first.stop().await;

    let _second = bus.open().await?.worker().listen(main).start().await?;
    wait_until("it is a dead letter", async || Ok(!describe_dead_letters(&sendoff).await?.is_empty())).await?;
    assert_eq!(describe_dead_letters(&sendoff).await?, ["a 2"]);
    let (attempts, times): (Vec<_>, Vec<_>) = calls.lock().unwrap().iter().copied().unzip();
    assert_eq!(attempts, [Some(1), Some(2)]);
    // Jitter shortens a backoff by at most half.
    assert!(times[1] - times[0] >= BACKOFF / 2, "the retry came after {:?}", times[1] - times[0]);
    Ok(())
}
