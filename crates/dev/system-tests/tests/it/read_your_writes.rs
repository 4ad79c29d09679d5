//! `Sendoff::wait_until_handled`. The waiting handle shares only the database with the worker's.

use crate::support::*;
use sendoff::{Uuid, WaitError};
use std::{
    assert_matches,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

const SHORT_TIMEOUT: Duration = Duration::from_millis(50);

async fn publish_for_id(sendoff: &Sendoff, event: Envelope) -> Result<Uuid> {
    publish(sendoff, [event.clone()]).await?;
    Ok(event.event_id())
}

on!(memory, sqlite, postgres, pgbouncer => wait_returns_only_after_the_handler_has_succeeded);
async fn wait_returns_only_after_the_handler_has_succeeded(db: &Db) -> Result<()> {
    let (sendoff, waiter, probe, gate) =
        (db.open_migrated().await?, db.open().await?, Probe::default(), Gate::default());
    let handler_gate = gate.clone();
    let subscriber = probe.main_with(move |_| {
        let gate = handler_gate.clone();
        async move { if sendoff::attempt() == Some(1) { Err("down".into()) } else { gate.pass().await } }
    });
    let _worker = sendoff.worker().subscribe(subscriber.retry(fast_retries(3))).start().await?;
    let event_id = publish_for_id(&waiter, build_event("a")).await?;
    gate.wait_for_arrival().await?;
    assert_matches!(waiter.wait_until_handled("main", event_id, SHORT_TIMEOUT).await, Err(WaitError::TimedOut { .. }));

    gate.open();
    waiter.wait_until_handled("main", event_id, Duration::MAX).await?;
    assert_eq!(probe.labels(), ["a"]);
    Ok(())
}

on!(memory, sqlite, postgres, pgbouncer => concurrent_waits_share_their_commit_requests);
async fn concurrent_waits_share_their_commit_requests(db: &Db) -> Result<()> {
    let (sendoff, probe, request_count) = (db.open_migrated().await?, Probe::default(), Arc::new(AtomicUsize::new(0)));
    let counter = request_count.clone();
    let waiter = intercept_store(&db.open().await?, move |method| {
        counter.fetch_add(usize::from(method == "notify_workers"), Relaxed);
        Ok(())
    })?;
    let _worker = sendoff.worker().subscribe(probe.main()).start().await?;
    let started_at = std::time::Instant::now();
    for round in 1..=3 {
        let events = build_numbered_events("plain", 0..20);
        publish(&waiter, events.clone()).await?;
        let waits = events.iter().map(|event| waiter.wait_until_handled("main", event.event_id(), TIMEOUT));
        futures_util::future::try_join_all(waits).await?;
        assert_eq!(probe.count(), round * 20);
    }
    // A request that is cancelled with its wait is repeated by the next wait.
    let max_count = 4 + started_at.elapsed().as_millis() as usize / 100;
    assert!(request_count.load(Relaxed) <= max_count, "{request_count:?} requests for 60 waits");
    Ok(())
}

on!(every store => wait_fails_for_a_dead_letter_and_for_what_it_holds);
async fn wait_fails_for_a_dead_letter_and_for_what_it_holds(db: &Db) -> Result<()> {
    let (sendoff, waiter, is_fixed) = (db.open_migrated().await?, db.open().await?, Arc::new(AtomicBool::new(false)));
    let fail_until_fixed = async |is_fixed: Arc<AtomicBool>, event: Envelope| {
        if is_fixed.load(Relaxed) { Ok(()) } else { fail_by_label(event).await }
    };
    let handler = sendoff::with_state(is_fixed.clone(), fail_until_fixed);
    let _worker = sendoff.worker().subscribe(Subscriber::from_fn("main", Start::Beginning, handler)).start().await?;
    let replayed_id = publish_for_id(&waiter, build_keyed_event("k", "dead-replayed")).await?;
    let held_id = publish_for_id(&waiter, build_keyed_event("k", "held")).await?;
    let resolved_id = publish_for_id(&waiter, build_event("dead-resolved")).await?;
    let wait = async |event_id| waiter.wait_until_handled("main", event_id, HOUR).await;

    let Err(WaitError::DeadLetter { id, error, .. }) = wait(replayed_id).await else {
        panic!("expected a dead letter")
    };
    assert_eq!(error, "refused");
    assert_matches!(wait(held_id).await, Err(WaitError::Held { dead_letter_id, .. }) if dead_letter_id == id);
    let Err(WaitError::DeadLetter { id: other_id, .. }) = wait(resolved_id).await else {
        panic!("expected a dead letter")
    };

    is_fixed.store(true, Relaxed);
    assert_eq!(waiter.dlq().mark_retrying(id).await?, Marked::Done);
    assert_eq!(waiter.dlq().mark_resolved(other_id, "ada").await?, Marked::Done);
    wait(replayed_id).await?;
    wait(held_id).await?;
    assert_matches!(wait(resolved_id).await, Err(WaitError::Resolved { .. }));
    Ok(())
}

on!(every store => wait_that_can_never_succeed_fails_at_once);
async fn wait_that_can_never_succeed_fails_at_once(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    sendoff.worker().subscribe(Probe::default().main().types(["order.*"])).run_until_idle().await?;
    let event_id = publish_for_id(&sendoff, build_event("a")).await?;
    let wait = async |subscriber, event_id| sendoff.wait_until_handled(subscriber, event_id, HOUR).await;
    assert_matches!(wait("main", event_id).await, Err(WaitError::NotSubscribed { .. }));
    assert_matches!(wait("main", Uuid::new_v4()).await, Err(WaitError::UnknownEvent(_)));
    assert_matches!(wait("other", event_id).await, Err(WaitError::Failed(Error::UnknownSubscriber(_))));
    assert_matches!(wait("", event_id).await, Err(WaitError::Failed(Error::Invalid(_))));
    Ok(())
}

on!(every store => pruned_event_that_is_cancelled_during_the_wait_is_not_handled);
async fn pruned_event_that_is_cancelled_during_the_wait_is_not_handled(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let event_id = publish_for_id(&sendoff, build_delayed_event("k", "a", OffsetDateTime::now_utc() + HOUR)).await?;
    sendoff.worker().subscribe(Probe::default().main()).run_until_idle().await?;
    let retention = sendoff::admin::Retention { events: Duration::ZERO, ..<_>::default() };
    assert_eq!(sendoff.admin().maintain(&retention).await?.events, 1);

    let read_count = Arc::new(AtomicUsize::new(0));
    let counter = read_count.clone();
    let waiter = intercept_store(&sendoff, move |method| {
        counter.fetch_add(usize::from(method == "list_delivery_records"), Relaxed);
        Ok(())
    })?;
    let cancel = async {
        wait_until("the wait polls", async || Ok(read_count.load(Relaxed) > 2)).await?;
        let mut unit = sendoff.begin().await?;
        let _ = sendoff.cancel_on_commit(&mut unit, sendoff::CancelTarget::EventId(event_id)).await?;
        anyhow::Ok(unit.commit().await?)
    };
    let (waited, cancelled) = tokio::join!(waiter.wait_until_handled("main", event_id, HOUR), cancel);
    assert_matches!(waited, Err(WaitError::UnknownEvent(_)));
    cancelled
}
