//! The three routing settings.

use crate::support::*;
use sendoff::{memory::MemoryBus, postgres::sqlx::postgres::PgPoolOptions};
use std::assert_matches;

/// An event whose type and label are `STEP.ORDER`.
fn build_order_event(step: &str, order: &str) -> Result<Envelope> {
    let event_type = format!("{step}.{order}");
    Ok(Envelope::builder(&event_type, &event_type).key("shop").build()?)
}

/// The application, which knows neither its store nor its routing.
async fn place_order(sendoff: Sendoff, order: &str) -> Result<()> {
    let mut unit = sendoff.begin().await?;
    record_effect(&mut unit, order).await?;
    sendoff.publish_on_commit(&mut unit, build_order_event("placed", order)?).await?;
    anyhow::ensure!(order != "declined", "the card was declined");
    Ok(sendoff.publish_committing(unit, build_order_event("paid", order)?).await?)
}

/// Returns what a durable subscriber to `paid.*` and the log got. A bus subscriber gets everything.
async fn run_shop(db: &Db, routing: Routing) -> Result<[Vec<String>; 2]> {
    let (app, durable, listener) = (db.open_app(routing).await?, Probe::default(), Probe::default());
    let worker = app.worker().subscribe(durable.subscriber("ledger").types(["paid.*"]));
    let worker = worker.listen(listener.bus_subscriber("mail")).start().await?;
    for order in ["a", "declined", "b"] {
        assert_eq!(tokio::spawn(place_order(app.clone(), order)).await?.is_err(), order == "declined");
    }
    worker.idle().await;
    worker.stop().await;
    assert_eq!(db.list_effects().await?, ["a", "b"]);
    assert_eq!(sorted(listener.labels()), ["paid.a", "paid.b", "placed.a", "placed.b"]);
    Ok([durable.labels(), read_log_labels(&app).await?])
}

on!(every store => application_works_through_the_outbox_by_default);
async fn application_works_through_the_outbox_by_default(db: &Db) -> Result<()> {
    let [durable, stored] = run_shop(db, Routing::default()).await?;
    assert_eq!(durable, ["paid.a", "paid.b"]);
    assert_eq!(stored, ["placed.a", "paid.a", "placed.b", "paid.b"]);
    Ok(())
}

on!(every store => application_works_by_subscriber);
async fn application_works_by_subscriber(db: &Db) -> Result<()> {
    assert_eq!(run_shop(db, Routing::BySubscriber).await?, [["paid.a", "paid.b"]; 2]);
    Ok(())
}

on!(every store => application_works_at_best_effort);
async fn application_works_at_best_effort(db: &Db) -> Result<()> {
    assert_eq!(run_shop(db, Routing::BestEffort).await?, [NO_LABELS; 2]);
    Ok(())
}

on!(every store => by_subscriber_sees_subscribers_here_and_in_the_store);
async fn by_subscriber_sees_subscribers_here_and_in_the_store(db: &Db) -> Result<()> {
    let (app, probe) = (db.open_app(Routing::BySubscriber).await?, Probe::default());
    publish(&app, ["here", "there", "nowhere"].map(build_event_of_type)).await?;
    assert_eq!(app.take_sent().await?, ["here", "there", "nowhere"]);

    let _not_started = app.worker().subscribe(probe.subscriber("local").types(["here"]));
    db.open_migrated().await?.worker().subscribe(probe.subscriber("remote").types(["there"])).run_until_idle().await?;
    publish(&app, ["here", "there", "nowhere"].map(build_event_of_type)).await?;
    assert_eq!(read_log_labels(&app).await?, ["here", "there"]);
    assert_eq!(app.take_sent().await?, ["nowhere"]);
    Ok(())
}

on!(memory => by_subscriber_takes_the_outbox_in_doubt);
async fn by_subscriber_takes_the_outbox_in_doubt(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::BySubscriber).await?;
    db.memory_store().set_available(false);
    assert_matches!(app.publish(build_event_of_type("unknown")).await, Published::Failed(Error::Store(_)));
    assert_eq!(app.take_sent().await?, NO_LABELS);
    Ok(())
}

on!(postgres => by_subscriber_needs_no_second_connection_of_the_pool);
async fn by_subscriber_needs_no_second_connection_of_the_pool(db: &Db) -> Result<()> {
    db.open_migrated().await?;
    let pool = PgPoolOptions::new().max_connections(1).acquire_timeout(HOUR).connect(&db.url).await?;
    let store = Arc::new(sendoff::postgres::PostgresStore::from_pool(pool).await?);
    let app = App::new(Sendoff::builder().store(store).routing(Routing::BySubscriber), MemoryBus::new()).await?;
    place_order(app.clone(), "a").await?;
    assert_eq!(app.take_sent().await?, ["placed.a", "paid.a"]);
    Ok(())
}

on!(sqlite, postgres => best_effort_needs_no_tables);
async fn best_effort_needs_no_tables(db: &Db) -> Result<()> {
    db.create_application_tables().await?;
    let app = App::new(db.builder().await?.routing(Routing::BestEffort), MemoryBus::new()).await?;
    let probe = Probe::default();
    let worker = app.worker().listen(probe.bus_subscriber("mail")).start().await?;
    app.health().await?;
    place_order(app.clone(), "a").await?;
    worker.idle().await;
    assert_eq!(probe.labels(), ["placed.a", "paid.a"]);
    assert_eq!(db.list_effects().await?, ["a"]);
    Ok(())
}

#[tokio::test]
async fn publisher_without_a_store_uses_the_bus() -> Result<()> {
    for routing in ROUTINGS {
        let app = App::new(Sendoff::builder().routing(routing), MemoryBus::new()).await?;
        app.publish_committing(app.begin().await?, build_event_of_type("placed")).await?;
        let error = app
            .publish(build_delayed_event("later", "later", OffsetDateTime::now_utc() + HOUR))
            .await
            .into_result()
            .unwrap_err();
        assert!(error.to_string().contains("needs a store"), "{error}");
        assert_eq!(app.take_sent().await?, ["placed"]);
    }
    Ok(())
}

on!(every store => default_handle_uses_the_outbox_once_it_has_a_store);
async fn default_handle_uses_the_outbox_once_it_has_a_store(db: &Db) -> Result<()> {
    let without_store = App::new(Sendoff::builder(), MemoryBus::new()).await?;
    assert_matches!(without_store.publish(build_event_of_type("before")).await, Published::Sent);

    let with_store =
        App::new(Sendoff::builder().store(db.open_migrated().await?.store()?.clone()), MemoryBus::new()).await?;
    assert_matches!(with_store.publish(build_event_of_type("after")).await, Published::Stored);
    assert_eq!(with_store.take_sent().await?, NO_LABELS);
    Ok(())
}

on!(memory => routing_that_cannot_work_is_refused);
async fn routing_that_cannot_work_is_refused(db: &Db) -> Result<()> {
    for (builder, problem) in [
        (Sendoff::builder(), "give a store"),
        (Sendoff::builder().bus(Arc::new(MemoryBus::new())).trail(), "needs a store"),
        (db.builder().await?.routing(Routing::BestEffort), "needs a bus"),
    ] {
        assert!(builder.build().unwrap_err().to_string().contains(problem), "{problem}");
    }
    Ok(())
}
