//! How events enter the window: from a page of the log, or from rows.

use super::{
    Budget, LogItem, LogOrigin, LogSource, LogWindow, backlogs::get_backlog_id, delayed_rows::merge_by_due_time,
    stored_queues::QueueFetch,
};
use crate::engine::{Item, NO_TENANT};
use sendoff_core::{
    DeliveryStatus, DeliveryWrite, DueRows, Entry, EntryFilter, Failure, FailureState, KeyQueue, Lane, LaneFilter,
    OffsetDateTime, OrderingKey, OutboxId, Position, QueueSlot, ScannedPage, Transition, hash_key, select_lane,
};
use std::time::{Duration, Instant};

const MAX_TAIL_COUNT: u64 = 64;

impl LogSource {
    /// The position up to which every active lane has read; `None` if there is no such lane.
    pub fn get_read_position(&self) -> Option<Position> {
        self.tracker.iterate_active_lanes().map(|(_, owned)| owned.read_position).min()
    }

    /// The position to read after; `None` if there is nothing to read up to `head`.
    pub fn find_cursor(&mut self, head: Position) -> Option<Position> {
        let cursor = self.get_read_position().filter(|&cursor| cursor < head);
        self.tasks.is_caught_up = cursor.is_none();
        cursor
    }

    #[inline]
    pub fn has_page_capacity(&self) -> bool {
        let (used, max) = (self.budgets.get_used(Budget::Log), self.budgets.get_max(Budget::Log));
        used.count + self.buffer.count_writes() < max.count && used.bytes + self.buffer.count_write_bytes() < max.bytes
    }

    /// Whether the log may be read after `cursor`. The last few events may exceed the budget, so that one of another
    /// tenant need not wait until a full window is found congested and spilled.
    pub fn can_read_page(&self, cursor: Position, head: Position) -> bool {
        let (used, max) = (self.budgets.get_used(Budget::Log), self.budgets.get_max(Budget::Log));
        let has_tail_capacity = used.count + self.buffer.count_writes() < 2 * max.count
            && used.bytes + self.buffer.count_write_bytes() < max.bytes;
        self.has_page_capacity() || head - cursor <= MAX_TAIL_COUNT && has_tail_capacity
    }

    /// The entries that the active lanes need.
    pub fn build_filter(&self) -> EntryFilter {
        let lanes = self.tracker.iterate_active_lanes().map(|(lane, _)| lane);
        EntryFilter { types: self.types.current.clone(), lanes: LaneFilter::new(self.tracker.count_lanes(), lanes) }
    }

    /// Takes the events of the active lanes from `scanned`, which holds every kept entry above `after` that matches
    /// `filter`, up to its end. It takes nothing if lanes or types were added that `filter` leaves out.
    pub fn admit_page(
        &mut self,
        after: Position,
        scanned: &ScannedPage,
        filter: &EntryFilter,
        requested_at: Instant,
        window: &mut LogWindow,
    ) {
        if !filter.covers(&self.build_filter()) {
            return;
        }
        let (page, last_position) = (&scanned.page, scanned.through);
        self.clock.record_time(page.now, requested_at);
        self.buffer.has_read_progress |= self.tracker.advance_reads(0, page.pruned);
        let takes_all_types = self.types.current.is_all();
        for entry in &page.entries {
            let event = &entry.event;
            if !takes_all_types && !self.types.current.matches(event.event_type()) || event.get_tombstone().is_some() {
                continue;
            }
            let key_hash = hash_key(event.key(), event.event_id());
            let lane = select_lane(key_hash, self.tracker.count_lanes());
            if !self.tracker.get_active_lane(lane).is_some_and(|owned| owned.needs_position(after, entry.position)) {
                continue;
            }
            let key = self.config.policy.get_ordering_key(event, key_hash);
            // Even if it is due by now, it may be being cancelled, and later events of its key may have been due before it.
            if let Some(deliver_at) = event.deliver_at().filter(|_| entry.is_cancellable()) {
                self.delay_entry(entry, lane, deliver_at, page.now);
                continue;
            }
            self.budgets.get_used_mut(Budget::Log).add_event(event);
            let origin = LogOrigin { entry: entry.clone(), lane, budget: Budget::Log };
            window.push_incoming(Item::new(origin, key, self.config.policy.get_tenant(event)));
        }
        self.queues.backlogs.has_tenants |= window.has_tenants;
        self.buffer.has_read_progress |= self.tracker.advance_reads(after, last_position);
        if self.delays.get_next_due_at().is_some() {
            let last_stored_at = page.entries.iter().map(|entry| entry.stored_at).max();
            let read_until = last_stored_at.map_or(OffsetDateTime::UNIX_EPOCH, |stored_at| stored_at.min(page.now));
            self.delays.record_read(&self.tracker, read_until, last_position);
        }
    }

