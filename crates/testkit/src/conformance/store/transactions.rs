use super::support::*;
use sendoff_core::*;
use std::{assert_matches, future::poll_fn, pin::pin, task::Poll};

pub(super) async fn reads_neither_see_nor_wait_for_an_open_transaction(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [entry] = store.publish_entries().await?;
    let staged = create_events(1);
    let event_id = staged[0].event_id();
    let mut transaction = store.begin(TransactionKind::Delivery(lease.worker)).await?;
    let ids = transaction.stage(&staged).await?;
    assert!(transaction.record_in_inbox(&lease.id, event_id).await?);
    let commit = lease.build_commit(1, [build_upsert(&entry, build_queued_status(FailureState::Retrying, 7, 1))]);
    assert_matches!(transaction.commit_checkpoint(&commit).await?, CommitOutcome::Committed { .. });

    assert_eq!(store.get_bounds().await?.head, 1);
    assert_eq!(store.read_entries(1, Anchor::default(), NO_LIMIT).await?.entries, []);
    assert_eq!(store.read_headers(1, 10).await?, []);
    assert_eq!(store.find_headers(1, 2, &TypeFilter::all()).await?, []);
    assert_eq!(store.find_entries(Lookup::Ids(&ids)).await?, []);
    assert_eq!(store.find_entries(Lookup::Event(event_id)).await?, []);
    assert_eq!(store.find_position_before(store.get_time().await? + HOUR).await?, 1);
    assert!(!store.has_inbox_record(&lease.id, event_id).await?);
    assert_eq!(lease.read_lanes().await?, lease.lanes);
    assert_eq!(lease.list_rows().await?, []);
    assert_eq!(lease.list_due_rows().await?, []);
    assert_eq!(lease.list_queue(7, NO_LIMIT).await?, []);
    assert_eq!(store.list_key_queues(&lease.id, &[0]).await?, []);
    assert_eq!(store.count_deliveries(&FailureFilter::any_state()).await?, []);
    assert!(store.measure_row_lag(None, PAST).await?.is_empty());
    assert_eq!(store.get_setting("name").await?, None);
    assert_eq!(store.list_trail(event_id, 1).await?, []);

    transaction.commit().await?;
    assert_eq!(store.read_events().await?[1..], staged);
    assert!(store.has_inbox_record(&lease.id, event_id).await?);
    assert_eq!(store.get_consumer(&lease.id).await?.position(), 1);
    assert_eq!(get_row_positions(&lease.list_due_rows().await?), [1]);
    Ok(())
}

/// Writes one of everything, and checks that nothing remains after `undo` has ended the transaction.
async fn assert_nothing_remains<F>(store: &TestStore, undo: impl FnOnce(Box<dyn Transaction>) -> F) -> RuleResult
where
    F: Future<Output = RuleResult>,
{
    let (lease, [entry]) = (store.lease_consumer("billing", 1).await?, store.publish_entries().await?);
    let mut transaction = store.begin(TransactionKind::Delivery(lease.worker)).await?;
    transaction.stage(&create_events(2)).await?;
    transaction.record_in_inbox(&lease.id, entry.event.event_id()).await?;
    let outcome = transaction.commit_checkpoint(&lease.build_commit(1, [build_dead_upsert(&entry)])).await?;
    assert_matches!(outcome, CommitOutcome::Committed { .. });
    undo(transaction).await?;

    let [next] = store.publish_entries().await?;
    assert_eq!((next.position, store.get_bounds().await?.head), (2, 2), "a rollback leaves no event and no gap");
    assert!(!store.has_inbox_record(&lease.id, entry.event.event_id()).await?);
    assert_eq!((lease.read_lanes().await?, lease.list_rows().await?), (lease.lanes.clone(), vec![]));
    lease.finish_through(2).await
}

pub(super) async fn rollback_leaves_nothing(store: TestStore) -> RuleResult {
    assert_nothing_remains(&store, async |transaction| Ok(transaction.rollback().await?)).await
}

pub(super) async fn dropping_a_transaction_rolls_it_back(store: TestStore) -> RuleResult {
    assert_nothing_remains(&store, |transaction| {
        drop(transaction);
        std::future::ready(Ok(()))
    })
    .await
}

pub(super) async fn empty_transactions_and_batches_commit(store: TestStore) -> RuleResult {
    store.begin(TransactionKind::Application).await?.commit().await?;
    assert!(store.commit_events(&[]).await?.is_empty());
    assert_eq!(store.get_bounds().await?.head, 0);
    Ok(())
}

