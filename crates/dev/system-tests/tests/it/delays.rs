//! `deliver_at`.

use crate::support::*;
use sendoff::memory::MemoryBus;
use std::sync::Arc;

const SOON: Duration = Duration::from_millis(400);

async fn fail_if_early(event: Envelope) -> sendoff::HandlerResult {
    let early = event.is_delayed(OffsetDateTime::now_utc());
    if early { Err(HandlerError::permanent("it came early")) } else { Ok(()) }
}

on!(every store => delayed_event_comes_when_due_and_holds_nothing_meanwhile);
async fn delayed_event_comes_when_due_and_holds_nothing_meanwhile(db: &Db) -> Result<()> {
    let (sendoff, probe, now) = (db.open_migrated().await?, Probe::default(), OffsetDateTime::now_utc());
    publish(
        &sendoff,
        [
            build_delayed_event("k", "far", now + HOUR),
            build_delayed_event("k", "past", now - HOUR),
            build_keyed_event("k", "plain"),
        ],
    )
    .await?;
    let worker = sendoff.worker().subscribe(probe.main_with(fail_if_early)).start().await?;
    worker.idle().await;
    assert_eq!(probe.labels(), ["past", "plain"]);
    publish(&sendoff, [build_delayed_event("k", "soon", OffsetDateTime::now_utc() + SOON)]).await?;
    assert_eq!(probe.wait_for(3).await?[2], "soon");
    worker.stop().await;
    assert_eq!(describe_deliveries(&sendoff).await?, ["far delayed 0"]);
    let main = get_subscriber_status(&sendoff, "main").await?;
    assert_eq!((main.delayed, main.lag_events, main.lag_seconds), (1, 0, 0.0));
    Ok(())
}

on!(memory => due_event_is_appended_to_its_key_queue);
async fn due_event_is_appended_to_its_key_queue(db: &Db) -> Result<()> {
    let (sendoff, probe, now) = (db.open_migrated().await?, Probe::default(), OffsetDateTime::now_utc());
    publish(
        &sendoff,
        [build_delayed_event("k", "second", now + 2 * HOUR), build_delayed_event("k", "first", now + HOUR)],
    )
    .await?;
    publish(&sendoff, [build_keyed_event("k", "dead"), build_keyed_event("k", "held")]).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_due().await?;
    db.memory_store().advance_clock(3 * HOUR);
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_due().await?;
    assert_eq!(probe.count(), 0);
    sendoff.dlq().replay(&FailureFilter::default()).await?;
    sendoff.worker().subscribe(probe.main()).run_due().await?;
    assert_eq!(probe.labels(), ["dead", "held", "first", "second"]);
    Ok(())
}

on!(memory, sqlite, postgres + redis => relay_keeps_an_event_from_the_bus_until_it_is_due);
async fn relay_keeps_an_event_from_the_bus_until_it_is_due(db: &Db) -> Result<()> {
    let (stream, probe) = (RedisStream::start(""), Probe::default());
    let sendoff = stream.open_with_store(db).await?;
    let _worker =
        sendoff.worker().listen(sendoff::best_effort("main", probe.record_successes(fail_if_early))).start().await?;
    let now = OffsetDateTime::now_utc();
    publish(
        &sendoff,
        [
            build_delayed_event("j", "far", now + HOUR),
            build_delayed_event("k", "soon", now + SOON),
            build_keyed_event("j", "now"),
        ],
    )
    .await?;
    assert_eq!(sorted(probe.wait_for(2).await?), ["now", "soon"]);
    assert_eq!(stream.run_command::<usize>("XLEN events")?, 2);
    Ok(())
}

on!(memory => best_effort_routing_still_honours_a_delay);
async fn best_effort_routing_still_honours_a_delay(db: &Db) -> Result<()> {
    let sendoff = db.builder().await?.bus(Arc::new(MemoryBus::new())).routing(Routing::BestEffort).build()?;
    let probe = Probe::default();
    let worker = sendoff.worker().listen(probe.bus_subscriber("main")).start().await?;
    publish(
        &sendoff,
        [build_delayed_event("k", "later", OffsetDateTime::now_utc() + HOUR), build_keyed_event("k", "now")],
    )
    .await?;
    worker.idle().await;
    assert_eq!(probe.labels(), ["now"]);
    db.memory_store().advance_clock(HOUR);
    assert_eq!(probe.wait_for(2).await?, ["now", "later"]);
    Ok(())
}

on!(memory => halt_ends_at_a_resolve_while_a_due_event_waits);
async fn halt_ends_at_a_resolve_while_a_due_event_waits(db: &Db) -> Result<()> {
    let (sendoff, probe, due) = (db.open_migrated().await?, Probe::default(), OffsetDateTime::now_utc() + HOUR);
    publish(&sendoff, [build_delayed_event("k", "dead", due), build_delayed_event("k", "next", due)]).await?;
    let worker = sendoff.worker().subscribe(probe.main_failing_by_label().order(Order::Sequential)).start().await?;
    worker.idle().await;
    db.memory_store().advance_clock(HOUR);
    wait_until("it has halted", async || Ok(!list_dead_letters(&sendoff).await?.is_empty())).await?;
    publish(&sendoff, [build_event("last")]).await?;
    sendoff.dlq().resolve(&FailureFilter::default(), "ada").await?;
    assert_eq!(sorted(probe.wait_for(2).await?), ["last", "next"]);
    Ok(())
}

on!(memory => retry_is_not_crowded_out_by_due_events_that_wait_for_it);
async fn retry_is_not_crowded_out_by_due_events_that_wait_for_it(db: &Db) -> Result<()> {
    const MORE_THAN_A_WORKER_HOLDS: usize = 20_000;
    let (sendoff, probe, due) = (db.open_migrated().await?, Probe::default(), OffsetDateTime::now_utc() + HOUR);
    let labels = Vec::from_iter((0..MORE_THAN_A_WORKER_HOLDS).map(|n| n.to_string()));
    publish(&sendoff, labels.iter().map(|label| build_delayed_event("k", label, due))).await?;
    let main = probe.main_with(async |event| {
        if get_label(&event) == "0" && sendoff::attempt() == Some(1) { Err("a blip".into()) } else { Ok(()) }
    });
    let worker = sendoff.worker().subscribe(main.order(Order::Sequential).retry(fast_retries(2))).start().await?;
    worker.idle().await;
    db.memory_store().advance_clock(HOUR);
    assert!(probe.wait_for(labels.len()).await? == labels);
    Ok(())
}
