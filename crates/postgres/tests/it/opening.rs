use crate::support::*;
use sendoff_core::{EventLog, Store, StoreError, TransactionKind, error_chain};
use sendoff_postgres::{PostgresStore, schema_of};
use sendoff_test_support::{Postgres, ScratchDatabase, psql};
use sqlx::{Executor, postgres::PgPoolOptions};
use std::assert_matches;

async fn get_connect_error(url: &str) -> String {
    let error = PostgresStore::connect(url).await.unwrap_err();
    let line = error_chain(&error);
    assert!(!line.contains('\n') && !format!("{line} {error:?}").contains("hunter2"), "{error:?}");
    line
}

#[tokio::test]
async fn invalid_url_error_names_the_remedy_and_omits_the_password() {
    for (url, remedy) in [
        ("postgres://app:hunter2@127.0.0.1:port/shop", "postgres://USER:PASSWORD@HOST"),
        ("mysql://app:hunter2@127.0.0.1/shop", "postgres://USER:PASSWORD@HOST"),
        ("postgres://app:hunter2@127.0.0.1/shop?sslmode=maybe", "ssl"),
        ("postgres://app:hunter2@127.0.0.1/shop?max_connections=0", "1 or more"),
        ("postgres://app:hunter2@127.0.0.1/shop?schema=a;b", "ASCII letters"),
    ] {
        let line = get_connect_error(url).await;
        assert!(line.contains(remedy), "{line}");
    }
    assert_eq!(schema_of("postgresql://127.0.0.1/shop").unwrap(), "sendoff");
}

#[tokio::test]
async fn unsupported_parameters_are_refused_by_name_without_their_values() {
    for parameter in [
        "sslpassword=hunter2",
        "api_key=hunter2",
        "sslmode=hunter2",
        "ssl=hunter2",
        "channel_binding=require",
        "gssencmode=require",
        "require_auth=scram-sha-256",
        "sslcrl=hunter2.crl",
        "sslidentity=hunter2.p12",
        "sslcert=hunter2.pem",
        "ssl_min_protocol_version=TLSv1.3",
        "target_session_attrs=standby",
        "port=hunter2",
        "hostaddr=hunter2",
        "user=hunter2%00",
        "sslrootcert=hunter2.pem&sslmode=require",
    ] {
        let message = get_connect_error(&format!("postgres://app@127.0.0.1:1/shop?{parameter}")).await;
        let (name, _) = parameter.split_once('=').unwrap();
        assert!(message.contains(&format!("`{name}`")), "{parameter}: {message}");
    }
}

#[tokio::test]
async fn unencoded_delimiter_in_a_password_reveals_no_part_of_it() {
    for url in [
        "postgres://127.0.0.1:1/hunter2@127.0.0.1/shop",
        "postgres://127.0.0.1:1?hunter2@127.0.0.1/shop",
        "postgres://127.0.0.1:1?hunter2=x@127.0.0.1/shop",
        "postgres://127.0.0.1:1/shop?password=x&hunter2",
    ] {
        assert!(get_connect_error(url).await.contains("percent-encoded"), "{url}");
    }
}

#[tokio::test]
async fn several_hosts_are_refused_as_such() {
    for address in ["127.0.0.1:1,127.0.0.1:2/shop", "[::1]:1,[::1]:2/shop", "/shop?host=127.0.0.1,127.0.0.1&port=1"] {
        let message = get_connect_error(&format!("postgres://app:hunter2@{address}")).await;
        assert!(message.contains("several hosts"), "{message}");
    }
}

