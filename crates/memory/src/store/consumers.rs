use sendoff_core::{
    CheckpointCommit, CommitOutcome, Consumer, ConsumerUpdate, Lane, LaneClaim, LaneState, Position, Progress,
    Registration, SubscriberId, WorkerId,
};
use std::collections::BTreeMap;
use time::OffsetDateTime;

/// The registered consumers and their lanes.
#[derive(Clone, Default)]
pub(super) struct Consumers {
    /// Without `workers`, `next_due` and `next_delayed`, which each read derives.
    by_id: BTreeMap<SubscriberId, Consumer>,
    tokens: TokenSequence,
}

/// One sequence for all lanes, so that a token is not reused after a removal.
#[derive(Clone, Default)]
struct TokenSequence(i64);

impl TokenSequence {
    fn next_token(&mut self) -> i64 {
        self.0 += 1;
        self.0
    }
}

fn create_lane(lane: Lane, token: i64, start: Position, now: OffsetDateTime) -> LaneState {
    LaneState {
        lane,
        owner: None,
        token,
        version: 0,
        crashes: 0,
        finished: Progress::through(start),
        processed: 0,
        last_event: None,
        consumer_state: None,
        updated_at: now,
    }
}

impl Consumers {
    pub(super) fn create(&mut self, registration: &Registration, now: OffsetDateTime) {
        let Registration { id, kind, types, lanes, start } = registration.clone();
        self.by_id.entry(id.clone()).or_insert_with(|| {
            let lanes = (0..lanes).map(|lane| create_lane(lane, self.tokens.next_token(), start, now)).collect();
            Consumer { id, kind, types, paused: false, lanes, workers: Vec::new(), next_due: None, next_delayed: None }
        });
    }

    pub(super) fn list(&self, ids: Option<&[SubscriberId]>) -> Vec<Consumer> {
        self.by_id.values().filter(|consumer| ids.is_none_or(|ids| ids.contains(&consumer.id))).cloned().collect()
    }

    pub(super) fn is_paused(&self, id: &SubscriberId) -> bool {
        self.by_id.get(id).is_some_and(|consumer| consumer.paused)
    }

    /// The position that every lane of every consumer has reached; 0 if there is no consumer.
    pub(super) fn get_min_position(&self) -> Position {
        self.by_id.values().map(Consumer::position).min().unwrap_or(0)
    }

    /// False if there is no such consumer, or the condition of `update` fails.
    pub(super) fn update(
        &mut self,
        id: &SubscriberId,
        update: &ConsumerUpdate,
        pruned: Position,
        now: OffsetDateTime,
    ) -> bool {
        let Some(consumer) = self.by_id.get_mut(id) else { return false };
        match update {
            ConsumerUpdate::SetPaused(paused) => consumer.paused = *paused,
            ConsumerUpdate::SetTypes { expected, .. } if *expected != consumer.types => return false,
            ConsumerUpdate::SetTypes { types, .. } => consumer.types = types.clone(),
            ConsumerUpdate::Reset { position, .. } if *position < pruned => return false,
            ConsumerUpdate::Reset { position, .. } => {
                for lane in &mut consumer.lanes {
                    let new_lane = create_lane(lane.lane, self.tokens.next_token(), *position, now);
                    *lane = LaneState { owner: lane.owner, version: lane.version, ..new_lane };
                }
            }
            ConsumerUpdate::SetToken(token) => {
                for lane in &mut consumer.lanes {
                    lane.token = *token;
                }
            }
            ConsumerUpdate::Remove => drop(self.by_id.remove(id)),
        }
        true
    }

    pub(super) fn acquire_lanes(
        &mut self,
        id: &SubscriberId,
        worker: WorkerId,
        claims: &[LaneClaim],
        is_live: impl Fn(WorkerId) -> bool,
    ) -> Option<Consumer> {
        let consumer = self.by_id.get_mut(id)?;
        let mut acquired = Vec::new();
        for claim in claims {
            if let Some(lane) = consumer.lanes.get_mut(usize::from(claim.lane))
                && lane.token == claim.expected_token
                && lane.owner.is_none_or(|owner| owner == worker || !is_live(owner))
            {
                lane.owner = Some(worker);
                lane.token = self.tokens.next_token();
                lane.crashes = claim.crashes;
                acquired.push(lane.clone());
            }
        }
        acquired.sort_by_key(|lane| lane.lane);
        Some(Consumer { lanes: acquired, ..consumer.clone() })
    }

    /// The outcome that the lanes and the types give `commit`. It writes nothing.
    pub(super) fn check_fence(&self, commit: &CheckpointCommit) -> CommitOutcome {
        let Some(consumer) = self.by_id.get(&commit.subscriber) else { return CommitOutcome::LeaseLost };
        let mut versions = Vec::with_capacity(commit.lanes.len());
        for lane_commit in &commit.lanes {
            if let Some(lane) = consumer.lanes.get(usize::from(lane_commit.lane))
                && lane.owner == Some(commit.worker)
                && lane.token == lane_commit.token
                && lane.version >= lane_commit.min_version
            {
                versions.push(lane.version + 1);
            } else {
                return CommitOutcome::LeaseLost;
            }
        }
        if commit.types.as_ref().is_some_and(|types| *types != consumer.types) {
            return CommitOutcome::TypesChanged;
        }
        CommitOutcome::Committed { versions }
    }

    /// Stores `commit.lanes`. The caller has called [`check_fence`](Self::check_fence) under the same lock.
    pub(super) fn write_lanes(&mut self, commit: &CheckpointCommit, now: OffsetDateTime) {
        let Some(consumer) = self.by_id.get_mut(&commit.subscriber) else { return };
        for lane_commit in &commit.lanes {
            let lane = &mut consumer.lanes[usize::from(lane_commit.lane)];
            lane.finished.merge(&lane_commit.finished);
            lane.processed = lane.processed.max(lane_commit.processed);
            lane.last_event = lane_commit.last_event.clone().or(lane.last_event.take());
            lane.consumer_state = lane_commit.consumer_state.clone().or(lane.consumer_state.take());
            lane.version += 1;
            lane.updated_at = now;
            if lane_commit.clears_crashes {
                lane.crashes = 0;
            }
            if lane_commit.releases_lane {
                lane.owner = None;
                lane.token = self.tokens.next_token();
            }
        }
    }
}
