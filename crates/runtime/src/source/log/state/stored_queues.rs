//! The key queues of the owned lanes: for each key that has rows, how far those rows have been loaded.
//!
//! Only a lane's owner adds a row to a queue or takes one out, so this summary stays true without asking the store.

use super::backlogs::{BacklogId, Backlogs, UNKNOWN_BACKLOG};
use foldhash::HashMap;
use sendoff_core::{FailureState, KeyQueue, Lane, OrderingKey, QueueSlot};
use std::time::{Duration, Instant};

/// A queue loads as many rows at a time as it has lately run in this time, so a slow key takes little of the window.
const TARGET_LOAD_TIME: Duration = Duration::from_secs(1);
/// Also the factor by which the number may grow from one load to the next.
const FIRST_LOAD_COUNT: u32 = 4;

pub(super) struct StoredQueues {
    queues: HashMap<OrderingKey, StoredQueue>,
    /// The open queues that have rows to load and no item in the window.
    pub backlogs: Backlogs,
    /// The same, but their next row has a write that is not stored yet.
    keys_awaiting_commit: Vec<OrderingKey>,
    /// When rows were loaded, and how many, for the queues that have them in the window.
    loads: HashMap<OrderingKey, (Instant, u32)>,
    /// Higher than or equal to every sequence number in `queues`.
    last_sequence_number: i64,
    /// One call takes many rows of a key, so its time says nothing about the time for each.
    has_key_runs: bool,
}

/// One call of `list_queued`.
pub(crate) struct QueueFetch {
    pub cursors: Vec<QueueSlot>,
    pub rows_per_queue: usize,
}

struct StoredQueue {
    lane: Lane,
    state: QueueState,
    last_sequence_number: i64,
    /// The batch that carries its newest row.
    last_batch_number: u64,
    backlog_id: BacklogId,
    /// How many rows to load next.
    load_count: u32,
    /// It is in `backlogs`.
    is_scheduled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum QueueState {
    /// The row with this sequence number is the head, and waits for its due time or for an operator.
    Blocked { head: i64 },
    /// The head is a retry in the window. It may fail again or be throttled, so no event waits for it in memory.
    Retrying { head: i64 },
    /// The rows up to this sequence number are items or have left the queue.
    Open { loaded_through: i64 },
}

impl StoredQueue {
    fn new(lane: Lane, state: QueueState, backlog_id: BacklogId) -> Self {
        let load_count = FIRST_LOAD_COUNT;
        Self { lane, state, last_sequence_number: 0, last_batch_number: 0, backlog_id, load_count, is_scheduled: false }
    }

    fn is_fully_loaded(&self) -> bool {
        matches!(self.state, QueueState::Open { loaded_through } if loaded_through >= self.last_sequence_number)
    }
}

impl StoredQueues {
    /// The rows in the window may weigh `max_weight`.
    pub fn new(max_weight: usize, has_key_runs: bool) -> Self {
        Self {
            queues: HashMap::default(),
            backlogs: Backlogs::new(max_weight),
            keys_awaiting_commit: Vec::new(),
            loads: HashMap::default(),
            last_sequence_number: 0,
            has_key_runs,
        }
    }

