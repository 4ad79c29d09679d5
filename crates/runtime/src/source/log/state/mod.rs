//! What one subscriber has read, finished and left to store in one process. Nothing here does I/O or reads a clock.
//!
//! An item enters the window from the log or from a row ([`intake`]), gets its outcome from the dispatcher
//! ([`outcomes`]), and is stored by a checkpoint commit ([`commit`]).
//!
//! Key order rests on two rules. In the window, one job at a time has a key. While a key has rows outside the window,
//! each later event of it becomes a row behind them.

mod backlogs;
mod budget;
mod checkpoint_tracker;
mod commit;
mod congestion;
mod crash_recovery;
mod delayed_rows;
mod intake;
#[cfg(test)]
mod model;
mod outcomes;
mod store_clock;
mod stored_queues;
mod write_buffer;

pub(super) use budget::Budget;
pub(super) use commit::CommitBatch;
pub(super) use write_buffer::Urgency;

use crate::{
    Order,
    engine::{DispatchPolicy, Item, Origin, Window, WindowSize},
};
use backlogs::get_backlog_id;
use budget::Budgets;
use checkpoint_tracker::CheckpointTracker;
use congestion::CongestionMeter;
use crash_recovery::CrashRecovery;
use delayed_rows::DelayedRows;
use sendoff_core::{
    Entry, Envelope, History, KeyQueue, Lane, LaneState, OutboxId, Position, SubscriberId, TypeFilter, WorkerId,
};
use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicUsize},
    time::Instant,
};
use store_clock::StoreClock;
use stored_queues::StoredQueues;
use write_buffer::WriteBuffer;

pub(crate) struct LogOrigin {
    entry: Entry,
    lane: Lane,
    budget: Budget,
}

impl Origin for LogOrigin {
    #[inline]
    fn get_event(&self) -> &Envelope {
        &self.entry.event
    }
}

/// It has a row if it has a status. Otherwise only its unfinished position records it.
type LogItem = Item<LogOrigin>;
type LogWindow = Window<LogOrigin>;

pub(super) struct LogConfig {
    pub subscriber: SubscriberId,
    pub worker_id: WorkerId,
    pub policy: DispatchPolicy,
    pub lane_count: usize,
    /// The types that this process can handle. The store may list more.
    pub handled_types: TypeFilter,
    /// Its anchor covers every page that was admitted.
    pub history: Arc<History>,
    /// How many callers wait to see this worker's progress in the store.
    pub idle_waiter_count: Arc<AtomicUsize>,
    /// No page is read while the window and the write buffer hold this much. Rows have their own [`Budget`]s.
    pub max_window: WindowSize,
    /// No more of a tenant's excess is spilled while this many keys have rows.
    pub max_queue_count: usize,
    /// The most outcomes that may be unstored while a crash is being traced to its event.
    pub max_unstored_in_recovery: usize,
}

pub(crate) struct LogSource {
    config: LogConfig,
    types: StoredTypes,
    tracker: CheckpointTracker,
    buffer: WriteBuffer,
    queues: StoredQueues,
    delays: DelayedRows,
    recovery: CrashRecovery,
    clock: StoreClock,
    budgets: Budgets,
    congestion: CongestionMeter,
    pub(super) tasks: TaskState,
    /// After this, another worker may own the lanes.
    pub(super) lease_expires_at: Option<Instant>,
    /// For each lane, the last event that needed newer code since the coordinator took them.
    pub(super) too_new_ids: BTreeMap<Lane, OutboxId>,
}

/// The subscriber's types in the store, which decide what may be skipped.
struct StoredTypes {
    /// Pages are filtered by these.
    current: TypeFilter,
    /// No skipped event has one of these. Commits present them.
    verified: TypeFilter,
    /// `current` has types that this process cannot handle.
    has_unhandled: bool,
}

/// What the reader and the coordinator last saw, so that only a change wakes them.
#[derive(Default)]
pub(super) struct TaskState {
    /// Every active lane has read up to the head.
    is_caught_up: bool,
    pub is_reader_waiting: bool,
    /// Rows other than delayed ones may be due.
    pub has_due_rows: bool,
    seen_urgency: Urgency,
    has_seen_rows_to_fetch: bool,
}