pub(super) async fn savepoints_nest_and_undo_only_their_own_work(store: TestStore) -> RuleResult {
    let mut transaction = store.begin(TransactionKind::Application).await?;
    let mut kept = transaction.stage(&[create_event("before")]).await?;
    transaction.savepoint().await?;
    transaction.stage(&[create_event("outer.undone")]).await?;
    transaction.savepoint().await?;
    transaction.stage(&[create_event("released.then.undone")]).await?;
    transaction.release_savepoint().await?;
    transaction.savepoint().await?;
    transaction.stage(&[create_event("inner.undone")]).await?;
    transaction.rollback_savepoint().await?;
    transaction.rollback_savepoint().await?;
    transaction.savepoint().await?;
    kept.extend(transaction.stage(&[create_event("released")]).await?);
    transaction.release_savepoint().await?;
    assert_eq!(store.get_bounds().await?.head, 0, "releasing a savepoint commits nothing");
    transaction.savepoint().await?;
    kept.extend(transaction.stage(&[create_event("left.open")]).await?);
    transaction.commit().await?;

    let entries = store.read_entries_after(0).await?;
    let log = Vec::from_iter(entries.iter().map(|entry| (entry.position, entry.id, entry.event.event_type())));
    assert_eq!(log, [(1, kept[0], "before"), (2, kept[1], "released"), (3, kept[2], "left.open")]);
    Ok(())
}

pub(super) async fn savepoint_rollback_undoes_inbox_records(store: TestStore) -> RuleResult {
    let (billing, [kept, again, undone]) = (parse_id("billing"), [(); 3].map(|()| Uuid::new_v4()));
    let mut transaction = store.begin(TransactionKind::Application).await?;
    assert!(transaction.record_in_inbox(&billing, kept).await?);
    transaction.savepoint().await?;
    assert!(!transaction.record_in_inbox(&billing, kept).await?);
    assert!(transaction.record_in_inbox(&billing, again).await?);
    assert!(transaction.record_in_inbox(&billing, undone).await?);
    transaction.rollback_savepoint().await?;
    assert!(transaction.record_in_inbox(&billing, again).await?);
    transaction.commit().await?;
    for (event_id, expected) in [(kept, true), (again, true), (undone, false)] {
        assert_eq!(store.has_inbox_record(&billing, event_id).await?, expected);
    }
    Ok(())
}

pub(super) async fn checkpoint_in_a_transaction_writes_rows_and_raises_versions(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [a, b, c] = store.publish_entries().await?;
    lease.write_rows([build_dead_upsert(&a), build_dead_upsert(&b)]).await?;
    let next_version = lease.read_lanes().await?[0].version + 1;

    let retry = DeliveryWrite::Update(b.id, build_status(FailureState::Retrying, PAST));
    let commit = lease.build_commit(3, [DeliveryWrite::Delete(a.id), retry, build_dead_upsert(&c)]);
    let mut transaction = store.begin(TransactionKind::Delivery(lease.worker)).await?;
    let outcome = transaction.commit_checkpoint(&commit).await?;
    assert_matches!(outcome, CommitOutcome::Committed { ref versions } if versions.is_empty() || *versions == [next_version]);
    transaction.commit().await?;
    assert_eq!(lease.read_lanes().await?[0].version, next_version);
    assert_eq!(get_row_positions(&lease.list_rows().await?), [2, 3]);
    assert_eq!(get_row_positions(&lease.list_due_rows().await?), [2]);
    Ok(())
}

pub(super) async fn fence_sees_a_lease_lost_after_the_transaction_began(store: TestStore) -> RuleResult {
    let stale = store.lease_consumer("billing", 1).await?;
    let [entry] = store.publish_entries().await?;
    let mut transaction = store.begin(TransactionKind::Delivery(stale.worker)).await?;
    transaction.stage(&[create_event("effect")]).await?;
    let (other, worker) = (store.clone(), stale.worker);
    let acquisition = spawn_beside_transaction(async move { other.claim_lanes("billing", worker, &[0]).await }).await;
    let was_lost = acquisition.is_finished();

    let outcome = transaction.commit_checkpoint(&stale.build_commit(1, [build_dead_upsert(&entry)])).await;
    // A transaction that reads a snapshot can only tell that the lease has changed since.
    let is_refused = matches!(outcome, Ok(CommitOutcome::LeaseLost) | Err(StoreError::Busy(_)));
    assert!(is_refused || !was_lost && outcome.is_ok(), "{outcome:?}");
    transaction.rollback().await?;
    let current = acquisition.await??;
    assert_eq!((current.read_lanes().await?, current.list_rows().await?), (current.lanes.clone(), vec![]));
    Ok(())
}

