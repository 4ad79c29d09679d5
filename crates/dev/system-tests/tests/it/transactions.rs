//! Publishing in the application's transactions.

use crate::support::*;
use sqlx::Connection;

on!(sqlite, postgres => drivers_own_transaction_reaches_another_process_without_its_undone_savepoint);
async fn drivers_own_transaction_reaches_another_process_without_its_undone_savepoint(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let node = Node::start(&Script::for_store(db, Role::Handle)).await?;
    let [before, undone, after] = ["before", "undone", "after"].map(|label| build_keyed_event("k", label));
    if db.is_postgres() {
        let mut connection = db.connect_postgres().await?;
        let mut transaction = connection.begin().await?;
        sendoff.publish_on_commit(&mut transaction, before).await?;
        let mut savepoint = transaction.begin().await?;
        sendoff.publish_on_commit(&mut savepoint, undone).await?;
        savepoint.rollback().await?;
        sendoff.publish_on_commit(&mut transaction, after).await?;
        transaction.commit().await?;
    } else {
        let mut connection = db.connect_sqlite()?;
        let mut transaction = connection.transaction()?;
        sendoff.publish_on_commit_blocking(&transaction, before)?;
        let savepoint = transaction.savepoint()?;
        sendoff.publish_on_commit_blocking(&savepoint, undone)?;
        savepoint.finish()?;
        sendoff.publish_on_commit_blocking(&transaction, after)?;
        transaction.commit()?;
    }
    assert_eq!(node.wait_for_lines("handled", 2).await?, ["before", "after"]);
    Ok(())
}

on!(sqlite, postgres, pgbouncer => commit_after_a_swallowed_error_fails_and_dispatches_nothing);
async fn commit_after_a_swallowed_error_fails_and_dispatches_nothing(db: &Db) -> Result<()> {
    db.open_migrated().await?;
    // Only some errors end a transaction on SQLite.
    let fatal =
        if db.is_postgres() { "select 1 / 0" } else { "insert or rollback into effect values (1, ''), (1, '')" };
    for routing in [Routing::Outbox, Routing::BestEffort] {
        let sendoff = db.builder().await?.bus(sendoff::open_bus("memory://").await?).routing(routing).build()?;
        let probe = Probe::default();
        let worker = sendoff.worker().listen(probe.bus_subscriber("main")).start().await?;
        let mut unit = sendoff.begin().await?;
        record_effect(&mut unit, "lost").await?;
        sendoff.publish_on_commit(&mut unit, build_event("lost")).await?;
        assert!(execute_in_unit(&mut unit, fatal).await.is_err());
        assert!(unit.commit().await.is_err());

        publish(&sendoff, [build_event("next")]).await?;
        worker.idle().await;
        worker.stop().await;
        assert_eq!(probe.labels(), ["next"]);
        assert_eq!(db.list_effects().await?, [""; 0]);
    }
    Ok(())
}

on!(sqlite, postgres => handler_that_swallows_an_error_fails_alone);
async fn handler_that_swallows_an_error_fails_alone(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let events = [
        build_numbered_events("plain", 0..50),
        vec![build_typed_event("careless", "bad")],
        build_numbered_events("plain", 50..100),
    ];
    publish(&sendoff, events.concat()).await?;
    let fatal =
        if db.is_postgres() { "select 1 / 0" } else { "insert or rollback into effect values (0, ''), (0, '')" };
    let subscriber = Subscriber::transactional("main", Start::Beginning, move |unit, event| {
        Box::pin(async move {
            record_effect(unit, get_label(&event)).await?;
            if event.event_type() == "careless" {
                execute_in_unit(unit, fatal).await.ok();
            }
            Ok(())
        })
    });
    sendoff.worker().subscribe(subscriber.retry(fast_retries(1))).run_until_idle().await?;
    assert_once_in_order(&db.list_effects().await?, 100);
    assert_eq!(
        list_deliveries(&sendoff).await?.iter().map(|row| get_label(&row.entry.event)).collect::<Vec<_>>(),
        ["bad"]
    );
    Ok(())
}