impl LogSource {
    pub(super) fn new(config: LogConfig, stored_types: TypeFilter) -> Self {
        let has_unhandled = !config.handled_types.covers(&stored_types);
        Self {
            types: StoredTypes { current: stored_types.clone(), verified: stored_types, has_unhandled },
            tracker: CheckpointTracker::new(config.lane_count),
            buffer: WriteBuffer::default(),
            queues: StoredQueues::new(config.max_window.count / 2, config.policy.allows_key_runs),
            delays: DelayedRows::new(config.lane_count),
            recovery: CrashRecovery::new(config.max_unstored_in_recovery, config.policy.concurrency),
            clock: StoreClock::default(),
            budgets: Budgets::new(config.max_window),
            congestion: CongestionMeter::default(),
            tasks: TaskState::default(),
            lease_expires_at: None,
            too_new_ids: BTreeMap::new(),
            config,
        }
    }

    /// Takes on acquired lanes, whose key queues are `queues`. `head` matters only for a lane that has crashes.
    pub fn add_lanes(&mut self, lanes: &[LaneState], queues: &[KeyQueue], head: Position) {
        let key_scheme = self.config.policy.get_key_scheme();
        for state in lanes {
            let owned = self.tracker.add_lane(state);
            if state.consumer_state.as_deref() != Some(key_scheme) {
                owned.consumer_state = Some(key_scheme.to_owned());
            }
            self.delays.add_lane(state.lane);
            self.recovery.add_lane(state, head);
        }
        for queue in queues {
            self.queues.add_queue(queue);
        }
        (self.tasks.has_due_rows, self.tasks.is_caught_up) = (true, false);
    }

    /// Starts nothing more in `lanes`. A commit releases each when its running jobs have ended.
    pub fn retire_lanes(&mut self, lanes: &[Lane], window: &mut LogWindow) {
        for &lane in lanes {
            self.tracker.get_lane_mut(lane).is_retiring = true;
            self.delays.remove_lane(lane);
        }
        if !lanes.is_empty() {
            for item in window.extract_unstarted(|item| lanes.contains(&item.origin.lane)) {
                self.abandon_item(item);
            }
        }
    }

    /// Retiring ones included.
    pub fn list_owned_lanes(&self) -> Vec<Lane> {
        self.tracker.iterate_lanes().map(|(lane, _)| lane).collect()
    }

    /// The lanes that start jobs.
    pub fn list_active_lanes(&self) -> Vec<Lane> {
        self.tracker.iterate_active_lanes().map(|(lane, _)| lane).collect()
    }

    /// Whether `stored`, requested at `requested_at`, shows every owned lane with its lease and all of its commits.
    pub fn matches_stored_lanes(&self, stored: &[LaneState], requested_at: Instant) -> bool {
        self.tracker.matches_stored_lanes(stored, self.config.worker_id, requested_at)
    }

    pub fn get_verified_types(&self) -> &TypeFilter {
        &self.types.verified
    }

    /// Filters later pages by `types`. Returns the highest position that an owned lane has read with other types.
    pub fn widen_types(&mut self, types: &TypeFilter) -> Position {
        self.types.current = types.clone();
        self.types.has_unhandled = !self.config.handled_types.covers(types);
        self.tracker.iterate_lanes().map(|(_, owned)| owned.read_position).max().unwrap_or(0)
    }

    /// No event of the widened types was skipped beyond the progress in `stored`.
    pub fn confirm_types(&mut self, stored: &[LaneState]) {
        let owned_lanes = self.list_owned_lanes();
        for state in stored.iter().filter(|state| owned_lanes.contains(&state.lane)) {
            self.tracker.get_lane_mut(state.lane).baseline.merge(&state.finished);
        }
        self.types.verified = self.types.current.clone();
    }

    pub fn is_window_empty(&self) -> bool {
        self.budgets.count_items() == 0
    }

    /// Whether rows of a key queue can run, although none of them has a due time.
    pub fn has_open_queue(&self) -> bool {
        self.queues.has_open_queue()
    }

    /// A sequential subscriber stops at a failure, where it would otherwise copy the rest of the log into rows.
    #[inline]
    fn is_halted(&self) -> bool {
        self.config.policy.order == Order::Sequential && !self.queues.is_empty()
    }

    /// Leaves an item to the lane's next owner.
    fn abandon_item(&mut self, item: LogItem) {
        if item.status.is_none() {
            self.tracker.get_lane_mut(item.origin.lane).abandoned.push(item.origin.entry.position);
        }
        self.remove_from_window(&item);
    }

    fn remove_from_window(&mut self, item: &LogItem) {
        self.release_budget(item);
        if item.status.is_some() {
            self.buffer.mark_unloaded(item.origin.entry.id);
        }
    }

    #[inline]
    fn release_budget(&mut self, item: &LogItem) {
        self.budgets.get_used_mut(item.origin.budget).subtract_event(item.get_event());
        if item.origin.budget == Budget::Queued {
            self.queues.backlogs.subtract_weight(get_backlog_id(item), self.budgets.weigh_event(item.get_event()));
        }
    }
}
