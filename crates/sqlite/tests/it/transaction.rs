use crate::fixture::*;
use futures_util::{FutureExt, poll};
use sendoff_core::*;
use sendoff_sqlite::SqliteTransaction;
use std::{assert_matches, error::Error, panic::AssertUnwindSafe};

#[tokio::test]
async fn failed_statement_gives_the_drivers_error_and_leaves_the_transaction_usable() {
    let db = Fixture::new().await;
    let mut unit = db.begin().await;
    insert_order(&mut unit, 1).await.unwrap();
    let error = insert_order(&mut unit, 1).await.unwrap_err();
    assert_matches!(error, StoreError::Rejected(_));
    assert!(error.source().unwrap().is::<rusqlite::Error>());
    unit.commit().await.unwrap();
    db.assert_orders_and_events(&[1]).await;
}

#[tokio::test]
async fn nothing_is_written_after_sqlite_rolled_back() {
    let db = Fixture::new().await;
    let mut unit = db.begin().await;
    insert_order(&mut unit, 1).await.unwrap();
    let call_ignoring_errors = unit.as_adapter::<SqliteTransaction>().unwrap().call(|connection| {
        let _ = connection.execute("INSERT OR ROLLBACK INTO orders VALUES (1)", []);
        let _ = connection.execute("INSERT INTO orders VALUES (2)", []);
        connection.execute_batch("SAVEPOINT again; INSERT INTO orders VALUES (3)")
    });
    call_ignoring_errors.await.unwrap();
    assert_matches!(insert_order(&mut unit, 4).await, Err(StoreError::RolledBack));
    assert_matches!(unit.stage(&[create_event(4)]).await, Err(StoreError::RolledBack));
    assert_matches!(unit.commit().await, Err(StoreError::RolledBack));
    db.assert_orders_and_events(&[]).await;
}

#[tokio::test]
async fn panic_reaches_the_caller_and_a_savepoint_recovers_from_it() {
    let db = Fixture::new().await;
    let mut unit = db.begin().await;
    insert_order(&mut unit, 1).await.unwrap();
    unit.savepoint().await.unwrap();
    insert_order(&mut unit, 2).await.unwrap();
    let call = unit.as_adapter::<SqliteTransaction>().unwrap().call::<()>(|_| panic!("a bug"));
    assert_eq!(AssertUnwindSafe(call).catch_unwind().await.unwrap_err().downcast_ref(), Some(&"a bug"));
    unit.rollback_savepoint().await.unwrap();
    let mut notifications = db.store.subscribe_notifications();
    unit.commit().await.unwrap();
    db.assert_orders_and_events(&[1]).await;
    assert_eq!(notifications.try_recv(), Ok(Notification::Head(1)));
}

#[tokio::test]
async fn full_disk_is_unavailable_until_space_is_freed() {
    let db = Fixture::new().await;
    let set_max_page_count = async |pages: u32| {
        let mut unit = db.begin().await;
        let pragma = move |connection: &rusqlite::Connection| connection.pragma_update(None, "max_page_count", pages);
        unit.as_adapter::<SqliteTransaction>().unwrap().call(pragma).await.unwrap();
    };
    let batch = [create_event(1), Envelope::new("large", &"x".repeat(100_000)).unwrap()];
    set_max_page_count(1).await;
    assert_matches!(publish_events(&db.store, &batch).await, Err(StoreError::Unavailable(_)));
    set_max_page_count(100_000).await;
    assert_eq!(publish_events(&db.store, &batch).await.unwrap(), [1, 2]);
    db.store.check_health().await.unwrap();
}

#[tokio::test]
async fn read_only_store_fails_the_health_check() {
    let db = Fixture::new().await;
    execute_sql(&mut db.begin().await, "PRAGMA query_only = ON").await.unwrap();
    assert_matches!(commit_order(&db.store, 1).await, Err(StoreError::Unavailable(_)));
    assert_matches!(db.store.check_health().await, Err(StoreError::Unavailable(_)));
}

#[tokio::test]
async fn cancelling_at_any_point_leaves_all_or_nothing_and_no_lock() {
    let db = Fixture::new().await;
    for id in 0..300 {
        let mut work = Box::pin(async {
            commit_order(&db.store, id).await.unwrap();
            db.store.record_heartbeat(&create_heartbeat()).await.unwrap();
            db.store.get_bounds().await.unwrap();
        });
        for _ in 0..id % 30 {
            if poll!(&mut work).is_ready() {
                break;
            }
            // A round trip to another thread, which gives the work time to progress.
            tokio::task::spawn_blocking(|| ()).await.unwrap();
        }
    }
    commit_order(&db.store, 300).await.unwrap();
    assert_eq!(db.list_order_ids(), db.list_payloads().await);
    db.open_connection().execute_batch("BEGIN IMMEDIATE; COMMIT").unwrap();
}

#[tokio::test]
async fn close_checkpoints_the_wal_and_rejects_later_calls() {
    let db = Fixture::new().await;
    commit_order(&db.store, 1).await.unwrap();
    db.store.close().await;
    db.store.close().await;
    assert!(!db.path.with_extension("db-wal").exists());
    assert_matches!(db.store.get_bounds().await, Err(StoreError::Unavailable(_)));
    assert_matches!(commit_order(&db.store, 2).await, Err(StoreError::Unavailable(_)));
    assert_eq!(db.list_order_ids(), [1]);
}
