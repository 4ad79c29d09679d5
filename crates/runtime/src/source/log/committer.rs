//! Decides when to commit a subscriber's checkpoint, and commits it.

use super::{
    context::{Session, StepError},
    state::{CommitBatch, Urgency},
    type_change::adopt_stored_types,
};
use crate::{engine::Source, telemetry::count_dead_letters};
use sendoff_core::{CheckpointCommit, CommitOutcome, FailureState, StoreError, skipping};
use std::time::{Duration, Instant};

/// The time between commits, by what waits to be written. It bounds what a crash can repeat. Each commit leaves dead
/// rows that a long-lived snapshot keeps, so a low rate of events must cause few.
const ROWS_INTERVAL: Duration = Duration::from_millis(4);
const DRAINED_INTERVAL: Duration = Duration::from_millis(20);
const HANDLED_INTERVAL: Duration = Duration::from_millis(500);
const SKIPPED_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Committer {
    /// A batch whose write failed. It is repeated as it is, because it may have been stored.
    unconfirmed: Option<CommitBatch>,
    committed_at: Instant,
    /// The last commit at the end of a burst.
    drained_at: Option<Instant>,
}

impl Committer {
    pub fn new() -> Self {
        Self { unconfirmed: None, committed_at: Instant::now(), drained_at: None }
    }

    pub fn has_unconfirmed_batch(&self) -> bool {
        self.unconfirmed.is_some()
    }

    /// The time until the next commit; `None` if there is nothing to commit.
    pub fn get_delay(&self, session: &Session) -> Option<Duration> {
        let (urgency, is_awaited, has_lane_change) = session.pipeline.with_dispatcher(|dispatcher| {
            let source = &dispatcher.source;
            (source.get_urgency(), source.is_awaited(), source.has_lane_change(&dispatcher.window))
        });
        let get_remaining = |interval: Duration| interval.saturating_sub(self.committed_at.elapsed());
        let is_requested =
            || session.log.commit_requests.check_request(&session.pipeline.context.id, get_remaining(HANDLED_INTERVAL));
        Some(match urgency {
            _ if has_lane_change || self.has_unconfirmed_batch() => Duration::ZERO,
            Urgency::Immediate => Duration::ZERO,
            Urgency::Rows if is_awaited => Duration::ZERO,
            Urgency::Rows => get_remaining(ROWS_INTERVAL),
            Urgency::Drained | Urgency::Handled if is_requested() => get_remaining(ROWS_INTERVAL),
            Urgency::Drained => self.drained_at.map_or_default(|at| DRAINED_INTERVAL.saturating_sub(at.elapsed())),
            Urgency::Handled => get_remaining(HANDLED_INTERVAL),
            Urgency::Skipped => get_remaining(SKIPPED_INTERVAL),
            Urgency::Nothing => return None,
        })
    }

    /// Keeps what this session has handled from showing as skipped, if a reset has moved the subscriber past it.
    pub async fn record_handled(&self, session: &Session) -> Result<(), StoreError> {
        let (types, handled) = session.pipeline.with_dispatcher(|dispatcher| {
            let source = &dispatcher.source;
            (source.get_verified_types().clone(), source.list_handled(&dispatcher.window, self.unconfirmed.as_ref()))
        });
        skipping::record_handled(&*session.log.store, &session.pipeline.context.id, &types, &handled).await
    }

    /// Writes the unconfirmed batch, or else a new one. Returns whether that released a lane.
    pub async fn commit_batch(&mut self, session: &Session) -> Result<bool, StepError> {
        let Session { log, pipeline, .. } = session;
        let batch = self.unconfirmed.get_or_insert_with(|| {
            pipeline.with_dispatcher(|dispatcher| {
                if dispatcher.source.get_urgency() == Urgency::Drained {
                    self.drained_at = Some(Instant::now());
                }
                dispatcher.source.take_commit_batch(&dispatcher.window)
            })
        });
        if !batch.commit.lanes.is_empty() {
            // An erase relies on it: the errors of an event that is stored as finished or dead are in the trail already.
            pipeline.context.sendoff.flush_trail_errors().await;
            write_commit(session, &mut batch.commit).await?;
        }
        pipeline.with_dispatcher(|dispatcher| dispatcher.source.confirm_commit_batch(batch));
        log_dead_letters(batch);
        if let Some(queue) = &pipeline.context.dead_letter_queue {
            queue.push_stored(batch.dead_letters.drain(..));
        }
        pipeline.stored_batch_number.send_replace(batch.get_number());
        pipeline.executor_wakeup.notify_one();
        log.commit_count.send_modify(|count| *count += 1);
        let has_released_lane = batch.commit.lanes.iter().any(|lane| lane.releases_lane);
        (self.unconfirmed, self.committed_at) = (None, Instant::now());
        Ok(has_released_lane)
    }
}

async fn write_commit(session: &Session, commit: &mut CheckpointCommit) -> Result<(), StepError> {
    let Session { log, pipeline, .. } = session;
    loop {
        pipeline.with_dispatcher(|dispatcher| dispatcher.source.refresh_commit(commit));
        match log.store.commit_checkpoint(commit).await? {
            CommitOutcome::Committed { versions } => {
                let is_confirmed = pipeline
                    .with_dispatcher(|dispatcher| dispatcher.source.record_versions(commit, &versions, Instant::now()));
                return is_confirmed.ok_or(StepError::Invalidated);
            }
            CommitOutcome::LeaseLost | CommitOutcome::Paused => return Err(StepError::Invalidated),
            CommitOutcome::TypesChanged => adopt_stored_types(session).await?,
        }
    }
}

/// One line for each commit that stores dead letters, so that a thousand of them are not a thousand lines.
fn log_dead_letters(batch: &CommitBatch) {
    let statuses = batch.commit.writes.iter().filter_map(|write| write.get_status());
    let count = statuses.filter(|status| status.state == FailureState::Dead).count();
    let Some(crate::DeadLetter { event, error, .. }) = batch.dead_letters.first().filter(|_| count > 0) else { return };
    let subscriber = &batch.commit.subscriber;
    count_dead_letters(subscriber, count);
    tracing::warn!(
        %subscriber,
        count,
        event_type = event.event_type(),
        event_id = %event.event_id(),
        ?error,
        "an event became a dead letter; see `sendoff dlq list`",
    );
}
