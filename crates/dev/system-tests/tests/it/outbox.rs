//! The outbox repository, as a hand-written drain uses it.

use crate::support::*;
use sendoff::repositories::{EntryStatus, Marked, Outbox};

pub async fn list_pending(outbox: &Outbox, limit: usize) -> Result<Vec<String>> {
    Ok(get_labels(outbox.get_pending_events(limit).await?.iter().map(|entry| &entry.event)))
}

/// Pending, published and failed.
pub async fn count_by_status(outbox: &Outbox) -> Result<[u64; 3]> {
    let stats = outbox.get_stats().await?;
    Ok([stats.pending, stats.published, stats.failed])
}

async fn get_entry_state(outbox: &Outbox, id: i64) -> Result<(EntryStatus, u32, Option<String>)> {
    let entry = outbox.get_entry(id).await?.unwrap();
    Ok((entry.status, entry.retry_count, entry.last_error))
}

on!(every store => added_events_come_back_whole_and_oldest_first);
async fn added_events_come_back_whole_and_oldest_first(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::BestEffort).await?;
    let (outbox, began) = (app.outbox(), app.store()?.get_time().await?);
    let twice = Envelope::builder("plain", "a").key("k").tenant_id("t").metadata_value("by", "ada").build()?;
    let mut ids = vec![outbox.add_event(twice.clone()).await?];
    ids.extend(outbox.add_events([build_event("b"), twice.clone()]).await?);
    assert!(outbox.add_events([]).await?.is_empty());

    let entries = outbox.get_pending_events(usize::MAX).await?;
    assert_eq!(entries.iter().map(|entry| entry.id).collect::<Vec<_>>(), ids);
    assert_ne!(ids[0], ids[2]);
    assert_eq!([&entries[0].event, &entries[2].event], [&twice; 2]);
    assert!((began..=app.store()?.get_time().await?).contains(&entries[0].created_at));
    assert_eq!(get_entry_state(&outbox, ids[0]).await?, (EntryStatus::Pending, 0, None));
    assert_eq!(list_pending(&outbox, 2).await?, ["a", "b"]);
    assert_eq!(list_pending(&outbox, 0).await?, NO_LABELS);
    Ok(())
}

on!(every store => added_events_are_atomic_with_their_transaction);
async fn added_events_are_atomic_with_their_transaction(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::BestEffort).await?;
    let outbox = app.outbox();
    let mut unit = app.begin().await?;
    let lost = outbox.add_event_in(&mut unit, build_event("lost")).await?;
    unit.rollback().await?;
    assert_eq!(outbox.mark_published(lost).await?, Marked::Unknown);

    let mut unit = app.begin().await?;
    let ids = outbox.add_events_in(&mut unit, ["a", "b"].map(build_event)).await?;
    unit.commit().await?;
    assert_eq!(outbox.mark_published(ids[0]).await?, Marked::Done);
    assert_eq!(list_pending(&outbox, 10).await?, ["b"]);
    Ok(())
}

on!(every store => entries_are_marked_in_any_order);
async fn entries_are_marked_in_any_order(db: &Db) -> Result<()> {
    let outbox = db.open_migrated().await?.outbox();
    let ids = outbox.add_events(["a", "b", "c", "d", "e"].map(build_event)).await?;
    let again = Marked::Forbidden(EntryStatus::Published);
    let answers = outbox.mark_many_published(&[ids[3], -1, ids[1], ids[3]]).await?;
    assert_eq!(answers, [Marked::Done, Marked::Unknown, Marked::Done, again]);
    assert_eq!(outbox.mark_many_published(&[]).await?, []);

    let restarted = db.open_migrated().await?.outbox();
    assert_eq!(list_pending(&restarted, 3).await?, ["a", "c", "e"]);
    assert_eq!(restarted.mark_published(ids[0]).await?, Marked::Done);
    assert_eq!(list_pending(&outbox, 1).await?, ["c"]);
    assert_eq!(count_by_status(&outbox).await?, [2, 3, 0]);
    Ok(())
}

on!(every store => retried_entry_stays_pending_in_log_order);
async fn retried_entry_stays_pending_in_log_order(db: &Db) -> Result<()> {
    let outbox = db.open_migrated().await?.outbox();
    let ids = outbox.add_events(["a", "b", "c"].map(build_event)).await?;
    for (id, error) in [(ids[2], "busy"), (ids[0], "busy"), (ids[0], "still busy")] {
        assert_eq!(outbox.increment_retry(id, error).await?, Marked::Done);
    }
    assert_eq!(list_pending(&outbox, 1).await?, ["a"]);
    assert_eq!(list_pending(&outbox, 10).await?, ["a", "b", "c"]);
    assert_eq!(get_entry_state(&outbox, ids[0]).await?, (EntryStatus::Pending, 2, Some("still busy".into())));
    assert_eq!(outbox.mark_published(ids[0]).await?, Marked::Done);
    assert_eq!(get_entry_state(&outbox, ids[0]).await?, (EntryStatus::Published, 2, Some("still busy".into())));
    Ok(())
}

