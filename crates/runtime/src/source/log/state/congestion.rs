//! Moves items out of a full window and into rows, so that the events behind them can be read.
//!
//! A row costs more than a fast handler does, so this happens only if the window would take over a second to empty.

use super::{Budget, LogItem, LogSource, outcomes::has_queue_slot};
use crate::{
    Order,
    engine::{Dispatcher, Source, TenantId},
};
use foldhash::HashMap;
use sendoff_core::{Entry, OrderingKey, Position, Transition, hash_key};
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

const SAMPLE_TIME: Duration = Duration::from_millis(150);
const MAX_DRAIN_TIME: Duration = Duration::from_secs(1);
/// Rows that leave the window unchanged are loaded again, so they do so at most this often.
const MIN_UNLOAD_INTERVAL: Duration = Duration::from_secs(1);

/// Measures how fast a full window empties.
#[derive(Default)]
pub(super) struct CongestionMeter {
    pub outcome_count: u64,
    /// When the current sample began, and `outcome_count` then.
    sample: Option<(Instant, u64)>,
    is_congested: bool,
    unloaded_at: Option<Instant>,
}

impl CongestionMeter {
    /// Call it repeatedly while the window is full.
    fn measure(&mut self, item_count: usize, now: Instant) -> bool {
        if let Some((started_at, outcome_count)) = self.sample {
            let elapsed = now.saturating_duration_since(started_at);
            if elapsed < SAMPLE_TIME {
                return self.is_congested;
            }
            let drained_count = (self.outcome_count - outcome_count) as f64 * MAX_DRAIN_TIME.div_duration_f64(elapsed);
            // After a longer gap the window was not full throughout, and its executors may have been idle.
            self.is_congested = elapsed < MAX_DRAIN_TIME && drained_count < item_count as f64;
        }
        self.sample = Some((now, self.outcome_count));
        self.is_congested
    }
}

impl Dispatcher<LogSource> {
    /// For a caller that has more to load into `budget`. It does nothing unless that is full and empties slowly.
    pub fn spill_if_congested(&mut self, budget: Budget, now: Instant) {
        let source = &mut self.source;
        if source.has_capacity(budget) || !source.budgets.is_half_used(budget) {
            return;
        }
        let meter = &mut source.congestion;
        if !meter.measure(source.budgets.count_items(), now) {
            return;
        }
        if budget == Budget::Queued {
            if meter.unloaded_at.is_some_and(|at| now < at + MIN_UNLOAD_INTERVAL) {
                return;
            }
            meter.unloaded_at = Some(now);
        }
        self.spill_items(budget, now);
    }

    /// Spills the excess of each tenant, and what waits behind slow keys.
    pub(super) fn spill_items(&mut self, budget: Budget, now: Instant) {
        if self.policy.order == Order::Sequential || self.get_pause(now).is_some() {
            return;
        }
        self.admit_incoming(now);
        // If no event has a tenant, those further on would only wait for the same executors.
        let shares_window = self.can_spill_tenants();
        let share = self.source.budgets.get_max(budget).count / 4 / self.window.ready.count_tenants().max(1);
        let has_runnable_item = self.window.ready.has_unblocked_items() || self.has_admissible_item();
        if !has_runnable_item && self.window.count_jobs() < self.policy.concurrency {
            self.spill_running_keys(budget, 0, now);
        } else if shares_window {
            self.spill_running_keys(budget, share / self.policy.concurrency, now);
        }
        if shares_window {
            self.spill_ready_keys(budget, share, now);
        }
    }

    /// Each spilled key takes memory until its rows have run, so their number is bounded.
    fn can_spill_tenants(&self) -> bool {
        let has_capacity = self.source.queues.count_queues() < self.source.config.max_queue_count;
        self.window.has_tenants && self.policy.order != Order::Sequential && has_capacity
    }

    /// Spills what waits for each running key, if that weighs more than `max_weight`.
    fn spill_running_keys(&mut self, budget: Budget, max_weight: usize, now: Instant) {
        let is_excess = |waiting: &VecDeque<LogItem>| self.source.weigh_items(waiting.iter(), budget) > max_weight;
        for (key, executor) in self.window.list_contended_keys(is_excess) {
            // A row for the event of a running transaction could outlast its commit, and repeat its effect.
            if self.policy.is_transactional {
                self.window.hold_waiting_after_job(key);
                continue;
            }
            // The running items get the first slots, or after a crash the rows behind them would run first.
            for item in self.window.jobs[executor].iter_mut().filter(|item| item.key == Some(key)) {
                if !has_queue_slot(item) {
                    self.source.record_transition(item, Transition::Hold, now);
                }
            }
            let waiting = self.window.take_waiting(key);
            self.source.hold_items(waiting, &mut self.window, now);
        }
    }

    /// Leaves each tenant its first ready keys, up to a weight of `share`.
    fn spill_ready_keys(&mut self, budget: Budget, share: usize, now: Instant) {
        let mut kept_weights = HashMap::<TenantId, usize>::default();
        let spilled = self.window.extract_ready_keys(|head, waiting, is_blocked| {
            let weight = self.source.weigh_items(std::iter::once(head).chain(waiting), budget);
            let kept_weight = kept_weights.entry(head.tenant).or_default();
            *kept_weight += weight;
            // One item that can start is never an excess, however many tenants there are.
            weight > 0 && *kept_weight > share.max(usize::from(!is_blocked))
        });
        for mut items in spilled {
            let Some(head) = items.front_mut() else { continue };
            let key = *head.key.get_or_insert_with(|| create_single_key(&head.origin.entry));
            self.source.hold_items(items, &mut self.window, now);
            self.source.release_key(key, now);
        }
    }

    /// Whether the window has all that it can get, up to the log's `head`, until one of its items leaves.
    pub fn has_loaded_everything(&self, head: Position) -> bool {
        let source = &self.source;
        let has_unread_events = source.tracker.iterate_active_lanes().any(|(_, owned)| owned.read_position < head);
        let has_pending_rows = Budget::ROWS.into_iter().any(|budget| source.has_pending_rows(budget));
        let has_capacity = has_unread_events && source.has_page_capacity() || source.has_rows_to_fetch();
        let will_spill = (has_unread_events || has_pending_rows) && self.can_spill_tenants();
        !has_capacity && !will_spill && !source.buffer.has_unstored_rows()
    }
}

/// A key that no other event has, since only a key queue makes a held row load again.
fn create_single_key(entry: &Entry) -> OrderingKey {
    (hash_key(None, entry.event.event_id()).rotate_left(2) ^ entry.id.cast_unsigned()).cast_signed()
}

impl LogSource {
    /// The weight of those of `items` that count against `budget`.
    fn weigh_items<'a>(&self, items: impl Iterator<Item = &'a LogItem>, budget: Budget) -> usize {
        items.filter(|item| item.origin.budget == budget).map(|item| self.budgets.weigh_event(item.get_event())).sum()
    }
}
