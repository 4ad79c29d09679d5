use super::support::*;
use sendoff_core::{consumers::claim_lane, *};
use std::collections::HashSet;

pub(super) async fn only_lanes_without_a_live_owner_are_acquired(store: TestStore) -> RuleResult {
    store.create_consumer(&build_registration("billing", 4, 0)).await?;
    let (first_worker, second_worker) = (Uuid::new_v4(), Uuid::new_v4());
    store.record_heartbeat(&build_heartbeat(first_worker, &["billing"], HOUR)).await?;
    let first = store.claim_lanes("billing", first_worker, &[2, 0]).await?;
    assert_eq!(first.list_lane_numbers(), [0, 2]);
    let second = store.claim_lanes("billing", second_worker, &[0, 1, 2, 9]).await?;
    assert_eq!(second.list_lane_numbers(), [1]);

    let stored = first.read_lanes().await?;
    let owners = Vec::from_iter(stored.iter().map(|lane| lane.owner));
    assert_eq!(owners, [Some(first_worker), Some(second_worker), Some(first_worker), None]);
    assert_eq!([&stored[0], &stored[2], &stored[1]], [&first.lanes[0], &first.lanes[1], &second.lanes[0]]);
    Ok(())
}

pub(super) async fn acquiring_an_owned_lane_changes_its_token(store: TestStore) -> RuleResult {
    let old = store.lease_consumer("billing", 1).await?;
    let new = store.claim_lanes("billing", old.worker, &[0]).await?;
    assert_eq!(new.lanes[0].owner, Some(old.worker));
    assert!(old.is_lost().await? && !new.is_lost().await?);
    Ok(())
}

pub(super) async fn claim_with_a_stale_token_is_refused(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 4).await?;
    let build_claim = |lane: &LaneState| LaneClaim { lane: lane.lane, expected_token: lane.token, crashes: 5 };
    let claims = Vec::from_iter(lease.lanes.iter().map(build_claim));
    store.claim_lanes("billing", lease.worker, &[1]).await?.release_lanes().await?;
    store.claim_lanes("billing", lease.worker, &[0]).await?;
    let before = lease.read_lanes().await?;

    assert_eq!(store.submit_claims("billing", lease.worker, &claims[..3]).await?.list_lane_numbers(), [2]);
    lease.end_worker().await?;
    assert_eq!(store.submit_claims("billing", Uuid::new_v4(), &claims).await?.list_lane_numbers(), [3]);
    assert_eq!(lease.read_lanes().await?[..2], before[..2]);
    Ok(())
}

pub(super) async fn crashes_are_set_by_a_claim_and_cleared_by_a_commit(store: TestStore) -> RuleResult {
    let mut lease = store.lease_consumer("billing", 1).await?;
    store.publish_entries::<2>().await?;
    for (position, crashes) in [(1, 70_000), (2, 2)] {
        lease.finish_through(position).await?;
        let lanes = lease.read_lanes().await?;
        lease.end_worker().await?;
        assert_eq!(lease.read_lanes().await?, lanes, "ending a worker leaves its lanes unchanged");
        let claim = LaneClaim { lane: 0, expected_token: lanes[0].token, crashes };
        lease = store.submit_claims("billing", Uuid::new_v4(), &[claim]).await?;
        assert_eq!((lease.lanes[0].crashes, lease.lanes[0].finished.position()), (crashes, position));
    }
    lease.finish_through(2).await?;
    assert_eq!(lease.read_lanes().await?[0].crashes, 2);
    lease.commit(lease.build_lane_commits(LaneCommit { clears_crashes: true, ..LaneCommit::default() })).await?;
    assert_eq!(lease.read_lanes().await?[0].crashes, 0);
    Ok(())
}