pub(super) async fn takeover_sees_a_transactions_progress_or_fails_its_commit(store: TestStore) -> RuleResult {
    let (stalled, [_]) = (store.lease_consumer("billing", 1).await?, store.publish_entries().await?);
    stalled.end_worker().await?;
    let mut transaction = store.begin(TransactionKind::Delivery(stalled.worker)).await?;
    transaction.stage(&[create_event("effect")]).await?;
    assert_ne!(transaction.commit_checkpoint(&stalled.build_commit(1, [])).await?, CommitOutcome::LeaseLost);

    let other = store.clone();
    let takeover =
        spawn_beside_transaction(async move { other.claim_lanes("billing", Uuid::new_v4(), &[0]).await }).await;
    let commit_count = u64::from(transaction.commit().await.is_ok());
    let mut successor = takeover.await??;
    if successor.lanes.is_empty() {
        successor = store.claim_lanes("billing", successor.worker, &[0]).await?;
    }
    assert_eq!(successor.lanes[0].finished.position(), commit_count, "the successor would repeat or skip the effect");
    assert_eq!(successor.read_lanes().await?, successor.lanes);
    assert_eq!(store.get_bounds().await?.head, 1 + commit_count);
    Ok(())
}

pub(super) async fn other_commits_of_a_lane_do_not_fail_an_open_transaction(store: TestStore) -> RuleResult {
    let (lease, [_, _]) = (store.lease_consumer("billing", 1).await?, store.publish_entries().await?);
    let mut transaction = store.begin(TransactionKind::Delivery(lease.worker)).await?;
    transaction.stage(&[create_event("effect")]).await?;
    let other = lease.clone();
    let coordinator = spawn_beside_transaction(async move { other.commit(other.build_commit(1, [])).await }).await;

    let commit =
        lease.build_lane_commits(LaneCommit { finished: Progress::from_positions([2]), ..LaneCommit::default() });
    let outcome = transaction.commit_checkpoint(&commit).await?;
    let CommitOutcome::Committed { mut versions } = outcome else { panic!("the owner's commit got {outcome:?}") };
    let deferred_versions = transaction.get_deferred_versions();
    transaction.commit().await?;
    if let Some(deferred) = deferred_versions {
        versions = deferred.get().expect("the commit sets the deferred versions").clone();
    }
    assert_ne!(coordinator.await??, versions);
    let lane = &lease.read_lanes().await?[0];
    assert_eq!((lane.finished.position(), lane.version), (2, lease.lanes[0].version + 2));
    Ok(())
}

pub(super) async fn pause_refuses_transactions_but_not_other_commits(store: TestStore) -> RuleResult {
    let (lease, [_, _]) = (store.lease_consumer("billing", 1).await?, store.publish_entries().await?);
    store.update_consumer(&lease.id, &ConsumerUpdate::SetPaused(true)).await?;
    lease.finish_through(1).await?;
    let mut transaction = store.begin(TransactionKind::Delivery(lease.worker)).await?;
    assert_eq!(transaction.commit_checkpoint(&lease.build_commit(2, [])).await?, CommitOutcome::Paused);
    transaction.commit().await?;
    assert_eq!(store.get_consumer(&lease.id).await?.position(), 1);

    store.update_consumer(&lease.id, &ConsumerUpdate::SetPaused(false)).await?;
    lease.begin_with_commit(&lease.build_commit(2, [])).await?.commit().await?;
    assert_eq!(store.get_consumer(&lease.id).await?.position(), 2);
    Ok(())
}

/// Passes the fence with `commit` unless `has_passed`, and commits. False if the store refuses either.
async fn try_commit(mut transaction: Box<dyn Transaction>, commit: &CheckpointCommit, has_passed: bool) -> bool {
    let has_passed =
        has_passed || matches!(transaction.commit_checkpoint(commit).await, Ok(CommitOutcome::Committed { .. }));
    has_passed && transaction.commit().await.is_ok()
}

