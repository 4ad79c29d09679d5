//! Moves rows into the key queues of the subscriber's current [`Order`](crate::Order), after that was changed.
//!
//! A lane's `consumer_state` names the key scheme of its rows. Without this, a new event would not find the rows of
//! its key, and would overtake them.

use super::context::StepError;
use crate::engine::DispatchPolicy;
use sendoff_core::{
    CheckpointCommit, CommitOutcome, DeliveryStatus, DeliveryWrite, Failure, FailureFilter, FailureState, LaneCommit,
    LaneState, Limit, QueueSlot, Store, hash_key,
};

const PAGE: Limit = Limit { count: 1000, bytes: 8 << 20 };
/// Added to a position, it gives a sequence number below that of every row that was appended to a queue.
const SEQUENCE_OFFSET: i64 = i64::MIN / 2;
/// Matches no scheme, so that the next owner repeats a move that was interrupted.
const PARTLY_MOVED: &str = "";

/// Rewrites the rows of `lanes`, which were just acquired, and updates their versions. `template` is a commit with no
/// lanes and no writes.
pub(super) async fn requeue_rows(
    store: &dyn Store,
    policy: &DispatchPolicy,
    template: &CheckpointCommit,
    lanes: &mut [LaneState],
) -> Result<(), StepError> {
    let states = vec![FailureState::Retrying, FailureState::Held, FailureState::Dead];
    let mut filter =
        FailureFilter { subscriber: Some(template.subscriber.clone()), states, ..FailureFilter::default() };
    loop {
        let rows = store.list_deliveries(&filter, PAGE).await?;
        let Some(last) = rows.last() else { return Ok(()) };
        filter.after = Some(last.id);
        let owned_rows = rows.into_iter().filter(|row| lanes.iter().any(|state| state.lane == row.lane));
        let writes: Vec<_> = owned_rows.filter_map(|row| build_move(policy, row)).collect();
        if writes.is_empty() {
            continue;
        }
        let commit =
            CheckpointCommit { lanes: lanes.iter().map(build_lane_commit).collect(), writes, ..template.clone() };
        let CommitOutcome::Committed { versions } = store.commit_checkpoint(&commit).await? else {
            return Err(StepError::Invalidated);
        };
        for (state, version) in lanes.iter_mut().zip(versions) {
            (state.version, state.consumer_state) = (version, Some(PARTLY_MOVED.to_owned()));
        }
    }
}

fn build_lane_commit(state: &LaneState) -> LaneCommit {
    let consumer_state = Some(PARTLY_MOVED.to_owned());
    LaneCommit {
        lane: state.lane,
        token: state.token,
        min_version: state.version,
        consumer_state,
        ..LaneCommit::default()
    }
}

/// `None` if the row stays where it is.
fn build_move(policy: &DispatchPolicy, row: Failure) -> Option<DeliveryWrite> {
    let event = &row.entry.event;
    let key = policy.get_ordering_key(event, hash_key(event.key(), event.event_id()))?;
    // Later events have already passed a dead letter that is in no queue.
    let was_passed = row.queue_slot.is_none() && (row.state == FailureState::Dead || row.replays > 0);
    if was_passed || row.queue_slot.is_some_and(|slot| slot.key == key) {
        return None;
    }
    let (record, entry) = row.into_parts();
    let queue_slot = Some(QueueSlot { key, sequence_number: SEQUENCE_OFFSET.saturating_add_unsigned(entry.position) });
    Some(DeliveryWrite::Update(entry.id, DeliveryStatus { queue_slot, ..record.status }))
}
