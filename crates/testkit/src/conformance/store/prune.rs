use super::support::*;
use sendoff_core::*;

/// One event for each commit, since a store may prune whole commits only.
async fn publish_in_separate_commits(store: &TestStore, count: usize) -> RuleResult<Vec<Entry>> {
    let mut entries = Vec::new();
    for _ in 0..count {
        entries.extend(store.publish_entries::<1>().await?);
    }
    Ok(entries)
}

/// Prunes until `delete_entries` returns 0, and returns the highest position pruned.
async fn prune_through(store: &TestStore, through: Position) -> RuleResult<Position> {
    let mut pruned = store.get_bounds().await?.pruned;
    while let count @ 1.. = store.delete_entries(through, Duration::ZERO, 1000).await? {
        pruned += count;
        assert_eq!(store.get_bounds().await?.pruned, pruned, "`delete_entries` returns how many entries it deleted");
    }
    Ok(pruned)
}

pub(super) async fn nothing_is_pruned_without_a_consumer(store: TestStore) -> RuleResult {
    publish_in_separate_commits(&store, 3).await?;
    assert_eq!(prune_through(&store, 3).await?, 0);
    assert_eq!(store.read_events().await?.len(), 3);
    Ok(())
}

pub(super) async fn prune_waits_for_every_lane_of_every_consumer(store: TestStore) -> RuleResult {
    publish_in_separate_commits(&store, 6).await?;
    let (lease, paused) = (store.lease_consumer("billing", 2).await?, store.lease_consumer("mail", 1).await?);
    let mut commit = lease.build_commit(6, []);
    commit.lanes[1].finished = Progress::from_ranges([1..4, 5..7]);
    lease.commit(commit).await?;
    store.update_consumer(&paused.id, &ConsumerUpdate::SetPaused(true)).await?;
    assert_eq!(prune_through(&store, 6).await?, 0);
    paused.finish_through(2).await?;
    assert_eq!(prune_through(&store, 6).await?, 2);
    store.update_consumer(&paused.id, &ConsumerUpdate::Remove).await?;
    assert_eq!(prune_through(&store, 6).await?, 3);
    assert_eq!(get_positions(&store.read_entries_after(0).await?), [4, 5, 6]);
    Ok(())
}

pub(super) async fn prune_keeps_the_unfinished_part_of_a_commit(store: TestStore) -> RuleResult {
    let entries = store.publish_entries::<6>().await?;
    store.create_consumer(&build_registration("billing", 1, 4)).await?;
    let pruned = prune_through(&store, 6).await?;
    assert!(pruned <= 4);
    assert_eq!(store.read_entries_after(0).await?, entries[pruned as usize..]);
    Ok(())
}

pub(super) async fn prune_respects_its_position_age_and_limit(store: TestStore) -> RuleResult {
    let old_timestamp = store.get_time().await? - HOUR * 2;
    store.commit_and_read(&[Envelope::builder("backdated", &1).timestamp(old_timestamp).build()?]).await?;
    publish_in_separate_commits(&store, 11).await?;
    store.create_consumer(&build_registration("billing", 1, 12)).await?;
    assert_eq!(store.delete_entries(12, HOUR, 100).await?, 0, "age is the time in the log, not the event's own");
    assert!((1..=4).contains(&store.delete_entries(12, Duration::ZERO, 2).await?));
    assert_eq!(prune_through(&store, 8).await?, 8);
    Ok(())
}

pub(super) async fn pruned_entries_are_absent_from_every_read(store: TestStore) -> RuleResult {
    let entries = publish_in_separate_commits(&store, 4).await?;
    let (ids, first) = (Vec::from_iter(entries.iter().map(|entry| entry.id)), entries[0].event.event_id());
    assert_eq!(store.find_entries(Lookup::Event(first)).await?, entries[..1]);
    store.create_consumer(&build_registration("billing", 1, 2)).await?;
    prune_through(&store, 4).await?;
    assert_eq!(store.get_bounds().await?, Bounds { pruned: 2, head: 4 });
    assert_eq!(store.read_entries_after(0).await?, entries[2..]);
    assert_eq!(store.read_headers(0, 1).await?[0].position, 3);
    assert_eq!(store.find_entries(Lookup::Ids(&ids)).await?, entries[2..]);
    assert_eq!(store.find_entries(Lookup::Event(first)).await?, []);
    assert_eq!(store.find_position_before(entries[0].stored_at - HOUR).await?, 2);
    Ok(())
}

pub(super) async fn positions_and_ids_continue_after_everything_is_pruned(store: TestStore) -> RuleResult {
    let old = publish_in_separate_commits(&store, 3).await?;
    store.create_consumer(&build_registration("billing", 1, 3)).await?;
    prune_through(&store, 100).await?;
    assert_eq!(store.get_bounds().await?, Bounds { pruned: 3, head: 3 });
    assert_eq!(store.find_position_before(old[0].stored_at).await?, 3);
    let [new] = store.publish_entries().await?;
    assert_eq!(new.position, 4);
    assert!(old.iter().all(|entry| entry.id != new.id), "an outbox id was reused");
    assert_eq!(store.find_entries(Lookup::Ids(&[new.id])).await?, [new]);
    Ok(())
}

