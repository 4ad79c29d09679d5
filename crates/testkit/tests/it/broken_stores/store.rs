use super::{Defect, transaction::BrokenTransaction};
use sendoff_core::*;
use sendoff_memory::MemoryStore;
use std::time::Duration;

type Result<T> = std::result::Result<T, StoreError>;

/// A [`MemoryStore`] with one defect.
pub struct BrokenStore {
    pub inner: MemoryStore,
    pub defect: Defect,
}

impl BrokenStore {
    async fn get_consumer(&self, id: &SubscriberId) -> Result<Consumer> {
        Ok(consumers::find_consumer(&self.inner, id).await?.expect("the consumer is registered"))
    }

    async fn reset_consumer(&self, id: &SubscriberId, position: Position) -> Result<bool> {
        self.inner.update_consumer(id, &ConsumerUpdate::Reset { position, deleted_states: Vec::new() }).await
    }

    /// Gives `commit` the worker and the tokens that its lanes have now.
    async fn bypass_fence(&self, commit: &mut CheckpointCommit) -> Result<()> {
        let consumer = self.get_consumer(&commit.subscriber).await?;
        for lane_commit in &mut commit.lanes {
            let lane = &consumer.lanes[usize::from(lane_commit.lane)];
            (commit.worker, lane_commit.token) = (lane.owner.unwrap_or_default(), lane.token);
        }
        Ok(())
    }
}

impl StoreDecorator for BrokenStore {
    fn get_inner(&self) -> &dyn Store {
        &self.inner
    }

    async fn begin(&self, kind: TransactionKind) -> Result<Box<dyn Transaction>> {
        let inner = Some(self.inner.begin(kind).await?);
        Ok(Box::new(BrokenTransaction { store: self.inner.clone(), inner, defect: self.defect }))
    }

    async fn read_entries(&self, after: Position, mut anchor: Anchor, mut limit: Limit) -> Result<Page> {
        match self.defect {
            Defect::ReadsWithAnyAnchor => anchor = Anchor::default(),
            Defect::IgnoresByteLimit => limit.bytes = usize::MAX,
            _ => {}
        }
        let mut page = self.inner.read_entries(after, anchor, limit).await?;
        page.entries.retain(|entry| match self.defect {
            Defect::SkipsAPosition => entry.position != 1000,
            Defect::ReadsByIdCursor => entry.id as u64 > after,
            Defect::HidesTheHead => entry.position < page.anchor.position,
            _ => true,
        });
        Ok(page)
    }

    async fn delete_entries(&self, through: Position, age: Duration, limit: usize) -> Result<u64> {
        if self.defect == Defect::PrunesPastCheckpoints {
            for consumer in self.inner.list_consumers(None).await? {
                self.reset_consumer(&consumer.id, through).await?;
            }
        }
        let age = if self.defect == Defect::IgnoresAge { Duration::ZERO } else { age };
        self.inner.delete_entries(through, age, limit).await
    }