#[cfg(unix)]
#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn every_url_form_of_a_unix_socket_connects() {
    let mut server = Postgres::start();
    let directory = server.get_directory().display().to_string();
    server.restart_with(&[&format!("unix_socket_directories={directory}")]);
    let port = psql(&server.url(), "show port");
    for url in [
        format!("postgres://postgres@/postgres?host={directory}&port={port}"),
        format!("postgres://postgres@:{port}/postgres?host={directory}&sslmode=require"),
        format!("postgresql:///postgres?user=postgres&host={directory}&port={port}"),
        format!("postgres://postgres@{}:{port}", directory.replace('/', "%2F")),
    ] {
        let store = PostgresStore::connect(&url).await.unwrap();
        let is_socket = sqlx::query_scalar("select inet_client_addr() is null").fetch_one(store.pool()).await;
        assert_matches!(is_socket, Ok(true), "{url}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn options_and_application_name_reach_the_server() {
    let database = ScratchDatabase::new();
    let url = add_parameter(&database.url(), "application_name", "it's $$ me");
    let url = add_parameter(&add_parameter(&url, "options", "-c work_mem=7MB"), "options[search_path]", "shop");
    let store = PostgresStore::connect(&url).await.unwrap();
    assert_eq!(count_sessions(&database, "application_name = 'it''s $$ me'"), 1);
    let settings = sqlx::query_scalar("select current_setting('work_mem') || current_setting('search_path')");
    assert_eq!(settings.fetch_one(store.pool()).await.ok(), Some("7MBshop".to_owned()));

    for options in ["-c hunter2=1", "-c work_mem=hunter2", "hunter2"] {
        let message = get_connect_error(&add_parameter(&database.url(), "options", options)).await;
        assert!(message.contains("`options`"), "{message}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn schema_public_in_a_url_finds_existing_tables_but_creates_none() {
    let database = ScratchDatabase::new();
    let url = add_parameter(&database.url(), "schema", "public");
    let error = PostgresStore::connect(&url).await.unwrap().migrate().await.unwrap_err();
    assert!(error.to_string().contains("`schema=public`"), "{error}");
    assert_eq!(database.psql("select count(*) from pg_tables where schemaname in ('public', 'sendoff')"), "0");

    database.psql(&sendoff_migrations::POSTGRES[0].replace("sendoff", "public"));
    database.psql("select public.publish('old', '1')");
    assert_eq!(read_event_types(&open_migrated(&url).await).await, ["old"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn connect_errors_name_the_remedy() {
    let mut server = Postgres::start();
    assert!(get_connect_error(&format!("{}_missing", server.url())).await.contains("createdb"));

    psql(&server.url(), "create role app login password 'right'");
    let rules = psql(&server.url(), "show hba_file");
    std::fs::write(rules, "host all all 127.0.0.1/32 scram-sha-256\n").unwrap();
    server.restart();
    let url = server.url().replace("postgres@", "app:hunter2@");
    assert!(get_connect_error(&url).await.contains("check the user and password"));
    let store = PostgresStore::connect(&url.replace("hunter2", "right")).await.unwrap();
    assert!(!format!("{store:?}").contains("right"));

    server.stop();
    assert!(get_connect_error(&url).await.contains("check that it is running"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn database_that_cannot_hold_every_character_is_refused() {
    let server = Postgres::start();
    let create_database = |encoding: &str| {
        psql(&server.url(), &format!("create database postgres_{encoding} template template0 encoding '{encoding}'"));
        format!("{}_{encoding}", server.url())
    };
    let line = get_connect_error(&create_database("latin1")).await;
    assert!(line.contains("LATIN1") && line.contains("UTF8"), "{line}");

    let store = open_migrated(&create_database("sql_ascii")).await;
    publish(&store, "注文").await;
    assert_eq!(read_event_types(&store).await, ["注文"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn opening_neither_requires_nor_creates_tables() {
    let database = ScratchDatabase::new();
    let store = PostgresStore::connect(&database.url()).await.unwrap();
    store.begin(TransactionKind::Application).await.unwrap().commit().await.unwrap();
    assert_matches!(store.check_health().await, Err(StoreError::SchemaBehind { found: 0, required: 2, .. }));
    assert_matches!(store.get_bounds().await, Err(StoreError::SchemaBehind { .. }));
    let staged = store.begin(TransactionKind::Application).await.unwrap().stage(&[create_event("a")]).await;
    assert_matches!(staged, Err(StoreError::SchemaBehind { .. }));
    assert_eq!(database.psql("select to_regnamespace('sendoff') is null"), "t");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn error_for_missing_tables_names_the_schema() {
    let (_store, database) = create_store().await;
    let store = PostgresStore::connect(&add_parameter(&database.url(), "schema", "events")).await.unwrap();
    let errors = [
        store.check_health().await.unwrap_err(),
        store.get_bounds().await.unwrap_err(),
        store.read_headers(0, 1).await.unwrap_err(),
        store.append_events(&[create_event("a")]).await.unwrap_err(),
    ];
    for error in errors {
        assert!(error.to_string().contains(r#"in the schema "events""#), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn newer_schema_is_refused() {
    let (store, database) = create_store().await;
    database.psql("insert into sendoff.format_version values (3)");
    let opened = PostgresStore::connect(&database.url()).await.map(drop);
    for result in [opened, store.check_health().await, store.migrate().await] {
        assert_matches!(result, Err(StoreError::SchemaAhead { found: 3, known: 2 }));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn application_pool_supplies_its_hooks_serves_only_transactions_and_stays_open() {
    let database = ScratchDatabase::new();
    let options = PgPoolOptions::new().max_connections(1).after_connect(|connection, _| {
        Box::pin(async move { connection.execute("set application_name = hooked").await.map(drop) })
    });
    let pool = options.connect(&database.url()).await.unwrap();
    let store = PostgresStore::from_pool(pool.clone()).await.unwrap();

    let only_connection = pool.acquire().await.unwrap();
    store.migrate().await.unwrap();
    acquire_lane(&store, 0).await;
    assert_eq!(count_sessions(&database, "application_name = 'hooked'"), 2);
    drop(only_connection);

    store.close().await;
    let setting: String = sqlx::query_scalar("show enable_seqscan").fetch_one(&pool).await.unwrap();
    assert_eq!(setting, "on");
}
