//! Each publishing call, on the outbox route and on the bus route.

use crate::support::*;
use metrics_exporter_prometheus::PrometheusBuilder;
use std::assert_matches;

on!(every store => publish_stores_in_a_transaction_of_its_own);
async fn publish_stores_in_a_transaction_of_its_own(db: &Db) -> Result<()> {
    let (app, placed) = (db.open_app(Routing::Outbox).await?, build_event_of_type("placed"));
    assert_matches!(app.publish(placed.clone()).await, Published::Stored);
    assert_eq!(read_log(&db.open_migrated().await?).await?[0].event, placed);
    assert_eq!(app.take_sent().await?, NO_LABELS);
    Ok(())
}

on!(every store => publish_sends_now_on_the_bus_route);
async fn publish_sends_now_on_the_bus_route(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::BestEffort).await?;
    assert_matches!(app.publish(build_event_of_type("placed")).await, Published::Sent);
    assert_eq!(app.take_sent().await?, ["placed"]);
    assert_eq!(read_log_labels(&app).await?, NO_LABELS);
    Ok(())
}

on!(every store => failed_publish_is_logged_counted_and_returned);
async fn failed_publish_is_logged_counted_and_returned(db: &Db) -> Result<()> {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let apps = [("outbox", db.open_app(Routing::Outbox).await?), ("bus", db.open_app(Routing::BestEffort).await?)];
    db.break_staging().await?;
    for (route, app) in apps {
        app.bus.set_available(false);
        let lost = build_event_of_type("lost");
        match (route, app.publish(lost.clone()).await) {
            ("outbox", Published::Failed(Error::Store(_))) | ("bus", Published::Failed(Error::Bus(_))) => {}
            other => panic!("{other:?}"),
        }
        assert!(find_log_line(&lost, "publishing failed").contains("ERROR"));
        let counts = recorder.handle().render();
        assert!(counts.contains(&format!(r#"published_total{{route="{route}",outcome="failed"}} 1"#)), "{counts}");
    }
    Ok(())
}

on!(every store => one_commit_covers_the_write_and_the_events);
async fn one_commit_covers_the_write_and_the_events(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::Outbox).await?;
    let mut unit = app.begin().await?;
    record_effect(&mut unit, "one").await?;
    app.publish_committing(unit, build_event_of_type("a")).await?;
    let mut unit = app.begin().await?;
    record_effect(&mut unit, "two").await?;
    app.publish_many_committing(unit, ["b", "c"].map(build_event_of_type)).await?;
    assert_eq!(db.list_effects().await?, ["one", "two"]);
    assert_eq!(read_log_labels(&app).await?, ["a", "b", "c"]);
    if db.is_memory() {
        assert_eq!(db.memory_store().commits(), 2);
    }
    Ok(())
}

on!(every store => staging_failure_is_an_error_and_rolls_the_write_back);
async fn staging_failure_is_an_error_and_rolls_the_write_back(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::Outbox).await?;
    db.break_staging().await?;
    let mut unit = app.begin().await?;
    record_effect(&mut unit, "lost").await?;
    assert_matches!(app.publish_committing(unit, build_event_of_type("lost")).await, Err(Error::Store(_)));
    assert_eq!(db.list_effects().await?, NO_LABELS);
    Ok(())
}

on!(every store => ignored_staging_failure_fails_the_commit);
async fn ignored_staging_failure_fails_the_commit(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::Outbox).await?;
    db.break_staging().await?;
    let mut unit = app.begin().await?;
    record_effect(&mut unit, "lost").await?;
    assert!(app.publish_on_commit(&mut unit, build_event_of_type("lost")).await.is_err());
    assert!(unit.commit().await.is_err());
    assert_eq!(db.list_effects().await?, NO_LABELS);
    Ok(())
}

on!(every store => committing_commits_first_and_only_logs_a_failed_send);
async fn committing_commits_first_and_only_logs_a_failed_send(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::BestEffort).await?;
    app.bus.refuse(|event| event.event_type() == "refused");
    let batch = ["a", "refused", "b"].map(build_event_of_type);
    let mut unit = app.begin().await?;
    record_effect(&mut unit, "one").await?;
    app.publish_many_committing(unit, batch.clone()).await?;
    assert_eq!(app.take_sent().await?, ["a", "b"]);
    find_log_line(&batch[1], "publishing failed");

    app.bus.set_available(false);
    let (mut unit, unsent) = (app.begin().await?, build_event_of_type("unsent"));
    record_effect(&mut unit, "two").await?;
    app.publish_committing(unit, unsent.clone()).await?;
    find_log_line(&unsent, "the bus is unavailable");
    assert_eq!(db.list_effects().await?, ["one", "two"]);
    assert_eq!(read_log_labels(&app).await?, NO_LABELS);
    Ok(())
}

on!(memory => failed_commit_sends_nothing);
async fn failed_commit_sends_nothing(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::BestEffort).await?;
    db.memory_store().fail_next_commits(1);
    assert!(app.publish_committing(app.begin().await?, build_event_of_type("lost")).await.is_err());
    assert_eq!(app.take_sent().await?, NO_LABELS);
    Ok(())
}

