use super::support::*;
use futures_util::future::try_join_all;
use sendoff_core::{
    Envelope, OffsetDateTime, OutboxId, OutboxRepository,
    repositories::{EntryStatus, Marked, OutboxEntry, OutboxStats},
};
use std::time::Duration;

async fn get_entry(outbox: &dyn OutboxRepository, id: OutboxId) -> TestResult<OutboxEntry> {
    Ok(outbox.get_entry(id).await?.ok_or("`get_entry` returned `None` for an existing entry")?)
}

pub(super) async fn generic_drain_empties_the_outbox(outbox: &dyn OutboxRepository) -> TestResult {
    outbox.add_event(Envelope::new("order.placed", &7)?).await?;
    for entry in outbox.get_pending_events(100).await? {
        let _ = outbox.mark_published(entry.id).await?;
    }
    assert_eq!(outbox.get_stats().await?.pending, 0);
    Ok(())
}

pub(super) async fn added_events_are_returned_unchanged_and_oldest_first(outbox: &dyn OutboxRepository) -> TestResult {
    let repeated = Envelope::builder("a", &[1, 2]).key("k").tenant_id("t").metadata_value("by", "ada").build()?;
    let events = vec![repeated.clone(), Envelope::new("b", &())?, repeated];
    let ids = outbox.add_events(events.clone()).await?;
    assert!(outbox.add_events(Vec::new()).await?.is_empty());

    let entries = outbox.get_pending_events(usize::MAX).await?;
    let expected = Vec::from_iter(ids.iter().copied().zip(&events));
    assert_eq!(Vec::from_iter(entries.iter().map(|entry| (entry.id, &entry.event))), expected);
    assert_ne!(ids[0], ids[2]);
    let first = get_entry(outbox, ids[0]).await?;
    assert_eq!(
        first,
        OutboxEntry { position: first.position, ..OutboxEntry::new(ids[0], events[0].clone(), first.created_at) }
    );
    assert_eq!(first, entries[0]);
    assert_eq!(list_pending_types(outbox, 2).await?, ["a", "b"]);
    assert_eq!(outbox.get_pending_events(0).await?, []);
    Ok(())
}

pub(super) async fn entries_are_marked_in_any_order(outbox: &dyn OutboxRepository) -> TestResult {
    let [_, b, _, d] = add_events(outbox, ["a", "b", "c", "d"]).await?;
    let results = outbox.mark_many_published(&[d, -1, b, d]).await?;
    assert_eq!(results, [Marked::Done, Marked::Unknown, Marked::Done, Marked::Forbidden(EntryStatus::Published)]);
    assert_eq!(outbox.mark_many_published(&[]).await?, []);
    assert_eq!(list_pending_types(outbox, 10).await?, ["a", "c"]);
    assert_eq!(get_counts(outbox).await?, [2, 2, 0]);
    Ok(())
}

pub(super) async fn published_entry_shows_when_it_was_published(outbox: &dyn OutboxRepository) -> TestResult {
    let [claimed, retried, plain, failed] = add_events(outbox, ["a", "b", "c", "d"]).await?;
    outbox.claim_pending_events(1, HOUR).await?;
    assert_eq!(
        [outbox.increment_retry(retried, "busy").await?, outbox.mark_failed(failed, "invalid").await?],
        [Marked::Done; 2]
    );
    let mut published = Vec::new();
    let mut earliest = get_entry(outbox, failed).await?.created_at;
    for id in [plain, claimed, retried] {
        assert_eq!(get_entry(outbox, id).await?.published_at, None);
        assert_eq!(outbox.mark_published(id).await?, Marked::Done);
        let entry = get_entry(outbox, id).await?;
        // A later entry's `created_at` reads the repository's own clock.
        let latest = get_entry(outbox, add_events(outbox, ["clock"]).await?[0]).await?.created_at;
        assert!(entry.published_at.is_some_and(|at| (earliest..=latest).contains(&at)), "{entry:?}");
        earliest = latest;
        published.push(entry);
    }
    for entry in published {
        assert_eq!(get_entry(outbox, entry.id).await?, entry);
    }
    assert_eq!(get_entry(outbox, failed).await?.published_at, None);
    Ok(())
}

