use sendoff_core::{Store, StoreError, TransactionKind};
use sendoff_sqlite::{SqliteStore, SqliteTransaction};
use std::path::{Path, PathBuf};

#[tokio::test]
async fn every_form_of_url_opens_the_file_that_it_names() {
    let directory = tempfile::tempdir().unwrap();
    let absolute = directory.path().display();
    let path_to_root: PathBuf = std::env::current_dir().unwrap().components().skip(1).map(|_| "..").collect();
    let relative = path_to_root.join(directory.path().components().skip(1).collect::<PathBuf>());
    for (url, file) in [
        (format!("sqlite://{absolute}/a.db"), "a.db"),
        (format!("sqlite://{absolute}/a.db?mode=rw"), "a.db"),
        (format!("sqlite:{absolute}/b.db?mode=rwc&cache=private&busy_timeout=0"), "b.db"),
        (format!("sqlite://{}/c.db", relative.display()), "c.db"),
        (format!("sqlite:{}/d%3F%20é #.db", relative.display()), "d? é #.db"),
        (format!("sqlite:file:{}/e.db", relative.display()), "e.db"),
        (format!("sqlite://file:{absolute}/f.db?mode=rwc&immutable=false&vfs=unix"), "f.db"),
        (format!("sqlite:file://{absolute}/g.db"), "g.db"),
        (format!("file:{}/h.db?connection_limit=1&socket_timeout=10&pool_timeout=5", relative.display()), "h.db"),
        (format!("file://{absolute}/i%20%2541.db?mode=%72wc&cache=shared#fragment"), "i %41.db"),
        (format!("file://localhost{absolute}/j.db#fragment"), "j.db"),
    ] {
        SqliteStore::connect(&url).await.unwrap().migrate().await.unwrap();
        assert!(directory.path().join(file).exists(), "{url}");
    }
    SqliteStore::open(format!("file:{absolute}/k.db?mode=rwc")).await.unwrap();
    assert!(directory.path().join("k.db").exists());
}

#[tokio::test]
async fn invalid_url_gives_one_line_error_that_names_the_fix() {
    let directory = tempfile::tempdir().unwrap();
    let base = format!("sqlite://{}", directory.path().display());
    std::fs::write(directory.path().join("notes.txt"), "not a database ".repeat(100)).unwrap();
    for (url, expected_text) in [
        ("sqlite::memory:".to_owned(), "memory://"),
        ("sqlite://:memory:".to_owned(), "memory://"),
        ("sqlite://app?mode=memory".to_owned(), "memory://"),
        ("sqlite://".to_owned(), "name a database file"),
        ("postgres://user:secret@host/db".to_owned(), "sqlite://PATH"),
        (format!("{base}/missing/app.db"), "create the directory"),
        (format!("{base}/notes.txt"), "not a SQLite database"),
        (format!("{base}/app.db?mode=rw"), "mode=rwc"),
        (format!("{base}/app.db?mode=ro"), "mode=rw"),
        (format!("{base}/app.db?busy_timeout=5s"), "milliseconds"),
        (format!("{base}/app.db?busy_timeout=-1"), "milliseconds"),
        (format!("{base}/app.db?key=secret"), "unknown parameter"),
        (format!("{base}/app.db?_pragma=key(secret)"), "\"_pragma\""),
        (format!("{base}/app.db?secret"), "NAME=VALUE"),
        (format!("{base}/app.db?key:secret=="), "unknown parameter"),
        (format!("{base}/app.db?mode=secret"), "mode=rw"),
        (format!("{base}/app.db?vfs=secret"), "remove vfs"),
        (format!("{base}/app.db?immutable=true"), "remove immutable"),
        (format!("{base}/app.db?socket_timeout=2147484"), "socket_timeout must be from 0 to 2147483 seconds"),
        ("sqlite://user:secret@/app.db".to_owned(), "no user name or password"),
        ("sqlite:file:app.db%3Fkey=secret".to_owned(), "unknown parameter"),
        ("sqlite:file::memory:?cache=shared".to_owned(), "memory://"),
        ("file:app.db?vfs=memdb".to_owned(), "memory://"),
        ("file:app.db?nolock=1".to_owned(), "remove nolock"),
        ("file://user:secret@host/app.db".to_owned(), "no host"),
        ("file:".to_owned(), "name a database file"),
        (base, "is a directory"),
    ] {
        let Err(StoreError::Misconfigured(message)) = SqliteStore::connect(&url).await else { panic!("{url}") };
        assert!(
            message.contains(expected_text) && !message.contains('\n') && !message.contains("secret"),
            "{url}: {message}"
        );
    }
    assert!(!directory.path().join("app.db").exists());
}

#[tokio::test]
async fn in_memory_database_is_refused_however_it_is_named() {
    let connection = rusqlite::Connection::open_in_memory().unwrap();
    for opened in [SqliteStore::from_connection(&connection), SqliteStore::open(Path::new(":memory:")).await] {
        assert!(opened.unwrap_err().to_string().contains("memory://"));
    }
}

#[tokio::test]
async fn writer_connection_uses_full_sync() {
    let directory = tempfile::tempdir().unwrap();
    let store = SqliteStore::open(directory.path().join("app.db")).await.unwrap();
    let mut transaction = store.begin(TransactionKind::Application).await.unwrap();
    let writer = transaction.as_adapter::<SqliteTransaction>().unwrap();
    for (pragma, expected) in [("synchronous", 2), ("fullfsync", 1)] {
        let value = writer.call(move |db| db.pragma_query_value(None, pragma, |row| row.get::<_, i64>(0))).await;
        assert_eq!(value.unwrap(), expected, "{pragma}");
    }
}
