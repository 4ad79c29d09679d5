//! `migrate` on tables that were truncated, or loaded from a schema-only dump.

use crate::support::*;

/// Empties sendoff's tables whose names pass `is_selected`. On SQLite the names have their prefix.
async fn empty_tables(db: &Db, is_selected: impl Fn(&str) -> bool) -> Result<()> {
    let (list, schema) = match db.is_sqlite() {
        true => ("select name from sqlite_schema where type = 'table' and name glob 'sendoff_*'", ""),
        false => ("select tablename::text from pg_tables where schemaname = 'sendoff'", "sendoff."),
    };
    for table in db.query_column(list).await?.iter().filter(|table| is_selected(table)) {
        db.execute(&format!("delete from {schema}{table}")).await?;
    }
    Ok(())
}

/// A store in which `main` has handled one event, and another is pending.
async fn populate(db: &Db) -> Result<Sendoff> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event("handled")]).await?;
    sendoff.worker().subscribe(Probe::default().main()).run_due().await?;
    publish(&sendoff, [build_event("pending")]).await?;
    sendoff.admin().status().await?;
    Ok(sendoff)
}

/// Migrates, publishes `new`, and returns what `main` is given.
async fn migrate_and_deliver(sendoff: &Sendoff) -> Result<Vec<String>> {
    let probe = Probe::default();
    sendoff.migrate().await?;
    sendoff.health().await?;
    publish(sendoff, [build_event("new")]).await?;
    sendoff.worker().subscribe(probe.main()).run_due().await?;
    Ok(sorted(probe.labels()))
}

fn is_version_table(table: &str) -> bool {
    matches!(table, "format_version" | "sendoff_migrations")
}

on!(sqlite, postgres => migrate_repairs_tables_that_were_all_emptied);
async fn migrate_repairs_tables_that_were_all_emptied(db: &Db) -> Result<()> {
    let sendoff = populate(db).await?;
    // Test suites often spare the table of migrations.
    for spares_versions in [false, true] {
        empty_tables(db, |table| !(spares_versions && is_version_table(table))).await?;
        if db.is_postgres() {
            for result in [sendoff.health().await, sendoff.admin().status().await.map(drop)] {
                assert!(result.unwrap_err().to_string().contains("run `sendoff migrate`"));
            }
        }
        assert_eq!(migrate_and_deliver(&sendoff).await?, ["new"]);
    }
    Ok(())
}

on!(postgres => migrate_repairs_a_schema_only_dump_of_either_format);
async fn migrate_repairs_a_schema_only_dump_of_either_format(db: &Db) -> Result<()> {
    let format_1 = Db::postgres();
    format_1.execute(sendoff_migrations::POSTGRES[0]).await?;
    populate(db).await?;
    for source in [db, &format_1] {
        let copy = Db::postgres();
        sendoff_test_support::restore(&copy.url, &dump_schema(&source.url));
        assert_eq!(migrate_and_deliver(&copy.open().await?).await?, ["new"]);
    }
    Ok(())
}

on!(sqlite, postgres => migrate_keeps_the_data_if_only_the_versions_were_emptied);
async fn migrate_keeps_the_data_if_only_the_versions_were_emptied(db: &Db) -> Result<()> {
    let sendoff = populate(db).await?;
    empty_tables(db, |table| is_version_table(table) || table == "retention").await?;
    assert_eq!(migrate_and_deliver(&sendoff).await?, ["new", "pending"]);
    Ok(())
}

on!(sqlite, postgres => delivery_continues_if_only_the_events_were_emptied);
async fn delivery_continues_if_only_the_events_were_emptied(db: &Db) -> Result<()> {
    let sendoff = populate(db).await?;
    publish(&sendoff, build_numbered_events("plain", 0..5000)).await?;
    sendoff.admin().status().await?;
    empty_tables(db, |table| matches!(table, "event" | "sendoff_outbox")).await?;
    assert_eq!(migrate_and_deliver(&sendoff).await?, ["new"]);
    Ok(())
}

on!(sqlite, postgres => migrate_refuses_consumers_without_their_progress);
async fn migrate_refuses_consumers_without_their_progress(db: &Db) -> Result<()> {
    let sendoff = populate(db).await?;
    empty_tables(db, |table| matches!(table, "lane" | "sendoff_checkpoints")).await?;
    let error = sendoff.migrate().await.unwrap_err().to_string();
    assert!(error.contains("do not list the same consumers") && error.contains("restore all"), "{error}");
    Ok(())
}

on!(sqlite, postgres => migrate_and_workers_refuse_progress_without_its_log);
async fn migrate_and_workers_refuse_progress_without_its_log(db: &Db) -> Result<()> {
    let sendoff = populate(db).await?;
    empty_tables(db, |table| matches!(table, "event" | "seal" | "sendoff_outbox")).await?;
    if db.is_sqlite() {
        db.execute("delete from sqlite_sequence").await?;
    }
    let error = sendoff.migrate().await.unwrap_err().to_string();
    assert!(error.contains("could skip or repeat events; restore all"), "{error}");
    let error = sendoff.worker().subscribe(Probe::default().main()).run_due().await.unwrap_err().to_string();
    assert!(error.contains("`sendoff migrate`"), "{error}");
    Ok(())
}

on!(postgres => truncating_the_events_with_restart_identity_loses_no_later_event);
async fn truncating_the_events_with_restart_identity_loses_no_later_event(db: &Db) -> Result<()> {
    let (sendoff, probe) = (populate(db).await?, Probe::default());
    // After a restore, a seal ignores the ids that the backup had.
    Backup::create(db)?.restore(db)?;
    sendoff.worker().subscribe(Probe::default().main()).run_until_idle().await?;
    db.execute("truncate sendoff.event restart identity").await?;
    publish(&sendoff, ["1", "2", "3"].map(|label| build_keyed_event("key", label))).await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    assert_eq!(probe.labels(), ["1", "2", "3"]);
    Ok(())
}

on!(postgres => migrate_names_a_schema_that_mixes_two_formats);
async fn migrate_names_a_schema_that_mixes_two_formats(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    // What `pg_restore --clean` of a format 1 backup leaves: its tables, beside the functions of format 2.
    db.execute("alter table sendoff.format_version drop oldest_supported").await?;
    db.execute("delete from sendoff.format_version where version = 2").await?;
    let error = sendoff.migrate().await.unwrap_err().to_string();
    assert!(error.contains("drop the schema, restore the backup again"), "{error}");
    Ok(())
}