pub(super) async fn retried_entry_stays_pending_in_its_order(outbox: &dyn OutboxRepository) -> TestResult {
    let [a, _, c] = add_events(outbox, ["a", "b", "c"]).await?;
    for (id, error) in [(c, "busy"), (a, "busy"), (a, "still busy")] {
        assert_eq!(outbox.increment_retry(id, error).await?, Marked::Done);
    }
    assert_eq!(list_pending_types(outbox, 1).await?, ["a"]);
    assert_eq!(list_pending_types(outbox, 10).await?, ["a", "b", "c"]);
    assert_eq!(outbox.mark_published(a).await?, Marked::Done);
    let entry = get_entry(outbox, a).await?;
    assert_eq!(
        (entry.status, entry.retry_count, entry.last_error.as_deref()),
        (EntryStatus::Published, 2, Some("still busy"))
    );
    Ok(())
}

pub(super) async fn failed_entry_is_not_pending_until_it_is_requeued(outbox: &dyn OutboxRepository) -> TestResult {
    let [a, b, c, _] = add_events(outbox, ["a", "b", "c", "d"]).await?;
    assert_eq!(outbox.increment_retry(a, "busy").await?, Marked::Done);
    outbox.claim_pending_events(3, HOUR).await?;
    for id in [a, b, c] {
        assert_eq!(outbox.mark_failed(id, "too large").await?, Marked::Done);
    }
    let entry = get_entry(outbox, a).await?;
    assert_eq!(
        (entry.status, entry.retry_count, entry.last_error.as_deref()),
        (EntryStatus::Failed, 1, Some("too large"))
    );
    assert_eq!(list_pending_types(outbox, 10).await?, ["d"]);
    assert_eq!(outbox.requeue(a).await?, Marked::Done);
    assert_eq!(get_entry(outbox, a).await?.retry_count, 0);
    assert_eq!(list_pending_types(outbox, 10).await?, ["a", "d"]);
    assert_eq!(outbox.requeue_failed().await?, 2);
    assert_eq!(list_pending_types(outbox, 10).await?, ["a", "b", "c", "d"]);
    Ok(())
}

pub(super) async fn unknown_id_or_forbidden_change_has_no_effect(outbox: &dyn OutboxRepository) -> TestResult {
    let [published, failed, pending] = add_events(outbox, ["a", "b", "c"]).await?;
    assert_eq!(
        [outbox.mark_published(published).await?, outbox.mark_failed(failed, "invalid").await?],
        [Marked::Done; 2]
    );
    let unknown = (OutboxId::MAX, Marked::Unknown);
    let published = (published, Marked::Forbidden(EntryStatus::Published));
    for (id, expected) in [unknown, published, (failed, Marked::Forbidden(EntryStatus::Failed))] {
        let original = outbox.get_entry(id).await?;
        let results = [
            outbox.mark_published(id).await?,
            outbox.increment_retry(id, "other").await?,
            outbox.mark_failed(id, "other").await?,
        ];
        assert_eq!(results, [expected; 3]);
        assert_eq!(outbox.get_entry(id).await?, original);
    }
    for (id, expected) in [unknown, published, (pending, Marked::Forbidden(EntryStatus::Pending))] {
        assert_eq!(outbox.requeue(id).await?, expected);
    }
    assert_eq!(get_counts(outbox).await?, [1, 1, 1]);
    Ok(())
}

pub(super) async fn mean_retries_and_oldest_cover_only_pending_entries(outbox: &dyn OutboxRepository) -> TestResult {
    assert_eq!(outbox.get_stats().await?, OutboxStats::default());
    let [published, failed] = add_events(outbox, ["a", "b"]).await?;
    let [retried, _] = add_events(outbox, ["c", "d"]).await?;
    for id in [published, failed, retried, retried, retried] {
        assert_eq!(outbox.increment_retry(id, "busy").await?, Marked::Done);
    }
    assert_eq!(
        [outbox.mark_published(published).await?, outbox.mark_failed(failed, "invalid").await?],
        [Marked::Done; 2]
    );
    let oldest_pending = Some(get_entry(outbox, retried).await?.created_at);
    let expected = OutboxStats { pending: 2, published: 1, failed: 1, oldest_pending, mean_retries: 1.5 };
    assert_eq!(outbox.get_stats().await?, expected);
    Ok(())
}