    fn delay_entry(&mut self, entry: &Entry, lane: Lane, deliver_at: OffsetDateTime, now: OffsetDateTime) {
        let status = DeliveryStatus::new(lane).apply(Transition::Delay(deliver_at), now);
        self.tracker.get_lane_mut(lane).record_position(entry.position);
        self.buffer.add_write(DeliveryWrite::Upsert(entry.clone(), status));
        self.delays.add_row(lane, deliver_at);
    }

    #[inline]
    pub(super) fn has_capacity(&self, budget: Budget) -> bool {
        if budget == Budget::Log { self.has_page_capacity() } else { self.budgets.has_capacity(budget) }
    }

    /// Whether there are rows to load into `budget`, whether or not that has capacity.
    #[inline]
    pub fn has_pending_rows(&self, budget: Budget) -> bool {
        match budget {
            Budget::Log => false,
            Budget::Due => self.tasks.has_due_rows,
            Budget::Queued => self.queues.backlogs.has_loadable_keys(),
            Budget::Delayed => self.delays.is_loadable() && !self.is_halted(),
        }
    }

    #[inline]
    pub fn can_fetch_rows(&self, budget: Budget) -> bool {
        self.has_pending_rows(budget) && self.has_capacity(budget)
    }

    #[inline]
    pub fn has_rows_to_fetch(&self) -> bool {
        Budget::ROWS.into_iter().any(|budget| self.can_fetch_rows(budget))
    }

    /// The rows that a fetch must leave out.
    pub fn list_loaded_ids(&self) -> Vec<OutboxId> {
        self.buffer.list_loaded_ids()
    }

    /// Loads the due rows that are not delayed: retries, replays, and what an operator has resolved.
    pub fn load_due_rows(&mut self, due: DueRows, requested_at: Instant, window: &mut LogWindow) {
        self.clock.record_time(due.now, requested_at);
        self.tasks.has_due_rows = due.next_due_at.is_some_and(|due_at| due_at <= due.now);
        for row in due.rows {
            if self.tracker.get_active_lane(row.lane).is_some() && !self.buffer.is_loaded(row.entry.id) {
                self.load_due_row(row, due.now, requested_at, window);
            }
        }
    }

    fn load_due_row(&mut self, row: Failure, now: OffsetDateTime, requested_at: Instant, window: &mut LogWindow) {
        if let Some(QueueSlot { key, sequence_number }) =
            row.queue_slot.filter(|slot| !self.queues.contains_key(slot.key))
        {
            // Only an edit of the table can have put the row in a queue that its owner does not know.
            let (first_sequence_number, last_sequence_number) = (sequence_number, sequence_number);
            let head_state = FailureState::Retrying;
            self.queues.add_queue(&KeyQueue {
                lane: row.lane,
                key,
                head_state,
                first_sequence_number,
                last_sequence_number,
            });
        }
        let head_slot = row.queue_slot.filter(|&slot| self.queues.is_blocked_at(slot));
        if let Some(slot) = head_slot {
            self.queues.mark_retrying(slot);
        }
        if row.state == FailureState::Resolved {
            self.rewrite_row(row, Transition::ReleaseKey, now);
            if let Some(slot) = head_slot.filter(|slot| !window.is_key_active(slot.key)) {
                self.queues.release_key(slot.key, requested_at);
            }
        } else if row.queue_slot == head_slot {
            let item = self.create_item(row, Budget::Due);
            window.resume_item(self.register_loaded_item(item));
        } else {
            // It is due before its turn, as after a change of the subscriber's order.
            self.rewrite_row(row, Transition::Hold, now);
        }
    }

    /// Changes a row without loading it.
    fn rewrite_row(&mut self, row: Failure, transition: Transition<'_>, now: OffsetDateTime) {
        let (record, _) = row.into_parts();
        self.tracker.get_lane_mut(record.status.lane).is_dirty = true;
        self.buffer.mark_loaded(record.outbox_id);
        self.buffer.mark_unloaded(record.outbox_id);
        self.buffer.add_write(DeliveryWrite::Update(record.outbox_id, record.status.apply(transition, now)));
    }

    fn create_item(&self, row: Failure, budget: Budget) -> LogItem {
        let (key, tenant) = (self.get_row_key(&row), self.config.policy.get_tenant(&row.entry.event));
        let (record, entry) = row.into_parts();
        let mut item =
            Item::with_status(LogOrigin { entry, lane: record.status.lane, budget }, key, tenant, record.status);
        // A retry would probably fail again, and roll back the events that shared its transaction.
        item.runs_alone |= self.config.policy.is_transactional && item.is_retry();
        item
    }

    /// Accounts for an item of a row that is about to enter the window.
    fn register_loaded_item(&mut self, item: LogItem) -> LogItem {
        self.buffer.mark_loaded(item.origin.entry.id);
        self.budgets.get_used_mut(item.origin.budget).add_event(item.get_event());
        self.queues.backlogs.has_tenants |= item.tenant != NO_TENANT;
        if item.origin.budget == Budget::Queued {
            self.queues.backlogs.add_weight(get_backlog_id(&item), self.budgets.weigh_event(item.get_event()));
        }
        item
    }

