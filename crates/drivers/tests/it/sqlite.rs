use crate::drivers::*;
use sea_orm::{ConnectionTrait, DatabaseTransaction};
use sendoff_core::{Envelope, EventLog, Joined, Lookup, Store, StoreError, Uuid};
use sendoff_drivers::Binding;
use sendoff_sqlite::SqliteStore;
use sendoff_testkit::conformance::Driver;
use std::{assert_matches, sync::Arc};
use tokio::task::JoinSet;

const WRITE_COUNT: u64 = 200;

async fn open_store<T>() -> (SqliteStore, Database<T>) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("shop.db");
    let store = SqliteStore::open(&path).await.unwrap();
    store.migrate().await.unwrap();
    (store, Database::new(format!("sqlite://{}", path.display()), directory))
}

fn create_events(count: usize) -> Vec<Envelope> {
    (0..count).map(|number| Envelope::new("order.placed", &number).unwrap()).collect()
}

async fn check_refusals<T: Joined<Binding>>()
where
    Database<T>: Driver<Transaction = T>,
{
    let ((store, database), (other_store, _other_database)) = (open_store::<T>().await, open_store::<T>().await);
    let mut transaction = database.begin().await.unwrap();
    let staged = transaction.stage(&other_store, &create_events(1)).await;
    assert_matches!(staged, Err(StoreError::Misconfigured(text)) if text.contains("another database"));
    Database::<T>::commit(transaction).await.unwrap();

    let mut transaction = database.begin().await.unwrap();
    let rolls_back = "insert or rollback into sendoff_migrations (version) values (1)";
    assert!(Database::<T>::execute(&mut transaction, rolls_back).await.is_err());
    let staged = transaction.stage(&store, &create_events(1)).await;
    assert_matches!(staged, Err(StoreError::Misconfigured(text)) if text.contains("no open transaction"));
    assert_eq!(store.get_bounds().await.unwrap().head, 0);
}

async fn check_large_batch<T: Joined<Binding>>()
where
    Database<T>: Driver<Transaction = T>,
{
    let ((store, database), events) = (open_store::<T>().await, create_events(8200));
    let mut transaction = database.begin().await.unwrap();
    transaction.stage(&store, &events).await.unwrap();
    Database::<T>::commit(transaction).await.unwrap();
    let pool = sqlx::SqlitePool::connect(&database.url).await.unwrap();
    let block_count: i64 =
        sqlx::query_scalar("select count(*) from sendoff_fingerprints").fetch_one(&pool).await.unwrap();
    assert_eq!(block_count, 1);
    assert_eq!(store.find_entries(Lookup::Event(events[8191].event_id())).await.unwrap()[0].position, 8192);
}

/// A trigger rejects the event of [`create_rejected_event`].
async fn open_store_that_rejects_an_event() -> (SqliteStore, Database<DatabaseTransaction>, DatabaseTransaction) {
    let (store, database) = open_store::<DatabaseTransaction>().await;
    let transaction = database.begin().await.unwrap();
    let sql = "create table orders (id integer);
               create trigger reject before insert on sendoff_outbox when new.event_type = 'rejected'
               begin select raise(abort, 'rejected by a trigger'); end";
    transaction.execute_unprepared(sql).await.unwrap();
    (store, database, transaction)
}

fn create_rejected_event() -> Envelope {
    Envelope::new("rejected", &0).unwrap()
}

#[tokio::test]
async fn failed_batch_in_an_exclusive_sea_orm_transaction_stores_nothing() {
    let (store, _database, mut transaction) = open_store_that_rejects_an_event().await;
    transaction.stage(&store, &[create_events(1).remove(0), create_rejected_event()]).await.unwrap_err();
    transaction.commit().await.unwrap();
    assert_eq!(store.get_bounds().await.unwrap().head, 0);
}

