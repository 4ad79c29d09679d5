use super::*;
use sendoff_core::*;

/// Lanes as a worker acquired them.
#[derive(Clone)]
pub struct Lease {
    pub(super) store: TestStore,
    pub id: SubscriberId,
    pub worker: WorkerId,
    pub lanes: Vec<LaneState>,
}

impl Lease {
    pub fn list_lane_numbers(&self) -> Vec<Lane> {
        self.lanes.iter().map(|lane| lane.lane).collect()
    }

    /// A commit that writes `template` to every lane.
    pub fn build_lane_commits(&self, template: LaneCommit) -> CheckpointCommit {
        let lanes = self.lanes.iter().map(|lane| LaneCommit { lane: lane.lane, token: lane.token, ..template.clone() });
        CheckpointCommit {
            subscriber: self.id.clone(),
            worker: self.worker,
            anchor: Anchor::default(),
            types: None,
            lanes: lanes.collect(),
            writes: Vec::new(),
        }
    }

    /// A commit that finishes every lane through `position`.
    pub fn build_commit(
        &self,
        position: Position,
        writes: impl IntoIterator<Item = DeliveryWrite>,
    ) -> CheckpointCommit {
        let template = LaneCommit { finished: Progress::through(position), ..LaneCommit::default() };
        CheckpointCommit { writes: Vec::from_iter(writes), ..self.build_lane_commits(template) }
    }

    /// Makes a commit that must succeed, and returns the new versions.
    pub async fn commit(&self, commit: CheckpointCommit) -> RuleResult<Vec<u64>> {
        match self.store.commit_checkpoint(&commit).await? {
            CommitOutcome::Committed { versions } => Ok(versions),
            outcome => panic!("`commit_checkpoint` returned {outcome:?} to the owner of the lanes"),
        }
    }

    /// Begins a transaction in which `commit` has passed the fence.
    pub async fn begin_with_commit(&self, commit: &CheckpointCommit) -> RuleResult<Box<dyn Transaction>> {
        let mut transaction = self.store.begin(TransactionKind::Delivery(self.worker)).await?;
        std::assert_matches!(transaction.commit_checkpoint(commit).await?, CommitOutcome::Committed { .. });
        Ok(transaction)
    }

    /// Asserts that `commit` has the `expected` outcome and writes nothing, both alone and in a transaction.
    pub async fn assert_rejected(&self, commit: &CheckpointCommit, expected: CommitOutcome) -> RuleResult {
        let before = (self.read_lanes().await?, self.list_rows().await?);
        assert_eq!(self.store.commit_checkpoint(commit).await?, expected);
        let mut transaction = self.store.begin(TransactionKind::Delivery(commit.worker)).await?;
        assert_eq!(transaction.commit_checkpoint(commit).await?, expected);
        transaction.commit().await?;
        assert_eq!((self.read_lanes().await?, self.list_rows().await?), before);
        Ok(())
    }

    pub async fn write_rows(&self, writes: impl IntoIterator<Item = DeliveryWrite>) -> RuleResult {
        self.commit(self.build_commit(0, writes)).await.map(drop)
    }

    pub async fn finish_through(&self, position: Position) -> RuleResult {
        self.commit(self.build_commit(position, [])).await.map(drop)
    }

    pub async fn release_lanes(&self) -> RuleResult {
        self.commit(self.build_lane_commits(LaneCommit { releases_lane: true, ..LaneCommit::default() }))
            .await
            .map(drop)
    }

    /// Expires the worker's heartbeat without releasing its lanes, as a crash would.
    pub async fn end_worker(&self) -> RuleResult {
        Ok(self.store.record_heartbeat(&build_heartbeat(self.worker, &[&self.id], Duration::ZERO)).await?)
    }

    pub async fn is_lost(&self) -> RuleResult<bool> {
        Ok(self.store.commit_checkpoint(&self.build_commit(0, [])).await? == CommitOutcome::LeaseLost)
    }

    /// All the consumer's lanes as they are stored now.
    pub async fn read_lanes(&self) -> RuleResult<Vec<LaneState>> {
        Ok(self.store.get_consumer(&self.id).await?.lanes)
    }

    /// Selects the rows of lanes 0 and 1 that are not `Delayed`.
    pub fn build_due_query(&self) -> DueQuery<'_> {
        DueQuery {
            subscriber: &self.id,
            lanes: &[0, 1],
            is_delayed: false,
            excluded: &[],
            due_by: None,
            limit: NO_LIMIT,
        }
    }

    pub async fn list_due_rows(&self) -> RuleResult<Vec<Failure>> {
        Ok(self.store.list_due(&self.build_due_query()).await?.rows)
    }

    /// The rows of one key queue, in order.
    pub async fn list_queue(&self, key: OrderingKey, limit: Limit) -> RuleResult<Vec<Failure>> {
        let cursor = QueueSlot { key, sequence_number: i64::MIN };
        Ok(self.store.list_queued(&self.id, &[cursor], NO_LIMIT.count, limit).await?)
    }

    pub async fn list_rows(&self) -> RuleResult<Vec<Failure>> {
        let filter = FailureFilter { subscriber: Some(self.id.clone()), ..FailureFilter::any_state() };
        Ok(self.store.list_deliveries(&filter, NO_LIMIT).await?)
    }

    pub async fn get_row(&self, entry: &Entry) -> RuleResult<Failure> {
        let mut rows = self.list_rows().await?;
        rows.retain(|row| row.entry.id == entry.id);
        assert_eq!(rows.len(), 1, "the delivery at position {} has one row", entry.position);
        Ok(rows.remove(0))
    }
}
