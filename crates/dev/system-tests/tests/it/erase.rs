//! Erasing events while workers run.

use crate::support::*;
use sendoff::{
    FailureState, HandlerError, StoreError,
    admin::{EraseTarget, Retention},
    ports::{Decorated, Store, StoreDecorator, TrailRecord},
};

fn build_secret_event(key: &str, label: &str) -> Envelope {
    Envelope::builder("shop.event", label).key(key).tenant_id(key).metadata_value("name", label).build().unwrap()
}

/// Every payload, metadata and error text that the store has for `events`.
async fn read_stored_text(sendoff: &Sendoff, events: &[Envelope]) -> Result<String> {
    let mut text = String::new();
    for event in events {
        text += &serde_json::to_string(&sendoff.admin().event(event.event_id()).await?)?;
    }
    for row in list_deliveries(sendoff).await? {
        text += &serde_json::to_string(&(row.entry.event, row.error))?;
    }
    Ok(text)
}

on!(every store => dead_letter_and_the_events_behind_it_are_erased);
async fn dead_letter_and_the_events_behind_it_are_erased(db: &Db) -> Result<()> {
    db.open_migrated().await?;
    let (sendoff, probe) = (db.builder().await?.trail().build()?, Probe::default());
    let events = ["secret-dead", "secret-held"].map(|label| build_secret_event("k", label));
    publish(&sendoff, events.clone()).await?;
    let main = probe.main_with(async |event| match get_label(&event) {
        label if label.ends_with("dead") => Err(HandlerError::permanent(label)),
        _ => Ok(()),
    });
    let worker = sendoff.worker().subscribe(main).start().await?;
    wait_until("the trail has the error", async || {
        Ok(sendoff
            .admin()
            .event(events[0].event_id())
            .await?
            .unwrap()
            .trail
            .iter()
            .any(|record| record.error.is_some()))
    })
    .await?;
    wait_until("an event is held", async || Ok(list_deliveries_in(&sendoff, FailureState::Held).await?.len() == 1))
        .await?;

    let target = EraseTarget::Key("k".into());
    let preview = sendoff.admin().preview_erase(&target).await?;
    assert_eq!((preview.event_count, preview.dead_letter_count), (2, 1));
    assert_eq!(read_log_labels(&sendoff).await?, ["secret-dead", "secret-held"]);
    assert_eq!(sendoff.admin().erase(&target).await?, preview);
    let text = read_stored_text(&sendoff, &events).await?;
    assert!(!text.contains("secret") && text.contains("erased"), "{text}");
    assert_eq!(sendoff.admin().erase(&EraseTarget::EventId(events[0].event_id())).await?.event_count, 0);

    publish(&sendoff, [build_secret_event("k", "later")]).await?;
    assert_eq!(probe.wait_for(1).await?, ["later"]);
    worker.stop().await;
    sendoff.worker().subscribe(probe.subscriber("future")).run_until_idle().await?;
    assert_eq!(probe.labels(), ["later", "later"]);
    Ok(())
}

on!(every store => events_in_a_workers_memory_are_not_delivered);
async fn events_in_a_workers_memory_are_not_delivered(db: &Db) -> Result<()> {
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    let events = Vec::from_iter((0..1200).map(|number| build_secret_event("k", &format!("secret-{number}"))));
    publish(&sendoff, events.iter().cloned().chain([build_secret_event("other", "kept")])).await?;
    let handler_gate = gate.clone();
    let main = probe.main_with(move |_| handler_gate.clone().pass());
    let worker = sendoff.worker().subscribe(main).start().await?;
    gate.wait_for_arrival().await?;

    assert_eq!(sendoff.admin().erase(&EraseTarget::Tenant("k".into())).await?.event_count, 1200);
    gate.open();
    worker.idle().await;
    assert_eq!(probe.labels(), ["kept"]);
    assert!(!read_stored_text(&sendoff, &events[..3]).await?.contains("secret"));
    worker.stop().await;
    Ok(())
}

