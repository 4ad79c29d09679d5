//! Keys whose handlers are slow, and whose backlogs fill the window, delay no other key.

use crate::support::*;

/// Publishes `backlog` in two parts, whose handlers hang, and another key's event behind each.
async fn overtake_hung_keys(db: &Db, backlog: Vec<Envelope>) -> Result<()> {
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    let handler_gate = gate.clone();
    let main = probe.main_with(move |event| {
        let gate = handler_gate.clone();
        async move { if event.key() == Some("other") { Ok(()) } else { gate.pass().await } }
    });
    let worker = start_worker(db, main.timeout(HOUR)).await?;
    // The first part alone exceeds the window.
    let (first_part, second_part) = backlog.split_at(backlog.len() * 19 / 20);
    for (index, part) in [first_part, second_part].into_iter().enumerate() {
        publish(&sendoff, part.to_vec()).await?;
        publish(&sendoff, [build_keyed_event("other", "other")]).await?;
        probe.wait_for(index + 1).await?;
    }
    gate.open();
    worker.idle().await;
    assert_once_in_key_order(&probe.events()[2..], backlog.len());
    assert_eq!(list_deliveries(&sendoff).await?.len(), 0);
    Ok(())
}

on!(every store => key_with_large_events_delays_no_other_key);
async fn key_with_large_events_delays_no_other_key(db: &Db) -> Result<()> {
    let padding = "x".repeat(900_000);
    overtake_hung_keys(db, (0..30).map(|n| build_keyed_event("slow", &format!("{n} {padding}"))).collect()).await
}

on!(every store => twelve_keys_with_long_backlogs_delay_no_other_key);
async fn twelve_keys_with_long_backlogs_delay_no_other_key(db: &Db) -> Result<()> {
    let build_event = |number: usize| build_keyed_event(&(number % 12).to_string(), &number.to_string());
    overtake_hung_keys(db, (0..LONG_BACKLOG_COUNT).map(build_event).collect()).await
}
