//! Every way to publish in a transaction works on a store that is wrapped in a `StoreDecorator`.

use crate::support::*;
use sqlx::Connection;

/// A handle whose store has two decorators.
async fn open_decorated(db: &Db) -> Result<Sendoff> {
    let inner = intercept_store(&db.open_migrated().await?, |_| Ok(()))?;
    intercept_store(&inner, |_| Ok(()))
}

on!(postgres => sqlx_transaction_publishes_on_a_decorated_store);
async fn sqlx_transaction_publishes_on_a_decorated_store(db: &Db) -> Result<()> {
    let (sendoff, mut connection, received) =
        (open_decorated(db).await?, db.connect_postgres().await?, build_event("in"));
    for (label, commits) in [("rolled-back", false), ("committed", true)] {
        let mut transaction = connection.begin().await?;
        assert!(sendoff.record_in_inbox(&mut transaction, "billing", &received).await?);
        sendoff.publish_on_commit(&mut transaction, build_event(label)).await?;
        sendoff.outbox().add_event_in(&mut transaction, build_event(label)).await?;
        if commits { transaction.commit().await? } else { transaction.rollback().await? }
    }
    assert_eq!(read_log_labels(&sendoff).await?, ["committed"; 2]);
    Ok(())
}

on!(sqlite => rusqlite_transaction_publishes_on_a_decorated_store);
async fn rusqlite_transaction_publishes_on_a_decorated_store(db: &Db) -> Result<()> {
    let (sendoff, mut connection, received) = (open_decorated(db).await?, db.connect_sqlite()?, build_event("in"));
    for (label, commits) in [("rolled-back", false), ("committed", true)] {
        let transaction = connection.transaction()?;
        assert!(sendoff.record_in_inbox_blocking(&transaction, "billing", &received)?);
        sendoff.publish_on_commit_blocking(&transaction, build_event(label))?;
        sendoff.outbox().add_events_blocking(&transaction, [build_event(label)])?;
        if commits { transaction.commit()? } else { transaction.rollback()? }
    }
    assert_eq!(read_log_labels(&sendoff).await?, ["committed"; 2]);
    Ok(())
}

on!(every store => unit_of_work_lends_its_connection_on_a_decorated_store);
async fn unit_of_work_lends_its_connection_on_a_decorated_store(db: &Db) -> Result<()> {
    let sendoff = open_decorated(db).await?;
    for (label, commits) in [("rolled-back", false), ("committed", true)] {
        let mut unit = sendoff.begin().await?;
        record_effect(&mut unit, label).await?;
        sendoff.publish_on_commit(&mut unit, build_event(label)).await?;
        if commits { unit.commit().await? } else { unit.rollback().await? }
    }
    assert_eq!([read_log_labels(&sendoff).await?, db.list_effects().await?], [["committed"]; 2]);
    Ok(())
}

on!(every store => transactional_handler_writes_and_publishes_on_a_decorated_store);
async fn transactional_handler_writes_and_publishes_on_a_decorated_store(db: &Db) -> Result<()> {
    let sendoff = open_decorated(db).await?;
    let handle = sendoff.clone();
    let main = Subscriber::transactional("main", Start::Beginning, move |unit, event| {
        let sendoff = handle.clone();
        Box::pin(async move {
            record_effect(unit, get_label(&event)).await?;
            sendoff.publish_on_commit(unit, build_typed_event("echo", &get_label(&event))).await?;
            fail_by_label(event).await
        })
    });
    publish(&sendoff, ["dead", "a"].map(build_event)).await?;
    sendoff.worker().subscribe(main.types(["plain"])).run_until_idle().await?;
    assert_eq!(db.list_effects().await?, ["a"]);
    assert_eq!(read_log_labels(&sendoff).await?, ["dead", "a", "a"]);
    Ok(())
}