    async fn update_consumer(&self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool> {
        let mut update = update.clone();
        match (self.defect, &mut update) {
            (Defect::SetsTypesUnconditionally, ConsumerUpdate::SetTypes { expected, .. }) => {
                *expected = self.get_consumer(id).await?.types;
            }
            (Defect::ResetDeletesEveryState, ConsumerUpdate::Reset { deleted_states, .. }) => {
                *deleted_states = FailureState::ALL.to_vec();
            }
            _ => {}
        }
        self.inner.update_consumer(id, &update).await
    }

    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome> {
        let mut commit = commit.clone();
        match self.defect {
            Defect::IgnoresTheFence => self.bypass_fence(&mut commit).await?,
            Defect::ReplacesProgress => {
                self.reset_consumer(&commit.subscriber, 0).await?;
                self.bypass_fence(&mut commit).await?;
            }
            Defect::CommitsWithAnyAnchor => commit.anchor = Anchor::default(),
            Defect::IgnoresVersions => commit.lanes.iter_mut().for_each(|lane| lane.min_version = 0),
            Defect::IgnoresTypes => commit.types = None,
            Defect::LosesRows => drop(commit.writes.pop()),
            Defect::ReordersWrites => commit.writes.sort_by_key(DeliveryWrite::get_outbox_id),
            Defect::ComputesDueTimes => {
                if let [DeliveryWrite::Update(_, status)] = &mut commit.writes[..] {
                    status.due_at.get_or_insert(OffsetDateTime::UNIX_EPOCH);
                }
            }
            Defect::CommitsLaneByLane => {
                let lanes = vec![commit.lanes.remove(0)];
                let _ =
                    self.inner.commit_checkpoint(&CheckpointCommit { lanes, writes: vec![], ..commit.clone() }).await?;
            }
            _ => {}
        }
        self.inner.commit_checkpoint(&commit).await
    }

    async fn list_due(&self, query: &DueQuery<'_>) -> Result<DueRows> {
        let query = match self.defect {
            Defect::IgnoresExclusions => DueQuery { excluded: &[], ..*query },
            Defect::IgnoresDueBy => DueQuery { due_by: None, ..*query },
            _ => *query,
        };
        self.inner.list_due(&query).await
    }

    async fn list_queued(
        &self,
        subscriber: &SubscriberId,
        cursors: &[QueueSlot],
        rows_per_queue: usize,
        limit: Limit,
    ) -> Result<Vec<Failure>> {
        let mut rows = self.inner.list_queued(subscriber, cursors, rows_per_queue, limit).await?;
        if self.defect == Defect::SortsQueuesByPosition {
            rows.sort_by_key(|row| row.entry.position);
        }
        Ok(rows)
    }

    async fn list_deliveries(&self, filter: &FailureFilter, limit: Limit) -> Result<Vec<Failure>> {
        let mut filter = filter.clone();
        if self.defect == Defect::TreatsPercentAsAWildcard {
            filter.error_contains = filter.error_contains.map(|text| text.trim_matches('%').to_owned());
        }
        self.inner.list_deliveries(&filter, limit).await
    }

    async fn write_deliveries_if(&self, writes: &[ConditionalWrite]) -> Result<Vec<FailureId>> {
        let mut writes = writes.to_vec();
        if self.defect == Defect::UpdatesRowsUnconditionally
            && let [ConditionalWrite::Update { expected, .. }] = &mut writes[..]
        {
            expected.status = self.inner.list_delivery_records(&FailureFilter::any_state(), 1).await?.remove(0).status;
        }
        self.inner.write_deliveries_if(&writes).await
    }

    async fn record_heartbeat(&self, heartbeat: &Heartbeat) -> Result<()> {
        let mut heartbeat = heartbeat.clone();
        match self.defect {
            Defect::DropsHeartbeats => return Ok(()),
            Defect::DropsDeclinedLanes => heartbeat.declined_lanes.clear(),
            _ => {}
        }
        self.inner.record_heartbeat(&heartbeat).await
    }

    async fn acquire_lanes(
        &self,
        id: &SubscriberId,
        worker: WorkerId,
        claims: &[LaneClaim],
    ) -> Result<Option<Consumer>> {
        let mut claims = claims.to_vec();
        if self.defect == Defect::IgnoresClaimTokens {
            let lanes = self.get_consumer(id).await?.lanes;
            for claim in &mut claims {
                claim.expected_token = lanes[usize::from(claim.lane)].token;
            }
        }
        self.inner.acquire_lanes(id, worker, &claims).await
    }

    async fn acquire_job_lease(&self, name: &str, worker: WorkerId, ttl: Duration) -> Result<bool> {
        Ok(self.inner.acquire_job_lease(name, worker, ttl).await? || self.defect == Defect::SharesJobLeases)
    }

    async fn put_setting_if(&self, name: &str, expected: Option<&str>, value: Option<&str>) -> Result<bool> {
        if self.defect == Defect::PutsSettingsUnconditionally {
            return self.inner.put_setting(name, value).await.map(|()| true);
        }
        self.inner.put_setting_if(name, expected, value).await
    }

    async fn append_trail(&self, records: &[TrailRecord]) -> Result<()> {
        let mut records = records.to_vec();
        if self.defect == Defect::ReversesTheTrail {
            records.reverse();
        }
        self.inner.append_trail(&records).await
    }
}
