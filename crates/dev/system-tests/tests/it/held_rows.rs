//! A held row leaves its payload in the log.

use crate::support::*;
use sendoff::admin::Retention;

/// Starts `main`, and waits until `a`, `dead-2` and `b` are held behind the dead letter `dead-1`.
async fn hold_events(sendoff: &Sendoff, probe: &Probe) -> Result<sendoff::RunningWorker> {
    publish(sendoff, ["dead-1", "a", "dead-2", "b"].map(|label| build_keyed_event("k", label))).await?;
    let worker = sendoff.worker().subscribe(probe.main_failing_by_label()).start().await?;
    wait_for_deliveries(sendoff, &["a held 0", "b held 0", "dead-1 dead 1", "dead-2 held 0"]).await?;
    Ok(worker)
}

async fn wait_for_deliveries(sendoff: &Sendoff, expected: &[&str]) -> Result<()> {
    let has_rows = async || {
        let mut rows = describe_deliveries(sendoff).await?;
        rows.retain(|row| !row.contains("resolved"));
        Ok(rows == expected)
    };
    wait_until(&format!("the unresolved rows are {expected:?}"), has_rows).await
}

async fn resolve_dead_letter(sendoff: &Sendoff) -> Result<()> {
    let id = list_dead_letters(sendoff).await?[0].id;
    assert_eq!(sendoff.dlq().mark_resolved(id, "ada").await?, Marked::Done);
    Ok(())
}

async fn list_copied_payloads(db: &Db) -> Result<Vec<String>> {
    let table = if db.is_sqlite() { "sendoff_delivery_bodies" } else { "sendoff.failure" };
    db.query_column(&format!("select payload from {table} where payload is not null order by 1")).await
}

on!(sqlite, postgres => payload_is_copied_only_for_a_dead_letter_or_for_retention);
async fn payload_is_copied_only_for_a_dead_letter_or_for_retention(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = hold_events(&sendoff, &probe).await?;
    assert_eq!(list_copied_payloads(db).await?, [r#""dead-1""#]);

    resolve_dead_letter(&sendoff).await?;
    wait_for_deliveries(&sendoff, &["b held 0", "dead-2 dead 1"]).await?;
    assert_eq!(list_copied_payloads(db).await?, [r#""dead-1""#, r#""dead-2""#]);

    sendoff.admin().maintain(&Retention { events: Duration::ZERO, ..Retention::default() }).await?;
    assert_eq!(read_log_labels(&sendoff).await?, NO_LABELS);
    resolve_dead_letter(&sendoff).await?;
    assert_eq!(probe.wait_for(2).await?, ["a", "b"]);
    worker.stop().await;
    Ok(())
}

on!(sqlite, postgres => held_event_that_was_deleted_by_hand_becomes_a_dead_letter);
async fn held_event_that_was_deleted_by_hand_becomes_a_dead_letter(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = hold_events(&sendoff, &probe).await?;
    let table = if db.is_sqlite() { "sendoff_outbox" } else { "sendoff.event" };
    db.execute(&format!(r#"delete from {table} where payload = '"a"'"#)).await?;

    resolve_dead_letter(&sendoff).await?;
    wait_for_deliveries(&sendoff, &["b held 0", "dead-2 held 0", "null dead 1"]).await?;
    let error = list_dead_letters(&sendoff).await?.remove(0).error.unwrap();
    assert!(error.contains("deleted from the log"), "{error}");
    assert_eq!(probe.labels(), NO_LABELS);
    worker.stop().await;
    Ok(())
}
