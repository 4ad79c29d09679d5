//! Turns what happened in memory into one checkpoint commit.

use super::{LogItem, LogSource, LogWindow, Urgency, write_buffer::BatchReceipt};
use sendoff_core::{CheckpointCommit, DeliveryWrite, Lane, LaneCommit, Progress};
use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed, time::Instant};

/// Write it, as often as that takes, and confirm it before the next is taken or any row is fetched.
pub(crate) struct CommitBatch {
    pub commit: CheckpointCommit,
    pub dead_letters: Vec<crate::DeadLetter>,
    receipt: BatchReceipt,
}

impl CommitBatch {
    pub fn get_number(&self) -> u64 {
        self.receipt.number
    }
}

impl LogSource {
    #[inline]
    fn is_drained(&self) -> bool {
        self.tasks.is_caught_up && self.is_window_empty()
    }

    /// Whether a caller waits to see this worker's progress in the store.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.config.idle_waiter_count.load(Relaxed) > 0
    }

    #[inline]
    pub fn get_urgency(&self) -> Urgency {
        let is_awaited = self.recovery.is_active() || self.is_awaited();
        self.buffer.get_urgency(self.recovery.get_commit_threshold(), self.is_drained(), is_awaited)
    }

    /// Whether [`has_lane_change`](Self::has_lane_change) may become true with no change of urgency.
    pub fn expects_lane_change(&self) -> bool {
        self.recovery.is_active() || self.tracker.iterate_lanes().any(|(_, owned)| owned.is_retiring)
    }

    /// Whether a commit would release a lane, or end its crash recovery.
    pub fn has_lane_change(&self, window: &LogWindow) -> bool {
        let is_running = |lane| window.jobs.iter().flatten().any(|item| item.origin.lane == lane);
        let may_end_recovery = self.recovery.is_active() && self.is_drained() && self.has_run_due_rows();
        self.tracker.iterate_lanes().any(|(lane, owned)| {
            if owned.is_retiring {
                !is_running(lane)
            } else {
                may_end_recovery && self.recovery.is_cleared_by(lane, owned.read_position)
            }
        })
    }

    /// A due row can be what crashed the last owner, just as an event in the log can.
    fn has_run_due_rows(&self) -> bool {
        let has_delayed_rows = self.delays.get_next_due_at().is_some_and(|at| at <= self.clock.get_observed_time());
        let has_rows = self.tasks.has_due_rows || self.queues.has_pending_keys() || self.buffer.has_rows_in_window();
        !has_rows && (!has_delayed_rows || self.is_halted())
    }

    /// Takes everything that is not written yet.
    pub fn take_commit_batch(&mut self, window: &LogWindow) -> CommitBatch {
        let mut unfinished_positions = vec![Vec::new(); self.tracker.count_lanes()];
        let mut has_items = vec![false; self.tracker.count_lanes()];
        for item in window.iterate_items() {
            let index = usize::from(item.origin.lane);
            has_items[index] = true;
            if item.status.is_none() {
                unfinished_positions[index].push(item.origin.entry.position);
            }
        }
        let has_run_due_rows = self.recovery.is_active() && self.has_run_due_rows();
        let mut lanes = Vec::new();
        for lane in self.list_owned_lanes() {
            let owned = self.tracker.get_lane_mut(lane);
            let finished = owned.get_finished(std::mem::take(&mut unfinished_positions[usize::from(lane)]));
            let releases_lane = owned.is_retiring && !has_items[usize::from(lane)];
            let clears_crashes = has_run_due_rows && self.recovery.is_cleared_by(lane, finished.position());
            owned.is_dirty |= releases_lane || clears_crashes;
            if let Some(commit) = owned.take_commit(lane, finished) {
                lanes.push(LaneCommit { releases_lane, clears_crashes, ..commit });
            }
        }
        self.delays.take_batch();
        let (writes, receipt) = self.buffer.take_batch(self.is_drained());
        CommitBatch {
            commit: self.build_commit(lanes, writes),
            dead_letters: std::mem::take(&mut self.buffer.dead_letters),
            receipt,
        }
    }

    /// For each lane, the positions that this worker has handled or stored as rows with the verified types, whether or
    /// not its progress is stored.
    pub fn list_handled(&self, window: &LogWindow, unconfirmed: Option<&CommitBatch>) -> Vec<Progress> {
        let writes = self.buffer.iterate_writes().chain(unconfirmed.iter().flat_map(|batch| &batch.commit.writes));
        let unstored_rows = writes.filter_map(|write| match write {
            DeliveryWrite::Upsert(entry, _) => Some(entry.position),
            _ => None,
        });
        let items = window.iterate_items().filter(|item| item.status.is_none());
        // Those of other lanes mean nothing to a lane.
        let unfinished: Vec<_> = unstored_rows.chain(items.map(|item| item.origin.entry.position)).collect();
        let mut handled = vec![Progress::default(); self.tracker.count_lanes()];
        for (lane, owned) in self.tracker.iterate_lanes() {
            handled[usize::from(lane)] = owned.get_finished(unfinished.clone()).subtract(&owned.baseline);
        }
        handled
    }

    /// Updates what the fence checks before each write of `commit`. Handlers may have committed since it was taken.
    pub fn refresh_commit(&self, commit: &mut CheckpointCommit) {
        commit.types = Some(self.types.verified.clone());
        for lane in &mut commit.lanes {
            lane.min_version = self.tracker.get_lane(lane.lane).map_or(lane.min_version, |owned| owned.get_version());
        }
    }

    /// The store has committed `batch`.
    pub fn confirm_commit_batch(&mut self, batch: &CommitBatch) {
        self.buffer.confirm_batch(&batch.receipt);
        self.queues.confirm_batch();
        // A fetch finds the due times of new rows, and the rows that the last one had to leave out.
        self.tasks.has_due_rows |= batch.receipt.has_waiting_row;
        for commit in &batch.commit.lanes {
            if commit.clears_crashes || commit.releases_lane {
                self.recovery.remove_lane(commit.lane);
            }
            if commit.releases_lane {
                self.tracker.remove_lane(commit.lane);
                self.queues.remove_lane(commit.lane);
            }
        }
    }

    /// What a handler's transaction must commit with the effects of `items`.
    pub(super) fn build_commit_for_items(&self, items: &[&LogItem], now: Instant) -> CheckpointCommit {
        // Every lane gets every position: those of other lanes mean nothing to it, and keep its ranges few.
        let finished = Progress::from_positions(items.iter().map(|item| item.origin.entry.position));
        let lanes: BTreeSet<Lane> = items.iter().map(|item| item.origin.lane).collect();
        let build_lane_commit = |lane| Some(self.tracker.get_lane(lane)?.build_commit(lane, finished.clone()));
        let writes = items.iter().filter_map(|item| self.build_completion(item, now)).collect();
        self.build_commit(lanes.into_iter().filter_map(build_lane_commit).collect(), writes)
    }

    fn build_commit(&self, lanes: Vec<LaneCommit>, writes: Vec<DeliveryWrite>) -> CheckpointCommit {
        CheckpointCommit {
            subscriber: self.config.subscriber.clone(),
            worker: self.config.worker_id,
            anchor: self.config.history.get_anchor(),
            types: Some(self.types.verified.clone()),
            lanes,
            writes,
        }
    }
}
