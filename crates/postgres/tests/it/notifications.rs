//! The notification that a publishing transaction sends, the cases in which it must not, and `listen_url`.

use crate::support::*;
use sendoff_core::{Joined, Notification, Store, StoreError, TransactionKind};
use sendoff_postgres::PostgresStore;
use sendoff_test_support::{PgBouncer, Postgres, ScratchDatabase, psql};
use sqlx::{Connection, Executor, PgConnection, postgres::PgListener};
use std::{assert_matches, time::Duration};
use tokio::{sync::broadcast::Receiver, time::timeout};

/// Another store on `database`, with a receiver that gets the notifications from now on.
async fn open_reader(database: &ScratchDatabase) -> (PostgresStore, Receiver<Notification>) {
    let reader = PostgresStore::connect(&database.url()).await.unwrap();
    let notifications = reader.subscribe_notifications();
    wait_until_listening(database).await;
    (reader, notifications)
}

async fn listen_for_commits(database: &ScratchDatabase) -> PgListener {
    let mut listener = PgListener::connect(&database.url()).await.unwrap();
    listener.listen("sendoff.event").await.unwrap();
    listener
}

/// How many commits have notified since the last call.
async fn count_notifications(listener: &mut PgListener) -> usize {
    listener.execute("select pg_notify('sendoff.event', 'end')").await.unwrap();
    let mut count = 0;
    while listener.recv().await.unwrap().payload() != "end" {
        count += 1;
    }
    count
}

