use crate::drivers::*;
use sendoff_core::{Envelope, Joined, Notification, Store, StoreError};
use sendoff_postgres::PostgresStore;
use sendoff_test_support::ScratchDatabase;
use sendoff_testkit::conformance::Driver;
use std::time::Duration;

/// In a schema whose name needs quotes.
async fn open_store<T>() -> (PostgresStore, Database<T>) {
    let database = ScratchDatabase::new();
    let store = connect_store(&database.url()).await;
    store.migrate().await.unwrap();
    (store, Database::new(database.url(), database))
}

async fn connect_store(url: &str) -> PostgresStore {
    let separator = if url.contains('?') { '&' } else { '?' };
    PostgresStore::connect(&format!("{url}{separator}schema=Shop-events")).await.unwrap()
}

/// The publishing store is closed before the commit, so only the transaction itself can notify.
async fn check_commit_notifies<T: Joined<sendoff_drivers::Binding>>()
where
    Database<T>: Driver<Transaction = T>,
{
    let (worker_store, database) = open_store::<T>().await;
    let mut notifications = worker_store.subscribe_notifications();
    let receive_commit = async { while notifications.recv().await.unwrap() != Notification::Committed {} };
    // Repeated, since the worker's store may not be listening yet.
    let publish = async {
        loop {
            let (store, mut transaction) = (connect_store(&database.url).await, database.begin().await.unwrap());
            transaction.stage(&store, &[Envelope::new("order.placed", &7).unwrap()]).await.unwrap();
            store.close().await;
            Database::<T>::commit(transaction).await.unwrap();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let notified = async {
        tokio::select! {
            () = receive_commit => {}
            _ = publish => {}
        }
    };
    tokio::time::timeout(Duration::from_secs(60), notified).await.expect("no commit notified the worker's store");
}

async fn check_sqlstate_is_classified<T: Joined<sendoff_drivers::Binding>>()
where
    Database<T>: Driver<Transaction = T>,
{
    let scratch = ScratchDatabase::new();
    let store = connect_store(&scratch.url()).await;
    let database = Database::<T>::new(scratch.url(), scratch);
    let result = database.begin().await.unwrap().stage(&store, &[Envelope::new("a", &1).unwrap()]).await;
    std::assert_matches!(result, Err(StoreError::SchemaBehind { .. }));
}

macro_rules! test_drivers {
    ($($name:ident: $type:ty,)*) => {$(
        mod $name {
            use super::*;

            sendoff_testkit::joined_conformance!(
                #[ignore = "needs PostgreSQL; run `cargo xtask test`"]
                open_store::<$type>
            );

            #[tokio::test]
            #[ignore = "needs PostgreSQL; run `cargo xtask test`"]
            async fn commit_notifies_other_processes() {
                check_commit_notifies::<$type>().await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL; run `cargo xtask test`"]
            async fn missing_schema_is_reported_as_such() {
                check_sqlstate_is_classified::<$type>().await;
            }
        }
    )*};
}

test_drivers! {
    with_tokio_postgres: TokioPostgres,
    with_deadpool: Deadpool,
    with_diesel: DieselPostgres,
    with_diesel_async: diesel_async::AsyncPgConnection,
    with_sea_orm: sea_orm::DatabaseTransaction,
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn blocking_driver_gets_the_first_event_that_its_snapshot_hides() {
    use diesel::{Connection, connection::SimpleConnection};
    use sendoff_core::{JoinedBlocking, StagedEvent, idempotency::append_events};

    let (store, database) = open_store::<DieselPostgres>().await;
    let mut connection = diesel::PgConnection::establish(&database.url).unwrap();
    connection.batch_execute("begin isolation level repeatable read; select 1").unwrap();
    let [first, second] = [1, 2].map(|number| Envelope::builder("a", &number).idempotency_key("k").build().unwrap());
    append_events(&store, std::slice::from_ref(&first)).await.unwrap();

    let staged = JoinedBlocking::stage(&mut connection, &store, &[second]).unwrap();
    assert_eq!(staged, [StagedEvent::Duplicate(first.event_id())]);
    connection.batch_execute("select 1; commit").unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn sea_orm_and_sqlx_publish_on_one_connection() {
    use sea_orm::TransactionTrait;

    let (store, database) = open_store::<()>().await;
    let pool = sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&database.url).await.unwrap();
    let build_batch = || [1, 2].map(|number| Envelope::builder("a", &number).key("k").build().unwrap());
    let mut transaction = pool.begin().await.unwrap();
    transaction.stage(&store, &build_batch()).await.unwrap();
    transaction.commit().await.unwrap();
    let mut transaction = sea_orm::DatabaseConnection::from(pool).begin().await.unwrap();
    transaction.stage(&store, &build_batch()).await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(sendoff_core::EventLog::get_bounds(&store).await.unwrap().head, 4);
}
