//! The conformance suite on the memory store, and what the store offers tests beyond the ports.

use futures_util::FutureExt;
use sendoff_core::{
    Envelope, EventLog, Expirable, Notification, Store, StoreError, SubscriberId, Transaction, TransactionKind, Uuid,
};
use sendoff_memory::{MemoryStore, MemoryTransaction};
use std::{assert_matches, time::Duration};

type TestResult = Result<(), sendoff_core::BoxError>;

async fn create_store() -> (MemoryStore, ()) {
    (MemoryStore::new(), ())
}

sendoff_testkit::store_conformance!(create_store);

async fn begin_with(store: &MemoryStore, work: impl FnOnce(&mut MemoryTransaction)) -> Box<dyn Transaction> {
    let mut transaction = store.begin(TransactionKind::Application).await.unwrap();
    work(transaction.as_adapter().unwrap());
    transaction
}

fn create_order_events() -> [Envelope; 1] {
    [Envelope::new("order.placed", &1).unwrap()]
}

#[tokio::test]
async fn table_follows_commits_and_savepoints() -> TestResult {
    let store = MemoryStore::new();
    drop(begin_with(&store, |table| table.append("log", "dropped")).await);
    let mut transaction = begin_with(&store, |table| table.put("order", "placed")).await;
    transaction.savepoint().await?;
    let table = transaction.as_adapter::<MemoryTransaction>()?;
    table.delete("order");
    table.append("log", "undone");
    assert_eq!(table.get("order"), None);
    transaction.rollback_savepoint().await?;
    let table = transaction.as_adapter::<MemoryTransaction>()?;
    table.append("log", "kept");
    assert_eq!((table.get("order").as_deref(), store.get("order")), (Some("placed"), None));
    transaction.commit().await?;
    assert_eq!((store.get("order"), store.list("log")), (Some("placed".into()), vec!["kept".into()]));

    begin_with(&store, |table| ["order", "log"].into_iter().for_each(|key| table.delete(key))).await.commit().await?;
    assert_eq!((store.get("order"), store.list("log").len(), store.commits()), (None, 0, 2));
    Ok(())
}

#[tokio::test]
async fn overlapping_updates_fail_instead_of_losing_one() -> TestResult {
    let store = MemoryStore::new();
    let increment = |table: &mut MemoryTransaction| {
        let marks = table.get("marks").unwrap_or_default();
        table.put("marks", marks + "|");
    };
    let (first, mut second) = (begin_with(&store, increment).await, begin_with(&store, increment).await);
    second.stage(&create_order_events()).await?;
    first.commit().await?;
    assert_matches!(second.commit().await, Err(StoreError::Busy(_)));
    begin_with(&store, increment).await.commit().await?;
    assert_eq!((store.get("marks").as_deref(), store.events()), (Some("||"), vec![]));
    Ok(())
}

#[tokio::test]
async fn overlapping_appends_are_stored_in_commit_order() -> TestResult {
    let store = MemoryStore::new();
    let slow = begin_with(&store, |table| table.append("log", "slow")).await;
    begin_with(&store, |table| table.append("log", "quick")).await.commit().await?;
    slow.commit().await?;
    assert_eq!(store.list("log"), ["quick", "slow"]);
    Ok(())
}

#[tokio::test]
async fn outage_fails_calls_until_it_ends() -> TestResult {
    let store = MemoryStore::new();
    let mut open = begin_with(&store, |table| table.put("order", "placed")).await;
    store.set_available(false);
    let begin_result = store.begin(TransactionKind::Application).await;
    for error in [
        begin_result.err(),
        store.get_bounds().await.err(),
        open.stage(&create_order_events()).await.err(),
        open.commit().await.err(),
    ] {
        assert_matches!(error, Some(StoreError::Unavailable(_)));
    }
    store.set_available(true);
    assert_eq!((store.get_bounds().await?.head, store.get("order"), store.commits()), (0, None, 0));
    Ok(())
}

#[tokio::test]
async fn injected_failures_are_counted_down_and_write_nothing() -> TestResult {
    let (store, events) = (MemoryStore::new(), create_order_events());
    store.fail_next_commits(2);
    for succeeds in [false, false, true] {
        store.fail_next_stagings(1);
        let mut transaction = store.begin(TransactionKind::Application).await?;
        assert!(transaction.stage(&create_order_events()).await.is_err());
        transaction.stage(&events).await?;
        assert_eq!(transaction.commit().await.is_ok(), succeeds);
    }
    assert_eq!((store.events(), store.commits()), (events.to_vec(), 1));
    Ok(())
}

#[tokio::test]
async fn advancing_the_clock_ages_records_and_notifies_workers() -> TestResult {
    let (store, day) = (MemoryStore::new(), Duration::from_secs(86_400));
    let mut transaction = store.begin(TransactionKind::Application).await?;
    transaction.record_in_inbox(&SubscriberId::new("billing")?, Uuid::new_v4()).await?;
    transaction.commit().await?;
    assert_eq!(store.delete_expired(Expirable::Inbox, day, 10).await?, 0);

    let mut notifications = store.subscribe_notifications();
    store.advance_clock(day);
    assert_eq!(notifications.try_recv()?, Notification::Control);
    assert_eq!(store.delete_expired(Expirable::Inbox, day, 10).await?, 1);
    store.advance_clock(Duration::MAX);
    assert_eq!(store.get_time().await?.year(), 9999);
    Ok(())
}

#[test]
fn clones_share_the_loop_state() {
    let store = MemoryStore::new();
    assert!(std::ptr::eq(store.get_loop_state(), store.clone().get_loop_state()));
}

#[test]
fn commit_needs_no_runtime_and_yields_at_most_once() -> TestResult {
    let (store, events) = (MemoryStore::new(), create_order_events());
    let mut append = store.append_events(&events);
    let result = append.as_mut().now_or_never().or_else(|| append.now_or_never());
    assert_eq!(result.expect("the second poll completes")?, [1]);
    Ok(())
}