    pub fn count_queues(&self) -> usize {
        self.queues.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Whether a queue has rows that can run without waiting for a due time or an operator.
    pub fn has_open_queue(&self) -> bool {
        self.queues.values().any(|queue| matches!(queue.state, QueueState::Open { .. }))
    }

    /// Adds a queue of a lane that was just acquired. Its last owner may have stopped between two rows.
    pub fn add_queue(&mut self, queue: &KeyQueue) {
        let KeyQueue { lane, key, first_sequence_number, last_sequence_number, .. } = *queue;
        let state = if queue.head_state == FailureState::Held {
            QueueState::Open { loaded_through: first_sequence_number.saturating_sub(1) }
        } else {
            QueueState::Blocked { head: first_sequence_number }
        };
        self.queues.insert(key, StoredQueue { last_sequence_number, ..StoredQueue::new(lane, state, UNKNOWN_BACKLOG) });
        self.schedule_load(key);
        self.last_sequence_number = self.last_sequence_number.max(last_sequence_number);
    }

    pub fn remove_lane(&mut self, lane: Lane) {
        self.queues.retain(|_, queue| queue.lane != lane);
        self.loads.retain(|key, _| self.queues.contains_key(key));
    }

    /// Whether `key` has rows outside the window, behind which a new event must become a row too.
    #[inline]
    pub fn has_unloaded_rows(&self, key: OrderingKey) -> bool {
        !self.queues.is_empty() && self.queues.get(&key).is_some_and(|queue| !queue.is_fully_loaded())
    }

    /// The slot of a new last row, which batch `batch_number` carries. The row does not count as loaded.
    pub fn append_row(&mut self, key: OrderingKey, lane: Lane, backlog_id: BacklogId, batch_number: u64) -> QueueSlot {
        let state = QueueState::Open { loaded_through: self.last_sequence_number };
        let queue = self.queues.entry(key).or_insert_with(|| StoredQueue::new(lane, state, backlog_id));
        self.last_sequence_number = self.last_sequence_number.saturating_add(1);
        (queue.last_sequence_number, queue.last_batch_number) = (self.last_sequence_number, batch_number);
        QueueSlot { key, sequence_number: self.last_sequence_number }
    }

    /// Whether a row that has become due is the head that its queue waits for.
    pub fn is_blocked_at(&self, slot: QueueSlot) -> bool {
        self.queues
            .get(&slot.key)
            .is_some_and(|queue| queue.state == QueueState::Blocked { head: slot.sequence_number })
    }

    pub fn contains_key(&self, key: OrderingKey) -> bool {
        self.queues.contains_key(&key)
    }

    /// The row in `slot` is the head, and is not in the window.
    pub fn block_at(&mut self, slot: QueueSlot) {
        if let Some(queue) = self.queues.get_mut(&slot.key) {
            queue.state = QueueState::Blocked { head: slot.sequence_number };
        }
    }

    /// The row in `slot` and all before it are items or have left the queue.
    pub fn mark_loaded(&mut self, slot: QueueSlot) {
        if let Some(queue) = self.queues.get_mut(&slot.key) {
            queue.state = QueueState::Open { loaded_through: slot.sequence_number };
        }
    }

    /// The head, which is in `slot`, is due and has become an item.
    pub fn mark_retrying(&mut self, slot: QueueSlot) {
        if let Some(queue) = self.queues.get_mut(&slot.key) {
            queue.state = QueueState::Retrying { head: slot.sequence_number };
        }
    }

    /// The row in `slot` has left the window and is still in the queue.
    pub fn mark_unloaded(&mut self, slot: QueueSlot, backlog_id: BacklogId) {
        if let Some(queue) = self.queues.get_mut(&slot.key)
            && let QueueState::Open { loaded_through } | QueueState::Retrying { head: loaded_through } = queue.state
            && slot.sequence_number <= loaded_through
        {
            (queue.state, queue.backlog_id) =
                (QueueState::Open { loaded_through: slot.sequence_number - 1 }, backlog_id);
        }
    }

    /// The window has no item of `key`: its queue is empty, is blocked, or has its next rows to load.
    #[inline]
    pub fn release_key(&mut self, key: OrderingKey, now: Instant) {
        if self.queues.is_empty() {
            return;
        }
        let Some(queue) = self.queues.get_mut(&key) else { return };
        if let QueueState::Retrying { head } = queue.state {
            queue.state = QueueState::Open { loaded_through: head };
        }
        if let Some((loaded_at, row_count)) = self.loads.remove(&key) {
            let speedup =
                if self.has_key_runs { f64::INFINITY } else { TARGET_LOAD_TIME.div_duration_f64(now - loaded_at) };
            queue.load_count = ((f64::from(row_count) * speedup.min(FIRST_LOAD_COUNT.into())) as u32).max(1);
        }
        if queue.is_fully_loaded() {
            self.queues.remove(&key);
        } else {
            self.schedule_load(key);
        }
    }

    fn schedule_load(&mut self, key: OrderingKey) {
        if let Some(queue) = self.queues.get_mut(&key)
            && matches!(queue.state, QueueState::Open { .. })
            && !std::mem::replace(&mut queue.is_scheduled, true)
        {
            self.backlogs.push_key(queue.backlog_id, key);
        }
    }

    /// Selects the queues to load, in turn by tenant. Each gets its answer, or goes back with
    /// [`cancel_load`](Self::cancel_load).
    pub fn plan_fetch(&mut self, max_row_count: usize, is_lane_active: impl Fn(Lane) -> bool) -> Option<QueueFetch> {
        let mut fetch = QueueFetch { cursors: Vec::new(), rows_per_queue: max_row_count };
        let mut planned_counts = HashMap::default();
        while fetch.cursors.len() < max_row_count.div_ceil(2)
            && let Some(key) = self.backlogs.pop_key(&mut planned_counts)
        {
            // A key stays in its backlog when its lane is released, so it can be there twice.
            let Some(queue) = self.queues.get_mut(&key).filter(|queue| queue.is_scheduled) else { continue };
            queue.is_scheduled = false;
            if let QueueState::Open { loaded_through } = queue.state
                && is_lane_active(queue.lane)
            {
                fetch.cursors.push(QueueSlot { key, sequence_number: loaded_through });
                fetch.rows_per_queue = fetch.rows_per_queue.min(queue.load_count as usize);
            }
        }
        for backlog_id in planned_counts.into_keys() {
            self.backlogs.update_backlog(backlog_id);
        }
        fetch.rows_per_queue = fetch.rows_per_queue.min(max_row_count.checked_div(fetch.cursors.len())?);
        Some(fetch)
    }

    /// The queue of `key` is next again: in the backlog `backlog_id`, or else in the one that it had.
    pub fn cancel_load(&mut self, key: OrderingKey, backlog_id: Option<BacklogId>) {
        if let Some(queue) = self.queues.get_mut(&key) {
            let is_moved = backlog_id.is_some_and(|id| id != queue.backlog_id);
            (queue.backlog_id, queue.is_scheduled) = (backlog_id.unwrap_or(queue.backlog_id), true);
            if is_moved {
                self.backlogs.push_key(queue.backlog_id, key)
            } else {
                self.backlogs.restore_key(queue.backlog_id, key)
            }
        }
    }

    /// `row_count` rows up to `slot` have become items. The last is of `tenant`.
    pub fn end_load(&mut self, slot: QueueSlot, row_count: u32, tenant: BacklogId, now: Instant) {
        if let Some(queue) = self.queues.get_mut(&slot.key) {
            (queue.state, queue.backlog_id) = (QueueState::Open { loaded_through: slot.sequence_number }, tenant);
            self.loads.insert(slot.key, (now, row_count));
        }
    }

    /// The store has no further row of `key`. The queue is empty, unless batch `next_batch_number` will add one.
    pub fn end_queue(&mut self, key: OrderingKey, next_batch_number: u64) {
        if self.queues.get(&key).is_some_and(|queue| queue.last_batch_number >= next_batch_number) {
            self.await_commit(key);
        } else {
            self.queues.remove(&key);
        }
    }

    pub fn await_commit(&mut self, key: OrderingKey) {
        self.keys_awaiting_commit.push(key);
    }

    /// Whether a queue has rows to load, now or later.
    pub fn has_pending_keys(&self) -> bool {
        self.backlogs.has_keys() || !self.keys_awaiting_commit.is_empty()
    }

    pub fn confirm_batch(&mut self) {
        for key in std::mem::take(&mut self.keys_awaiting_commit) {
            self.schedule_load(key);
        }
    }
}
