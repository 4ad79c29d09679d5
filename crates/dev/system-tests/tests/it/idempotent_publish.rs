//! Idempotency keys, through each way of publishing.

use crate::support::*;
use sendoff::{Published, admin::Retention};

fn build_keyed(label: &str, idempotency_key: &str) -> Envelope {
    Envelope::builder("shop.event", label).idempotency_key(idempotency_key).build().unwrap()
}

on!(every store => every_call_stores_only_the_first_event);
async fn every_call_stores_only_the_first_event(db: &Db) -> Result<()> {
    let (sendoff, first) = (db.open_migrated().await?, build_keyed("first", "k"));
    // Adding the request id rebuilds the envelope.
    let outbox_id = sendoff::with_request_id("r-1", sendoff.outbox().add_event(first.clone())).await?;

    let published = sendoff.publish(build_keyed("publish", "k")).await;
    assert!(matches!(published, Published::Duplicate(event_id) if event_id == first.event_id()), "{published:?}");
    assert_eq!(sendoff.outbox().add_event(build_keyed("add", "k")).await?, outbox_id);
    let mut unit = sendoff.begin().await?;
    let receipt = sendoff.publish_returning(&mut unit, build_keyed("returning", "k")).await?;
    assert_eq!((receipt.event_id, receipt.is_duplicate), (first.event_id(), true));
    sendoff.publish_on_commit(&mut unit, build_keyed("on-commit", "k")).await?;
    sendoff.publish_committing(unit, build_keyed("second", "other")).await?;
    assert_eq!(read_log_labels(&sendoff).await?, ["first", "second"]);

    assert_eq!(sendoff.admin().maintain(&Retention { inbox: Duration::ZERO, ..Retention::default() }).await?.inbox, 2);
    sendoff.publish(build_keyed("third", "k")).await.into_result()?;
    assert_eq!(read_log_labels(&sendoff).await?, ["first", "second", "third"]);
    Ok(())
}

on!(memory => event_with_a_key_uses_the_outbox_whatever_the_routing);
async fn event_with_a_key_uses_the_outbox_whatever_the_routing(db: &Db) -> Result<()> {
    let bus = sendoff::memory::MemoryBus::new();
    let sendoff = db.builder().await?.bus(Arc::new(bus)).routing(sendoff::Routing::BestEffort).build()?;
    for label in ["first", "second"] {
        sendoff.publish(build_keyed(label, "k")).await.into_result()?;
    }
    assert_eq!(read_log_labels(&sendoff).await?, ["first"]);
    Ok(())
}

on!(postgres => sql_functions_share_keys_with_the_library);
async fn sql_functions_share_keys_with_the_library(db: &Db) -> Result<()> {
    let (sendoff, first) = (db.open_migrated().await?, build_keyed("first", "k"));
    publish(&sendoff, [first.clone()]).await?;
    let first_id = first.event_id().to_string();
    let one = r#"select sendoff.publish('a', '"one"', idempotency_key => 'k')::text"#;
    assert_eq!(db.query_column(one).await?, [first_id.as_str()]);
    let many = r#"select unnest(sendoff.publish_many('{a}', array['"x"', '"y"', '"z"', '"w"'],
                                                     idempotency_key => array['n', 'k', null, 'n']))::text"#;
    let ids = db.query_column(many).await?;
    assert_eq!((&ids[1], &ids[3]), (&first_id, &ids[0]));
    assert_eq!(read_log_labels(&sendoff).await?, ["first", "x", "z"]);

    let error = db.execute("select sendoff.publish('a', '1', idempotency_key => repeat('x', 501))").await.unwrap_err();
    assert!(error.to_string().contains("idempotency_key has 501 characters; the limit is 500"), "{error}");
    Ok(())
}

on!(postgres => duplicate_that_the_snapshot_hides_leaves_the_transaction_usable);
async fn duplicate_that_the_snapshot_hides_leaves_the_transaction_usable(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let pool = sendoff.store()?.as_adapter::<sendoff::postgres::PostgresStore>()?.pool();
    for level in ["repeatable read", "serializable"] {
        let mut transaction = pool.begin_with(sqlx::AssertSqlSafe(format!("begin isolation level {level}"))).await?;
        sqlx::query("select 1").execute(&mut *transaction).await?;
        let first = build_keyed("first", level);
        publish(&sendoff, [first.clone()]).await?;

        let receipt = sendoff.publish_returning(&mut transaction, build_keyed("duplicate", level)).await?;
        assert_eq!((receipt.event_id, receipt.is_duplicate), (first.event_id(), true));
        for label in ["own", "duplicate"] {
            sendoff.publish_on_commit(&mut transaction, build_keyed(label, &format!("own {level}"))).await?;
        }
        transaction.commit().await?;
    }
    assert_eq!(read_log_labels(&sendoff).await?, ["first", "own", "first", "own"]);
    Ok(())
}
