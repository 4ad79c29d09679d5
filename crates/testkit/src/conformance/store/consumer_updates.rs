use super::support::*;
use sendoff_core::{FailureState::*, *};

pub(super) async fn unknown_consumer_is_neither_updated_nor_leased(store: TestStore) -> RuleResult {
    let id = parse_id("unknown");
    let [entry] = store.publish_entries().await?;
    store.insert_row(&id, &entry, build_dead_status("failed")).await?;
    for update in build_every_update() {
        assert!(!store.update_consumer(&id, &update).await?, "{update:?}");
    }
    let claim = LaneClaim { lane: 0, expected_token: 0, crashes: 0 };
    assert!(store.acquire_lanes(&id, Uuid::new_v4(), &[claim]).await?.is_none());
    assert!(store.list_consumers(None).await?.is_empty());
    assert_eq!(store.list_all_rows().await?.len(), 1);
    Ok(())
}

pub(super) async fn pause_is_stored_and_keeps_the_lease(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    for paused in [true, true, false] {
        assert!(store.update_consumer(&lease.id, &ConsumerUpdate::SetPaused(paused)).await?);
        store.create_consumer(&build_registration("billing", 1, 0)).await?;
        assert_eq!(store.get_consumer(&lease.id).await?.paused, paused);
        let acquired = store.acquire_lanes(&lease.id, lease.worker, &[]).await?;
        assert_eq!(acquired.map(|consumer| consumer.paused), Some(paused));
        assert!(!lease.is_lost().await?);
    }
    Ok(())
}

pub(super) async fn set_types_compares_the_types_and_keeps_the_lanes(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 2).await?;
    store.publish_entries::<2>().await?;
    lease.finish_through(2).await?;
    let lanes = lease.read_lanes().await?;
    let types = parse_types(&["it's.*", "order.paid"]);
    assert!(store.update_consumer(&lease.id, &build_set_types(&["it's.*", "order.paid"])).await?);
    assert!(!store.update_consumer(&lease.id, &build_set_types(&["other"])).await?);
    let consumer = store.get_consumer(&lease.id).await?;
    assert_eq!((&consumer.types, consumer.lanes), (&types, lanes));
    let acquired = store.acquire_lanes(&lease.id, lease.worker, &[]).await?;
    assert_eq!(acquired.map(|consumer| consumer.types).as_ref(), Some(&types));

    let widen = ConsumerUpdate::SetTypes { expected: types, types: TypeFilter::all() };
    assert!(store.update_consumer(&lease.id, &widen).await?);
    Ok(())
}

pub(super) async fn one_of_concurrent_type_changes_takes_effect(store: TestStore) -> RuleResult {
    const TYPES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
    store.create_consumer(&build_registration("billing", 2, 0)).await?;
    let results = run_concurrently(&store, TYPES.len(), |store, task_index| async move {
        let is_written = store.update_consumer(&parse_id("billing"), &build_set_types(&[TYPES[task_index]])).await?;
        Ok(is_written.then(|| parse_types(&[TYPES[task_index]])))
    });
    let written = Vec::from_iter(results.await?.into_iter().flatten());
    assert_eq!(written, [store.get_consumer(&parse_id("billing")).await?.types]);
    Ok(())
}

pub(super) async fn no_commit_with_the_old_types_follows_set_types(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [entry] = store.publish_entries().await?;
    // The row shows the time of the commit. The lane of a transaction that reads a snapshot may follow just after it.
    let commit =
        CheckpointCommit { types: Some(TypeFilter::all()), ..lease.build_commit(1, [build_dead_upsert(&entry)]) };
    let transaction = lease.begin_with_commit(&commit).await?;
    let other = lease.clone();
    let operator = spawn_beside_transaction(async move {
        assert!(store.update_consumer(&other.id, &build_set_types(&["a"])).await?);
        other.list_rows().await
    })
    .await;
    let is_committed = transaction.commit().await.is_ok();
    let rows_after_update = operator.await??;
    assert_eq!(rows_after_update.len(), usize::from(is_committed), "the commit landed after `SetTypes` returned");
    assert_eq!(lease.read_lanes().await?[0].finished.contains(1), is_committed);
    Ok(())
}

