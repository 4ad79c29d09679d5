//! The dead-letter repository.

use crate::{outbox::list_pending, support::*};
use sendoff::TypeFilter;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

on!(every store => repeat_updates_the_one_entry_of_a_delivery);
async fn repeat_updates_the_one_entry_of_a_delivery(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_keyed_event("k", "a")]).await?;
    let (dlq, entry) = (sendoff.dlq(), read_log(&sendoff).await?.remove(0));
    let id = dlq.add_failed_event("mail", &entry, "first").await?;
    db.age_deliveries(HOUR).await?;
    let first = dlq.get_failed_event_by_id(id).await?.unwrap();
    assert_eq!((first.state, first.attempts, &first.entry), (FailureState::Dead, 1, &entry));

    assert_eq!(dlq.add_failed_event("mail", &entry, "second").await?, id);
    let second = dlq.get_failed_event_by_id(id).await?.unwrap();
    assert_eq!((second.attempts, second.error.as_deref()), (2, Some("second")));
    assert_eq!(second.first_failed_at, first.first_failed_at);
    assert!(second.last_failed_at > first.last_failed_at);
    assert_ne!(dlq.add_failed_event("audit", &entry, "first").await?, id);
    Ok(())
}

on!(every store => dead_letters_are_filtered_paged_and_counted);
async fn dead_letters_are_filtered_paged_and_counted(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, ["order.a", "order.b", "user.c", "user.d", "user.e"].map(build_event_of_type)).await?;
    let (dlq, log, mut ids) = (sendoff.dlq(), read_log(&sendoff).await?, Vec::new());
    for (entry, subscriber) in log.iter().zip(["mail", "audit", "mail", "mail", "search"]) {
        ids.push(dlq.add_failed_event(subscriber, entry, &format!("{subscriber} timed out")).await?);
    }
    assert_eq!([dlq.mark_retrying(ids[3]).await?, dlq.mark_resolved(ids[4], "ada").await?], [Marked::Done; 2]);

    let dead = FailureFilter::default;
    for (filter, limit, expected) in [
        (dead(), 0, &[][..]),
        (dead(), 2, &ids[..2]),
        (FailureFilter { after: Some(ids[1]), ..dead() }, 2, &ids[2..3]),
        (FailureFilter::any_state(), usize::MAX, &ids[..]),
        (FailureFilter { subscriber: Some("mail".parse()?), ..dead() }, 9, &[ids[0], ids[2]]),
        (FailureFilter { types: Some(TypeFilter::new(["order.*"])?), ..dead() }, 9, &ids[..2]),
        (FailureFilter { error_contains: Some("AUDIT".into()), ..dead() }, 9, &ids[1..2]),
        (FailureFilter { older_than: Some(HOUR), ..dead() }, 9, &[]),
    ] {
        let found: Vec<_> = dlq.get_failed_events(&filter, limit).await?.iter().map(|row| row.id).collect();
        assert_eq!(found, expected, "{filter:?}");
    }
    let stats = dlq.get_failure_stats().await?;
    assert_eq!([stats.dead, stats.retrying, stats.resolved, stats.affected_subscribers], [3, 1, 1, 2]);
    assert_eq!(stats.oldest_dead, Some(log[0].stored_at));
    assert_eq!(dlq.get_failure_counts().await?, [("audit".into(), 1), ("mail".into(), 2)].into());
    Ok(())
}

on!(every store => mark_retrying_redelivers_with_a_fresh_budget);
async fn mark_retrying_redelivers_with_a_fresh_budget(db: &Db) -> Result<()> {
    let (sendoff, probe, fixed) = (db.open_migrated().await?, Probe::default(), Arc::new(AtomicBool::new(false)));
    let is_fixed = fixed.clone();
    let handler = probe.record_calls(move |_| if is_fixed.load(Relaxed) { Ok(()) } else { Err("down".into()) });
    let worker = sendoff.worker().subscribe(Subscriber::new("mail", Start::Beginning, handler).retry(fast_retries(2)));
    let worker = worker.start().await?;
    publish(&sendoff, [build_keyed_event("k", "a"), build_keyed_event("k", "b")]).await?;
    worker.idle().await;
    let id = list_dead_letters(&sendoff).await?[0].id;
    for (fix, calls) in [(false, "aaaa"), (true, "aaaaab")] {
        fixed.store(fix, Relaxed);
        assert_eq!(sendoff.dlq().mark_retrying(id).await?, Marked::Done);
        worker.idle().await;
        assert_eq!(probe.labels().concat(), calls);
    }
    assert_eq!(sendoff.dlq().get_failure_stats().await?.dead, 0);
    Ok(())
}