on!(every store => on_commit_stages_at_once_and_commits_with_the_caller);
async fn on_commit_stages_at_once_and_commits_with_the_caller(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::Outbox).await?;
    let mut unit = app.begin().await?;
    app.publish_on_commit(&mut unit, build_event_of_type("a")).await?;
    app.publish_many_on_commit(&mut unit, ["b", "c"].map(build_event_of_type)).await?;
    record_effect(&mut unit, "order").await?;
    assert_eq!(read_log_labels(&app).await?, NO_LABELS);
    let before_commit = app.store()?.get_time().await?;
    unit.commit().await?;
    assert_eq!(read_log_labels(&app).await?, ["a", "b", "c"]);
    assert!(read_log(&app).await?.iter().all(|entry| entry.stored_at <= before_commit));
    assert_eq!(db.list_effects().await?, ["order"]);
    Ok(())
}

on!(every store => on_commit_holds_bus_events_and_sends_them_in_order);
async fn on_commit_holds_bus_events_and_sends_them_in_order(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::BestEffort).await?;
    let mut unit = app.begin().await?;
    app.publish_on_commit(&mut unit, build_event_of_type("c")).await?;
    app.publish_many_on_commit(&mut unit, ["a", "b"].map(build_event_of_type)).await?;
    assert_eq!(app.take_sent().await?, NO_LABELS);
    unit.commit().await?;
    assert_eq!(app.take_sent().await?, ["c", "a", "b"]);
    assert_eq!(read_log_labels(&app).await?, NO_LABELS);
    Ok(())
}

on!(every store => rollback_and_drop_discard_the_events);
async fn rollback_and_drop_discard_the_events(db: &Db) -> Result<()> {
    for routing in ROUTINGS {
        let app = db.open_app(routing).await?;
        for dropped in [false, true] {
            let mut unit = app.begin().await?;
            record_effect(&mut unit, "lost").await?;
            app.publish_on_commit(&mut unit, build_event_of_type("lost")).await?;
            if dropped {
                drop(unit)
            } else {
                unit.rollback().await?
            }
            app.begin().await?.commit().await?;
        }
        assert_eq!(
            [app.take_sent().await?, read_log_labels(&app).await?, db.list_effects().await?].concat(),
            NO_LABELS
        );
    }
    Ok(())
}

on!(every store => empty_batch_commits_once_or_does_nothing);
async fn empty_batch_commits_once_or_does_nothing(db: &Db) -> Result<()> {
    for (before, routing) in ROUTINGS.into_iter().enumerate() {
        let app = db.open_app(routing).await?;
        let mut unit = app.begin().await?;
        record_effect(&mut unit, "order").await?;
        app.publish_many_on_commit(&mut unit, []).await?;
        assert_eq!(db.list_effects().await?.len(), before);
        app.publish_many_committing(unit, []).await?;
        assert_eq!(db.list_effects().await?.len(), before + 1);
        assert_eq!([app.take_sent().await?, read_log_labels(&app).await?].concat(), NO_LABELS);
    }
    if db.is_memory() {
        assert_eq!(db.memory_store().commits(), 3);
    }
    Ok(())
}

on!(every store => event_published_during_dispatch_arrives);
async fn event_published_during_dispatch_arrives(db: &Db) -> Result<()> {
    for routing in ROUTINGS {
        let (app, probe) = (db.open_app(routing).await?, Probe::default());
        let sendoff = app.clone();
        let countdown = BusSubscriber::new("countdown", move |event: Envelope| {
            let sendoff = sendoff.clone();
            async move {
                let Some(next) = event.decode::<u8>()?.checked_sub(1) else { return Ok(()) };
                Ok(sendoff.publish_committing(sendoff.begin().await?, Envelope::new("tick", &next)?).await?)
            }
        });
        let worker = app.worker().listen(countdown).listen(probe.bus_subscriber("probe")).start().await?;
        app.publish_committing(app.begin().await?, Envelope::new("tick", &3)?).await?;
        worker.idle().await;
        worker.stop().await;
        assert_eq!(probe.events().iter().map(Envelope::payload).collect::<Vec<_>>(), ["3", "2", "1", "0"]);
    }
    Ok(())
}

on!(every store => publish_in_a_transactional_handler_is_atomic_with_it);
async fn publish_in_a_transactional_handler_is_atomic_with_it(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let handle = sendoff.clone();
    let billing = Subscriber::transactional("billing", Start::Beginning, move |_, order| {
        let sendoff = handle.clone();
        Box::pin(async move {
            let billed = sendoff.publish(build_event_of_type(&format!("billed.{}", order.event_type()))).await;
            assert_matches!(billed, Published::Staged);
            if order.event_type() == "bad" { Err(HandlerError::permanent("declined")) } else { Ok(()) }
        })
    });
    publish(&sendoff, ["bad", "good"].map(build_event_of_type)).await?;
    sendoff.worker().subscribe(billing.types(["bad", "good"])).run_until_idle().await?;
    assert_eq!(read_log_labels(&sendoff).await?, ["bad", "good", "billed.good"]);
    Ok(())
}
