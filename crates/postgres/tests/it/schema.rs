use crate::support::*;
use futures_util::future::join_all;
use sendoff_core::{Store, StoreError};
use sendoff_postgres::{PostgresStore, migration_sql};
use sendoff_test_support::ScratchDatabase;
use std::{assert_matches, time::Duration};
use tokio::time::timeout;

#[test]
fn name_that_could_change_the_sql_is_refused() {
    for name in ["", "a\"b", "a'b", "a b", "a$$b", "a%s", "a.b", "pg_mine", "é", &"x".repeat(56)] {
        assert_matches!(migration_sql(name), Err(StoreError::Misconfigured(_)), "{name}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn stores_in_different_schemas_are_isolated() {
    let database = ScratchDatabase::new();
    for name in ["sendoff", "Sendoff", "sendoff_2", "select", &"x".repeat(55)] {
        let store = open_migrated(&add_parameter(&database.url(), "schema", name)).await;
        publish(&store, name).await;
        database.psql(&format!(r#"select "{name}".publish('from.sql', '1')"#));
        let again = PostgresStore::from_pool_in_schema(store.pool().clone(), name).await.unwrap();
        assert_eq!(read_event_types(&again).await, [name, "from.sql"]);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn concurrent_migrations_create_one_schema_even_if_one_is_cancelled() {
    let database = ScratchDatabase::new();
    let url = database.url();
    let stores = join_all((0..16).map(|_| async { PostgresStore::connect(&url).await.unwrap() })).await;
    for store in &stores {
        // Makes each session cache that there is no such table.
        store.check_health().await.unwrap_err();
        store.get_time().await.unwrap();
    }
    let cancelled = timeout(Duration::from_millis(1), stores[0].migrate());
    let (_, results) = tokio::join!(cancelled, join_all(stores[1..].iter().map(Store::migrate)));
    results.into_iter().for_each(Result::unwrap);
    publish(&stores[0], "a").await;
    assert_eq!(read_event_types(&stores[1]).await, ["a"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn printed_schema_can_publish_in_the_transaction_that_applies_it() {
    for start in ["begin", "begin isolation level serializable; savepoint migration"] {
        let database = ScratchDatabase::new();
        let schema = migration_sql("events").unwrap();
        database.psql(&format!("{start}; {schema}; select events.publish('first', '1'); commit;"));
        let store = open_migrated(&add_parameter(&database.url(), "schema", "events")).await;
        // It would block the first seal if that took the schema for a restored copy.
        let _open = begin_with_event(&store, "open").await;
        assert_eq!(read_event_types(&store).await, ["first"]);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn check_fails_for_a_role_that_cannot_publish() {
    let (_store, database) = create_store().await;
    let url = add_parameter(&database.url(), "options[role]", "pg_read_all_data");
    let error = PostgresStore::connect(&url).await.unwrap().check_health().await.unwrap_err();
    assert!(error.to_string().contains("lacks `insert`"), "{error}");
}
