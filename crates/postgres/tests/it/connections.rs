use crate::support::*;
use futures_util::future::join_all;
use sendoff_core::{
    ConsumerStore, DeliveryStore, EventLog, FailureFilter, LeaseStore, Notification, Store, StoreError, TransactionKind,
};
use sendoff_postgres::PostgresStore;
use sendoff_test_support::{PgBouncer, Postgres, Proxy, ScratchDatabase};
use sqlx::{Connection, Executor, PgConnection};
use std::{assert_matches, time::Duration};
use tokio::time::timeout;

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn other_store_is_notified_of_a_new_worker_and_of_the_last_commit_before_close() {
    let (reader, database) = create_store().await;
    let mut notifications = reader.subscribe_notifications();
    wait_until_listening(&database).await;
    let writer = PostgresStore::connect(&database.url()).await.unwrap();
    acquire_lane(&writer, 0).await;
    wait_for_notification(&mut notifications, Notification::Control).await;
    let mut transaction = writer.begin(TransactionKind::Application).await.unwrap();
    let _lock_holder = take_notification_lock(get_connection(&mut transaction), &database).await;
    transaction.stage(&[create_event("a")]).await.unwrap();
    transaction.commit().await.unwrap();
    writer.close().await;
    wait_for_notification(&mut notifications, Notification::Head(1)).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn listener_reconnects_when_its_packets_are_dropped() {
    let (writer, database) = create_store().await;
    let proxy = Proxy::start(&database.url());
    let reader = PostgresStore::connect(&add_parameter(&proxy.url(), "sslmode", "disable")).await.unwrap();
    let mut notifications = reader.subscribe_notifications();
    wait_until("the listener's packets are dropped", async || proxy.black_hole_senders_of("LISTEN") == 1).await;
    wait_for_notification(&mut notifications, Notification::Control).await;
    publish(&writer, "a").await;
    wait_for_notification(&mut notifications, Notification::Committed).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn unresponsive_connections_are_closed_and_replaced() {
    let database = ScratchDatabase::new();
    let proxy = Proxy::start(&database.url());
    let store = open_migrated(&add_parameter(&proxy.url(), "max_connections", "1")).await;
    let open = begin_with_event(&store, "lost").await;
    join_all((0..8).map(|_| store.get_bounds())).await;

    proxy.black_hole();
    drop(open);
    let results = join_all((0..8).map(|_| timeout(Duration::from_millis(100), store.get_bounds()))).await;
    assert!(results.iter().all(Result::is_err));
    proxy.heal();

    publish(&store, "a").await;
    assert_eq!(read_event_types(&store).await, ["a"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn dropped_store_leaves_no_session() {
    let (store, database) = create_store().await;
    let _notifications = store.subscribe_notifications();
    wait_until_listening(&database).await;
    publish(&store, "a").await;
    drop(store);
    wait_until("every session has ended", async || count_sessions(&database, "true") == 0).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn outage_returns_unavailable_and_restart_keeps_the_lease() {
    let mut server = Postgres::start();
    let store = open_migrated(&server.url()).await;
    let commit = acquire_lane(&store, 0).await;
    let heartbeat = create_heartbeat(&commit, Duration::from_secs(3600));

    server.crash();
    for _ in 0..2 {
        assert_matches!(store.get_bounds().await, Err(StoreError::Unavailable(_)));
    }
    let message = sendoff_core::error_chain(&store.get_time().await.unwrap_err());
    assert!(message.contains("refused"), "{message}");
    server.restart_with(&["default_transaction_read_only=on"]);
    assert_matches!(store.check_health().await, Err(StoreError::Unavailable(_)));
    assert_matches!(store.record_heartbeat(&heartbeat).await, Err(StoreError::Unavailable(_)));
    let staged = store.begin(TransactionKind::Application).await.unwrap().stage(&[create_event("a")]).await;
    assert_matches!(staged, Err(StoreError::Unavailable(_)));

    server.restart();
    store.check_health().await.unwrap();
    store.record_heartbeat(&heartbeat).await.unwrap();
    assert_commits(&store, &commit).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn publisher_holds_one_connection_beside_its_pool() {
    let database = ScratchDatabase::new();
    let store = open_migrated(&add_parameter(&database.url(), "max_connections", "1")).await;
    let use_store = async |_| {
        publish(&store, "a").await;
        store.check_health().await.unwrap();
        store.list_consumers(None).await.unwrap();
    };
    join_all((0..16).map(use_store)).await;
    assert_eq!(count_sessions(&database, "true"), 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn other_calls_pass_a_blocked_scan_of_dead_letters() {
    let (store, _database) = create_store().await;
    let heartbeat = create_heartbeat(&acquire_lane(&store, 0).await, Duration::from_secs(60));
    let mut blocker = store.pool().begin().await.unwrap();
    blocker.execute("lock table sendoff.failure").await.unwrap();
    let filter = FailureFilter::default();
    tokio::select! {
        biased;
        counts = store.count_deliveries(&filter) => panic!("the scan ended first: {counts:?}"),
        result = async { store.get_bounds().await.and(store.record_heartbeat(&heartbeat).await) } => result.unwrap(),
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn worker_holds_four_connections_and_heartbeats_pass_blocked_reads() {
    let (store, database) = create_store().await;
    let _notifications = store.subscribe_notifications();
    wait_until_listening(&database).await;
    let commit = acquire_lane(&store, 0).await;
    let mut blocker =
        PgConnection::connect(&add_parameter(&database.url(), "application_name", "blocker")).await.unwrap();
    blocker.execute("begin; lock table sendoff.event").await.unwrap();

    let reads = join_all((0..16).map(|_| store.get_bounds()));
    let heartbeat_and_unblock = async {
        wait_until("reads are blocked", async || count_sessions(&database, "wait_event_type = 'Lock'") >= 2).await;
        store.record_heartbeat(&create_heartbeat(&commit, Duration::from_secs(60))).await.unwrap();
        store.list_consumers(None).await.unwrap();
        blocker.execute("commit").await.unwrap();
    };
    // A heartbeat that waited for a read would have let that read reach its lock timeout.
    let (results, ()) = tokio::join!(reads, heartbeat_and_unblock);
    assert!(results.iter().all(Result::is_ok), "{results:?}");
    assert_eq!(count_sessions(&database, "application_name <> 'blocker'"), 4);
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
async fn database_timeouts_do_not_abort_a_long_seal() {
    let (_, database) = create_store().await;
    database.psql(
        "create function delay() returns trigger language plpgsql as 'begin perform pg_sleep(1.2); return new; end';
         create trigger delay before insert on sendoff.seal for each row execute function delay()",
    );
    // The second exists from PostgreSQL 17.
    let names = "select name from pg_settings where name in ('statement_timeout', 'transaction_timeout')";
    for name in database.psql(names).lines() {
        set_default(&database, &format!("{name} = '1s'"));
    }
    let pooler = PgBouncer::start(&database.url());
    for (expected_head, url) in (1..).zip([database.url(), pooler.url()]) {
        database.psql("select sendoff.publish('a', '1')");
        let store = PostgresStore::connect(&url).await.unwrap();
        assert_eq!(store.get_bounds().await.unwrap().head, expected_head);
    }
}
