//! Moving between formats. `crates/cli/tests/it/stored_data.rs` checks what each format's fixtures hold.

use crate::support::*;
use sendoff::{Error, StoreError};
use std::assert_matches;

const WORKER: &str = "00000000000000000000000000000001";

/// The statements by which a 0.1.0 worker renews its lease, takes a lane, stores progress and deletes events.
fn list_format_1_worker_statements(db: &Db) -> [String; 4] {
    if db.is_postgres() {
        [
            format!("select sendoff.heartbeat('{WORKER}', 'old', '{{main}}', '{{}}', '1 second')"),
            format!("select kind from sendoff.acquire('main', '{WORKER}', '{{0}}')"),
            format!("select sendoff.advance('main', '{WORKER}', '{{}}')"),
            "select sendoff.prune(0, '7 days', 5000)".to_owned(),
        ]
    } else {
        [
            format!("REPLACE INTO sendoff_workers VALUES (x'{WORKER}', 0, 'old', '[\"main\"]', '[]')"),
            "UPDATE sendoff_tokens SET last = last + 1".to_owned(),
            "UPDATE sendoff_lanes SET updated_at = 0".to_owned(),
            "SELECT min(position) FROM sendoff_lanes".to_owned(),
        ]
    }
}

/// The statement by which 0.1.0 publishes.
fn build_format_1_insert(db: &Db, label: &str) -> String {
    if db.is_postgres() {
        format!(
            "insert into sendoff.event (event_id, event_type, source, published_at, schema_version, payload)
             values (gen_random_uuid(), 'plain', 'app', now(), 1, '{label}')"
        )
    } else {
        format!(
            "INSERT INTO sendoff_outbox (stored_at, event_id, event_type, source, timestamp, schema_version, payload)
             VALUES (0, randomblob(16), 'plain', 'app', 0, 1, '{label}')"
        )
    }
}

/// A format 1 database with the subscriber `main` and one pending event.
async fn create_format_1(db: &Db) -> Result<()> {
    if db.is_postgres() {
        db.execute(sendoff_migrations::POSTGRES[0]).await?;
        db.execute("select sendoff.register('main', 'subscriber', '{*}', 1, 0)").await?;
    } else {
        db.execute(sendoff_migrations::SQLITE[0]).await?;
        db.execute("INSERT INTO sendoff_consumers VALUES ('main', 'subscriber', '[\"*\"]', 0)").await?;
        let columns = "subscriber, lane, token, position, finished, updated_at";
        db.execute(&format!("INSERT INTO sendoff_lanes ({columns}) VALUES ('main', 0, 1, 0, '[]', 0)")).await?;
    }
    db.execute(&build_format_1_insert(db, "1")).await
}

async fn deliver_pending(sendoff: &Sendoff) -> Result<Vec<String>> {
    let probe = Probe::default();
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    Ok(sorted(probe.labels()))
}

on!(sqlite, postgres => format_1_process_left_running_can_only_publish);
async fn format_1_process_left_running_can_only_publish(db: &Db) -> Result<()> {
    create_format_1(db).await?;
    for statement in list_format_1_worker_statements(db) {
        db.execute(&statement).await?;
    }
    let sendoff = db.open().await?;
    assert_matches!(sendoff.health().await, Err(Error::Store(StoreError::SchemaBehind { found: 1, required: 2, .. })));
    let status_error = sendoff.admin().status().await.unwrap_err().to_string();
    assert!(status_error.contains("run `sendoff migrate`"), "{status_error}");

    sendoff.migrate().await?;
    for statement in list_format_1_worker_statements(db) {
        assert!(db.execute(&statement).await.is_err(), "{statement} still runs");
    }
    db.execute(&build_format_1_insert(db, "2")).await?;
    assert_eq!(deliver_pending(&sendoff).await?, ["1", "2"]);
    Ok(())
}

on!(sqlite, postgres => printed_sql_upgrades_format_1_without_rewriting_the_log);
async fn printed_sql_upgrades_format_1_without_rewriting_the_log(db: &Db) -> Result<()> {
    create_format_1(db).await?;
    let storage = match db.is_postgres() {
        true => "select pg_relation_filenode('sendoff.event') || ' ' || pg_relation_filenode('sendoff.seal')",
        false => "select rootpage || sql from sqlite_schema where name = 'sendoff_outbox'",
    };
    let storage_before = db.query_column(storage).await?;
    let upgrade = format!("begin; {} commit", sendoff::migration_sql(&db.url)?);
    db.execute(&upgrade).await?;
    assert_eq!(db.query_column(storage).await?, storage_before);
    let sendoff = db.open().await?;
    assert_eq!(deliver_pending(&sendoff).await?, ["1"]);

    db.execute(&upgrade).await?;
    publish(&sendoff, [build_event("2")]).await?;
    assert_eq!(deliver_pending(&sendoff).await?, ["2"]);
    Ok(())
}

on!(sqlite, postgres => newer_format_is_accepted_while_it_supports_this_code);
async fn newer_format_is_accepted_while_it_supports_this_code(db: &Db) -> Result<()> {
    let record_format = async |format: u32, oldest_supported: u32| {
        let sql = match db.is_postgres() {
            true => format!("insert into sendoff.format_version values ({format}, now(), {oldest_supported})"),
            false => format!(
                "insert into sendoff_migrations values ({format});
                 insert into sendoff_compatibility values ({format}, {oldest_supported})"
            ),
        };
        db.execute(&sql).await
    };
    let running = db.open_migrated().await?;
    record_format(3, 2).await?;
    running.health().await?;
    let restarted = db.open().await?;
    restarted.migrate().await?;
    publish(&restarted, [build_event("1")]).await?;
    assert_eq!(deliver_pending(&restarted).await?, ["1"]);

    record_format(4, 3).await?;
    assert_matches!(running.health().await, Err(Error::Store(StoreError::SchemaAhead { found: 4, known: 2 })));
    Ok(())
}
