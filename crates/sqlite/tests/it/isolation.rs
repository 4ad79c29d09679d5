//! A unit of work shares its SQLite transaction with no other caller.

use crate::fixture::*;
use futures_util::poll;
use sendoff_core::*;
use sendoff_sqlite::SqliteTransaction;
use std::{assert_matches, pin::pin};
use tokio::task::JoinHandle;

/// A store that has served many short transactions, as a busy application's has.
async fn create_warm_store(schema: &str) -> Fixture {
    let db = Fixture::new().await;
    db.open_connection().execute_batch(schema).unwrap();
    for _ in 0..32 {
        db.begin().await.rollback().await.unwrap();
    }
    db
}

/// Starts the commit of `first` while a second unit is queued for the lock, and returns that unit.
async fn commit_with_unit_queued(db: &Fixture, first: Unit) -> (JoinHandle<Result<(), StoreError>>, Unit) {
    let mut second = pin!(db.begin());
    assert!(poll!(&mut second).is_pending());
    (tokio::spawn(first.commit()), second.await)
}

#[tokio::test]
async fn unit_reads_only_committed_rows() {
    let db = create_warm_store("").await;
    for id in 1..=20 {
        let mut first = db.begin().await;
        insert_order(&mut first, id).await.unwrap();
        let (first_commit, mut second) = commit_with_unit_queued(&db, first).await;
        let count_orders = |connection: &rusqlite::Connection| {
            connection.query_row("SELECT count(*) FROM orders", [], |row| row.get::<_, i64>(0))
        };
        let visible_count = second.as_adapter::<SqliteTransaction>().unwrap().call(count_orders).await.unwrap();
        assert_eq!((visible_count, db.list_order_ids().len() as i64), (id, id));
        drop(second);
        first_commit.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn idle_unit_commits_with_its_outbox_ids_beside_other_writers() {
    let db = create_warm_store("").await;
    for id in (1..=30).step_by(3) {
        let mut first = db.begin().await;
        first.stage(&[create_event(id)]).await.unwrap();
        let (first_commit, mut idle_unit) = commit_with_unit_queued(&db, first).await;
        assert_eq!(idle_unit.stage(&[create_event(id + 1)]).await.unwrap(), [id + 1]);
        let events = [create_event(id + 2)];
        let mut later_publish = pin!(publish_events(&db.store, &events));
        assert!(poll!(&mut later_publish).is_pending());
        first_commit.await.unwrap().unwrap();
        idle_unit.commit().await.unwrap();
        assert_eq!(later_publish.await.unwrap(), [id + 2]);
    }
    assert_eq!(db.list_payloads().await, Vec::from_iter(1..=30));
}

#[tokio::test]
async fn statement_that_rolls_back_its_transaction_aborts_no_other_unit() {
    let db = create_warm_store("").await;
    for id in 1..=20 {
        let mut first = db.begin().await;
        insert_order(&mut first, id).await.unwrap();
        let (first_commit, mut second) = commit_with_unit_queued(&db, first).await;
        execute_sql(&mut second, "INSERT OR ROLLBACK INTO orders VALUES (1)").await.unwrap_err();
        assert_matches!(second.commit().await, Err(StoreError::RolledBack));
        first_commit.await.unwrap().unwrap();
    }
    db.assert_orders_and_events(&Vec::from_iter(1..=20)).await;
}

#[tokio::test]
async fn deferred_violation_fails_only_its_own_unit() {
    let db = create_warm_store("CREATE TABLE items (order_id REFERENCES orders DEFERRABLE INITIALLY DEFERRED)").await;
    let mut first = db.begin().await;
    execute_sql(&mut first, "INSERT INTO items VALUES (2)").await.unwrap();
    let (first_commit, mut second) = commit_with_unit_queued(&db, first).await;
    insert_order(&mut second, 2).await.unwrap();
    second.commit().await.unwrap();
    assert_matches!(first_commit.await.unwrap(), Err(StoreError::Rejected(_)));
    db.assert_orders_and_events(&[2]).await;
}

#[tokio::test]
async fn application_sql_cannot_end_the_transaction_or_use_the_stores_savepoints() {
    let db = Fixture::new().await;
    let mut unit = db.begin().await;
    unit.savepoint().await.unwrap();
    insert_order(&mut unit, 1).await.unwrap();
    for statement in ["COMMIT", "END", "ROLLBACK", "RELEASE SENDOFF_nested", "ROLLBACK TO sendoff_nested"] {
        assert_matches!(execute_sql(&mut unit, statement).await, Err(StoreError::Rejected(_)), "{statement}");
    }
    db.assert_orders_and_events(&[]).await;
    unit.commit().await.unwrap();
    db.assert_orders_and_events(&[1]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_units_store_exactly_the_acknowledged_commits() {
    let db = Fixture::new().await;
    let writers = (0..8).map(|writer| {
        let store = db.store.clone();
        tokio::spawn(async move {
            let mut committed = Vec::new();
            for id in (0..100).map(|round| round * 8 + writer) {
                let attempt = async {
                    let mut unit = store.begin(TransactionKind::Application).await?;
                    insert_order(&mut unit, id).await?;
                    match id % 13 {
                        0 => return unit.rollback().await.map(|()| false),
                        1 => return Ok(false),
                        2 => drop(execute_sql(&mut unit, "COMMIT").await),
                        3 if id > 600 => {
                            drop(execute_sql(&mut unit, format!("INSERT OR ROLLBACK INTO orders VALUES ({id})")).await)
                        }
                        _ => {}
                    }
                    unit.commit().await.map(|()| true)
                };
                committed.extend(attempt.await.unwrap_or(false).then_some(id));
            }
            committed
        })
    });
    let mut committed: Vec<_> = futures_util::future::try_join_all(writers).await.unwrap().concat();
    let mut events = db.list_payloads().await;
    committed.sort();
    events.sort();
    assert!(committed.len() > 500);
    assert_eq!((&db.list_order_ids(), &events), (&committed, &committed));
    assert_eq!(db.store.get_bounds().await.unwrap().head, committed.len() as u64, "positions have gaps");
}
