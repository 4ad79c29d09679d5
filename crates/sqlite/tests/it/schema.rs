use crate::fixture::*;
use futures_util::future::try_join_all;
use sendoff_core::*;
use sendoff_sqlite::{SqliteStore, migration_sql};
use std::{assert_matches, time::Duration};

#[tokio::test]
async fn without_tables_transactions_work_and_store_calls_give_schema_behind() {
    let db = Fixture::without_tables().await;
    let mut unit = db.begin().await;
    execute_sql(&mut unit, "CREATE TABLE orders (id); INSERT INTO orders VALUES (1)").await.unwrap();
    let staged = unit.stage(&[create_event(1)]).await.map(drop);
    unit.commit().await.unwrap();
    assert_eq!(db.list_order_ids(), [1]);
    for result in [
        staged,
        db.store.check_health().await,
        db.store.get_bounds().await.map(drop),
        db.store.list_consumers(None).await.map(drop),
        db.store.record_heartbeat(&create_heartbeat()).await,
        db.store.count_deliveries(&FailureFilter::default()).await.map(drop),
        db.open_connection().stage(&db.store, &[create_event(1)]).map(drop),
    ] {
        assert_matches!(result, Err(StoreError::SchemaBehind { found: 0, required: 2, .. }));
    }
    db.store.migrate().await.unwrap();
    db.store.check_health().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn sixteen_stores_open_and_migrate_a_new_file_at_once() {
    for _ in 0..5 {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("app.db");
        let migrations = (0..16).map(async |id| {
            let store = SqliteStore::open(&path).await?;
            store.migrate().await?;
            store.check_health().await?;
            publish_events(&store, &[create_event(id)]).await
        });
        let mut ids = try_join_all(migrations).await.unwrap().concat();
        ids.sort();
        assert_eq!(ids, Vec::from_iter(1..=16));
    }
}

#[tokio::test]
async fn printed_schema_applies_in_the_applications_transaction_and_prefixes_every_name() {
    let db = Fixture::without_tables().await;
    let mut connection = db.open_connection();
    let transaction = connection.transaction().unwrap();
    transaction.execute_batch(&format!("PRAGMA user_version = 42; {0}{0}", migration_sql())).unwrap();
    transaction.stage(&db.store, &[create_event(1)]).unwrap();
    transaction.commit().unwrap();
    db.store.check_health().await.unwrap();
    db.store.migrate().await.unwrap();
    assert_eq!(db.list_payloads().await, [1]);
    assert_eq!(connection.query_row("PRAGMA user_version", [], |row| row.get(0)), Ok(42));
    let foreign = "SELECT count(*) FROM sqlite_master WHERE name NOT GLOB 'sendoff_*' AND name NOT GLOB 'sqlite_*'";
    assert_eq!(connection.query_row(foreign, [], |row| row.get(0)), Ok(0));
}

#[tokio::test]
async fn newer_schema_is_refused() {
    let db = Fixture::new().await;
    db.open_connection().execute("INSERT INTO sendoff_migrations VALUES (7)", []).unwrap();
    for result in [SqliteStore::open(&db.path).await.map(drop), db.store.check_health().await, db.store.migrate().await]
    {
        assert_matches!(result, Err(StoreError::SchemaAhead { found: 7, known: 2 }));
    }
}

/// A format 1 file with one row in each table that format 2 replaces.
async fn create_format_1_file() -> Fixture {
    let db = Fixture::without_tables().await;
    let rows = r#"
        INSERT INTO sendoff_consumers VALUES ('billing', 'subscriber', '["*"]', 0);
        INSERT INTO sendoff_lanes
            VALUES ('billing', 0, zeroblob(16), 7, 2, 3, 4, 0, NULL, NULL, NULL, 'state', '[[1,4]]');
        INSERT INTO sendoff_workers VALUES (zeroblob(16), 1e17, 'old', '["billing"]', '[]');
        INSERT INTO sendoff_chores VALUES ('retention', zeroblob(16), 1e17);"#;
    db.open_connection().execute_batch(&format!("{}{rows}", sendoff_migrations::SQLITE[0])).unwrap();
    db
}

#[tokio::test]
async fn format_1_rows_survive_repeated_upgrades() {
    let db = create_format_1_file().await;
    for _ in 0..2 {
        db.open_connection().execute_batch(&format!("BEGIN; {} COMMIT", migration_sql())).unwrap();
        let consumer = db.store.list_consumers(None).await.unwrap().remove(0);
        let lane = &consumer.lanes[0];
        assert_eq!((lane.owner, lane.token, lane.crashes, lane.processed), (Some(Uuid::nil()), 7, 2, 4));
        assert_eq!((&lane.finished, lane.consumer_state.as_deref()), (&Progress::through(3), Some("state")));
        let worker = LiveWorker { id: Uuid::nil(), name: "old".to_owned(), outdated: false, declined_lanes: vec![] };
        assert_eq!(consumer.workers, [worker]);
        assert!(!db.store.acquire_job_lease("retention", Uuid::max(), Duration::ZERO).await.unwrap());
    }
}

/// A format 1 worker fails every maintenance job, and its lease would keep the other workers from running the job.
#[tokio::test]
async fn format_1_worker_cannot_acquire_a_job_lease() {
    let db = create_format_1_file().await;
    let renew_lease = || db.open_connection().execute("UPDATE sendoff_chores SET expires_at = expires_at + 1", []);
    assert_eq!(renew_lease(), Ok(1));
    db.store.migrate().await.unwrap();
    assert_matches!(renew_lease(), Err(_));
}
