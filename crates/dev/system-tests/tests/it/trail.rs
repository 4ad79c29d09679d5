//! The record of each publish and each attempt.

use crate::support::*;
use sendoff::{best_effort, memory::MemoryBus};
use std::sync::Arc;

/// Each record of `event` as `SUBSCRIBER ROUTE OUTCOME ERROR`.
async fn describe_trail(sendoff: &Sendoff, event: &Envelope) -> Result<Vec<String>> {
    let records = sendoff.admin().event(event.event_id()).await?.map_or_default(|report| report.trail);
    assert!(records.iter().all(|it| it.worker == "web-1" && it.event_type == event.event_type()), "{records:?}");
    let lines = records.into_iter().map(|it| {
        format!("{} {} {} {}", it.subscriber.unwrap_or_default(), it.route, it.outcome, it.error.unwrap_or_default())
    });
    Ok(lines.map(|line| line.trim().to_owned()).collect())
}

async fn create_builder_with_trail(db: &Db) -> Result<sendoff::SendoffBuilder> {
    db.open_migrated().await?;
    Ok(db.builder().await?.name("web-1").trail())
}

on!(every store => trail_is_off_by_default);
async fn trail_is_off_by_default(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event("fine"), build_event("dead")]).await?;
    sendoff.worker().subscribe(Probe::default().main_failing_by_label()).run_due().await?;
    assert_eq!(sendoff.admin().trail_summary(DAY, 10).await?.counts, []);
    Ok(())
}

on!(every store => each_attempt_is_recorded_and_summed);
async fn each_attempt_is_recorded_and_summed(db: &Db) -> Result<()> {
    let (sendoff, flaky) = (create_builder_with_trail(db).await?.build()?, build_event("flaky"));
    publish(&sendoff, [flaky.clone()]).await?;
    let main = Subscriber::new("main", Start::Beginning, async |_| {
        sleep(Duration::from_millis(20)).await;
        if sendoff::attempt() < Some(3) { Err("a blip".into()) } else { Ok(()) }
    });
    sendoff.worker().subscribe(main.retry(fast_retries(3))).run_until_idle().await?;
    let failed = "main outbox failed a blip";
    assert_eq!(describe_trail(&sendoff, &flaky).await?, ["outbox published", failed, failed, "main outbox handled"]);

    let summary = sendoff.admin().trail_summary(HOUR, 100).await?;
    let counts = Vec::from_iter(summary.counts.iter().map(|it| (&*it.outcome, it.count)));
    assert_eq!((counts, summary.capped), (vec![("published", 1), ("failed", 2), ("handled", 1)], false));
    assert!(summary.counts[1].max_micros >= 20_000 && summary.counts[1].total_micros >= 40_000);
    let cancel_after = sendoff.admin().trail_summary(HOUR, 3).await?;
    assert_eq!((cancel_after.counts.iter().map(|it| it.count).sum::<u64>(), cancel_after.capped), (3, true));
    Ok(())
}

on!(every store => only_what_commits_is_recorded_as_published);
async fn only_what_commits_is_recorded_as_published(db: &Db) -> Result<()> {
    let sendoff = create_builder_with_trail(db).await?.build()?;
    let [dropped, undone, kept] = ["dropped", "undone", "kept"].map(|it| build_typed_event(it, it));
    let mut unit = sendoff.begin().await?;
    sendoff.publish_on_commit(&mut unit, dropped.clone()).await?;
    unit.rollback().await?;
    let mut unit = sendoff.begin().await?;
    unit.savepoint().await?;
    sendoff.publish_on_commit(&mut unit, undone.clone()).await?;
    unit.rollback_savepoint().await?;
    sendoff.publish_committing(unit, kept.clone()).await?;
    // Nothing flushes it: the writer works by itself.
    wait_until("it is recorded", async || Ok(describe_trail(&sendoff, &kept).await? == ["outbox published"])).await?;
    assert!(
        describe_trail(&sendoff, &dropped).await?.is_empty() && describe_trail(&sendoff, &undone).await?.is_empty()
    );
    Ok(())
}

on!(memory => commit_larger_than_the_buffer_loses_no_record);
async fn commit_larger_than_the_buffer_loses_no_record(db: &Db) -> Result<()> {
    let (sendoff, batch) = (create_builder_with_trail(db).await?.build()?, build_numbered_events("plain", 0..1000));
    let mut unit = sendoff.begin().await?;
    for _ in 0..220 {
        sendoff.publish_many_on_commit(&mut unit, batch.clone()).await?;
    }
    unit.commit().await?;
    // At most a batch may be left in the buffer.
    let stored = sendoff.admin().trail_summary(HOUR, usize::MAX).await?.counts;
    assert!(stored.first().is_some_and(|it| it.count >= 215_000), "{stored:?}");
    sendoff.close().await;
    assert_eq!(db.open().await?.admin().trail_summary(HOUR, usize::MAX).await?.counts[0].count, 220_000);
    Ok(())
}

on!(memory, sqlite, postgres + redis => bus_route_records_a_failed_best_effort_handler_as_failed);
async fn bus_route_records_a_failed_best_effort_handler_as_failed(db: &Db) -> Result<()> {
    let (stream, sent) = (RedisStream::start(""), build_event("a"));
    let sendoff =
        create_builder_with_trail(db).await?.bus(stream.connect().await?).routing(Routing::BestEffort).build()?;
    publish(&sendoff, [sent.clone()]).await?;
    let worker = sendoff.worker().listen(best_effort("broken", async |_| Err("no".into())));
    worker.listen(Probe::default().bus_subscriber("fine")).run_until_idle().await?;
    assert_eq!(
        sorted(describe_trail(&sendoff, &sent).await?),
        ["broken bus failed no", "bus published", "fine bus handled"]
    );
    Ok(())
}

on!(memory => failed_publish_is_recorded_and_a_summary_keeps_to_its_window);
async fn failed_publish_is_recorded_and_a_summary_keeps_to_its_window(db: &Db) -> Result<()> {
    let (bus, lost) = (Arc::new(MemoryBus::new()), build_event("lost"));
    let sendoff = create_builder_with_trail(db).await?.bus(bus.clone()).routing(Routing::BestEffort).build()?;
    bus.set_available(false);
    assert!(publish(&sendoff, [lost.clone()]).await.is_err());
    wait_until("it is recorded", async || Ok(!describe_trail(&sendoff, &lost).await?.is_empty())).await?;
    assert!(describe_trail(&sendoff, &lost).await?[0].starts_with("bus failed "));
    db.memory_store().advance_clock(2 * HOUR);
    assert_eq!(sendoff.admin().trail_summary(HOUR, 10).await?.counts, []);
    assert_eq!(sendoff.admin().trail_summary(Duration::MAX, 10).await?.counts.len(), 1);
    Ok(())
}