on!(every store => rows_that_outlived_the_log_are_erased);
async fn rows_that_outlived_the_log_are_erased(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let events = ["dead-secret", "kept"].map(|label| build_secret_event("k", label));
    publish(&sendoff, events.clone()).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_until_idle().await?;
    sendoff.admin().maintain(&Retention { events: Duration::ZERO, ..Retention::default() }).await?;

    let erasure = sendoff.admin().erase(&EraseTarget::EventId(events[0].event_id())).await?;
    assert_eq!((erasure.event_count, erasure.dead_letter_count), (1, 1));
    assert!(erasure.unreachable[0].contains("main") && erasure.unreachable[1].contains("brokers"), "{erasure:?}");
    assert!(!read_stored_text(&sendoff, &events).await?.contains("secret"));
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_until_idle().await?;
    assert_eq!(probe.labels(), ["kept"]);
    Ok(())
}

on!(every store => drain_skips_erased_entries);
async fn drain_skips_erased_entries(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let outbox = sendoff.outbox();
    let ids = outbox
        .add_events(
            [("k", "retried"), ("k", "unread"), ("other", "kept")].map(|(key, label)| build_secret_event(key, label)),
        )
        .await?;
    assert_eq!(outbox.increment_retry(ids[0], "secret").await?, Marked::Done);
    sendoff.admin().erase(&EraseTarget::Key("k".into())).await?;
    assert_eq!(get_labels(outbox.get_pending_events(1).await?.iter().map(|entry| &entry.event)), ["kept"]);
    assert_eq!(outbox.get_stats().await?.pending, 1);
    Ok(())
}

on!(every store => erased_retry_and_delay_leave_no_row_and_no_error);
async fn erased_retry_and_delay_leave_no_row_and_no_error(db: &Db) -> Result<()> {
    db.open_migrated().await?;
    let (sendoff, probe) = (db.builder().await?.trail().build()?, Probe::default());
    let delayed = build_delayed_event("k", "secret-delayed", OffsetDateTime::now_utc() + HOUR);
    let events = [build_secret_event("k", "secret-retrying"), delayed];
    publish(&sendoff, events.clone()).await?;
    let main = probe.main_with(async |event| match get_label(&event) {
        label if label.starts_with("secret") => Err(HandlerError::later(HOUR)),
        _ => Ok(()),
    });
    let worker = sendoff.worker().subscribe(main).start().await?;
    wait_until("both have rows", async || Ok(list_deliveries(&sendoff).await?.len() == 2)).await?;

    sendoff.admin().erase(&EraseTarget::Key("k".into())).await?;
    publish(&sendoff, [build_secret_event("k", "later")]).await?;
    assert_eq!(probe.wait_for(1).await?, ["later"]);
    wait_until("no row is left", async || Ok(list_deliveries(&sendoff).await?.is_empty())).await?;
    worker.stop().await;
    assert!(!read_stored_text(&sendoff, &events).await?.contains("secret"));
    Ok(())
}

struct SlowTrail(Arc<dyn Store>);

impl StoreDecorator for SlowTrail {
    fn get_inner(&self) -> &dyn Store {
        &*self.0
    }

    async fn append_trail(&self, records: &[TrailRecord]) -> Result<(), StoreError> {
        tokio::time::sleep(Duration::from_secs(1)).await;
        self.0.append_trail(records).await
    }
}

on!(every store => error_that_a_worker_has_yet_to_write_is_erased);
async fn error_that_a_worker_has_yet_to_write_is_erased(db: &Db) -> Result<()> {
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    let events = [build_secret_event("k", "secret")];
    publish(&sendoff, events.clone()).await?;
    let store = Arc::new(Decorated(SlowTrail(sendoff.store()?.clone())));
    let handler_gate = gate.clone();
    let main = probe.main_with(move |event| {
        let gate = handler_gate.clone();
        async move { gate.pass().await.and(Err(HandlerError::permanent(get_label(&event)))) }
    });
    let worker = Sendoff::builder().store(store).trail().build()?.worker().subscribe(main).start().await?;
    gate.wait_for_arrival().await?;
    gate.open();

    sendoff.admin().erase(&EraseTarget::Key("k".into())).await?;
    worker.stop().await;
    let text = read_stored_text(&sendoff, &events).await?;
    assert!(!text.contains("secret"), "{text}");
    Ok(())
}