/// Runs `write` for each number, in four tasks, and sums the results.
async fn run_concurrently<F: Future<Output = u64> + Send>(
    transaction: DatabaseTransaction,
    write: impl Fn(Arc<DatabaseTransaction>, u64) -> F + Send + Sync + 'static,
) -> (DatabaseTransaction, u64) {
    let (transaction, write) = (Arc::new(transaction), Arc::new(write));
    let tasks = JoinSet::from_iter((0..4).map(|first| {
        let (transaction, write) = (transaction.clone(), write.clone());
        poll_continuously(async move {
            let mut sum = 0;
            for number in (first..WRITE_COUNT).step_by(4) {
                sum += write(transaction.clone(), number).await;
            }
            sum
        })
    }));
    let sum = tasks.join_all().await.into_iter().sum();
    (Arc::into_inner(transaction).unwrap(), sum)
}

/// SeaORM's lock is not fair, so a task that waits to be woken seldom gets it between two statements of another.
async fn poll_continuously<F: Future>(future: F) -> F::Output {
    let mut future = std::pin::pin!(future);
    std::future::poll_fn(|context| {
        context.waker().wake_by_ref();
        future.as_mut().poll(context)
    })
    .await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn failed_call_in_a_shared_sea_orm_transaction_undoes_no_concurrent_write() {
    let (store, _database, transaction) = open_store_that_rejects_an_event().await;
    let shared_store = store.clone();
    let write = move |transaction: Arc<DatabaseTransaction>, _| {
        let store = shared_store.clone();
        async move {
            (&*transaction).stage(&store, &[create_rejected_event()]).await.unwrap_err();
            transaction.execute_unprepared("insert into orders values (1)").await.unwrap();
            (&*transaction).stage(&store, &create_events(1)).await.unwrap().len() as u64
        }
    };
    let (transaction, stored_count) = run_concurrently(transaction, write).await;
    assert_eq!(transaction.execute_unprepared("delete from orders").await.unwrap().rows_affected(), WRITE_COUNT);
    transaction.commit().await.unwrap();
    assert_eq!((stored_count, store.get_bounds().await.unwrap().head), (WRITE_COUNT, WRITE_COUNT));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn concurrent_calls_in_a_shared_sea_orm_transaction_detect_their_duplicates() {
    let (store, database) = open_store::<DatabaseTransaction>().await;
    let shared_store = store.clone();
    let write = move |transaction: Arc<DatabaseTransaction>, number| {
        let (store, consumer, id) =
            (shared_store.clone(), "billing".parse().unwrap(), Uuid::from_u64_pair(0, number / 4));
        async move {
            let event = Envelope::builder("order.placed", &1).idempotency_key(id.to_string()).build().unwrap();
            (&*transaction).stage(&store, &[event]).await.unwrap();
            u64::from((&*transaction).record_in_inbox(&store, &consumer, id).await.unwrap())
        }
    };
    let (transaction, recorded_count) = run_concurrently(database.begin().await.unwrap(), write).await;
    transaction.commit().await.unwrap();
    assert_eq!((recorded_count, store.get_bounds().await.unwrap().head), (WRITE_COUNT / 4, WRITE_COUNT / 4));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn concurrent_calls_in_an_ended_sea_orm_transaction_store_nothing() {
    let (store, database) = open_store::<DatabaseTransaction>().await;
    let transaction = database.begin().await.unwrap();
    transaction.execute_unprepared("rollback").await.unwrap();
    let shared_store = store.clone();
    let write = move |transaction: Arc<DatabaseTransaction>, _| {
        let store = shared_store.clone();
        async move { u64::from((&*transaction).stage(&store, &create_events(1)).await.is_ok()) }
    };
    let (_, stored_count) = run_concurrently(transaction, write).await;
    assert_eq!((stored_count, store.get_bounds().await.unwrap().head), (0, 0));
}

macro_rules! test_drivers {
    ($($name:ident: $type:ty,)*) => {$(
        mod $name {
            use super::*;

            sendoff_testkit::joined_conformance!(open_store::<$type>);

            #[tokio::test]
            async fn other_file_and_ended_transaction_are_refused() {
                check_refusals::<$type>().await;
            }

            #[tokio::test]
            async fn large_batch_writes_its_fingerprints() {
                check_large_batch::<$type>().await;
            }
        }
    )*};
}

test_drivers! {
    with_sqlx: SqlxSqlite,
    with_diesel: DieselSqlite,
    with_sea_orm: DatabaseTransaction,
}
