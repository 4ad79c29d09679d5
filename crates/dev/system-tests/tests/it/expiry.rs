//! Retention that runs by itself, and its defaults.

use crate::support::*;
use sendoff::admin::Retention;

on!(memory => defaults_keep_events_a_week_resolved_letters_a_month_and_open_ones_for_good);
async fn defaults_keep_events_a_week_resolved_letters_a_month_and_open_ones_for_good(db: &Db) -> Result<()> {
    let sendoff = db.builder().await?.trail().build()?;
    publish(&sendoff, ["fine", "dead-open", "dead-resolved"].map(build_event)).await?;
    sendoff.worker().subscribe(Probe::default().main_failing_by_label()).run_due().await?;
    let resolved =
        list_dead_letters(&sendoff).await?.into_iter().find(|row| get_label(&row.entry.event) == "dead-resolved");
    let _ = sendoff.dlq().mark_resolved(resolved.unwrap().id, "ada").await?;
    for (wait, expected) in [
        (7 * DAY - HOUR, (0, 0, 0)),
        (HOUR, (3, 6, 0)),
        (23 * DAY - HOUR, (0, 0, 0)),
        (HOUR, (0, 0, 1)),
        (3650 * DAY, (0, 0, 0)),
    ] {
        db.memory_store().advance_clock(wait);
        let dropped = sendoff.admin().maintain(&Retention::default()).await?;
        assert_eq!((dropped.events, dropped.trail, dropped.resolved), expected);
    }
    assert_eq!(describe_deliveries(&sendoff).await?, ["dead-open dead 1"]);
    Ok(())
}

on!(memory => worker_with_no_settings_prunes_by_itself);
async fn worker_with_no_settings_prunes_by_itself(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, [build_event("old")]).await?;
    db.memory_store().advance_clock(8 * DAY);
    publish(&sendoff, [build_event("new")]).await?;
    sendoff.worker().subscribe(probe.main()).run_due().await?;
    let _worker = sendoff.worker().subscribe(probe.main()).start().await?;
    wait_until("something is pruned", async || Ok(db.memory_store().events().len() < 2)).await?;
    assert_eq!(Vec::from_iter(db.memory_store().events().iter().map(get_label)), ["new"]);
    Ok(())
}

on!(every store => worker_works_off_more_than_one_batch_of_every_kind_of_record);
async fn worker_works_off_more_than_one_batch_of_every_kind_of_record(db: &Db) -> Result<()> {
    db.open_migrated().await?;
    let sendoff = db.builder().await?.trail().build()?;
    publish(&sendoff, [build_event("dead")]).await?;
    sendoff.worker().subscribe(Probe::default().main_failing_by_label().types(["plain"])).run_due().await?;
    publish(&sendoff, build_numbered_events("other", 0..6000)).await?;
    sendoff.worker().subscribe(Probe::default().main().types(["plain"])).run_due().await?;
    sendoff.dlq().resolve(&FailureFilter::default(), "ada").await?;
    let trail = async || anyhow::Ok(sendoff.admin().trail_summary(DAY, 10).await?.counts);
    assert_ne!(trail().await?, []);

    // It makes only its first pass.
    let at_once = Retention { resolved: Duration::ZERO, trail: Duration::ZERO, every: HOUR, ..zero_retention() };
    let _worker = sendoff.worker().retention(at_once).start().await?;
    wait_until("the trail is gone", async || Ok(trail().await?.is_empty())).await?;
    assert_eq!((sendoff.admin().status().await?.outbox.events, list_deliveries(&sendoff).await?), (0, vec![]));
    Ok(())
}

on!(every store => retention_is_left_to_the_replica_that_holds_it);
async fn retention_is_left_to_the_replica_that_holds_it(db: &Db) -> Result<()> {
    let (sendoff, rival) = (db.open_migrated().await?, sendoff::Uuid::new_v4());
    let kept = async || anyhow::Ok(sendoff.admin().status().await?.outbox.events);
    assert!(sendoff.store()?.acquire_job_lease("retention", rival, HOUR).await?);
    publish(&sendoff, [build_event("a")]).await?;
    let worker = sendoff.worker().subscribe(Probe::default().main()).retention(zero_retention()).start().await?;
    worker.idle().await;
    sleep(6 * zero_retention().every).await;
    assert_eq!(kept().await?, 1);
    assert!(sendoff.store()?.acquire_job_lease("retention", rival, Duration::ZERO).await?);
    wait_until("the worker takes it over", async || Ok(kept().await? == 0)).await
}
