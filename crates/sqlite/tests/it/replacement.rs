//! The database file is replaced while stores have it open.
#![cfg(unix)]

use crate::fixture::*;
use rusqlite::{Connection, backup::Progress};
use sendoff_core::*;
use sendoff_sqlite::SqliteStore;
use std::{
    assert_matches,
    fmt::Debug,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

/// The methods that put another inode at the path.
const REPLACE_COMMANDS: [&str; 4] = [
    "mv backup.db app.db",
    "rm app.db; cp backup.db app.db",
    "rm -f app.db*; cp backup.db app.db",
    "rm app.db-wal app.db-shm; mv backup.db app.db",
];

/// A store with orders 1 to 3, of which `backup.db` has only the first. Order 3 is only in the WAL.
async fn create_store_with_backup() -> Fixture {
    let db = Fixture::new().await;
    commit_order(&db.store, 1).await.unwrap();
    db.open_connection().execute("VACUUM INTO ?", [get_backup_path(&db).to_str()]).unwrap();
    commit_order(&db.store, 2).await.unwrap();
    db.open_connection()
        .execute_batch("CREATE TABLE filler AS SELECT zeroblob(100000); PRAGMA wal_checkpoint")
        .unwrap();
    commit_order(&db.store, 3).await.unwrap();
    db.assert_orders_and_events(&[1, 2, 3]).await;
    db
}

fn get_backup_path(db: &Fixture) -> PathBuf {
    db.path.with_file_name("backup.db")
}

/// File operations run in another process: closing a descriptor in this one would release SQLite's locks.
fn run_shell(db: &Fixture, command: &str) {
    let status = Command::new("sh").args(["-ec", command]).current_dir(db.path.parent().unwrap()).status();
    assert!(status.unwrap().success(), "{command}");
}

/// Opens `path` anew, and checks its integrity, its orders and its events.
async fn assert_file_contains(path: &Path, expected_ids: &[i64]) {
    let store = SqliteStore::open(path).await.unwrap();
    let entries = store.read_entries(0, Anchor::default(), NO_LIMIT).await.unwrap().entries;
    let event_ids: Vec<i64> = entries.iter().map(|entry| entry.event.decode().unwrap()).collect();
    assert_eq!(event_ids, expected_ids);
    let sql = "SELECT (SELECT * FROM pragma_integrity_check), (SELECT count(*) FROM orders)";
    let result = Connection::open(path).unwrap().query_row(sql, [], |row| Ok((row.get(0)?, row.get(1)?)));
    assert_eq!(result, Ok(("ok".to_owned(), expected_ids.len() as i64)));
    store.close().await;
}

#[track_caller]
fn assert_unavailable(result: Result<impl Debug, StoreError>, expected_text: &str) {
    let error = result.unwrap_err();
    assert_matches!(error, StoreError::Unavailable(_));
    assert!(error_chain(&error).contains(expected_text), "{}", error_chain(&error));
}

#[tokio::test]
async fn every_store_reads_and_writes_the_new_file() {
    for command in REPLACE_COMMANDS {
        let db = create_store_with_backup().await;
        let other_store = SqliteStore::open(&db.path).await.unwrap();
        run_shell(&db, command);
        assert_eq!(db.list_payloads().await, [1], "{command}");
        commit_order(&other_store, 4).await.unwrap();
        commit_order(&db.store, 5).await.unwrap();
        db.assert_orders_and_events(&[1, 4, 5]).await;
        db.store.check_health().await.unwrap();
        db.store.close().await;
        other_store.close().await;
        assert_file_contains(&db.path, &[1, 4, 5]).await;
    }
}

#[tokio::test]
async fn closing_leaves_the_new_file_intact_and_without_the_old_wal() {
    for command in REPLACE_COMMANDS {
        let db = create_store_with_backup().await;
        run_shell(&db, command);
        db.store.close().await;
        assert!(!db.path.with_extension("db-wal").exists(), "{command}");
        assert_file_contains(&db.path, &[1]).await;
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn store_opened_after_the_replacement_neither_applies_the_old_wal_nor_loses_its_own() {
    for command in REPLACE_COMMANDS {
        let db = create_store_with_backup().await;
        run_shell(&db, command);
        let new_store = SqliteStore::open(&db.path).await.unwrap();
        commit_order(&new_store, 4).await.unwrap();
        db.store.close().await;
        assert_file_contains(&db.path, &[1, 4]).await;
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn wal_of_a_replaced_file_is_refused_after_a_crash() {
    let db = create_store_with_backup().await;
    // A hard link keeps the WAL, as a killed process would.
    run_shell(&db, "ln app.db-wal crashed-wal; ln app.db crashed.db");
    db.store.close().await;
    run_shell(&db, "mv backup.db app.db; mv crashed-wal app.db-wal");
    let url = format!("sqlite://{}?busy_timeout=0", db.path.display());
    let error = SqliteStore::connect(&url).await.unwrap_err();
    assert!(error.to_string().contains("belongs to a database file that was replaced"), "{error}");

    run_shell(&db, "rm app.db");
    SqliteStore::connect(&url).await.unwrap().migrate().await.unwrap();
}

#[tokio::test]
async fn idle_store_removes_the_old_wal() {
    let db = create_store_with_backup().await;
    run_shell(&db, "ln app.db-wal old-wal; mv backup.db app.db");
    let deadline = Instant::now() + Duration::from_secs(30);
    while std::os::unix::fs::MetadataExt::nlink(&db.path.with_file_name("old-wal").metadata().unwrap()) > 1 {
        assert!(Instant::now() < deadline, "app.db-wal was not removed");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(db.list_payloads().await, [1]);
}

#[tokio::test]
async fn unit_that_spans_the_replacement_fails_and_blocks_no_read() {
    for command in REPLACE_COMMANDS {
        let db = create_store_with_backup().await;
        let mut unit = db.begin().await;
        insert_order(&mut unit, 4).await.unwrap();
        run_shell(&db, command);
        assert_eq!(db.list_payloads().await, [1], "{command}");
        assert_unavailable(unit.commit().await, "was replaced");
        commit_order(&db.store, 5).await.unwrap();
        db.assert_orders_and_events(&[1, 5]).await;
    }
}

#[tokio::test]
async fn missing_or_partly_copied_file_is_unavailable_and_not_written() {
    let db = create_store_with_backup().await;
    run_shell(&db, "rm -f app.db*");
    assert_unavailable(commit_order(&db.store, 4).await, "does not exist");
    assert_unavailable(db.store.check_health().await, "does not exist");
    assert!(!db.path.exists());
    let backup = fs::read(get_backup_path(&db)).unwrap();
    for length in [0, 1, 50, 8192, backup.len() - 1000] {
        run_shell(&db, &format!("head -c {length} backup.db > app.db"));
        assert_unavailable(commit_order(&db.store, 4).await, "is not a complete database");
        run_shell(&db, &format!("head -c {length} backup.db | cmp - app.db"));
    }
    run_shell(&db, "tail -c 1000 backup.db >> app.db");
    commit_order(&db.store, 5).await.unwrap();
    assert_file_contains(&db.path, &[1, 5]).await;
}

#[tokio::test]
async fn renamed_file_keeps_its_last_commits() {
    let db = create_store_with_backup().await;
    run_shell(&db, "mv app.db old.db");
    assert_unavailable(commit_order(&db.store, 4).await, "does not exist");
    run_shell(&db, "mv old.db app.db");
    commit_order(&db.store, 5).await.unwrap();
    run_shell(&db, "mv app.db old.db; mv backup.db app.db");
    assert_eq!(db.list_payloads().await, [1]);
    db.store.close().await;
    assert_file_contains(&db.path.with_file_name("old.db"), &[1, 2, 3, 5]).await;
}

#[tokio::test]
async fn store_follows_a_symlink_to_its_new_target() {
    let db = create_store_with_backup().await;
    run_shell(&db, "ln -s app.db link.db");
    let linked_store = SqliteStore::open(db.path.with_file_name("link.db")).await.unwrap();
    run_shell(&db, "ln -sf backup.db link.db");
    commit_order(&linked_store, 4).await.unwrap();
    commit_order(&db.store, 5).await.unwrap();
    assert_file_contains(&get_backup_path(&db), &[1, 4]).await;
    assert_file_contains(&db.path, &[1, 2, 3, 5]).await;
}

#[tokio::test]
async fn renamed_backup_may_have_another_page_size_and_journal_mode() {
    for journal_mode in ["DELETE", "WAL"] {
        let db = create_store_with_backup().await;
        let pragmas = format!("PRAGMA page_size = 16384; VACUUM; PRAGMA journal_mode = {journal_mode}");
        Connection::open(get_backup_path(&db)).unwrap().execute_batch(&pragmas).unwrap();
        run_shell(&db, "mv backup.db app.db");
        commit_order(&db.store, 4).await.unwrap();
        assert_file_contains(&db.path, &[1, 4]).await;
    }
}

#[tokio::test]
async fn backup_api_restores_under_an_open_store() {
    // SQLite refuses to restore another page size into a WAL database.
    for (pragmas, is_restored) in
        [("", true), ("PRAGMA journal_mode = WAL", true), ("PRAGMA page_size = 16384; VACUUM", false)]
    {
        let db = create_store_with_backup().await;
        Connection::open(get_backup_path(&db)).unwrap().execute_batch(pragmas).unwrap();
        let result = db.open_connection().restore("main", get_backup_path(&db), None::<fn(Progress)>);
        assert_eq!(result.is_ok(), is_restored, "{pragmas}");
        commit_order(&db.store, 4).await.unwrap();
        db.open_connection().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
        let expected_ids: &[i64] = if is_restored { &[1, 4] } else { &[1, 2, 3, 4] };
        db.assert_orders_and_events(expected_ids).await;
        db.store.close().await;
        assert_file_contains(&db.path, expected_ids).await;
    }
}

#[tokio::test]
async fn file_overwritten_in_place_is_refused_and_left_intact() {
    for command in [
        "cp backup.db app.db",
        "rm app.db-wal app.db-shm; cp backup.db app.db",
        "cp backup.db app.db; rm -f app.db-wal app.db-shm",
    ] {
        let db = create_store_with_backup().await;
        let other_store = SqliteStore::open(&db.path).await.unwrap();
        run_shell(&db, command);
        for store in [&db.store, &other_store] {
            assert_unavailable(commit_order(store, 4).await, "restart");
            assert_unavailable(store.get_bounds().await, "restart");
            store.close().await;
        }
        run_shell(&db, "cmp backup.db app.db");
        assert_file_contains(&db.path, &[1]).await;
    }
}

#[tokio::test]
async fn deleted_wal_or_shm_is_refused_and_closing_keeps_the_commits() {
    for command in ["rm app.db-wal", "rm app.db-shm", "rm app.db-wal app.db-shm"] {
        let db = create_store_with_backup().await;
        run_shell(&db, command);
        assert_unavailable(commit_order(&db.store, 4).await, "restart");
        db.store.close().await;
        assert_file_contains(&db.path, &[1, 2, 3]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn checkpoints_vacuum_and_touch_are_not_reported_as_an_overwrite() {
    let db = create_store_with_backup().await;
    run_shell(&db, "touch app.db; chmod 600 app.db");
    let connection = db.open_connection();
    let maintenance = tokio::task::spawn_blocking(move || {
        for mode in ["PASSIVE", "RESTART", "TRUNCATE"].repeat(10) {
            let grow = format!("INSERT INTO filler VALUES (zeroblob(500000)); PRAGMA wal_checkpoint({mode})");
            let shrink = format!("DELETE FROM filler; VACUUM; PRAGMA wal_checkpoint({mode})");
            connection.execute_batch(&format!("{grow}; {shrink}")).unwrap();
        }
    });
    while !maintenance.is_finished() {
        db.store.check_health().await.unwrap();
    }
    maintenance.await.unwrap();
    run_shell(&db, "touch app.db");
    commit_order(&db.store, 4).await.unwrap();
    db.assert_orders_and_events(&[1, 2, 3, 4]).await;
}

#[tokio::test]
async fn applications_connection_to_the_old_file_is_refused() {
    for command in ["mv backup.db app.db", "rm -f app.db*; cp backup.db app.db", "cp backup.db app.db"] {
        let db = create_store_with_backup().await;
        let old_connection = db.open_connection();
        old_connection.stage(&db.store, &[create_event(4)]).unwrap();
        run_shell(&db, command);
        assert_unavailable(old_connection.stage(&db.store, &[create_event(5)]), "app.db");
        assert_unavailable(old_connection.record_in_inbox(&db.store, &get_subscriber_id(), Uuid::nil()), "app.db");
    }
}

#[tokio::test]
async fn applications_connection_to_the_new_file_is_accepted() {
    let db = create_store_with_backup().await;
    run_shell(&db, "rm -f app.db*; cp backup.db app.db");
    let connection = db.open_connection();
    connection.execute_batch("PRAGMA journal_mode = WAL").unwrap();
    connection.stage(&db.store, &[create_event(4)]).unwrap();
    assert_eq!(db.list_payloads().await, [1, 4]);
}
