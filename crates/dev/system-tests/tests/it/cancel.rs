//! Cancelling delayed events.

use crate::support::*;
use sendoff::{CancelTarget, Cancellation, FailureState, UnitOfWork, WaitError};

async fn cancel_key(sendoff: &Sendoff, key: &str) -> Result<Cancellation> {
    let mut unit = sendoff.begin().await?;
    let cancellation = sendoff.cancel_on_commit(&mut unit, CancelTarget::Key(key.into())).await?;
    unit.commit().await?;
    Ok(cancellation)
}

on!(every store => no_present_or_future_consumer_gets_a_cancelled_event);
async fn no_present_or_future_consumer_gets_a_cancelled_event(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let reminder = build_delayed_event("k", "reminder", OffsetDateTime::now_utc() + HOUR);
    publish(&sendoff, [reminder.clone(), build_keyed_event("k", "plain")]).await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    assert_eq!(list_deliveries_in(&sendoff, FailureState::Delayed).await?.len(), 1);

    assert_eq!(cancel_key(&sendoff, "k").await?, Cancellation { cancelled_count: 1, too_late_count: 0 });
    assert_eq!(list_deliveries(&sendoff).await?, []);
    sendoff.worker().subscribe(probe.main()).subscribe(probe.subscriber("future")).run_until_idle().await?;
    assert_eq!(probe.labels(), ["plain", "plain"]);
    assert_eq!(read_log_labels(&sendoff).await?, ["plain"]);
    assert_eq!(get_labels(sendoff.outbox().get_pending_events(1).await?.iter().map(|entry| &entry.event)), ["plain"]);
    assert_eq!(list_deliveries(&sendoff).await?, []);

    let report = sendoff.admin().event(reminder.event_id()).await?.unwrap();
    assert!(report.publications[0].deliveries.iter().all(|delivery| delivery.state.as_str() == "cancelled"));
    let waited = sendoff.wait_until_handled("main", reminder.event_id(), HOUR).await;
    assert!(matches!(waited, Err(WaitError::Removed { .. })), "{waited:?}");
    Ok(())
}

/// Returns an open unit that has cancelled `key`, with the due time of its event. A slow machine needs a longer delay.
async fn begin_cancel(sendoff: &Sendoff, key: &str) -> Result<(UnitOfWork, OffsetDateTime)> {
    for exponent in 0.. {
        let due_at = OffsetDateTime::now_utc() + Duration::from_millis(500 << exponent);
        let event =
            Envelope::builder("shop.event", &format!("{key}-{exponent}")).key(key).deliver_at(due_at).build()?;
        publish(sendoff, [event.clone()]).await?;
        let mut unit = sendoff.begin().await?;
        if sendoff.cancel_on_commit(&mut unit, CancelTarget::EventId(event.event_id())).await?.cancelled_count == 1 {
            return Ok((unit, due_at));
        }
    }
    unreachable!()
}

on!(every store => event_that_is_due_before_the_commit_waits_for_its_outcome);
async fn event_that_is_due_before_the_commit_waits_for_its_outcome(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(probe.main()).start().await?;
    for (key, should_commit) in [("committed", true), ("rolled-back", false)] {
        let (unit, due_at) = begin_cancel(&sendoff, key).await?;
        let count_calls = || {
            probe.events().iter().filter(|event| event.deliver_at() >= Some(due_at - Duration::from_micros(1))).count()
        };
        if db.is_sqlite() {
            tokio::time::sleep((due_at - OffsetDateTime::now_utc()).unsigned_abs() + Duration::from_millis(300)).await;
        } else {
            // An event that is due later shows that the worker has passed this one, and that it delays no other.
            publish(&sendoff, [build_delayed_event("other", key, due_at + Duration::from_millis(1))]).await?;
            wait_until("the later event is handled", async || Ok(probe.labels().contains(&key.to_owned()))).await?;
        }
        let call_count = count_calls();
        assert_eq!(call_count, usize::from(!db.is_sqlite()));
        if should_commit {
            unit.commit().await?;
            worker.idle().await;
            assert_eq!(count_calls(), call_count);
        } else {
            unit.rollback().await?;
            wait_until("the event is handled", async || Ok(count_calls() == call_count + 1)).await?;
        }
    }
    worker.stop().await;
    Ok(())
}

on!(postgres => event_that_is_published_after_the_rollback_keeps_its_key_order);
async fn event_that_is_published_after_the_rollback_keeps_its_key_order(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(probe.main()).start().await?;
    let (unit, due_at) = begin_cancel(&sendoff, "k").await?;
    publish(&sendoff, [build_delayed_event("other", "marker", due_at + Duration::from_millis(1))]).await?;
    wait_until("the worker has passed it", async || Ok(probe.labels().contains(&"marker".to_owned()))).await?;
    let handled_count = probe.labels().len();

    unit.rollback().await?;
    publish(&sendoff, [build_keyed_event("k", "later")]).await?;
    assert_eq!(probe.wait_for(handled_count + 2).await?.last().unwrap(), "later");
    worker.stop().await;
    Ok(())
}

on!(every store => key_with_thousands_of_delayed_events_is_cancelled);
async fn key_with_thousands_of_delayed_events_is_cancelled(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let due_at = OffsetDateTime::now_utc() + HOUR;
    publish(&sendoff, (0..2500).map(|_| build_delayed_event("k", "reminder", due_at))).await?;
    publish(&sendoff, [build_delayed_event("other", "kept", due_at)]).await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    assert_eq!(cancel_key(&sendoff, "k").await?, Cancellation { cancelled_count: 2500, too_late_count: 0 });
    assert_eq!(list_deliveries(&sendoff).await?.len(), 1);
    assert_eq!(cancel_key(&sendoff, "k").await?, Cancellation::default());
    Ok(())
}

on!(every store => due_event_is_too_late_and_a_bad_key_leaves_the_unit_usable);
async fn due_event_is_too_late_and_a_bad_key_leaves_the_unit_usable(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_delayed_event("k", "due", OffsetDateTime::now_utc())]).await?;
    assert!(cancel_key(&sendoff, "k").await?.is_too_late());

    let mut unit = sendoff.begin().await?;
    for (key, expected) in [("a\0".to_owned(), "NUL"), ("x".repeat(501), "key has 501 characters; the limit is 500")] {
        let error = sendoff.cancel_on_commit(&mut unit, CancelTarget::Key(key)).await.unwrap_err();
        assert!(matches!(&error, Error::Invalid(_)) && error.to_string().contains(expected), "{error}");
    }
    sendoff.publish_committing(unit, build_event("next")).await?;
    assert_eq!(read_log_labels(&sendoff).await?, ["due", "next"]);
    Ok(())
}