on!(every store => failed_entry_leaves_the_pending_set_until_it_is_requeued);
async fn failed_entry_leaves_the_pending_set_until_it_is_requeued(db: &Db) -> Result<()> {
    let outbox = db.open_migrated().await?.outbox();
    let ids = outbox.add_events(["a", "b", "c", "d"].map(build_event)).await?;
    assert_eq!(outbox.increment_retry(ids[0], "busy").await?, Marked::Done);
    for &id in &ids[..3] {
        assert_eq!(outbox.mark_failed(id, "too large").await?, Marked::Done);
    }
    assert_eq!(get_entry_state(&outbox, ids[0]).await?, (EntryStatus::Failed, 1, Some("too large".into())));
    assert_eq!(list_pending(&outbox, 10).await?, ["d"]);
    assert_eq!(outbox.requeue(ids[0]).await?, Marked::Done);
    assert_eq!(get_entry_state(&outbox, ids[0]).await?.1, 0);
    assert_eq!(list_pending(&outbox, 10).await?, ["a", "d"]);
    assert_eq!(outbox.requeue_failed().await?, 2);
    assert_eq!(list_pending(&outbox, 10).await?, ["a", "b", "c", "d"]);
    Ok(())
}

on!(every store => unknown_id_or_forbidden_change_is_reported_and_changes_nothing);
async fn unknown_id_or_forbidden_change_is_reported_and_changes_nothing(db: &Db) -> Result<()> {
    let outbox = db.open_migrated().await?.outbox();
    let ids = outbox.add_events(["published", "failed", "pending"].map(build_event)).await?;
    assert_eq!([outbox.mark_published(ids[0]).await?, outbox.mark_failed(ids[1], "why").await?], [Marked::Done; 2]);
    let [published, failed, waiting] =
        [EntryStatus::Published, EntryStatus::Failed, EntryStatus::Pending].map(Marked::Forbidden);
    for (id, answer) in [(i64::MAX, Marked::Unknown), (ids[0], published), (ids[1], failed)] {
        let before = outbox.get_entry(id).await?;
        assert_eq!(outbox.mark_published(id).await?, answer);
        assert_eq!(outbox.increment_retry(id, "other").await?, answer);
        assert_eq!(outbox.mark_failed(id, "other").await?, answer);
        assert_eq!(outbox.get_entry(id).await?, before);
    }
    for (id, answer) in [(i64::MAX, Marked::Unknown), (ids[0], published), (ids[2], waiting)] {
        assert_eq!(outbox.requeue(id).await?, answer);
    }
    assert_eq!(count_by_status(&outbox).await?, [1, 1, 1]);
    Ok(())
}

on!(every store => stats_count_each_status);
async fn stats_count_each_status(db: &Db) -> Result<()> {
    let outbox = db.open_migrated().await?.outbox();
    let empty = outbox.get_stats().await?;
    assert_eq!((empty.pending, empty.oldest_pending, empty.mean_retries), (0, None, 0.0));
    let mut ids = Vec::new();
    for label in ["published", "failed", "retried", "untouched"] {
        ids.push(outbox.add_event(build_event(label)).await?);
    }
    for id in [ids[0], ids[2]] {
        assert_eq!(outbox.increment_retry(id, "busy").await?, Marked::Done);
    }
    assert_eq!([outbox.mark_published(ids[0]).await?, outbox.mark_failed(ids[1], "why").await?], [Marked::Done; 2]);
    assert_eq!(count_by_status(&outbox).await?, [2, 1, 1]);
    assert_eq!(outbox.get_stats().await?.mean_retries, 0.5);
    for entry in outbox.get_pending_events(10).await? {
        assert_eq!(outbox.get_stats().await?.oldest_pending, Some(entry.created_at));
        assert_eq!(outbox.mark_published(entry.id).await?, Marked::Done);
    }
    assert_eq!(outbox.get_stats().await?.oldest_pending, None);
    Ok(())
}

