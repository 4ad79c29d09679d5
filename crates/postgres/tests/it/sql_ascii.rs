//! A SQL_ASCII database stores bytes that are not UTF-8. Here that is `\351`, Latin-1's `é`.

use crate::support::*;
use sendoff_core::{EventLog, Store};
use sendoff_postgres::PostgresStore;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn publish_refuses_invalid_utf8_and_names_the_field() {
    let database = create_sql_ascii_database();
    let store = open_migrated(&database.url()).await;
    let text_fields = ["source", "key", "aggregate_type", "aggregate_id", "tenant_id", "metadata"];
    let mut calls = text_fields.map(|field| (field, format!(r#"'a', '1', {field} => E'{{"\351": 1}}'"#))).to_vec();
    calls.extend([("event_type", r"E'\351', '1'".to_owned()), ("payload", r#"'a', E'"\351"'"#.to_owned())]);
    for (field, arguments) in calls {
        let error = store.pool().execute(AssertSqlSafe(format!("select sendoff.publish({arguments})"))).await;
        assert_eq!(error.unwrap_err().as_database_error().unwrap().message(), format!("{field} is not valid UTF-8"));
    }
    assert!(read_event_types(&store).await.is_empty());
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn migration_replaces_each_invalid_event_by_a_placeholder_that_keeps_its_bytes() {
    let database = create_sql_ascii_database();
    database.psql(sendoff_migrations::POSTGRES[0]);
    database.psql(
        r#"select sendoff.publish('before', '"é"');
           select sendoff.publish('bad.payload', E'"caf\351"', key => 'k', schema_version => 2);
           select sendoff.seal();
           select sendoff.publish('after', '1')"#,
    );
    // It commits only after the migration's first scan.
    let mut publisher = PgConnection::connect(&database.url()).await.unwrap();
    publisher.execute(r"begin; select sendoff.publish(E'bad.\351', '1', key => E'\351')").await.unwrap();
    let store = PostgresStore::connect(&database.url()).await.unwrap();
    let commit = async {
        wait_until("the migration waits", async || count_sessions(&database, "wait_event_type = 'Lock'") == 1).await;
        publisher.execute("commit").await
    };
    let (migrated, committed) = tokio::join!(store.migrate(), commit);
    migrated.unwrap();
    committed.unwrap();

    let entries = read_log(&store).await;
    let events = entries.iter().map(|entry| &entry.event);
    let stored = events.map(|event| (event.event_type(), event.key(), event.schema_version(), event.payload()));
    let bad_payload =
        r#"{"invalid_utf8" : ["payload"], "schema_version" : 2, "metadata" : null, "payload" : "\"caf\\351\""}"#;
    let bad_type =
        r#"{"invalid_utf8" : ["event_type","key"], "schema_version" : 1, "metadata" : null, "payload" : "1"}"#;
    let expected = [
        ("before", None, 1, r#""é""#),
        ("bad.payload", Some("k"), 0, bad_payload),
        ("after", None, 1, "1"),
        (r"bad.\351", Some(r"\351"), 0, bad_type),
    ];
    assert_eq!(Vec::from_iter(stored), expected);
    assert_eq!(store.read_headers(0, 10).await.unwrap().len(), 4);

    let insert = r"insert into sendoff.event (published_at, event_id, schema_version, event_type, source, payload)
                   values (now(), gen_random_uuid(), 1, 'a', E'\351', '1')";
    let error = publisher.execute(insert).await.unwrap_err();
    assert_eq!(error.as_database_error().unwrap().code().unwrap(), "22021");
}
