use crate::fixture::*;
use rusqlite::Connection;
use sendoff_core::*;
use std::assert_matches;

fn insert_order_on_connection(connection: &Connection, db: &Fixture, id: i64) {
    connection.execute("INSERT INTO orders VALUES (?)", [id]).unwrap();
    connection.stage(&db.store, &[create_event(id)]).unwrap();
}

#[tokio::test]
async fn events_commit_and_roll_back_with_the_callers_transaction() {
    let db = Fixture::new().await;
    let (mut connection, mut notifications) = (db.open_connection(), db.store.subscribe_notifications());
    let transaction = connection.transaction().unwrap();
    insert_order_on_connection(&transaction, &db, 1);
    transaction.rollback().unwrap();
    assert_eq!(notifications.try_recv(), Ok(Notification::Staged));

    let transaction = connection.transaction().unwrap();
    assert_eq!(
        transaction.stage(&db.store, &[create_event(2), create_event(3)]).unwrap(),
        [1, 2].map(sendoff_core::StagedEvent::Stored)
    );
    assert!(db.list_payloads().await.is_empty());
    transaction.commit().unwrap();
    assert_eq!((db.list_payloads().await, db.list_order_ids()), (vec![2, 3], vec![]));
}

#[tokio::test]
async fn savepoint_rollback_discards_only_its_own_events() {
    let db = Fixture::new().await;
    let mut connection = db.open_connection();
    let mut transaction = connection.transaction().unwrap();
    insert_order_on_connection(&transaction, &db, 1);
    transaction.savepoint().unwrap().stage(&db.store, &[create_event(2)]).unwrap();
    let kept = transaction.savepoint().unwrap();
    insert_order_on_connection(&kept, &db, 3);
    kept.commit().unwrap();
    transaction.commit().unwrap();
    db.assert_orders_and_events(&[1, 3]).await;
}

#[tokio::test]
async fn batch_is_atomic_inside_and_outside_a_transaction() {
    let db = Fixture::new().await;
    let connection = db.open_connection();
    let refuse = "CREATE TRIGGER refuse BEFORE INSERT ON sendoff_outbox WHEN new.payload = '13'
                  BEGIN SELECT raise(ABORT, 'no'); END";
    connection.execute_batch(refuse).unwrap();
    for (begin, id, commit) in [("", 1, ""), ("BEGIN", 2, "COMMIT")] {
        connection.execute_batch(begin).unwrap();
        insert_order_on_connection(&connection, &db, id);
        assert_matches!(
            connection.stage(&db.store, &[create_event(12), create_event(13)]),
            Err(StoreError::Rejected(_))
        );
        connection.execute_batch(commit).unwrap();
        assert!(connection.is_autocommit());
    }
    db.assert_orders_and_events(&[1, 2]).await;
}

#[tokio::test]
async fn transaction_that_sqlite_rolled_back_rejects_events() {
    let db = Fixture::new().await;
    let mut connection = db.open_connection();
    let transaction = connection.transaction().unwrap();
    transaction.execute("INSERT OR ROLLBACK INTO orders VALUES (1), (1)", []).unwrap_err();
    assert_matches!(transaction.stage(&db.store, &[create_event(1)]), Err(StoreError::RolledBack));
    db.assert_orders_and_events(&[]).await;
}

#[tokio::test]
async fn connection_to_another_database_is_refused() {
    let (db, other) = (Fixture::new().await, Fixture::new().await);
    for connection in [other.open_connection(), Connection::open_in_memory().unwrap()] {
        assert_matches!(connection.stage(&db.store, &[create_event(1)]), Err(StoreError::Misconfigured(_)));
        let recorded = connection.record_in_inbox(&db.store, &get_subscriber_id(), Uuid::nil());
        assert_matches!(recorded, Err(StoreError::Misconfigured(_)));
    }
}

#[tokio::test]
async fn inbox_records_commit_and_roll_back_with_the_callers_transaction() {
    let (db, id) = (Fixture::new().await, Uuid::new_v4());
    let mut connection = db.open_connection();
    assert!(connection.transaction().unwrap().record_in_inbox(&db.store, &get_subscriber_id(), id).unwrap());
    assert!(connection.record_in_inbox(&db.store, &get_subscriber_id(), id).unwrap());
    assert!(!connection.record_in_inbox(&db.store, &get_subscriber_id(), id).unwrap());
    assert_eq!(db.store.find_inbox_records(&get_subscriber_id(), &[id]).await.unwrap(), [id]);
}

#[test]
fn staging_needs_no_async_runtime() {
    let directory = tempfile::tempdir().unwrap();
    let connection = Connection::open(directory.path().join("app.db")).unwrap();
    connection.execute_batch(&sendoff_sqlite::migration_sql()).unwrap();
    let store = sendoff_sqlite::SqliteStore::from_connection(&connection).unwrap();
    assert_eq!(connection.stage(&store, &[create_event(1)]).unwrap(), [sendoff_core::StagedEvent::Stored(1)]);
}

struct Delegate(Box<dyn Store>);

impl StoreDecorator for Delegate {
    fn get_inner(&self) -> &dyn Store {
        &*self.0
    }
}

#[tokio::test]
async fn both_kinds_of_transaction_find_the_adapter_through_nested_decorators() {
    let db = Fixture::new().await;
    let store = Decorated(Delegate(Box::new(Decorated(Delegate(Box::new(db.store.clone()))))));
    let mut connection = db.open_connection();
    let transaction = connection.transaction().unwrap();
    transaction.execute("INSERT INTO orders VALUES (1)", []).unwrap();
    transaction.stage(&store, &[create_event(1)]).unwrap();
    assert!(transaction.record_in_inbox(&store, &get_subscriber_id(), Uuid::nil()).unwrap());
    transaction.commit().unwrap();

    let mut unit = store.begin(TransactionKind::Application).await.unwrap();
    insert_order(&mut unit, 2).await.unwrap();
    unit.commit().await.unwrap();
    db.assert_orders_and_events(&[1, 2]).await;
}
