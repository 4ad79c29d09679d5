//! Writes that return no result before their commit share one.

use crate::fixture::*;
use futures_util::{future::join_all, poll};
use sendoff_core::*;
use std::assert_matches;

/// Queues one `append_events` call for each batch behind a unit of work, so that all are queued when the first runs.
async fn append_concurrently(db: &Fixture, batches: &[Vec<Envelope>]) -> Vec<Result<Vec<OutboxId>, StoreError>> {
    let lock_holder = db.begin().await;
    let mut calls: Vec<_> = batches.iter().map(|batch| Box::pin(db.store.append_events(batch))).collect();
    for call in &mut calls {
        assert!(poll!(call).is_pending());
    }
    drop(lock_holder);
    join_all(calls).await
}

async fn create_store_with_trigger(action: &str) -> Fixture {
    let db = Fixture::new().await;
    let schema = format!(
        "CREATE TABLE items (order_id REFERENCES orders DEFERRABLE INITIALLY DEFERRED);
         CREATE TRIGGER fail BEFORE INSERT ON sendoff_outbox WHEN new.payload = '13' BEGIN {action}; END"
    );
    db.open_connection().execute_batch(&schema).unwrap();
    db
}

#[tokio::test]
async fn queued_writes_share_commits_and_notify_of_the_head() {
    let db = Fixture::new().await;
    let mut notifications = db.store.subscribe_notifications();
    let batches: Vec<_> = (1..=50).map(|id| vec![create_event(id)]).collect();
    let ids: Vec<_> = append_concurrently(&db, &batches).await.into_iter().flat_map(Result::unwrap).collect();
    assert_eq!((&ids, &db.list_payloads().await), (&Vec::from_iter(1..=50), &ids));
    let notifications: Vec<_> = std::iter::from_fn(|| notifications.try_recv().ok()).collect();
    assert!(notifications.len() < 50, "each write had a commit of its own");
    assert_eq!(notifications.last(), Some(&Notification::Head(50)));
}

#[tokio::test]
async fn failed_write_rolls_back_only_itself() {
    let db = create_store_with_trigger("SELECT raise(ABORT, 'refused')").await;
    let results = append_concurrently(
        &db,
        &[vec![create_event(1)], vec![create_event(12), create_event(13)], vec![create_event(2)]],
    )
    .await;
    assert_matches!(&results[..], [Ok(first), Err(StoreError::Rejected(_)), Ok(last)] if *first == [1] && *last == [2]);
    assert_eq!(db.list_payloads().await, [1, 2]);
}

#[tokio::test]
async fn no_write_of_a_failed_commit_is_acknowledged() {
    for action in ["SELECT raise(ROLLBACK, 'refused')", "INSERT INTO items VALUES (99)"] {
        let db = create_store_with_trigger(action).await;
        let batches: Vec<_> = (11..=15).map(|id| vec![create_event(id)]).collect();
        let results = append_concurrently(&db, &batches).await;
        assert_matches!(results[2], Err(StoreError::Rejected(_)), "{action}");
        let acknowledged: Vec<_> =
            (11..).zip(&results).filter(|(_, result)| result.is_ok()).map(|(id, _)| id).collect();
        assert_eq!(db.list_payloads().await, acknowledged, "{action}");
    }
}

#[tokio::test]
async fn write_is_acknowledged_while_the_unit_behind_it_stays_open() {
    let db = Fixture::new().await;
    let (lock_holder, events) = (db.begin().await, [create_event(1)]);
    let (mut append, mut begin) = (Box::pin(db.store.append_events(&events)), Box::pin(db.begin()));
    assert!(poll!(&mut append).is_pending() && poll!(&mut begin).is_pending());
    drop(lock_holder);
    let _open_unit = begin.await;
    assert_eq!(db.list_payloads().await, [1]);
    assert_eq!(append.await.unwrap(), [1]);
}