pub(super) async fn reset_reinitializes_every_lane_and_keeps_its_owner(store: TestStore) -> RuleResult {
    store.publish_entries::<9>().await?;
    let first = store.lease_consumer("billing", 2).await?;
    let build_claim = |lane: &LaneState| LaneClaim { lane: lane.lane, expected_token: lane.token, crashes: 3 };
    let claims = Vec::from_iter(first.lanes.iter().map(build_claim));
    let lease = store.submit_claims("billing", first.worker, &claims).await?;
    let template = LaneCommit {
        finished: Progress::from_ranges([1..5, 7..9]),
        processed: 6,
        last_event: Some(LastEvent { position: 8, event_id: Uuid::new_v4(), event_type: "a".into() }),
        consumer_state: Some("state".into()),
        ..LaneCommit::default()
    };
    lease.commit(lease.build_lane_commits(template)).await?;
    for position in [2, 9, 0] {
        let old_lanes = lease.read_lanes().await?;
        let before = store.get_time().await?;
        assert!(store.update_consumer(&lease.id, &build_reset(position)).await?);
        for (new, old) in lease.read_lanes().await?.into_iter().zip(old_lanes) {
            assert_eq!((new.finished, new.owner), (Progress::through(position), Some(lease.worker)));
            assert_eq!((new.crashes, new.processed, new.last_event, new.consumer_state), (0, 0, None, None));
            assert!(new.token != old.token && new.updated_at >= before);
        }
    }
    assert!(lease.is_lost().await?);
    Ok(())
}

pub(super) async fn reset_deletes_rows_above_its_position_in_the_given_states(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let other = store.lease_consumer("mail", 1).await?;
    let entries = store.publish_entries::<5>().await?;
    let states = [Retrying, Retrying, Dead, Held, Retrying];
    for lease in [&lease, &other] {
        let build_write =
            |(entry, state)| build_upsert(entry, build_status(state, (state == Retrying).then_some(PAST)));
        lease.write_rows(entries.iter().zip(states).map(build_write)).await?;
    }
    for (position, deleted_states, expected) in
        [(0, vec![], vec![1, 2, 3, 4, 5]), (2, vec![Retrying, Held], vec![1, 2, 3]), (0, vec![Dead], vec![1, 2])]
    {
        assert!(store.update_consumer(&lease.id, &ConsumerUpdate::Reset { position, deleted_states }).await?);
        assert_eq!(get_row_positions(&lease.list_rows().await?), expected);
    }
    assert_eq!(other.list_rows().await?.len(), 5);
    Ok(())
}

pub(super) async fn reset_below_the_pruned_position_is_refused(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [_, pruned] = store.publish_entries().await?;
    lease.commit(lease.build_commit(2, [build_dead_upsert(&pruned)])).await?;
    assert_eq!(store.delete_entries(2, Duration::ZERO, 10).await?, 2);
    let lanes = lease.read_lanes().await?;

    assert!(!store.update_consumer(&lease.id, &build_reset(1)).await?);
    assert_eq!(lease.read_lanes().await?, lanes);
    assert!(store.update_consumer(&lease.id, &build_reset(2)).await?);
    assert_eq!(get_row_positions(&lease.list_rows().await?), [2], "the row is the only copy of a pruned event");
    Ok(())
}