pub(super) async fn no_transaction_commits_a_checkpoint_after_pause_returns(store: TestStore) -> RuleResult {
    store.publish_entries::<1>().await?;
    for (name, has_passed) in [("before_fence", false), ("after_fence", true)] {
        let lease = store.lease_consumer(name, 1).await?;
        let commit = lease.build_commit(1, []);
        let mut transaction = store.begin(TransactionKind::Delivery(lease.worker)).await?;
        transaction.stage(&[create_event("effect")]).await?;
        if has_passed {
            assert_matches!(transaction.commit_checkpoint(&commit).await?, CommitOutcome::Committed { .. });
        }
        let (other, head) = (store.clone(), store.get_bounds().await?.head);
        let operator = spawn_beside_transaction(async move {
            other.update_consumer(&lease.id, &ConsumerUpdate::SetPaused(true)).await?;
            other.get_bounds().await
        })
        .await;
        let commit_count = u64::from(try_commit(transaction, &commit, has_passed).await);
        assert_eq!(operator.await??.head, head + commit_count, "the effect committed after `SetPaused` returned");
    }
    Ok(())
}

pub(super) async fn transaction_that_began_before_a_reset_stores_no_progress(store: TestStore) -> RuleResult {
    let (lease, [_]) = (store.lease_consumer("billing", 1).await?, store.publish_entries().await?);
    let mut transaction = store.begin(TransactionKind::Delivery(lease.worker)).await?;
    transaction.stage(&[create_event("effect")]).await?;
    let other = lease.clone();
    let operator = spawn_beside_transaction(async move {
        // The reset is then not the first change of the lane that a snapshot misses.
        other.finish_through(0).await?;
        let reset = ConsumerUpdate::Reset { position: 0, deleted_states: Vec::new() };
        RuleResult::Ok(store.update_consumer(&other.id, &reset).await.map(|_| store)?)
    })
    .await;
    let was_reset = operator.is_finished();
    let is_committed = try_commit(transaction, &lease.build_commit(1, []), false).await;
    assert!(!(was_reset && is_committed), "the transaction committed with the token from before the reset");
    let successor = operator.await??.claim_lanes("billing", lease.worker, &[0]).await?;
    assert_eq!(successor.lanes[0].finished.position(), 0);
    Ok(())
}

pub(super) async fn shared_commits_of_a_consumer_do_not_overlap(store: TestStore) -> RuleResult {
    let begin_shared = |store: TestStore| async move {
        let mut transaction = store.begin(TransactionKind::Delivery(Uuid::new_v4())).await?;
        let is_locked = transaction.lock_shared_commit(&parse_id("billing")).await?;
        RuleResult::Ok(is_locked.then_some(transaction))
    };
    let first = begin_shared(store.clone()).await?.expect("the first shared commit gets the lock");
    let other = store.clone();
    let second =
        spawn_beside_transaction(async move { begin_shared(other).await.map(|locked| locked.is_some()) }).await;
    let has_finished_early = second.is_finished();
    first.commit().await?;
    let is_locked = second.await??;
    assert!(!(has_finished_early && is_locked), "two shared commits were open at once");
    wait_until("the lock is free", || async { Ok(begin_shared(store.clone()).await?.is_some()) }).await
}

/// Drops `work` when it has been polled `polls` times.
async fn cancel_after_polls(mut polls: usize, work: impl Future<Output = RuleResult>) -> RuleResult {
    let mut work = pin!(work);
    poll_fn(|context| {
        polls -= 1;
        match work.as_mut().poll(context) {
            Poll::Pending if polls == 0 => Poll::Ready(Ok(())),
            poll => poll,
        }
    })
    .await
}

pub(super) async fn cancelled_calls_are_atomic_and_leave_nothing_open(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    for polls in 1..=16 {
        cancel_after_polls(polls, async { store.commit_events(&create_events(3)).await.map(drop) }).await?;
        cancel_after_polls(polls, async { Ok(store.get_bounds().await.map(drop)?) }).await?;
        let ids = store.commit_events(&create_events(3)).await?;
        let entry =
            store.find_entries(Lookup::Ids(&ids)).await?.pop().expect("the commit after a cancelled one is visible");
        let mut commit = lease.build_commit(0, [build_dead_upsert(&entry)]);
        commit.lanes[0].finished = Progress::from_positions([entry.position]);
        cancel_after_polls(polls, async { lease.commit(commit).await.map(drop) }).await?;
        lease.finish_through(0).await?;
    }
    // A new token keeps a commit that is still in flight from taking effect between the two reads.
    let lease = store.claim_lanes("billing", lease.worker, &[0]).await?;
    let finished_positions = lease.lanes[0].finished.ranges().iter().cloned().flatten();
    assert_eq!(collect_sorted(get_row_positions(&lease.list_rows().await?)), Vec::from_iter(finished_positions));
    assert_eq!(store.get_bounds().await?.head % 3, 0, "a part of a batch was committed");
    Ok(())
}
