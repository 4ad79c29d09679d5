//! A bus subscriber whose dependency is down, or whose dead letters cannot be stored.

use crate::support::*;
use sendoff::BusError;
use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Instant,
};

on!(every bus => unavailable_pauses_the_whole_bus_subscriber_and_is_reported);
async fn unavailable_pauses_the_whole_bus_subscriber_and_is_reported(bus: &Bus) -> Result<()> {
    const EVENT_COUNT: usize = 2000;
    let (sendoff, probe, other) = (bus.open().await?, Probe::default(), Probe::default());
    let (is_down, failure_times) = (Arc::new(AtomicBool::new(true)), Arc::new(Mutex::new(Vec::new())));
    let handler_state = (is_down.clone(), failure_times.clone());
    let handler = probe.record_successes(move |_| {
        let (is_down, failure_times) = handler_state.clone();
        async move {
            if !is_down.load(SeqCst) {
                return Ok(());
            }
            failure_times.lock().unwrap().push(Instant::now());
            Err(HandlerError::unavailable("the mail server is down"))
        }
    });
    let worker = sendoff.worker().listen(BusSubscriber::new("main", handler).retry(fast_retries(1)));
    let worker = worker.listen(other.bus_subscriber("other")).start().await?;
    publish(&sendoff, (0..EVENT_COUNT).map(|number| build_event(&number.to_string()))).await?;

    wait_until("the outage has lasted 300 ms", async || {
        let times = failure_times.lock().unwrap();
        Ok(times.first().zip(times.last()).is_some_and(|(first, last)| *last - *first > Duration::from_millis(300)))
    })
    .await?;
    let failure_count = failure_times.lock().unwrap().len();
    assert!(failure_count < 100, "the handler was called {failure_count} times during the outage");
    let is_reported = async || Ok(worker.problem().is_some_and(|it| it.contains("the mail server is down")));
    wait_until("the worker reports the outage", is_reported).await?;
    other.wait_for(EVENT_COUNT).await?;

    is_down.store(false, SeqCst);
    worker.idle().await;
    assert_eq!(sorted(probe.labels()), sorted(other.labels()));
    assert_eq!(worker.problem(), None);
    assert!(sendoff.bus()?.list_dead_letters(None, 1).await?.is_empty());
    Ok(())
}

on!(every bus => failing_dead_letter_call_is_reported_and_blocks_no_acknowledgement);
async fn failing_dead_letter_call_is_reported_and_blocks_no_acknowledgement(bus: &Bus) -> Result<()> {
    let (is_failing, acknowledge_count) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicUsize::new(0)));
    let failure_count = Arc::new(AtomicUsize::new(0));
    let state = (is_failing.clone(), failure_count.clone(), acknowledge_count.clone());
    let sendoff = open_intercepted(bus, move |method| {
        let (is_failing, failure_count, acknowledge_count) = &state;
        if method == "dead_letter" && is_failing.load(SeqCst) {
            failure_count.fetch_add(1, SeqCst);
            return Err(BusError::Unavailable("the dead-letter stream is read-only".into()));
        }
        acknowledge_count.fetch_add(usize::from(method == "acknowledge"), SeqCst);
        Ok(())
    })
    .await?;
    let probe = Probe::default();
    let main = BusSubscriber::new("main", probe.record_successes(fail_by_label));
    let worker = sendoff.worker().listen(main).start().await?;
    publish(&sendoff, [build_event("dead")]).await?;
    wait_until("`dead_letter` has failed twice", async || Ok(failure_count.load(SeqCst) >= 2)).await?;

    let earlier_count = acknowledge_count.load(SeqCst);
    publish(&sendoff, [build_event("healthy")]).await?;
    probe.wait_for(1).await?;
    wait_until("the next event is acknowledged", async || Ok(acknowledge_count.load(SeqCst) > earlier_count)).await?;
    let is_reported = async || Ok(worker.problem().is_some_and(|problem| problem.contains("read-only")));
    wait_until("the worker reports the failure", is_reported).await?;

    is_failing.store(false, SeqCst);
    worker.idle().await;
    wait_until("the report is cleared", async || Ok(worker.problem().is_none())).await?;
    let dead_letters = sendoff.bus()?.list_dead_letters(None, 10).await?;
    assert_eq!(get_labels(dead_letters.iter().flat_map(|letter| &letter.event)), ["dead"]);
    assert_eq!(probe.labels(), ["healthy"]);
    Ok(())
}