    /// A replayed dead letter that has left its queue stays outside the order of its key.
    fn get_row_key(&self, row: &Failure) -> Option<OrderingKey> {
        let event = &row.entry.event;
        match row.state {
            FailureState::Delayed => {
                self.config.policy.get_ordering_key(event, hash_key(event.key(), event.event_id()))
            }
            _ => row.queue_slot.map(|slot| slot.key),
        }
    }

    /// The key queues to load next, if the window has capacity. Pass its cursors to `load_queued_rows` or `cancel_queue_fetch`.
    pub fn plan_queue_fetch(&mut self, max_row_count: usize) -> Option<QueueFetch> {
        self.can_fetch_rows(Budget::Queued).then_some(())?;
        self.queues.plan_fetch(max_row_count, |lane| self.tracker.get_active_lane(lane).is_some())
    }

    pub fn cancel_queue_fetch(&mut self, cursors: &[QueueSlot]) {
        for cursor in cursors.iter().rev() {
            self.queues.cancel_load(cursor.key, None);
        }
    }

    /// Loads the store's answer for `cursors`.
    pub fn load_queued_rows(
        &mut self,
        cursors: &[QueueSlot],
        rows: Vec<Failure>,
        window: &mut LogWindow,
        now: Instant,
    ) {
        let get_key = |row: &Failure| row.queue_slot.map(|slot| slot.key);
        // The limit may have cut off the cursors after that of the last row.
        let last_index = rows.last().and_then(|row| cursors.iter().position(|cursor| Some(cursor.key) == get_key(row)));
        let (answered, unanswered) = cursors.split_at(last_index.map_or(cursors.len(), |index| index + 1));
        self.cancel_queue_fetch(unanswered);
        let mut rows = rows.into_iter().peekable();
        for cursor in answered {
            let queue_rows = std::iter::from_fn(|| rows.next_if(|row| get_key(row) == Some(cursor.key))).collect();
            self.load_queue(cursor.key, queue_rows, window, now);
        }
    }

    /// Loads the `Held` rows at the start of `rows`, which are the next of `key`, as far as their tenants have capacity.
    fn load_queue(&mut self, key: OrderingKey, rows: Vec<Failure>, window: &mut LogWindow, now: Instant) {
        let Some(head) = rows.first() else { return self.queues.end_queue(key, self.buffer.get_next_batch_number()) };
        if self.buffer.is_loaded(head.entry.id) {
            return self.queues.await_commit(key);
        }
        if let Some(slot) = head.queue_slot.filter(|_| head.state != FailureState::Held) {
            self.tasks.has_due_rows |= head.due_at.is_some();
            return self.queues.block_at(slot);
        }
        for (row_count, row) in (1..).zip(rows) {
            let is_loadable = row.state == FailureState::Held
                && !self.buffer.is_loaded(row.entry.id)
                && self.tracker.get_active_lane(row.lane).is_some();
            let Some(slot) = row.queue_slot.filter(|_| is_loadable) else { break };
            let item = self.create_item(row, Budget::Queued);
            if !self.queues.backlogs.has_capacity(get_backlog_id(&item)) {
                if row_count == 1 {
                    self.queues.cancel_load(key, Some(get_backlog_id(&item)));
                }
                break;
            }
            self.queues.end_load(slot, row_count, item.tenant, now);
            window.resume_item(self.register_loaded_item(item));
        }
    }

    /// The lanes whose delayed rows to fetch, and the due time up to which.
    pub fn plan_delayed_fetch(&self) -> Option<(Vec<Lane>, OffsetDateTime)> {
        self.delays.plan_fetch().filter(|_| self.can_fetch_rows(Budget::Delayed))
    }

    /// Loads the store's answer to [`plan_delayed_fetch`](Self::plan_delayed_fetch).
    pub fn load_delayed_rows(&mut self, lanes: &[Lane], due: DueRows, requested_at: Instant, window: &mut LogWindow) {
        self.clock.record_time(due.now, requested_at);
        self.delays.record_fetch(lanes, due.next_due_at, due.now);
        if !due.rows.is_empty() {
            let mut items = Vec::new();
            for row in due.rows {
                let item = self.create_item(row, Budget::Delayed);
                window.has_tenants |= item.tenant != NO_TENANT;
                items.push(self.register_loaded_item(item));
            }
            merge_by_due_time(&mut window.incoming, items, self.tracker.count_lanes());
        }
    }

    /// The time until [`set_horizon`](Self::set_horizon) is needed for a delayed row; `None` if no row needs it.
    pub fn get_horizon_delay(&self, now: Instant) -> Option<Duration> {
        Some((self.delays.get_next_horizon_at()? - self.clock.estimate_time(now)).try_into().unwrap_or_default())
    }

    /// The store's time was `time`, and the head of the log after that was `head`.
    pub fn set_horizon(&mut self, time: OffsetDateTime, requested_at: Instant, head: Position) {
        self.clock.record_time(time, requested_at);
        self.delays.set_horizon(&self.tracker, time, head);
    }
}
