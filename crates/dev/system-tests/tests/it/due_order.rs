//! The events of a key run in order of due time, and then in log order. An event's due time is the later of its
//! `stored_at` and its `deliver_at`.

use crate::support::*;
use std::ops::Range;

/// [`build_numbered_events`], due at `deliver_at`.
fn build_delayed_events(numbers: Range<usize>, deliver_at: OffsetDateTime) -> Vec<Envelope> {
    let delay = |event: &Envelope| build_delayed_event(event.key().unwrap(), &get_label(event), deliver_at);
    build_numbered_events("plain", numbers).iter().map(delay).collect()
}

async fn wait_until_past(sendoff: &Sendoff, time: OffsetDateTime) -> Result<()> {
    wait_until("the store's clock has passed `deliver_at`", async || Ok(sendoff.store()?.get_time().await? > time))
        .await
}

/// The expected order comes from the log, so the assertion also holds if a slow machine stored an event late.
async fn assert_due_order(sendoff: &Sendoff, probe: &Probe) -> Result<()> {
    let mut log = read_log(sendoff).await?;
    log.sort_by_key(|entry| {
        (entry.event.key().map(str::to_owned), entry.event.deliver_at().max(Some(entry.stored_at)))
    });
    let mut handled = probe.events();
    handled.sort_by_key(|event| event.key().map(str::to_owned));
    assert_eq!(handled.len(), log.len());
    for (actual, expected) in handled.iter().zip(&log) {
        assert_eq!(get_label(actual), get_label(&expected.event), "key {:?} is out of order", actual.key());
    }
    Ok(())
}

on!(every store => event_that_came_due_while_the_worker_was_stopped_precedes_later_events);
async fn event_that_came_due_while_the_worker_was_stopped_precedes_later_events(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let (worker, deliver_at) = (sendoff.worker().subscribe(probe.main()), OffsetDateTime::now_utc() + SECOND);
    publish(&sendoff, build_delayed_events(0..3000, deliver_at)).await?;
    worker.clone().run_due().await?;
    wait_until_past(&sendoff, deliver_at).await?;
    publish(&sendoff, build_numbered_events("plain", 3000..3200)).await?;
    worker.run_until_idle().await?;
    assert_due_order(&sendoff, &probe).await
}

on!(every store => event_that_came_due_while_the_worker_was_busy_precedes_later_events);
async fn event_that_came_due_while_the_worker_was_busy_precedes_later_events(db: &Db) -> Result<()> {
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    let handler_gate = gate.clone();
    let main = probe.main_with(move |_| handler_gate.clone().pass()).concurrency(1).timeout(HOUR);
    let worker = sendoff.worker().subscribe(main).start().await?;
    let deliver_at = OffsetDateTime::now_utc() + SECOND;
    publish(&sendoff, build_delayed_events(0..3000, deliver_at)).await?;
    publish(&sendoff, [build_keyed_event("other", "blocking")]).await?;
    gate.wait_for_arrival().await?;
    wait_until_past(&sendoff, deliver_at).await?;
    publish(&sendoff, build_numbered_events("plain", 3000..3200)).await?;
    gate.open();
    worker.idle().await;
    assert_due_order(&sendoff, &probe).await
}

on!(every store => events_with_one_deliver_at_keep_log_order);
async fn events_with_one_deliver_at_keep_log_order(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let (worker, deliver_at) = (sendoff.worker().subscribe(probe.main()), OffsetDateTime::now_utc() + 2 * SECOND);
    let build = |number: usize| build_delayed_event("k", &number.to_string(), deliver_at);
    // The worker reads the first batch before `deliver_at`, and the second after it.
    publish(&sendoff, (0..3000).map(build)).await?;
    worker.clone().run_due().await?;
    publish(&sendoff, (3000..4000).map(build)).await?;
    wait_until_past(&sendoff, deliver_at).await?;
    worker.run_until_idle().await?;
    assert_due_order(&sendoff, &probe).await
}

on!(every store => events_that_are_first_read_after_deliver_at_run_in_due_order);
async fn events_that_are_first_read_after_deliver_at_run_in_due_order(db: &Db) -> Result<()> {
    let (sendoff, probe, now) = (db.open_migrated().await?, Probe::default(), OffsetDateTime::now_utc());
    let events = [
        build_delayed_event("k", "fourth", now + SECOND),
        build_delayed_event("k", "third", now + SECOND / 2),
        build_keyed_event("k", "first"),
        build_delayed_event("k", "second", now - HOUR),
    ];
    publish(&sendoff, events).await?;
    wait_until_past(&sendoff, now + SECOND).await?;
    publish(&sendoff, [build_keyed_event("k", "fifth")]).await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    assert_due_order(&sendoff, &probe).await
}