on!(every store => concurrent_drains_claim_disjoint_batches);
async fn concurrent_drains_claim_disjoint_batches(db: &Db) -> Result<()> {
    let outbox = db.open_migrated().await?.outbox();
    let ids = outbox.add_events((0..120).map(|_| build_event("e"))).await?;
    let mut drains = tokio::task::JoinSet::new();
    for outbox in
        [outbox.clone(), outbox.clone(), db.open_migrated().await?.outbox(), db.open_migrated().await?.outbox()]
    {
        drains.spawn(async move {
            let mut mine = Vec::new();
            loop {
                let batch: Vec<_> = outbox.claim_pending_events(7, HOUR).await.unwrap().iter().map(|e| e.id).collect();
                if batch.is_empty() {
                    return mine;
                }
                assert!(outbox.mark_many_published(&batch).await.unwrap().iter().all(|it| *it == Marked::Done));
                mine.extend(batch);
            }
        });
    }
    assert_eq!(sorted(drains.join_all().await.concat()), ids);
    assert_eq!(count_by_status(&outbox).await?, [0, 120, 0]);
    Ok(())
}

on!(every store => claim_ends_with_a_retry_or_with_its_time);
async fn claim_ends_with_a_retry_or_with_its_time(db: &Db) -> Result<()> {
    let outbox = db.open_migrated().await?.outbox();
    let ids = outbox.add_events(["a", "b", "c"].map(build_event)).await?;
    assert_eq!(outbox.claim_pending_events(2, HOUR).await?.len(), 2);
    assert_eq!(list_pending(&outbox, 10).await?, ["c"]);
    assert_eq!(count_by_status(&outbox).await?, [3, 0, 0]);
    assert_eq!(outbox.increment_retry(ids[1], "busy").await?, Marked::Done);
    assert_eq!(list_pending(&outbox, 10).await?, ["b", "c"]);
    db.age_deliveries(HOUR).await?;
    assert_eq!(list_pending(&outbox, 10).await?, ["a", "b", "c"]);
    Ok(())
}

on!(every store => delayed_entry_is_not_offered_before_its_time);
async fn delayed_entry_is_not_offered_before_its_time(db: &Db) -> Result<()> {
    let outbox = db.open_migrated().await?.outbox();
    outbox
        .add_events([build_delayed_event("later", "later", OffsetDateTime::now_utc() + HOUR), build_event("now")])
        .await?;
    assert_eq!(list_pending(&outbox, 1).await?, ["now"]);
    assert_eq!(count_by_status(&outbox).await?, [2, 0, 0]);
    db.age_deliveries(HOUR).await?;
    assert_eq!(list_pending(&outbox, 10).await?, ["later", "now"]);
    Ok(())
}

on!(every store => each_drain_has_its_own_marks_and_a_name_of_its_own);
async fn each_drain_has_its_own_marks_and_a_name_of_its_own(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let outbox = sendoff.outbox();
    assert_eq!(outbox.mark_published(outbox.add_event(build_event("a")).await?).await?, Marked::Done);
    assert_eq!(list_pending(&outbox.drain("audit")?, 10).await?, ["a"]);
    sendoff.worker().subscribe(Probe::default().subscriber("mail")).run_until_idle().await?;
    let error = list_pending(&outbox.drain("mail")?, 10).await.unwrap_err();
    assert!(error.to_string().contains("is registered as a subscriber"), "{error}");
    Ok(())
}

on!(every store => marking_a_fetched_entry_takes_one_commit_and_no_query);
async fn marking_a_fetched_entry_takes_one_commit_and_no_query(db: &Db) -> Result<()> {
    let calls = Arc::new(std::sync::Mutex::new(Vec::new()));
    let recorded_calls = calls.clone();
    let sendoff = intercept_store(&db.open_migrated().await?, move |method| {
        recorded_calls.lock().unwrap().push(method.to_owned());
        Ok(())
    })?;
    publish(&sendoff, build_numbered_events("order", 0..2)).await?;
    let (outbox, other_outbox) = (sendoff.outbox(), db.open().await?.outbox());
    let entries = outbox.get_pending_events(10).await?;
    calls.lock().unwrap().clear();
    assert_eq!(outbox.mark_published(entries[0].id).await?, Marked::Done);
    assert_eq!(*calls.lock().unwrap(), ["estimate_time", "commit_checkpoint"]);

    assert_eq!(outbox.mark_published(entries[0].id).await?, Marked::Forbidden(EntryStatus::Published));
    assert_eq!(other_outbox.mark_failed(entries[1].id, "refused").await?, Marked::Done);
    assert_eq!(outbox.mark_published(entries[1].id).await?, Marked::Forbidden(EntryStatus::Failed));
    Ok(())
}
