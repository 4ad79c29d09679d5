use crate::support::*;
use sendoff_core::{Joined, Store, StoreError, SubscriberId, Uuid};
use sendoff_postgres::{PostgresStore, resolve_connect_options};
use sendoff_test_support::{PgBouncer, ScratchDatabase, psql};
use sqlx::{ConnectOptions, Connection, Executor, PgConnection};
use std::assert_matches;

/// PgBouncer itself sets the excluded parameters for each client.
const SESSION_STATE: &str = "
    select name, setting from pg_settings
    where name not in ('application_name', 'client_encoding', 'DateStyle', 'TimeZone') and source = 'session'
    union all select 'prepared', statement from pg_prepared_statements
    union all select 'listening', pg_listening_channels()";

async fn connect_through(pooler: &PgBouncer) -> PgConnection {
    resolve_connect_options(&pooler.url()).await.unwrap().connect().await.unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
async fn no_session_state_leaks_whatever_the_pooler_sends_at_startup() {
    for startup_options in ["", "datestyle=ISO", "datestyle='ISO, MDY' timezone=UTC application_name=sendoff"] {
        let database = ScratchDatabase::new();
        let pooler = PgBouncer::start_with(&database.url(), startup_options, &["default_pool_size=1"]);
        for _ in 0..2 {
            let store = open_migrated(&pooler.url()).await;
            let _notifications = store.subscribe_notifications();
            publish(&store, "a").await;
            assert!(!read_event_types(&store).await.is_empty());
            assert_eq!(psql(&pooler.url(), SESSION_STATE), "", "{startup_options}");
            store.close().await;
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn direct_connection_sends_no_transaction_control_unless_the_url_names_a_pooler() {
    for (pgbouncer, expected_commits) in [("false", 0), ("true", 1)] {
        let database = ScratchDatabase::new();
        let store = PostgresStore::connect(&add_parameter(&database.url(), "pgbouncer", pgbouncer)).await.unwrap();
        store.get_time().await.unwrap();
        assert_eq!(count_sessions(&database, "query = 'commit'"), expected_commits);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
async fn joined_connection_works_in_and_outside_a_transaction_when_sessions_alternate() {
    let database = ScratchDatabase::new();
    let pooler = PgBouncer::start_with(&database.url(), "", &["server_round_robin=1"]);
    let store = open_migrated(&pooler.url()).await;
    let (mut connection, mut other) = (connect_through(&pooler).await, connect_through(&pooler).await);
    // Makes the pooler open a second session.
    let transaction = connection.begin().await.unwrap();
    other.execute("select").await.unwrap();
    transaction.commit().await.unwrap();

    let consumer = SubscriberId::new("billing").unwrap();
    assert!(connection.record_in_inbox(&store, &consumer, Uuid::new_v4()).await.unwrap());
    connection.stage(&store, &[create_event("autocommitted")]).await.unwrap();
    connection.execute("begin").await.unwrap();
    connection.stage(&store, &[create_event("rolled.back")]).await.unwrap();
    connection.execute("rollback").await.unwrap();
    assert_eq!(read_event_types(&store).await, ["autocommitted"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
async fn pooler_that_replaces_a_direct_connection_gets_no_session_state() {
    let database = ScratchDatabase::new();
    let store = PostgresStore::connect(&database.url()).await.unwrap();
    let pooler = PgBouncer::start_with(&database.url(), "", &["default_pool_size=1"]);
    store.pool().set_connect_options(resolve_connect_options(&pooler.url()).await.unwrap());
    // A failed statement closes its connection.
    assert_matches!(store.check_health().await, Err(StoreError::SchemaBehind { .. }));
    assert_matches!(store.get_time().await, Err(StoreError::Misconfigured(message)) if message.contains("pooler"));
    assert_eq!(psql(&pooler.url(), SESSION_STATE), "");
}