pub(super) async fn worker_is_live_until_its_last_heartbeat_expires(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let successor = Uuid::new_v4();
    store.record_heartbeat(&build_heartbeat(lease.worker, &["billing"], CLOCK_TICK)).await?;
    store.record_heartbeat(&build_heartbeat(lease.worker, &["billing"], HOUR)).await?;
    wait_for_clock_tick().await;
    assert_eq!(store.claim_lanes("billing", successor, &[0]).await?.lanes, []);

    store.record_heartbeat(&build_heartbeat(lease.worker, &["billing"], CLOCK_TICK)).await?;
    let is_expired = || async { Ok(store.get_consumer(&lease.id).await?.workers.is_empty()) };
    wait_until("the heartbeat expires", is_expired).await?;
    assert!(!lease.is_lost().await?, "a worker that is not live may commit until it is replaced");
    assert_eq!(store.claim_lanes("billing", successor, &[0]).await?.list_lane_numbers(), [0]);
    Ok(())
}

pub(super) async fn release_stores_progress_and_frees_the_lane(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 2).await?;
    store.publish_entries::<1>().await?;
    let mut commit = lease.build_commit(1, []);
    commit.lanes[1].releases_lane = true;
    lease.commit(commit).await?;
    let lanes = lease.read_lanes().await?;
    assert_eq!((lanes[0].owner, lanes[0].token), (Some(lease.worker), lease.lanes[0].token));
    assert!(lanes[1].owner.is_none() && lanes[1].token != lease.lanes[1].token);
    let successor = store.claim_lanes("billing", Uuid::new_v4(), &[0, 1]).await?;
    assert_eq!((successor.list_lane_numbers(), successor.lanes[0].finished.position()), (vec![1], 1));
    Ok(())
}

pub(super) async fn concurrent_workers_never_share_a_lane(store: TestStore) -> RuleResult {
    store.create_consumer(&build_registration("billing", 8, 0)).await?;
    for _ in 0..5 {
        let lanes = store.get_consumer(&parse_id("billing")).await?.lanes;
        // No worker is live, so only the tokens keep a second claim from succeeding.
        let leases = run_concurrently(&store, 4, |store, task_index| {
            let worker = Uuid::new_v4();
            let mut claims = Vec::from_iter(lanes.iter().map(|lane| claim_lane(lane, worker)));
            claims.rotate_left(task_index * 2);
            async move { store.submit_claims("billing", worker, &claims).await }
        })
        .await?;
        assert_eq!(collect_sorted(leases.iter().flat_map(Lease::list_lane_numbers)), Vec::from_iter(0..8));
        for lease in leases.iter().filter(|lease| !lease.lanes.is_empty()) {
            assert!(!lease.is_lost().await?);
        }
    }
    Ok(())
}

pub(super) async fn token_is_never_reused(store: TestStore) -> RuleResult {
    let mut tokens = HashSet::new();
    for _ in 0..3 {
        let lease = store.lease_consumer("billing", 1).await?;
        assert!(tokens.insert(lease.lanes[0].token), "`acquire_lanes` reused a token");
        lease.release_lanes().await?;
        assert!(tokens.insert(lease.read_lanes().await?[0].token), "a release reused a token");
        store.update_consumer(&lease.id, &build_reset(0)).await?;
        assert!(tokens.insert(lease.read_lanes().await?[0].token), "a reset reused a token");
        store.update_consumer(&lease.id, &ConsumerUpdate::Remove).await?;
    }
    Ok(())
}

pub(super) async fn takeover_sees_every_successful_commit(store: TestStore) -> RuleResult {
    store.publish_entries::<20>().await?;
    store.create_consumer(&build_registration("billing", 1, 0)).await?;
    let mut lease = store.claim_lanes("billing", Uuid::new_v4(), &[0]).await?;
    for position in 1..=20 {
        let (other, commit) = (store.clone(), lease.build_commit(position, []));
        let successor = Uuid::new_v4();
        let commit_task = tokio::spawn(async move { other.commit_checkpoint(&commit).await });
        lease = store.submit_claims("billing", successor, &[claim_lane(&lease.lanes[0], successor)]).await?;
        let is_committed = commit_task.await?? != CommitOutcome::LeaseLost;
        assert_eq!(lease.lanes[0].finished.contains(position), is_committed);
    }
    Ok(())
}
