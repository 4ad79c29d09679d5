use crate::{
    Result,
    store::{PlainStore, Tables, read_clock},
};
use sendoff_core::*;
use std::time::Duration;

fn build_lane(lane: Lane, owner: Option<WorkerId>, token: i64, start: Position) -> LaneState {
    let (finished, updated_at) = (Progress::through(start), read_clock());
    let (last_event, consumer_state) = (None, None);
    LaneState {
        lane,
        owner,
        token,
        version: 0,
        crashes: 0,
        finished,
        processed: 0,
        last_event,
        consumer_state,
        updated_at,
    }
}

/// Stores `commit`, and returns the lane's new version.
fn write_lane(lane: &mut LaneState, commit: LaneCommit, new_token: i64) -> u64 {
    lane.version += 1;
    lane.updated_at = read_clock();
    lane.finished.merge(&commit.finished);
    lane.processed = commit.processed.max(lane.processed);
    lane.last_event = commit.last_event.or(lane.last_event.take());
    lane.consumer_state = commit.consumer_state.or(lane.consumer_state.take());
    if commit.clears_crashes {
        lane.crashes = 0;
    }
    if commit.releases_lane {
        (lane.owner, lane.token) = (None, new_token);
    }
    lane.version
}

impl Tables {
    fn get_time_until_due(&self, id: &SubscriberId, is_delayed: bool) -> Option<Duration> {
        let rows = self.iter_rows(id).filter(|row| (row.state == FailureState::Delayed) == is_delayed);
        let due_at = rows.filter_map(|row| row.due_at).min()?;
        Some((due_at - read_clock()).try_into().unwrap_or_default())
    }

    pub fn update_consumer(&mut self, id: &SubscriberId, update: &ConsumerUpdate) -> bool {
        let token = self.next_serial();
        let Some(consumer) = self.consumers.get_mut(id) else { return false };
        match update.clone() {
            ConsumerUpdate::SetPaused(paused) => consumer.paused = paused,
            ConsumerUpdate::SetTypes { expected, types } if expected == consumer.types => consumer.types = types,
            ConsumerUpdate::Reset { position, deleted_states } if position >= self.pruned => {
                for lane in &mut consumer.lanes {
                    *lane = build_lane(lane.lane, lane.owner, token, position);
                }
                self.rows.retain(|_, row| {
                    row.subscriber != *id || row.entry.position <= position || !deleted_states.contains(&row.state)
                });
            }
            ConsumerUpdate::SetTypes { .. } | ConsumerUpdate::Reset { .. } => return false,
            ConsumerUpdate::SetToken(token) => {
                for lane in &mut consumer.lanes {
                    lane.token = token;
                }
            }
            ConsumerUpdate::Remove => {
                self.consumers.remove(id);
                self.rows.retain(|_, row| row.subscriber != *id);
            }
        }
        true
    }

    pub fn commit_checkpoint(&mut self, commit: &CheckpointCommit) -> CommitOutcome {
        let new_token = self.next_serial();
        let has_anchor = self.has_anchor(commit.anchor);
        let Some(consumer) = self.consumers.get_mut(&commit.subscriber) else { return CommitOutcome::LeaseLost };
        let is_owned = |expected: &LaneCommit| {
            consumer.lanes.get(usize::from(expected.lane)).is_some_and(|lane| {
                lane.owner == Some(commit.worker)
                    && lane.token == expected.token
                    && lane.version >= expected.min_version
            })
        };
        if !has_anchor || !commit.lanes.iter().all(is_owned) {
            return CommitOutcome::LeaseLost;
        }
        if commit.types.as_ref().is_some_and(|types| *types != consumer.types) {
            return CommitOutcome::TypesChanged;
        }

        let mut versions = Vec::new();
        for lane_commit in commit.lanes.iter().cloned() {
            versions.push(write_lane(&mut consumer.lanes[usize::from(lane_commit.lane)], lane_commit, new_token));
        }
        for write in &commit.writes {
            self.write_row(&commit.subscriber, write);
        }
        CommitOutcome::Committed { versions }
    }
}

#[async_trait]
impl ConsumerStore for PlainStore {
    async fn create_consumer(&self, registration: &Registration) -> Result<()> {
        self.write_tables(|tables| {
            let token = tables.next_serial();
            tables.consumers.entry(registration.id.clone()).or_insert_with(|| Consumer {
                id: registration.id.clone(),
                kind: registration.kind,
                types: registration.types.clone(),
                paused: false,
                lanes: (0..registration.lanes).map(|lane| build_lane(lane, None, token, registration.start)).collect(),
                workers: Vec::new(),
                next_due: None,
                next_delayed: None,
            });
        })
        .await
    }

    async fn list_consumers(&self, ids: Option<&[SubscriberId]>) -> Result<Vec<Consumer>> {
        let tables = self.get_snapshot();
        let selected = tables.consumers.iter().filter(|(id, _)| ids.is_none_or(|ids| ids.contains(id)));
        let consumers = selected.map(|(id, consumer)| Consumer {
            workers: tables.list_live_workers(id),
            next_due: tables.get_time_until_due(id, false),
            next_delayed: tables.get_time_until_due(id, true),
            ..consumer.clone()
        });
        Ok(consumers.collect())
    }

    async fn update_consumer(&self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool> {
        self.write_tables(|tables| tables.update_consumer(id, update)).await
    }

    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome> {
        self.write_tables(|tables| tables.commit_checkpoint(commit)).await
    }
}
