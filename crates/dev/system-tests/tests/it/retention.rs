//! Pruning beside everything else.

use crate::support::*;

on!(every store => zero_retention_drops_only_what_every_consumer_finished);
async fn zero_retention_drops_only_what_every_consumer_finished(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let (admin, [main, paused, stopped]) = (sendoff.admin(), std::array::from_fn(|_| Probe::default()));
    let prune = async || anyhow::Ok(admin.maintain(&zero_retention()).await?.events);
    let failing = main.main_with(async |event| match &*get_label(&event) {
        "dead" => Err(HandlerError::permanent("no")),
        "retrying" => Err(HandlerError::later(HOUR)),
        _ => Ok(()),
    });
    let two = sendoff.worker().subscribe(failing).subscribe(paused.subscriber("paused"));
    let three = two.clone().subscribe(stopped.subscriber("stopped"));

    publish(&sendoff, [build_event("handled")]).await?;
    assert_eq!(prune().await?, 0, "with no consumer, nothing may go");
    three.clone().run_due().await?;
    admin.pause("paused").await?;
    let delayed = Envelope::builder("plain", "delayed").deliver_at(OffsetDateTime::now_utc() + HOUR).build()?;
    publish(
        &sendoff,
        [build_keyed_event("k", "dead"), build_keyed_event("k", "held"), build_event("retrying"), delayed],
    )
    .await?;
    two.run_due().await?;
    assert_eq!(prune().await?, 1);
    three.clone().run_due().await?;
    assert_eq!(prune().await?, 0, "the paused subscriber has not passed them");
    admin.resume("paused").await?;
    three.run_due().await?;
    publish(&sendoff, [build_keyed_event("k", "pending")]).await?;
    assert_eq!(prune().await?, 4);
    for probe in [paused, stopped] {
        assert_eq!(sorted(probe.labels()), ["dead", "handled", "held", "retrying"]);
    }

    sendoff.dlq().replay(&FailureFilter::default()).await?;
    sendoff.worker().subscribe(main.main()).run_due().await?;
    assert_eq!(main.labels(), ["handled", "dead", "held", "pending"]);
    let open =
        list_deliveries(&sendoff).await?.into_iter().filter(|row| &*row.subscriber == "main" && row.due_at.is_some());
    assert_eq!(sorted(open.map(|row| get_label(&row.entry.event)).collect()), ["delayed", "retrying"]);
    Ok(())
}

on!(every store => pruned_events_are_still_retried_and_delivered_when_due);
async fn pruned_events_are_still_retried_and_delivered_when_due(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let delayed = Envelope::builder("plain", "delayed").deliver_at(OffsetDateTime::now_utc() + SECOND).build()?;
    publish(&sendoff, [build_event("retrying"), delayed]).await?;
    let not_yet = probe.main_with(async |_| Err(HandlerError::later(SECOND)));
    let worker = sendoff.worker().subscribe(not_yet).retention(zero_retention()).start().await?;
    wait_until("the log is empty", async || Ok(sendoff.admin().status().await?.outbox.events == 0)).await?;
    worker.stop().await;
    let _worker = sendoff.worker().subscribe(probe.main()).start().await?;
    assert_eq!(sorted(probe.wait_for(2).await?), ["delayed", "retrying"]);
    Ok(())
}

on!(sqlite, postgres => rival_pruners_disturb_neither_each_other_nor_publishers);
async fn rival_pruners_disturb_neither_each_other_nor_publishers(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let batch = build_numbered_events("old", 0..5000);
    for _ in 0..12 {
        publish(&sendoff, batch.clone()).await?;
    }
    // They can delete nothing until a consumer appears, so all three start together.
    let script = Script::for_store(db, Role::Prune);
    let mut pruners = [Node::start(&script).await?, Node::start(&script).await?, Node::start(&script).await?];
    let worker = sendoff.worker().subscribe(probe.subscriber_from("main", Start::Now)).start().await?;

    let mut published = 0;
    wait_until("the old events are gone", async || {
        let halves = [published..published + 10, published + 10..published + 20];
        published += 20;
        for half in halves {
            let each = build_numbered_events("plain", half).into_iter().map(|event| publish(&sendoff, [event]));
            futures_util::future::try_join_all(each).await?;
        }
        Ok(sendoff.store()?.get_bounds().await?.pruned > 60_000)
    })
    .await?;
    worker.idle().await;
    for pruner in &mut pruners {
        pruner.stop().await?;
    }
    assert_once_in_order(&probe.labels(), published);
    Ok(())
}

on!(every store => positions_keep_rising_after_everything_is_pruned);
async fn positions_keep_rising_after_everything_is_pruned(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, build_numbered_events("plain", 0..10)).await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    assert_eq!(sendoff.admin().maintain(&zero_retention()).await?.events, 10);
    sendoff.close().await;

    let reopened = db.open().await?;
    publish(&reopened, build_numbered_events("plain", 10..11)).await?;
    reopened.worker().subscribe(probe.main()).run_until_idle().await?;
    assert_once_in_order(&probe.labels(), 11);
    assert_eq!(reopened.checkpoints().get_position("main").await?, Some(11));
    Ok(())
}
