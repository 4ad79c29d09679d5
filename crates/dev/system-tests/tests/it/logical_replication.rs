//! Moving to another server by logical replication, which copies rows and leaves sequences behind.

use crate::support::*;
use sendoff_test_support::{Postgres, psql};

/// Waits until `target` has every row of `source`, and ends the replication.
async fn replicate(source: &Db, target: &Db) -> Result<()> {
    psql(&source.url, "create publication move for all tables");
    psql(&target.url, &format!("create subscription move connection '{}' publication move", source.url));
    let copying = "select srsubstate::text from pg_subscription_rel where srsubstate <> 'r'";
    wait_until("every table is copied", async || Ok(target.query_column(copying).await?.is_empty())).await?;
    psql(&target.url, "drop subscription move");
    Ok(())
}

async fn move_while_a_key_has_a_dead_letter(prepare_target: impl AsyncFnOnce(&Db, &Db) -> Result<()>) -> Result<()> {
    let source_server = Postgres::start_with(&["wal_level=logical", "fsync=off"]);
    let target_server = Postgres::start_with(&["fsync=off", "wal_retrieve_retry_interval=10ms"]);
    let (source, target, probe) =
        (Db::on_server(&source_server.url()), Db::on_server(&target_server.url()), Probe::default());
    source.open_migrated().await?;
    let sendoff = source.builder().await?.trail().build()?;
    publish(&sendoff, ["dead", "1", "2"].map(|label| build_keyed_event("key", label))).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_due().await?;
    // The dead letter keeps its outbox id after its event is pruned.
    assert_eq!(sendoff.admin().maintain(&zero_retention()).await?.events, 3);
    source.execute("select sendoff.publish('plain', '3', key => 'key')").await?;
    prepare_target(&source, &target).await?;
    replicate(&source, &target).await?;

    // Before any seal: from SQL with the least privilege, and from the library beside that open transaction.
    let grant = "create role app; grant usage on schema sendoff to app; grant insert on sendoff.event to app";
    target.execute(grant).await?;
    let mut connection = target.connect_postgres().await?;
    let open = "set role app; begin isolation level serializable; select sendoff.publish('other', '0')";
    sqlx::raw_sql(open).execute(&mut connection).await?;
    let sendoff = target.builder().await?.trail().build()?;
    publish(&sendoff, ["4", "5"].map(|label| build_keyed_event("key", label))).await?;
    sqlx::raw_sql("commit").execute(&mut connection).await?;

    let worker = sendoff.worker().subscribe(probe.main_failing_by_label());
    worker.clone().run_due().await?;
    assert_eq!(probe.labels(), ["0"]);
    sendoff.dlq().resolve(&FailureFilter::default(), "operator").await?;
    worker.run_due().await?;
    assert_eq!(probe.labels(), ["0", "1", "2", "3", "4", "5"]);
    let last_event_id = probe.events()[5].event_id();
    assert!(!sendoff.store()?.list_trail(last_event_id, 10).await?.is_empty(), "the trail accepts records");
    Ok(())
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn key_order_and_publishing_survive_a_move_to_a_schema_only_dump() {
    run_scenario(move_while_a_key_has_a_dead_letter(async |source, target| {
        sendoff_test_support::restore(&target.url, &dump_schema(&source.url));
        Ok(())
    }));
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn key_order_and_publishing_survive_a_move_to_a_server_that_has_published_before() {
    run_scenario(move_while_a_key_has_a_dead_letter(async |_, target| {
        target.open_migrated().await?;
        target.execute("select sendoff.publish('plain', '1')").await?;
        target.execute("truncate sendoff.event, sendoff.seal, sendoff.retention, sendoff.format_version, tally").await
    }));
}
