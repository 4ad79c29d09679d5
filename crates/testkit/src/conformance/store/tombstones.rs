use super::support::*;
use sendoff_core::*;
use std::time::Duration;

fn create_delayed_event(key: &str, deliver_at: OffsetDateTime) -> Envelope {
    let builder = Envelope::builder("order.placed", "secret").key(key).tenant_id(key).metadata_value("name", "secret");
    builder.deliver_at(deliver_at).build().expect("a valid event")
}

async fn commit_cancel(store: &TestStore, target: CancelTarget) -> Result<(u64, u64), StoreError> {
    let mut transaction = store.begin(TransactionKind::Application).await?;
    let cancellation = transaction.cancel_events(&target).await;
    transaction.commit().await?;
    cancellation.map(|Cancellation { cancelled_count, too_late_count }| (cancelled_count, too_late_count))
}

async fn can_cancel(store: &TestStore) -> RuleResult<bool> {
    check_support(commit_cancel(store, CancelTarget::EventId(Uuid::nil())).await)
}

fn build_delay(entry: &Entry) -> DeliveryWrite {
    build_upsert(entry, build_status(FailureState::Delayed, entry.event.deliver_at()))
}

pub(super) async fn cancel_replaces_events_that_are_not_due(store: TestStore) -> RuleResult {
    if !can_cancel(&store).await? {
        return Ok(());
    }
    let (later, by_key) = (store.get_time().await? + HOUR, CancelTarget::Key("k".into()));
    let mut events =
        [("k", later), ("k", PAST), ("other", later), ("other", later)].map(|(key, at)| create_delayed_event(key, at));
    store.commit_events(&events).await?;
    let mut transaction = store.begin(TransactionKind::Application).await?;
    assert_eq!(transaction.cancel_events(&by_key).await?, Cancellation { cancelled_count: 1, too_late_count: 1 });
    transaction.rollback().await?;
    assert_eq!(store.read_events().await?, events);

    let own_event = create_delayed_event("k", later);
    let mut transaction = store.begin(TransactionKind::Application).await?;
    transaction.stage(std::slice::from_ref(&own_event)).await?;
    assert_eq!(transaction.cancel_events(&by_key).await?.cancelled_count, 2);
    let replacement = create_delayed_event("k", later);
    transaction.stage(std::slice::from_ref(&replacement)).await?;
    transaction.commit().await?;
    assert_eq!(commit_cancel(&store, CancelTarget::EventId(events[2].event_id())).await?, (1, 0));
    assert_eq!(commit_cancel(&store, CancelTarget::EventId(events[2].event_id())).await?, (0, 0));
    assert_eq!(commit_cancel(&store, CancelTarget::EventId(events[1].event_id())).await?, (0, 1));
    for index in [0, 2] {
        events[index] = Tombstone::Cancelled.apply_to(&events[index]);
    }
    let expected = [&events[..], &[Tombstone::Cancelled.apply_to(&own_event), replacement]].concat();
    assert_eq!(store.read_events().await?, expected);
    Ok(())
}

pub(super) async fn cancel_reaches_rows_before_and_after_pruning(store: TestStore) -> RuleResult {
    if !can_cancel(&store).await? {
        return Ok(());
    }
    let (lease, later) = (store.lease_consumer("mail", 1).await?, store.get_time().await? + HOUR);
    let events = ["stored", "unstored", "pruned", "pruned", "kept"].map(|key| create_delayed_event(key, later));
    let entries = store.commit_and_read(&events).await?;
    lease.write_rows([0, 2, 3, 4].map(|index| build_delay(&entries[index]))).await?;
    for key in ["stored", "unstored"] {
        assert_eq!(commit_cancel(&store, CancelTarget::Key(key.into())).await?, (1, 0));
    }
    // Its worker read the entry before the cancel.
    lease.write_rows([build_delay(&entries[1])]).await?;
    lease.finish_through(5).await?;
    assert_eq!(store.delete_entries(5, Duration::ZERO, 10).await?, 5);
    assert_eq!(commit_cancel(&store, CancelTarget::EventId(events[2].event_id())).await?, (1, 0));
    assert_eq!(commit_cancel(&store, CancelTarget::Key("pruned".into())).await?, (1, 0));

    let rows = lease.list_rows().await?;
    assert_eq!(get_row_positions(&rows), [5, 2]);
    assert_eq!((&rows[0].entry, rows[1].entry.event.get_tombstone()), (&entries[4], Some(Tombstone::Cancelled)));
    let ids = [0, 2, 3, 4].map(|index| entries[index].id);
    assert_eq!(store.list_uncancelled(&ids).await?, [entries[4].id]);
    Ok(())
}

pub(super) async fn open_cancellation_is_not_listed_as_uncancelled(store: TestStore) -> RuleResult {
    if !can_cancel(&store).await? {
        return Ok(());
    }
    let later = store.get_time().await? + HOUR;
    let ids = store.commit_events(&["k", "other"].map(|key| create_delayed_event(key, later))).await?;
    let mut transaction = store.begin(TransactionKind::Application).await?;
    assert_eq!(transaction.cancel_events(&CancelTarget::Key("k".into())).await?.cancelled_count, 1);
    let (reader, requested_ids) = (store.clone(), ids.clone());
    let listed = spawn_beside_transaction(async move { reader.list_uncancelled(&requested_ids).await }).await;
    transaction.commit().await?;
    assert_eq!(listed.await??, ids[1..]);
    assert_eq!(store.list_uncancelled(&ids).await?, ids[1..]);
    Ok(())
}

pub(super) async fn erase_reaches_the_log_and_every_row(store: TestStore) -> RuleResult {
    let events = ["k", "k", "other"].map(|key| create_delayed_event(key, PAST));
    let entries = store.commit_and_read(&events).await?;
    for target in
        [EraseTarget::Key("k".into()), EraseTarget::Tenant("k".into()), EraseTarget::EventId(events[1].event_id())]
    {
        assert_eq!(store.find_erasable(1, 3, &target).await?, [ErasableEntry::from(&entries[1])]);
    }
    if !check_support(store.erase_events(&[], &[]).await)? {
        return Ok(());
    }
    let lease = store.lease_consumer("mail", 1).await?;
    let held = build_upsert(&entries[1], build_queued_status(FailureState::Held, 7, 1));
    lease.write_rows([build_dead_upsert(&entries[0]), held, build_dead_upsert(&entries[2])]).await?;
    let kept_row = lease.get_row(&entries[2]).await?;

    store.erase_events(&[entries[0].id, entries[1].id], &[events[0].event_id(), events[1].event_id()]).await?;
    let expected = [Tombstone::Erased.apply_to(&events[0]), Tombstone::Erased.apply_to(&events[1]), events[2].clone()];
    assert_eq!(store.read_events().await?, expected);
    let rows = lease.list_rows().await?;
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.entry.event.clone())), expected);
    assert_eq!((&rows[0].error, rows[0].state, &rows[2]), (&None, FailureState::Dead, &kept_row));
    let found = store.find_erasable(0, 1, &EraseTarget::Key("k".into())).await?;
    assert_eq!(Vec::from_iter(found.iter().map(|entry| entry.is_erased)), [true]);
    Ok(())
}

pub(super) async fn new_token_fences_the_owner(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("mail", 2).await?;
    let expected = Vec::from_iter(lease.read_lanes().await?.into_iter().map(|lane| LaneState { token: -7, ..lane }));
    assert!(store.update_consumer(&parse_id("mail"), &ConsumerUpdate::SetToken(-7)).await?);
    assert_eq!(lease.read_lanes().await?, expected);
    assert!(lease.is_lost().await?);
    Ok(())
}
