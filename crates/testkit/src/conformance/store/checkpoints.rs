use super::support::*;
use sendoff_core::*;

pub(super) async fn stale_worker_or_token_rejects_commit(store: TestStore) -> RuleResult {
    let stale = store.lease_consumer("billing", 1).await?;
    let [entry] = store.publish_entries().await?;
    stale.end_worker().await?;
    let current = store.lease_consumer("billing", 1).await?;
    let build_commit = |lease: &Lease| lease.build_commit(1, [build_dead_upsert(&entry)]);
    let wrong_worker = CheckpointCommit { worker: stale.worker, ..build_commit(&current) };
    let wrong_token = CheckpointCommit { worker: current.worker, ..build_commit(&stale) };
    for commit in [build_commit(&stale), wrong_worker, wrong_token] {
        current.assert_rejected(&commit, CommitOutcome::LeaseLost).await?;
    }
    Ok(())
}

pub(super) async fn one_lost_lane_rejects_the_whole_commit(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 3).await?;
    let [entry] = store.publish_entries().await?;
    let commit = lease.build_commit(1, [build_dead_upsert(&entry)]);
    let mut unknown_lane = commit.clone();
    unknown_lane.lanes[2].lane = 9;
    lease.assert_rejected(&unknown_lane, CommitOutcome::LeaseLost).await?;
    store.claim_lanes("billing", lease.worker, &[1]).await?;
    lease.assert_rejected(&commit, CommitOutcome::LeaseLost).await
}

pub(super) async fn other_types_reject_commit(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 2).await?;
    let [entry] = store.publish_entries().await?;
    store.update_consumer(&lease.id, &build_set_types(&["order.*", "paid"])).await?;
    let build_commit = |types| CheckpointCommit { types, ..lease.build_commit(1, [build_dead_upsert(&entry)]) };
    for patterns in [&["*"][..], &["order.*"], &["order.*", "paid", "user"]] {
        lease.assert_rejected(&build_commit(Some(parse_types(patterns))), CommitOutcome::TypesChanged).await?;
    }
    lease.commit(build_commit(Some(parse_types(&["paid", "order.*"])))).await?;
    lease.commit(build_commit(None)).await?;

    store.claim_lanes("billing", lease.worker, &[1]).await?;
    lease.assert_rejected(&build_commit(Some(TypeFilter::all())), CommitOutcome::LeaseLost).await
}

pub(super) async fn progress_is_merged_and_never_shrinks(store: TestStore) -> RuleResult {
    const ABOVE_F64: u64 = (1 << 53) + 1;
    let lease = store.lease_consumer("billing", 2).await?;
    let mut expected = Progress::default();
    for ranges in
        [vec![1..4, 8..10], vec![1..2, 6..7], vec![], vec![ABOVE_F64..ABOVE_F64 + 1, 12..13], vec![4..6, 7..8]]
    {
        let mut commit = lease.build_commit(0, []);
        commit.lanes[1].finished = Progress::from_ranges(ranges);
        expected.merge(&commit.lanes[1].finished);
        lease.commit(commit).await?;
        let lanes = lease.read_lanes().await?;
        assert_eq!((&lanes[0].finished, &lanes[1].finished), (&Progress::default(), &expected));
    }
    Ok(())
}

pub(super) async fn concurrent_commits_lose_no_progress_and_share_no_version(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 2).await?;
    let versions_by_task = run_concurrently(&store, 4, |_, task_index| {
        let lease = lease.clone();
        async move {
            let mut lane_0_versions = Vec::new();
            for position in (1..=40).skip(task_index).step_by(4) {
                let finished = Progress::from_positions([position]);
                let mut commit = lease.build_lane_commits(LaneCommit { finished, ..LaneCommit::default() });
                commit.lanes.rotate_left(task_index % 2);
                lane_0_versions.push(lease.commit(commit).await?[task_index % 2]);
            }
            Ok(lane_0_versions)
        }
    })
    .await?;
    assert_eq!(store.get_consumer(&lease.id).await?.position(), 40);
    assert_eq!(collect_sorted(versions_by_task.concat()), Vec::from_iter((lease.lanes[0].version + 1..).take(40)));
    Ok(())
}

pub(super) async fn commit_keeps_the_fields_that_it_does_not_replace(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let build_event = |position| LastEvent { position, event_id: Uuid::from_u128(7), event_type: "it's".into() };
    for ((processed, last_position, consumer_state), expected) in [
        ((5, Some(9), Some("é 'a'")), (5, 9, "é 'a'")),
        ((3, None, None), (5, 9, "é 'a'")),
        ((1 << 40, Some(2), Some("")), (1 << 40, 2, "")),
    ] {
        wait_for_clock_tick().await;
        let before = store.get_time().await?;
        let template = LaneCommit {
            processed,
            last_event: last_position.map(build_event),
            consumer_state: consumer_state.map(str::to_owned),
            ..LaneCommit::default()
        };
        lease.commit(lease.build_lane_commits(template)).await?;
        let lane = lease.read_lanes().await?.remove(0);
        assert_eq!(lane.processed, expected.0);
        assert_eq!(lane.last_event, Some(build_event(expected.1)));
        assert_eq!(lane.consumer_state.as_deref(), Some(expected.2));
        assert!((before..=store.get_time().await?).contains(&lane.updated_at));
    }
    Ok(())
}

pub(super) async fn commit_is_idempotent(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [a, b, c] = store.publish_entries().await?;
    lease.write_rows([build_dead_upsert(&b), build_dead_upsert(&c)]).await?;
    let queued = build_queued_status(FailureState::Held, 7, 1);
    let writes = [build_dead_upsert(&a), DeliveryWrite::Update(b.id, queued), DeliveryWrite::Delete(c.id)];
    let mut commit = lease.build_commit(3, writes);
    commit.lanes[0].processed = 1;

    lease.commit(commit.clone()).await?;
    let rows = lease.list_rows().await?;
    assert_eq!(get_row_positions(&rows), [2, 1]);
    lease.commit(commit).await?;
    assert_eq!(lease.list_rows().await?, rows);
    assert_eq!(lease.read_lanes().await?[0].processed, 1);
    Ok(())
}
