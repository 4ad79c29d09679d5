//! Finds the event that crashes the process, in lanes whose last owner died.
//!
//! After one crash few outcomes may stay unstored, so a second crash leaves few suspects. After that, those run one at
//! a time, each with its attempt stored first.

use sendoff_core::{Lane, LaneState, Position};
use std::collections::BTreeMap;

/// The most outcomes that may be unstored, and so repeated after a crash.
const MAX_UNSTORED_COUNT: usize = 32_768;

pub(super) struct CrashRecovery {
    /// For each lane in recovery, the highest position that its last owner can have run.
    suspect_positions: BTreeMap<Lane, Position>,
    /// This many more jobs have one item, which is a crash suspect.
    isolated_count: usize,
    /// [`MAX_UNSTORED_COUNT`] for the time of a recovery.
    max_unstored_in_recovery: usize,
    concurrency: usize,
}

impl CrashRecovery {
    pub fn new(max_unstored_in_recovery: usize, concurrency: usize) -> Self {
        Self { suspect_positions: BTreeMap::new(), isolated_count: 0, max_unstored_in_recovery, concurrency }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        !self.suspect_positions.is_empty()
    }

    pub fn add_lane(&mut self, state: &LaneState, head: Position) {
        if state.crashes > 0 {
            let reach = state.finished.highest().saturating_add(MAX_UNSTORED_COUNT as Position);
            self.suspect_positions.insert(state.lane, head.min(reach));
        }
        if state.crashes > 1 {
            self.isolated_count = self.max_unstored_in_recovery + self.concurrency;
        }
    }

    /// Whether `lane` is in recovery and has no suspect above `position`.
    pub fn is_cleared_by(&self, lane: Lane, position: Position) -> bool {
        self.suspect_positions.get(&lane).is_some_and(|&suspect_position| position >= suspect_position)
    }

    pub fn remove_lane(&mut self, lane: Lane) {
        self.suspect_positions.remove(&lane);
        if !self.is_active() {
            self.isolated_count = 0;
        }
    }

    /// The number of buffered outcomes at which a commit starts, well before the executors would wait for it.
    #[inline]
    pub fn get_commit_threshold(&self) -> usize {
        (if self.is_active() { self.max_unstored_in_recovery } else { MAX_UNSTORED_COUNT }) / 2
    }

    /// The most items that the next job may have.
    #[inline]
    pub fn get_max_job_size(&self, unstored_count: usize, count_running: impl FnOnce() -> usize) -> usize {
        if !self.is_active() {
            return MAX_UNSTORED_COUNT.saturating_sub(unstored_count);
        }
        if unstored_count >= self.max_unstored_in_recovery {
            return 0;
        }
        if self.isolated_count > 0 {
            return 1;
        }
        // Each free executor may take one item, so that a batch that hangs cannot stop the others.
        (self.max_unstored_in_recovery + self.concurrency).saturating_sub(unstored_count + count_running()).max(1)
    }

    #[inline]
    pub fn take_isolation_flag(&mut self) -> bool {
        let is_isolated = self.isolated_count > 0;
        self.isolated_count -= usize::from(is_isolated);
        is_isolated
    }
}