pub(super) async fn removal_deletes_a_consumer_with_its_rows(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let other = store.lease_consumer("mail", 1).await?;
    let [queued] = store.publish_entries().await?;
    let external = Entry { id: -1, position: 0, ..queued.clone() };
    let writes = [build_upsert(&queued, build_queued_status(Dead, 7, 1)), build_dead_upsert(&external)];
    for lease in [&lease, &other] {
        lease.write_rows(writes.clone()).await?;
    }
    assert!(store.update_consumer(&lease.id, &ConsumerUpdate::Remove).await?);
    assert_eq!(Vec::from_iter(store.list_consumers(None).await?.iter().map(|consumer| consumer.id.as_str())), ["mail"]);
    assert_eq!((lease.list_rows().await?.len(), other.list_rows().await?.len()), (0, 2));
    assert_eq!(store.list_key_queues(&lease.id, &[0]).await?, []);
    assert!(lease.is_lost().await?);

    store.create_consumer(&build_registration("billing", 3, 1)).await?;
    let consumer = store.get_consumer(&lease.id).await?;
    assert_eq!((consumer.lanes.len(), consumer.position()), (3, 1));
    Ok(())
}

pub(super) async fn reset_and_removal_leave_nothing_of_a_concurrent_commit(store: TestStore) -> RuleResult {
    let [entry] = store.publish_entries().await?;
    for (name, update) in [("reset", build_reset(0)), ("removed", ConsumerUpdate::Remove)] {
        let lease = store.lease_consumer(name, 1).await?;
        let transaction = lease.begin_with_commit(&lease.build_commit(1, [build_dead_upsert(&entry)])).await?;
        let other = store.clone();
        let operator =
            spawn_beside_transaction(async move { other.update_consumer(&parse_id(name), &update).await }).await;
        // Either the update waits for the commit, or the commit fails.
        let _ = transaction.commit().await;
        assert!(operator.await??);
        assert_eq!(lease.list_rows().await?, [], "{name}");
        assert!(store.list_consumers(None).await?.iter().all(|consumer| consumer.position() == 0), "{name}");
    }
    Ok(())
}

pub(super) async fn update_in_a_transaction_takes_effect_with_its_commit(store: TestStore) -> RuleResult {
    let (lease, [entry]) = (store.lease_consumer("billing", 1).await?, store.publish_entries().await?);
    lease.commit(lease.build_commit(1, [build_dead_upsert(&entry)])).await?;
    let reset = ConsumerUpdate::Reset { position: 0, deleted_states: vec![FailureState::Dead] };
    for should_commit in [false, true] {
        let mut transaction = store.begin(TransactionKind::Application).await?;
        assert!(!transaction.update_consumer(&parse_id("unknown"), &reset).await?);
        assert!(transaction.update_consumer(&lease.id, &reset).await?);
        transaction.savepoint().await?;
        assert!(transaction.update_consumer(&lease.id, &ConsumerUpdate::Remove).await?);
        assert!(!transaction.update_consumer(&lease.id, &reset).await?);
        transaction.rollback_savepoint().await?;
        assert_eq!(store.get_consumer(&lease.id).await?.position(), 1);

        if should_commit {
            transaction.commit().await?
        } else {
            transaction.rollback().await?
        }
        assert_eq!(store.get_consumer(&lease.id).await?.position(), u64::from(!should_commit));
        assert_eq!(lease.list_rows().await?.is_empty(), should_commit);
        assert_eq!(lease.is_lost().await?, should_commit);
    }
    Ok(())
}

pub(super) async fn no_checkpoint_is_stored_while_an_update_is_uncommitted(store: TestStore) -> RuleResult {
    let (lease, [_]) = (store.lease_consumer("billing", 1).await?, store.publish_entries().await?);
    let mut transaction = store.begin(TransactionKind::Application).await?;
    let reset = ConsumerUpdate::Reset { position: 0, deleted_states: Vec::new() };
    assert!(transaction.update_consumer(&lease.id, &reset).await?);
    let (other, commit) = (store.clone(), lease.build_commit(1, []));
    let worker = spawn_beside_transaction(async move { other.commit_checkpoint(&commit).await }).await;
    assert_eq!(store.get_consumer(&lease.id).await?.position(), 0);
    transaction.commit().await?;
    std::assert_matches!(worker.await?, Ok(CommitOutcome::LeaseLost) | Err(StoreError::Busy(_)));
    assert_eq!(store.get_consumer(&lease.id).await?.position(), 0);
    Ok(())
}
