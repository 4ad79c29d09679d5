//! Handlers whose writes, events and progress commit together.

use crate::support::*;
use sendoff::{HandlerResult, UnitOfWork};

async fn write_then_fail(sendoff: Sendoff, unit: &mut UnitOfWork, event: Envelope) -> HandlerResult {
    record_effect(unit, get_label(&event)).await?;
    sendoff.publish(build_typed_event("echo", &get_label(&event))).await.into_result()?;
    match &*get_label(&event) {
        "50" => Err("fails".into()),
        "51" => Err(HandlerError::permanent("refuses")),
        "52" => panic!("panics"),
        "53" => Err(HandlerError::later(HOUR)),
        _ => Ok(()),
    }
}

on!(every store => failed_handlers_leave_no_write_or_event_and_the_others_take_effect_once);
async fn failed_handlers_leave_no_write_or_event_and_the_others_take_effect_once(db: &Db) -> Result<()> {
    let (sendoff, echoes) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, (0..120).map(|n| build_event(&n.to_string()))).await?;
    let handle = sendoff.clone();
    let main = Subscriber::transactional("main", Start::Beginning, move |unit, event| {
        Box::pin(write_then_fail(handle.clone(), unit, event))
    });
    let worker = sendoff.worker().subscribe(main.types(["plain"]).retry(fast_retries(1)));
    let worker = worker.subscribe(echoes.subscriber("echoes").types(["echo"]));
    worker.clone().run_due().await?;
    worker.run_due().await?;
    let expected = sorted((0..50).chain(54..120).map(|n| n.to_string()).collect());
    assert_eq!(sorted(db.list_effects().await?), expected);
    assert_eq!(sorted(echoes.labels()), expected);
    assert_eq!(describe_deliveries(&sendoff).await?, ["50 dead 1", "51 dead 1", "52 dead 1", "53 retrying 0"]);
    assert_eq!(get_subscriber_status(&sendoff, "main").await?.processed, 116);
    Ok(())
}

fn build_recording_subscriber() -> Subscriber {
    Subscriber::transactional("main", Start::Beginning, |unit, event| {
        Box::pin(async move { Ok(record_effect(unit, get_label(&event)).await?) })
    })
}

on!(memory => many_events_share_a_commit);
async fn many_events_share_a_commit(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..2000)).await?;
    sendoff.worker().subscribe(build_recording_subscriber()).run_due().await?;
    assert_once_in_order(&db.list_effects().await?, 2000);
    let commits = db.memory_store().commits();
    assert!(commits < 500, "it took {commits} commits");
    Ok(())
}

on!(memory => failed_commit_repeats_no_effect);
async fn failed_commit_repeats_no_effect(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    db.memory_store().fail_next_commits(3);
    sendoff.worker().subscribe(build_recording_subscriber().retry(fast_retries(5))).run_until_idle().await?;
    assert_once_in_order(&db.list_effects().await?, 200);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    Ok(())
}

on!(every store => effect_is_not_repeated_after_a_worker_crashes);
async fn effect_is_not_repeated_after_a_worker_crashes(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..300)).await?;
    let crashing =
        db.open().await?.worker().subscribe(build_recording_subscriber().max_batch(7)).lease(SECOND).start().await?;
    wait_until("some have taken effect", async || Ok(!db.list_effects().await?.is_empty())).await?;
    drop(crashing);
    sendoff.worker().subscribe(build_recording_subscriber()).run_until_idle().await?;
    assert_once_in_order(&db.list_effects().await?, 300);
    Ok(())
}

on!(every store => sequential_projection_halts_with_everything_before_the_failure_applied);
async fn sequential_projection_halts_with_everything_before_the_failure_applied(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..100)).await?;
    let broken = Subscriber::transactional("main", Start::Beginning, |unit, event| {
        Box::pin(async move {
            record_effect(unit, get_label(&event)).await?;
            if get_label(&event) == "40" { Err("a bug".into()) } else { Ok(()) }
        })
    });
    let below = |end: usize| Vec::from_iter((0..end).map(|n| n.to_string()));
    sendoff.worker().subscribe(broken.order(Order::Sequential).retry(fast_retries(2))).run_until_idle().await?;
    assert_eq!(db.list_effects().await?, below(40));
    sendoff.dlq().replay(&FailureFilter::default()).await?;
    sendoff.worker().subscribe(build_recording_subscriber().order(Order::Sequential)).run_until_idle().await?;
    assert_eq!(db.list_effects().await?, below(100));
    assert_eq!(describe_deliveries(&sendoff).await?, ["40 resolved 1"]);
    Ok(())
}

on!(every store => handlers_publish_keeps_its_order_among_savepoints_and_staged_events);
async fn handlers_publish_keeps_its_order_among_savepoints_and_staged_events(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event("cause")]).await?;
    let handle = sendoff.clone();
    let main = Subscriber::transactional("main", Start::Beginning, move |unit, _| {
        let sendoff = handle.clone();
        Box::pin(async move {
            sendoff.publish(build_typed_event("echo", "1")).await;
            unit.savepoint().await?;
            sendoff.publish(build_typed_event("echo", "undone")).await;
            unit.rollback_savepoint().await?;
            sendoff.publish(build_typed_event("echo", "2")).await;
            sendoff.publish_on_commit(unit, build_typed_event("echo", "3")).await?;
            sendoff.publish(build_typed_event("echo", "4")).await;
            sendoff.outbox().add_event_in(unit, build_typed_event("echo", "5")).await?;
            Ok(())
        })
    });
    sendoff.worker().subscribe(main.types(["plain"])).run_due().await?;
    let log = sendoff.outbox().read(1, 10).await?;
    assert_eq!(Vec::from_iter(log.iter().map(|entry| get_label(&entry.event))), ["1", "2", "3", "4", "5"]);
    Ok(())
}
