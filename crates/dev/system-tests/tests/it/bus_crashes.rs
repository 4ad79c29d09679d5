//! Which bus messages are blamed for crashes. Dropping a `RunningWorker` is a crash.

use crate::support::*;
use sendoff::RunningWorker;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Two crashes make a message a suspect, and eight more while it runs alone make it a dead letter.
const CRASHES_FOR_DEAD_LETTER: usize = 10;

/// Starts a worker whose handler never returns, and waits for `call_count` calls.
async fn start_blocked_worker(bus: &Bus, call_count: usize) -> Result<RunningWorker> {
    let gate = Gate::default();
    let handler_gate = gate.clone();
    let main = BusSubscriber::new("main", move |_| handler_gate.clone().pass()).concurrency(8).timeout(HOUR);
    let worker = bus.open().await?.worker().listen(main).grace(Duration::ZERO).start().await?;
    wait_until("the handlers are running", async || Ok(gate.arrival_count() >= call_count)).await?;
    Ok(worker)
}

/// Crashes `crash_count` workers and stops five more in the first event of one key, then handles the rest.
async fn assert_dead_letters_after(bus: &Bus, crash_count: usize, expected_dead_count: usize) -> Result<()> {
    let (sendoff, probe) = (bus.open().await?, Probe::default());
    sendoff.worker().listen(probe.bus_subscriber("main")).run_until_idle().await?;
    let labels: Vec<_> = (0..30).map(|number| number.to_string()).collect();
    publish(&sendoff, labels.iter().map(|label| build_keyed_event("k", label))).await?;
    for _ in 0..crash_count {
        drop(start_blocked_worker(bus, 1).await?);
    }
    for _ in 0..5 {
        start_blocked_worker(bus, 1).await?.stop().await;
    }
    sendoff.worker().listen(probe.bus_subscriber("main")).run_until_idle().await?;

    let dead_letters = sendoff.bus()?.list_dead_letters(None, 100).await?;
    let (expected_dead, expected_handled) = labels.split_at(expected_dead_count);
    assert_eq!(get_labels(dead_letters.iter().flat_map(|letter| &letter.event)), expected_dead);
    assert_eq!(probe.labels(), expected_handled);
    Ok(())
}

on!(every bus => only_the_message_that_ran_in_every_crash_is_a_dead_letter);
async fn only_the_message_that_ran_in_every_crash_is_a_dead_letter(bus: &Bus) -> Result<()> {
    assert_dead_letters_after(bus, CRASHES_FOR_DEAD_LETTER, 1).await
}

on!(every bus => graceful_restarts_do_not_count_as_crashes);
async fn graceful_restarts_do_not_count_as_crashes(bus: &Bus) -> Result<()> {
    assert_dead_letters_after(bus, CRASHES_FOR_DEAD_LETTER - 1, 0).await
}

on!(every bus => messages_run_alone_after_two_crashes);
async fn messages_run_alone_after_two_crashes(bus: &Bus) -> Result<()> {
    let (sendoff, probe) = (bus.open().await?, Probe::default());
    sendoff.worker().listen(probe.bus_subscriber("main")).run_until_idle().await?;
    publish(&sendoff, build_numbered_events("plain", 0..8)).await?;
    for _ in 0..2 {
        drop(start_blocked_worker(bus, 8).await?);
    }

    let (running_count, overlaps) = (Arc::new(AtomicUsize::new(0)), Probe::default());
    let handler_overlaps = overlaps.clone();
    let handler = probe.record_successes(move |event| {
        let (running_count, overlaps) = (running_count.clone(), handler_overlaps.clone());
        async move {
            if running_count.fetch_add(1, SeqCst) > 0 {
                overlaps.record(event);
            }
            // Lets another call start, if the worker would start one.
            sleep(Duration::from_millis(10)).await;
            running_count.fetch_sub(1, SeqCst);
            Ok(())
        }
    });
    sendoff.worker().listen(BusSubscriber::new("main", handler).concurrency(8)).run_until_idle().await?;
    assert_once_in_order(&probe.labels(), 8);
    assert_eq!(overlaps.labels(), NO_LABELS);
    Ok(())
}