async fn publish_joined(store: &PostgresStore) {
    let mut transaction = store.pool().begin().await.unwrap();
    transaction.stage(store, &[create_event("a"), create_event("b")]).await.unwrap();
    transaction.commit().await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
async fn each_way_of_publishing_notifies_other_stores_and_does_not_seal() {
    let (_, database) = create_store().await;
    let (_reader, mut notifications) = open_reader(&database).await;
    let pooler = PgBouncer::start(&database.url());
    for url in [database.url(), pooler.url()] {
        let writer = PostgresStore::connect(&url).await.unwrap();
        publish(&writer, "a").await;
        wait_for_notification(&mut notifications, Notification::Committed).await;
        publish_joined(&writer).await;
        wait_for_notification(&mut notifications, Notification::Committed).await;
        psql(&url, "select sendoff.publish('a', '1')");
        wait_for_notification(&mut notifications, Notification::Committed).await;
        writer.close().await;
    }
    assert_eq!(database.psql("select head, unsealed from sendoff.outbox"), "0|8");
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
async fn store_notifies_its_own_receivers_with_or_without_a_listener() {
    let database = ScratchDatabase::new();
    let pooler = PgBouncer::start(&database.url());
    let pooled = open_migrated(&pooler.url()).await;
    let mut notifications = pooled.subscribe_notifications();
    publish(&pooled, "a").await;
    assert_eq!(notifications.try_recv(), Ok(Notification::Committed));
    publish_joined(&pooled).await;
    assert_eq!(notifications.try_recv(), Ok(Notification::Staged));

    let (direct, mut notifications) = open_reader(&database).await;
    publish_joined(&direct).await;
    wait_for_notification(&mut notifications, Notification::Committed).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn joined_transaction_that_misses_the_lock_is_sealed_after_its_commit() {
    let (writer, database) = create_store().await;
    let (_reader, mut notifications) = open_reader(&database).await;
    let mut own_notifications = writer.subscribe_notifications();
    let mut transaction = writer.pool().begin().await.unwrap();
    let _lock_holder = take_notification_lock(&mut transaction, &database).await;
    transaction.stage(&writer, &[create_event("a")]).await.unwrap();
    assert_eq!(own_notifications.try_recv(), Ok(Notification::Staged));
    transaction.commit().await.unwrap();
    wait_for_notification(&mut notifications, Notification::Head(1)).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn open_transaction_does_not_silence_later_ones() {
    let (store, database) = create_store().await;
    let mut listener = listen_for_commits(&database).await;
    let _open = begin_with_event(&store, "open").await;
    database.psql("select pg_sleep(0.11); select sendoff.publish('a', '1')");
    assert_eq!(count_notifications(&mut listener).await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn events_beside_a_rolled_back_savepoint_notify_once() {
    let (store, database) = create_store().await;
    let mut listener = listen_for_commits(&database).await;
    for (steps, expected_count) in [
        (&["rolled back", "kept"][..], 1),
        (&["kept", "rolled back"], 1),
        (&["kept", "kept"], 1),
        (&["rolled back"], 0),
    ] {
        let mut transaction = store.begin(TransactionKind::Application).await.unwrap();
        for &step in steps {
            transaction.savepoint().await.unwrap();
            transaction.stage(&[create_event("a")]).await.unwrap();
            match step {
                "kept" => transaction.release_savepoint().await.unwrap(),
                _ => transaction.rollback_savepoint().await.unwrap(),
            }
        }
        transaction.commit().await.unwrap();
        assert_eq!(count_notifications(&mut listener).await, expected_count, "{steps:?}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn each_schema_has_its_own_lock_and_channel() {
    let (_, database) = create_store().await;
    let name = "X".repeat(55);
    let other = open_migrated(&add_parameter(&database.url(), "schema", &name)).await;
    let mut other_notifications = other.subscribe_notifications();
    wait_until_listening(&database).await;
    let mut listener = listen_for_commits(&database).await;

    let mut transaction = other.pool().begin().await.unwrap();
    let _lock_holder = take_notification_lock(&mut transaction, &database).await;
    transaction.stage(&other, &[create_event("a")]).await.unwrap();
    transaction.commit().await.unwrap();
    wait_for_notification(&mut other_notifications, Notification::Committed).await;
    assert_eq!(count_notifications(&mut listener).await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn transaction_that_published_can_be_prepared() {
    let server = Postgres::start_with(&["max_prepared_transactions=1"]);
    let store = open_migrated(&server.url()).await;
    let mut connection = PgConnection::connect(&server.url()).await.unwrap();
    connection.execute("begin; select sendoff.publish('from.sql', '1')").await.unwrap();
    connection.stage(&store, &[create_event("joined")]).await.unwrap();
    connection.execute("prepare transaction 'order'").await.unwrap();
    connection.execute("commit prepared 'order'").await.unwrap();
    assert_eq!(read_event_types(&store).await, ["from.sql", "joined"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn publisher_does_not_notify_while_the_queue_is_filling() {
    let (_, database) = create_store().await;
    let mut listener = listen_for_commits(&database).await;
    // The real queue holds 8 GB.
    database.psql(
        "create function pg_notification_queue_usage() returns float8 language sql as 'select 0.5';
         set search_path = public, pg_catalog;
         select sendoff.publish('a', '1')",
    );
    assert_eq!(count_notifications(&mut listener).await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn listener_coalesces_a_burst_and_forwards_what_follows() {
    let (_, database) = create_store().await;
    let (_reader, mut notifications) = open_reader(&database).await;
    database.psql(
        "begin; select count(pg_notify('sendoff.event', n::text)) from generate_series(1, 1000) n;
         select pg_notify('sendoff:sendoff', 'other 7'); commit",
    );
    let mut count = 0;
    while notifications.recv().await.unwrap() != Notification::Head(7) {
        count += 1;
    }
    assert!((1..1000).contains(&count), "{count}");
    database.psql("select sendoff.publish('a', '1')");
    wait_for_notification(&mut notifications, Notification::Committed).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
async fn store_behind_a_pooler_listens_at_its_listen_url() {
    let (_, database) = create_store().await;
    let pooler = PgBouncer::start(&database.url());
    let from_parameter = PostgresStore::connect(&add_parameter(&pooler.url(), "listen_url", &database.url())).await;
    let from_method = PostgresStore::connect(&pooler.url()).await.unwrap().with_listen_url(&database.url());
    for store in [from_parameter.unwrap(), from_method.unwrap()] {
        let mut notifications = store.subscribe_notifications();
        let is_notified = async || {
            psql(&pooler.url(), "select sendoff.publish('a', '1')");
            timeout(Duration::from_millis(100), notifications.recv()).await == Ok(Ok(Notification::Committed))
        };
        wait_until("a commit notifies the store", is_notified).await;
        store.close().await;
    }
}

#[tokio::test]
async fn invalid_listen_url_is_refused_without_its_password() {
    for listen_url in [
        "mysql://app:secret@db/shop",
        "postgres://app:secret/x@db/shop",
        "postgres://app:secret@db/shop?sslmode=secret",
        "postgres://db/shop?password=x&secret=1",
    ] {
        let opened = PostgresStore::connect(&add_parameter("postgres:///shop", "listen_url", listen_url)).await;
        assert_matches!(opened, Err(StoreError::Misconfigured(message))
            if message.contains("`listen_url`") && !message.contains("secret"));
    }
    let unencoded = PostgresStore::connect("postgres:///shop?listen_url=postgres://db/shop?password=x&secret=1").await;
    assert_matches!(unencoded, Err(StoreError::Misconfigured(message)) if !message.contains("secret"));
}