on!(every store => dead_letter_added_by_hand_is_redelivered_to_its_subscriber_alone);
async fn dead_letter_added_by_hand_is_redelivered_to_its_subscriber_alone(db: &Db) -> Result<()> {
    let (sendoff, [mail, audit]) = (db.open_migrated().await?, <[Probe; 2]>::default());
    let worker = sendoff.worker().subscribe(mail.subscriber("mail")).subscribe(audit.subscriber("audit"));
    publish(&sendoff, [build_keyed_event("k", "a")]).await?;
    worker.clone().run_until_idle().await?;
    let id = sendoff.dlq().add_failed_event("mail", &read_log(&sendoff).await?[0], "bounced").await?;
    assert_eq!(sendoff.dlq().mark_retrying(id).await?, Marked::Done);
    worker.run_until_idle().await?;
    assert_eq!([mail.labels().concat(), audit.labels().concat()], ["aa", "a"]);
    Ok(())
}

on!(every store => dead_letter_of_a_drain_leaves_its_pending_set);
async fn dead_letter_of_a_drain_leaves_its_pending_set(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let outbox = sendoff.outbox().drain("kafka")?;
    outbox.add_events(["a", "b"].map(build_event)).await?;
    let entry = outbox.get_pending_events(1).await?.remove(0);
    let id = sendoff.dlq().add_failed_event("kafka", &(&entry).into(), "too large").await?;
    assert_eq!(list_pending(&outbox, 10).await?, ["b"]);
    assert_eq!(sendoff.dlq().mark_retrying(id).await?, Marked::Done);
    assert_eq!(list_pending(&outbox, 10).await?, ["a", "b"]);
    Ok(())
}

on!(every store => resolving_releases_the_key_and_is_final);
async fn resolving_releases_the_key_and_is_final(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let handler = probe.record_calls(|_| Err(HandlerError::permanent("invalid")));
    let (dlq, worker) = (sendoff.dlq(), sendoff.worker().subscribe(Subscriber::new("mail", Start::Beginning, handler)));
    publish(&sendoff, [build_keyed_event("k", "a"), build_keyed_event("k", "b")]).await?;
    worker.clone().run_until_idle().await?;
    let (id, held) =
        (list_dead_letters(&sendoff).await?[0].id, list_deliveries_in(&sendoff, FailureState::Held).await?[0].id);
    assert_eq!(dlq.mark_resolved(held, "ada").await?, Marked::Forbidden(FailureState::Held));
    assert_eq!(dlq.mark_resolved(id, "ada").await?, Marked::Done);
    worker.run_until_idle().await?;
    assert_eq!(probe.labels(), ["a", "b"]);

    for (id, answer) in [(id, Marked::Forbidden(FailureState::Resolved)), (-1, Marked::Unknown)] {
        assert_eq!([dlq.mark_retrying(id).await?, dlq.mark_resolved(id, "bob").await?], [answer; 2]);
    }
    assert_eq!(dlq.get_failed_event_by_id(id).await?.unwrap().resolved_by.as_deref(), Some("ada"));
    assert_eq!(dlq.delete_resolved_events(HOUR).await?, 0);
    db.age_deliveries(HOUR).await?;
    assert_eq!(dlq.delete_resolved_events(HOUR).await?, 1);
    assert_eq!(dlq.get_failed_event_by_id(id).await?, None);
    assert_eq!(dlq.get_failure_stats().await?.dead, 1);
    Ok(())
}