pub(super) async fn concurrent_loops_claim_disjoint_batches(outbox: &dyn OutboxRepository) -> TestResult {
    let ids = add_events(outbox, ["a"; 60]).await?;
    let loops = (0..4).map(|_| async {
        let mut claimed_ids = Vec::new();
        loop {
            let batch = Vec::from_iter(outbox.claim_pending_events(7, HOUR).await?.iter().map(|entry| entry.id));
            if batch.is_empty() {
                return TestResult::Ok(claimed_ids);
            }
            tokio::task::yield_now().await;
            assert_eq!(outbox.mark_many_published(&batch).await?, vec![Marked::Done; batch.len()]);
            claimed_ids.extend(batch);
        }
    });
    let mut claimed_ids = try_join_all(loops).await?.concat();
    claimed_ids.sort();
    assert_eq!(claimed_ids, ids);
    Ok(())
}

pub(super) async fn claim_ends_with_a_retry_or_when_it_expires(outbox: &dyn OutboxRepository) -> TestResult {
    let [_, b, _] = add_events(outbox, ["a", "b", "c"]).await?;
    assert_eq!(outbox.claim_pending_events(2, Duration::MAX).await?.len(), 2);
    assert_eq!(list_pending_types(outbox, 10).await?, ["c"]);
    assert_eq!(get_counts(outbox).await?, [3, 0, 0]);
    assert_eq!(outbox.increment_retry(b, "busy").await?, Marked::Done);
    assert_eq!(outbox.claim_pending_events(10, Duration::from_millis(20)).await?.len(), 2);
    wait_until(|| async { Ok(list_pending_types(outbox, 10).await? == ["b", "c"]) }).await
}

pub(super) async fn delayed_entry_is_returned_only_once_it_is_due(outbox: &dyn OutboxRepository) -> TestResult {
    let create_delayed =
        |event_type, delay| Envelope::builder(event_type, &7).deliver_at(OffsetDateTime::now_utc() + delay).build();
    outbox
        .add_events(vec![create_delayed("later", HOUR)?, create_delayed("soon", Duration::from_millis(100))?])
        .await?;
    add_events(outbox, ["now"]).await?;
    wait_until(|| async { Ok(list_pending_types(outbox, 10).await? != ["now"]) }).await?;
    assert_eq!(list_pending_types(outbox, 10).await?, ["soon", "now"]);
    assert_eq!(get_counts(outbox).await?, [3, 0, 0]);
    Ok(())
}

pub(super) async fn cleanup_deletes_only_old_published_entries(outbox: &dyn OutboxRepository) -> TestResult {
    let [failed, retried, published, _] = add_events(outbox, ["failed", "retried", "published", "pending"]).await?;
    assert_eq!(
        [outbox.mark_failed(failed, "invalid").await?, outbox.increment_retry(retried, "busy").await?],
        [Marked::Done; 2]
    );
    assert_eq!(outbox.mark_many_published(&[retried, published]).await?, [Marked::Done; 2]);
    assert_eq!([outbox.cleanup_published(HOUR).await?, outbox.cleanup_published(Duration::MAX).await?], [0, 0]);
    assert_eq!(outbox.cleanup_published(Duration::ZERO).await?, 2);
    assert_eq!([outbox.get_entry(retried).await?, outbox.get_entry(published).await?], [None, None]);
    assert_eq!(get_counts(outbox).await?, [1, 0, 1]);
    assert_eq!(outbox.requeue(failed).await?, Marked::Done);
    assert_eq!(list_pending_types(outbox, 10).await?, ["failed", "pending"]);
    Ok(())
}
