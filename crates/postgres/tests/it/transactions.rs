use crate::support::*;
use futures_util::FutureExt;
use sendoff_core::{
    CommitOutcome, ConsumerStore, ConsumerUpdate, Envelope, Joined, LeaseStore, Store, StoreError, SubscriberId,
    Transaction, TransactionKind, Uuid,
};
use sqlx::{Connection, Executor, PgConnection};
use std::{assert_matches, time::Duration};

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn commit_fails_after_an_ignored_statement_error() {
    let (store, _database) = create_store().await;
    let (mut transaction, _) = begin_with_event(&store, "lost").await;
    get_connection(&mut transaction).execute("select 1 / 0").await.unwrap_err();
    assert_matches!(transaction.commit().await, Err(StoreError::RolledBack));

    let (mut transaction, _) = begin_with_event(&store, "kept").await;
    transaction.savepoint().await.unwrap();
    get_connection(&mut transaction).execute("select 1 / 0").await.unwrap_err();
    transaction.rollback_savepoint().await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(read_event_types(&store).await, ["kept"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn applications_writes_commit_with_the_event_and_leave_no_transaction_open() {
    let (store, database) = create_store().await;
    database.psql("create table orders (id integer unique deferrable initially deferred)");
    for (event_type, succeeds) in [("first", true), ("duplicate", false)] {
        let (mut transaction, _) = begin_with_event(&store, event_type).await;
        get_connection(&mut transaction).execute("insert into orders values (1)").await.unwrap();
        let committed = transaction.commit().await;
        assert!(if succeeds { committed.is_ok() } else { matches!(committed, Err(StoreError::Rejected(_))) });
    }
    assert_eq!(read_event_types(&store).await, ["first"]);
    assert_eq!(database.psql("select count(*) from orders"), "1");
    wait_until("no transaction is open", async || count_sessions(&database, "state <> 'idle'") == 0).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn large_batch_is_staged_in_order_and_cannot_commit_in_part() {
    let (store, _database) = create_store().await;
    let events: Vec<_> = (0..20).map(|_| Envelope::new("large", &"x".repeat(500_000)).unwrap()).collect();
    let mut transaction = store.begin(TransactionKind::Application).await.unwrap();
    assert!(transaction.stage(&events).now_or_never().is_none());
    assert_matches!(transaction.commit().await, Err(StoreError::RolledBack));

    let mut transaction = store.begin(TransactionKind::Application).await.unwrap();
    let ids = transaction.stage(&events).await.unwrap();
    transaction.commit().await.unwrap();
    assert!(read_log(&store).await.into_iter().map(|entry| (entry.id, entry.event)).eq(ids.into_iter().zip(events)));
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn joined_transaction_keeps_its_own_savepoints_and_commit() {
    let (store, database) = create_store().await;
    let mut own = PgConnection::connect(&database.url()).await.unwrap();

    let mut transaction = own.begin().await.unwrap();
    transaction.stage(&store, &[create_event("undone")]).await.unwrap();
    transaction.rollback().await.unwrap();

    let (consumer, event_id) = (SubscriberId::new("billing").unwrap(), Uuid::new_v4());
    let mut transaction = own.begin().await.unwrap();
    let mut savepoint = transaction.begin().await.unwrap();
    savepoint.stage(&store, &[create_event("undone")]).await.unwrap();
    savepoint.rollback().await.unwrap();
    let mut savepoint = transaction.begin().await.unwrap();
    savepoint.stage(&store, &[create_event("a"), create_event("b")]).await.unwrap();
    savepoint.commit().await.unwrap();
    assert!(transaction.record_in_inbox(&store, &consumer, event_id).await.unwrap());
    assert!(read_event_types(&store).await.is_empty());
    PgConnection::stage(&mut transaction, &store, &[create_event("c")]).await.unwrap();
    transaction.commit().await.unwrap();

    assert_eq!(read_event_types(&store).await, ["a", "b", "c"]);
    assert_eq!(store.find_inbox_records(&consumer, &[event_id]).await.unwrap(), [event_id]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn takeover_terminates_only_the_expired_workers_transactions() {
    let (store, database) = create_store().await;
    database.psql("create table account as select 1 as balance");
    let frozen = acquire_lane(&store, 0).await;
    let mut transaction = store.begin(TransactionKind::Delivery(frozen.worker)).await.unwrap();
    get_connection(&mut transaction).execute("update account set balance = 100").await.unwrap();
    let other_transaction = store.begin(TransactionKind::Delivery(Uuid::new_v4())).await.unwrap();

    store.record_heartbeat(&create_heartbeat(&frozen, Duration::ZERO)).await.unwrap();
    acquire_lane(&store, 0).await;
    let update = "set lock_timeout = '30s'; update account set balance = balance + 1 returning balance";
    assert_eq!(database.psql(update), "2");
    assert_matches!(transaction.commit().await, Err(StoreError::Unavailable(_)));
    other_transaction.commit().await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn worker_that_freezes_on_the_fence_loses_its_transaction() {
    let (store, database) = create_store().await;
    let commit = acquire_lane(&store, 5).await;
    let mut transaction = store.begin(TransactionKind::Delivery(commit.worker)).await.unwrap();
    assert_matches!(transaction.commit_checkpoint(&commit).await, Ok(CommitOutcome::Committed { .. }));
    wait_until("the server ends it", async || count_sessions(&database, "state <> 'idle'") == 0).await;
    assert_matches!(transaction.commit().await, Err(StoreError::Unavailable(_)));
    assert_eq!(store.list_consumers(None).await.unwrap()[0].position(), 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn concurrent_transactions_are_isolated_and_return_their_connections_to_the_pool() {
    let (store, database) = create_store().await;
    database.psql("create table orders (id integer)");
    let write = async |first: i32| {
        for id in first..first + 100 {
            let (mut transaction, _) = begin_with_event(&store, "order").await;
            let insert = sqlx::query("insert into orders values ($1)").bind(id);
            get_connection(&mut transaction).execute(insert).await.unwrap();
            // The driver must take this for a savepoint, or it would commit the order.
            get_connection(&mut transaction).begin().await.unwrap().commit().await.unwrap();
            match id % 10 {
                0 => drop(transaction),
                1 => transaction.rollback().await.unwrap(),
                2 => {
                    get_connection(&mut transaction).execute("select 1 / 0").await.unwrap_err();
                    assert_matches!(transaction.commit().await, Err(StoreError::RolledBack));
                }
                3 => {
                    get_connection(&mut transaction).execute("rollback").await.unwrap();
                    assert_matches!(transaction.commit().await, Err(StoreError::RolledBack));
                }
                _ => transaction.commit().await.unwrap(),
            }
        }
    };
    futures_util::future::join_all([0, 100, 200, 300].map(write)).await;
    assert_eq!(database.psql("select count(*), min(id % 10) from orders"), "240|4");
    assert_eq!(read_event_types(&store).await.len(), 240);
    let pool = store.pool();
    wait_until("the pool has every connection", async || pool.num_idle() == pool.size() as usize).await;
    wait_until("no transaction is open", async || count_sessions(&database, "state <> 'idle'") == 0).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn pending_progress_that_was_not_merged_survives_a_takeover_or_a_release_but_not_a_reset() {
    let (_, database) = create_store().await;
    database.psql(&format!("alter database {} set default_transaction_isolation = serializable", database.name()));
    database.psql("create function fail() returns trigger language plpgsql as $$ begin raise 'injected'; end $$");
    let store = open_migrated(&database.url()).await;
    for (position, next_step, expected_position) in [(3, "takeover", 3), (5, "release", 5), (7, "reset", 0)] {
        let mut commit = acquire_lane(&store, position).await;
        database.psql("create trigger fail before update on sendoff.lane execute function fail()");
        let mut transaction = store.begin(TransactionKind::Delivery(commit.worker)).await.unwrap();
        assert_matches!(transaction.commit_checkpoint(&commit).await, Ok(CommitOutcome::Committed { .. }));
        let versions = transaction.get_deferred_versions().unwrap();
        transaction.commit().await.unwrap();
        assert_eq!(versions.get(), None);
        database.psql("drop trigger fail on sendoff.lane");

        store.record_heartbeat(&create_heartbeat(&commit, Duration::ZERO)).await.unwrap();
        if next_step == "release" {
            (commit.lanes[0].finished, commit.lanes[0].releases_lane) = (Default::default(), true);
            assert_matches!(store.commit_checkpoint(&commit).await, Ok(CommitOutcome::Committed { .. }));
        } else if next_step == "reset" {
            let reset = ConsumerUpdate::Reset { position: 0, deleted_states: Vec::new() };
            assert!(store.update_consumer(&commit.subscriber, &reset).await.unwrap());
        }
        let successor = acquire_lane(&store, 0).await;
        store.record_heartbeat(&create_heartbeat(&successor, Duration::ZERO)).await.unwrap();
        assert_eq!(store.list_consumers(None).await.unwrap()[0].position(), expected_position, "after a {next_step}");
        assert_eq!(database.psql("select count(*) from sendoff.pending_progress"), "0");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn deferred_constraint_waits_for_its_row_before_the_lane_is_locked() {
    let (store, database) = create_store().await;
    database.psql(
        "create table parent (id integer primary key); insert into parent values (1);
         create table child (id integer references parent deferrable initially deferred)",
    );
    let commit = acquire_lane(&store, 0).await;
    let mut first = store.begin(TransactionKind::Delivery(commit.worker)).await.unwrap();
    get_connection(&mut first).execute("select from parent for update").await.unwrap();
    let mut second = store.begin(TransactionKind::Delivery(commit.worker)).await.unwrap();
    get_connection(&mut second).execute("insert into child values (1)").await.unwrap();

    let finish = async |mut transaction: Box<dyn Transaction>| {
        assert_matches!(transaction.commit_checkpoint(&commit).await, Ok(CommitOutcome::Committed { .. }));
        transaction.commit().await.unwrap();
    };
    tokio::join!(finish(second), async {
        wait_until("the second waits", async || count_sessions(&database, "wait_event_type = 'Lock'") == 1).await;
        finish(first).await;
    });
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn handler_does_not_wait_for_a_reset_whose_transaction_needs_its_row_locks() {
    let (store, database) = create_store().await;
    database.psql("create table projection as select 1 as total");
    let commit = acquire_lane(&store, 0).await;
    let mut handler = store.begin(TransactionKind::Delivery(commit.worker)).await.unwrap();
    get_connection(&mut handler).execute("update projection set total = 2").await.unwrap();
    let mut rebuild = store.begin(TransactionKind::Application).await.unwrap();
    let reset = ConsumerUpdate::Reset { position: 0, deleted_states: Vec::new() };
    assert!(rebuild.update_consumer(&commit.subscriber, &reset).await.unwrap());

    assert_matches!(handler.commit_checkpoint(&commit).await, Ok(CommitOutcome::Paused));
    handler.rollback().await.unwrap();
    get_connection(&mut rebuild).execute("truncate projection").await.unwrap();
    rebuild.commit().await.unwrap();
}
