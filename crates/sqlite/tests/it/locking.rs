use crate::fixture::*;
use futures_util::{future::join_all, poll};
use sendoff_core::*;
use std::{
    assert_matches,
    sync::{Arc, Mutex},
    time::Duration,
};

#[tokio::test]
async fn lock_held_past_the_timeout_gives_busy_and_blocks_no_read() {
    let db = Fixture::new().await;
    let short_timeout_store = db.open_store_with_short_timeout().await;
    create_consumer(&short_timeout_store, 0).await;
    // First another store holds the lock, then `short_timeout_store` itself.
    for (holder, id) in [(&db.store, 1), (&short_timeout_store, 2)] {
        let mut unit = holder.begin(TransactionKind::Application).await.unwrap();
        insert_order(&mut unit, id).await.unwrap();
        assert_matches!(short_timeout_store.record_heartbeat(&create_heartbeat()).await, Err(StoreError::Busy(_)));
        assert_matches!(commit_order(&short_timeout_store, 9).await, Err(StoreError::Busy(_)));
        assert_eq!(short_timeout_store.get_bounds().await.unwrap().head, id as u64 - 1);
        short_timeout_store.check_health().await.unwrap();
        db.open_store_with_short_timeout().await.migrate().await.unwrap();
        unit.commit().await.unwrap();
    }
    commit_order(&short_timeout_store, 3).await.unwrap();
    db.assert_orders_and_events(&[1, 2, 3]).await;
    assert!(
        short_timeout_store.list_consumers(None).await.unwrap()[0].workers.is_empty(),
        "a refused write was applied later"
    );
}

#[tokio::test]
async fn callers_acquire_the_lock_in_order_of_arrival() {
    let db = Fixture::new().await;
    let holder = db.begin().await;
    let mut queued: Vec<_> = (0..20).map(|id| Box::pin(commit_order(&db.store, id))).collect();
    for waiting in &mut queued {
        assert!(poll!(waiting).is_pending());
    }
    drop(holder);
    join_all(queued.into_iter().rev()).await.into_iter().for_each(Result::unwrap);
    db.assert_orders_and_events(&Vec::from_iter(0..20)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn store_that_always_has_work_queued_does_not_starve_another() {
    let db = Fixture::new().await;
    let transaction_count = Arc::new(Mutex::new(0));
    let mut writers = tokio::task::JoinSet::new();
    for _ in 0..3 {
        let (store, transaction_count) = (db.store.clone(), transaction_count.clone());
        writers.spawn(async move {
            while let Ok(_handler) = store.begin(TransactionKind::Delivery(Uuid::nil())).await {
                *transaction_count.lock().unwrap() += 1;
                tokio::time::sleep(Duration::from_millis(30)).await;
            }
        });
    }
    let other = sendoff_sqlite::SqliteStore::open(&db.path).await.unwrap();
    for _ in 0..5 {
        let previous_count = *transaction_count.lock().unwrap();
        while *transaction_count.lock().unwrap() == previous_count {
            tokio::task::yield_now().await;
        }
        other.record_heartbeat(&create_heartbeat()).await.unwrap();
    }
    assert!(writers.try_join_next().is_none(), "a queued transaction failed");
}