pub(super) async fn row_outlives_its_entry(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [dead, held] = store.publish_entries().await?;
    let held_upsert = build_upsert(&held, build_queued_status(FailureState::Held, 7, 1));
    lease.commit(lease.build_commit(2, [build_dead_upsert(&dead), held_upsert])).await?;
    assert_eq!(prune_through(&store, 2).await?, 2);

    lease.write_rows([DeliveryWrite::Update(dead.id, build_status(FailureState::Retrying, PAST))]).await?;
    assert_eq!(Vec::from_iter(lease.list_due_rows().await?.into_iter().map(|row| row.entry)), [dead]);
    assert_eq!(Vec::from_iter(lease.list_queue(7, NO_LIMIT).await?.into_iter().map(|row| row.entry)), [held]);
    Ok(())
}

pub(super) async fn held_row_keeps_its_whole_entry_in_any_order_of_updates_and_pruning(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let mut entries = Vec::new();
    for index in 0..5 {
        let event = Envelope::builder("order.placed", &index).key("order-7").tenant_id("acme").request_id("request-1");
        entries.extend(store.commit_and_read(&[event.build()?]).await?);
    }
    let list_entries = async || -> RuleResult<Vec<Entry>> {
        Ok(lease.list_queue(7, NO_LIMIT).await?.into_iter().map(|row| row.entry).collect())
    };
    let build_status_in = |state, index: usize| build_queued_status(state, 7, index as i64);
    let upserts = (0..5).map(|index| build_upsert(&entries[index], build_status_in(FailureState::Held, index)));
    let commit = lease.build_commit(5, upserts);
    lease.commit(commit.clone()).await?;
    assert_eq!(list_entries().await?, entries);

    let update = DeliveryWrite::Update(entries[0].id, build_status_in(FailureState::Dead, 0));
    lease.write_rows([update, build_upsert(&entries[1], build_status_in(FailureState::Retrying, 1))]).await?;
    let third_row = lease.get_row(&entries[2]).await?;
    store.write_deliveries_if(&[build_conditional_update(&third_row, build_status_in(FailureState::Dead, 2))]).await?;
    assert_eq!(prune_through(&store, 4).await?, 4);
    assert_eq!(list_entries().await?, entries, "after pruning");

    lease.commit(commit).await?;
    lease.write_rows([DeliveryWrite::Update(entries[3].id, build_status_in(FailureState::Dead, 3))]).await?;
    assert_eq!(prune_through(&store, 5).await?, 5);
    assert_eq!(list_entries().await?, entries, "after a repeated commit and an update of pruned entries");
    Ok(())
}

pub(super) async fn prune_spares_a_concurrently_created_consumer(store: TestStore) -> RuleResult {
    store.create_consumer(&build_registration("finished", 1, 1000)).await?;
    for _ in 0..15 {
        store.publish_entries::<5>().await?;
        let other = store.clone();
        let prune_task = tokio::spawn(async move { other.delete_entries(1000, Duration::ZERO, 1000).await });
        store.create_consumer(&build_registration("new", 1, 0)).await?;
        let bounds_after_creation = store.get_bounds().await?;
        prune_task.await??;
        assert_eq!(store.get_bounds().await?, bounds_after_creation, "entries were deleted that a consumer needs");
        store.update_consumer(&parse_id("new"), &ConsumerUpdate::Remove).await?;
    }
    Ok(())
}

pub(super) async fn either_a_prune_or_a_concurrent_reset_takes_effect(store: TestStore) -> RuleResult {
    let id = parse_id("billing");
    store.create_consumer(&build_registration(&id, 2, 0)).await?;
    for _ in 0..15 {
        store.publish_entries::<5>().await?;
        let Bounds { pruned, head } = store.get_bounds().await?;
        assert!(store.update_consumer(&id, &build_reset(head)).await?);
        let other = store.clone();
        let prune_task = tokio::spawn(async move { other.delete_entries(head, Duration::ZERO, 1000).await });
        let is_reset = store.update_consumer(&id, &build_reset(pruned)).await?;
        let deleted_count = prune_task.await??;
        assert_eq!(is_reset, deleted_count == 0, "{deleted_count} entries above {pruned} were deleted");
        assert_eq!(store.get_consumer(&id).await?.position(), if is_reset { pruned } else { head });
    }
    Ok(())
}

pub(super) async fn concurrent_prunes_count_each_entry_once(store: TestStore) -> RuleResult {
    publish_in_separate_commits(&store, 20).await?;
    store.create_consumer(&build_registration("billing", 1, 20)).await?;
    let counts = run_concurrently(&store, 3, |store, _| async move {
        let mut total = 0;
        while let count @ 1.. = store.delete_entries(1000, Duration::ZERO, 2).await? {
            total += count;
            store.commit_events(&create_events(1)).await?;
        }
        Ok(total)
    });
    assert_eq!(counts.await?.iter().sum::<u64>(), 20);
    assert_eq!(get_positions(&store.read_entries_after(0).await?), Vec::from_iter(21..=store.get_bounds().await?.head));
    Ok(())
}
