//! A checkpoint commit takes one statement, or two if it updates or deletes rows.

use crate::support::*;
use futures_util::FutureExt;
use sendoff_core::{
    CheckpointCommit, CommitOutcome, DeliveryWrite, EventLog, FailureState, Store, StoreError, TransactionKind,
};
use sendoff_postgres::PostgresTransaction;
use std::{assert_matches, time::Duration};

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn commit_without_updates_or_deletions_sends_no_transaction_control() {
    let (store, database) = create_store().await;
    database.psql("select sendoff.publish('a', '1')");
    let upsert = DeliveryWrite::Upsert(read_log(&store).await.remove(0), create_status(FailureState::Dead));
    let commit = acquire_lane(&store, 1).await;
    for writes in [vec![], vec![upsert]] {
        assert_commits(&store, &CheckpointCommit { writes, ..commit.clone() }).await;
        assert_eq!(count_sessions(&database, "query like 'with fence%' and state = 'idle'"), 1);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn commit_updates_and_deletes_the_rows_of_a_commit_that_it_waited_for() {
    let (store, database) = create_store().await;
    database.psql("select sendoff.publish('a', n) from generate_series(1, 2) n");
    let entries = read_log(&store).await;
    let mut first = acquire_lane(&store, 2).await;
    let mut second = first.clone();
    for entry in &entries {
        first.writes.push(DeliveryWrite::Upsert(entry.clone(), create_status(FailureState::Held)));
    }
    second.writes.push(DeliveryWrite::Delete(entries[0].id));
    second.writes.push(DeliveryWrite::Update(entries[1].id, create_status(FailureState::Dead)));

    let mut transaction = store.begin(TransactionKind::Delivery(first.worker)).await.unwrap();
    assert_matches!(transaction.commit_checkpoint(&first).await, Ok(CommitOutcome::Committed { .. }));
    let commit_first = async {
        wait_until("the second commit waits", async || count_sessions(&database, "wait_event_type = 'Lock'") == 1)
            .await;
        transaction.commit().await.unwrap();
    };
    tokio::join!(assert_commits(&store, &second), commit_first);
    assert_eq!(list_states(&store).await, [FailureState::Dead]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn transaction_cannot_commit_after_a_cancelled_commit_of_two_statements() {
    let (store, _database) = create_store().await;
    let commit = CheckpointCommit { writes: vec![DeliveryWrite::Delete(1)], ..acquire_lane(&store, 1).await };
    let mut transaction = store.begin(TransactionKind::Delivery(commit.worker)).await.unwrap();
    assert!(transaction.commit_checkpoint(&commit).now_or_never().is_none());
    assert_matches!(transaction.commit().await, Err(StoreError::RolledBack));
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn commit_of_two_statements_resets_its_planner_setting() {
    let (store, _database) = create_store().await;
    let commit = CheckpointCommit { writes: vec![DeliveryWrite::Delete(1)], ..acquire_lane(&store, 1).await };
    let mut transaction = store.begin(TransactionKind::Delivery(commit.worker)).await.unwrap();
    assert_matches!(transaction.commit_checkpoint(&commit).await, Ok(CommitOutcome::Committed { .. }));
    let connection = transaction.as_adapter::<PostgresTransaction>().unwrap().connection();
    let setting: String = sqlx::query_scalar("show enable_seqscan").fetch_one(connection).await.unwrap();
    assert_eq!(setting, "on");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn prune_neither_waits_for_a_locked_held_row_nor_deletes_its_event() {
    let (store, database) = create_store().await;
    database.psql("select sendoff.publish('a', '1')");
    let entry = read_log(&store).await.remove(0);
    let mut commit = acquire_lane(&store, 1).await;
    commit.writes = vec![DeliveryWrite::Upsert(entry, create_status(FailureState::Held))];
    assert_commits(&store, &commit).await;

    let mut transaction = store.begin(TransactionKind::Delivery(commit.worker)).await.unwrap();
    assert_matches!(transaction.commit_checkpoint(&commit).await, Ok(CommitOutcome::Committed { .. }));
    assert_eq!(store.delete_entries(1, Duration::ZERO, 10).await.unwrap(), 0);
    transaction.commit().await.unwrap();
    assert_eq!(store.delete_entries(1, Duration::ZERO, 10).await.unwrap(), 1);
    assert_eq!(database.psql("select payload from sendoff.failure"), "1");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn commit_of_many_held_rows_can_be_repeated() {
    let (store, database) = create_store().await;
    database.psql("select sendoff.publish('a', n) from generate_series(1, 300) n");
    let mut commit = acquire_lane(&store, 300).await;
    for entry in read_log(&store).await {
        commit.writes.push(DeliveryWrite::Upsert(entry, create_status(FailureState::Held)));
    }
    for _ in 0..2 {
        assert_commits(&store, &commit).await;
        assert_eq!(database.psql("select count(*) from sendoff.failure"), "300");
    }
}
