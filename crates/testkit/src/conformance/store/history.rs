use super::support::*;
use sendoff_core::*;

/// Anchors of another log: one whose entry at `anchor.position` differs, and one that is longer.
pub(super) fn build_foreign_anchors(anchor: Anchor) -> [Anchor; 2] {
    [Anchor { history_id: !anchor.history_id, ..anchor }, Anchor { position: anchor.position + 1, ..anchor }]
}

pub(super) async fn page_anchor_covers_the_head_and_stays_valid(store: TestStore) -> RuleResult {
    let mut anchors = vec![store.renew_anchor(Anchor::default()).await?];
    for head in [2, 4] {
        store.publish_entries::<2>().await?;
        let page = store.read_entries(0, Anchor::default(), Limit { count: 1, ..NO_LIMIT }).await?;
        assert_eq!((get_positions(&page.entries), page.anchor.position, page.pruned), (vec![1], head, 0));
        for &earlier in &anchors {
            assert_eq!(store.renew_anchor(earlier).await?, page.anchor);
        }
        anchors.push(page.anchor);
    }
    Ok(())
}

pub(super) async fn unknown_anchor_rejects_read(store: TestStore) -> RuleResult {
    store.publish_entries::<2>().await?;
    for anchor in build_foreign_anchors(store.renew_anchor(Anchor::default()).await?) {
        for after in [0, 2, 9] {
            let result = store.read_entries(after, anchor, NO_LIMIT).await;
            assert!(matches!(result, Err(StoreError::HistoryChanged)), "{anchor:?} gave {result:?}");
        }
    }
    Ok(())
}

pub(super) async fn unknown_anchor_rejects_commit(store: TestStore) -> RuleResult {
    let (lease, [entry]) = (store.lease_consumer("billing", 1).await?, store.publish_entries().await?);
    let commit = lease.build_commit(1, [build_dead_upsert(&entry)]);
    let anchor = store.renew_anchor(Anchor::default()).await?;
    for anchor in build_foreign_anchors(anchor) {
        lease.assert_rejected(&CheckpointCommit { anchor, ..commit.clone() }, CommitOutcome::LeaseLost).await?;
    }
    lease.commit(CheckpointCommit { anchor, ..commit }).await.map(drop)
}

pub(super) async fn pruned_anchor_stays_valid(store: TestStore) -> RuleResult {
    let (lease, [_]) = (store.lease_consumer("billing", 1).await?, store.publish_entries().await?);
    let mut anchors = vec![store.renew_anchor(Anchor::default()).await?];
    for head in 2..=3 {
        store.publish_entries::<1>().await?;
        lease.finish_through(head).await?;
        while store.delete_entries(head, Duration::ZERO, NO_LIMIT.count).await? > 0 {}
        for anchor in anchors.clone() {
            let page = store.read_entries(0, anchor, NO_LIMIT).await?;
            assert_eq!((page.pruned, page.anchor.position), (head, head));
            lease.commit(CheckpointCommit { anchor, ..lease.build_commit(head, []) }).await?;
            anchors.push(page.anchor);
        }
    }
    Ok(())
}

pub(super) async fn every_commit_raises_the_version_of_its_lanes(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 2).await?;
    for lane_count in [1, 1, 2] {
        let before = lease.read_lanes().await?;
        let mut commit = lease.build_commit(0, []);
        commit.lanes.truncate(lane_count);
        commit.lanes.reverse();
        let versions = lease.commit(commit).await?;
        assert_eq!(versions, Vec::from_iter(before[..lane_count].iter().rev().map(|old| old.version + 1)));
        for (index, (old, new)) in before.iter().zip(lease.read_lanes().await?).enumerate() {
            assert_eq!(new.version, old.version + u64::from(index < lane_count), "{old:?} became {new:?}");
        }
    }
    Ok(())
}

pub(super) async fn lower_stored_version_rejects_commit(store: TestStore) -> RuleResult {
    let (lease, [entry]) = (store.lease_consumer("billing", 2).await?, store.publish_entries().await?);
    lease.finish_through(0).await?;
    let stored_version = lease.read_lanes().await?[1].version;
    let mut commit = lease.build_commit(1, [build_dead_upsert(&entry)]);
    commit.lanes[1].min_version = stored_version + 1;
    lease.assert_rejected(&commit, CommitOutcome::LeaseLost).await?;
    commit.lanes[1].min_version = stored_version;
    lease.commit(commit).await.map(drop)
}
