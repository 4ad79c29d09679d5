//! What the dispatcher's decisions do to lanes, key queues and rows.

use super::{Budget, LogItem, LogOrigin, LogSource, LogWindow, backlogs::get_backlog_id};
use crate::{
    HandlerError, Order,
    engine::{Admission, Source, Wakeups},
    subscriber::ErrorKind,
};
use sendoff_core::{CheckpointCommit, DeliveryStatus, DeliveryWrite, OffsetDateTime, OrderingKey, Transition};
use std::{collections::VecDeque, time::Instant};

impl Source for LogSource {
    type Origin = LogOrigin;

    /// A crash costs every subscriber of the process a restart, so it gets fewer attempts than a failure does.
    const MAX_CRASH_COUNT: u32 = 3;

    fn get_time(&self, now: Instant) -> OffsetDateTime {
        self.clock.estimate_time(now)
    }

    #[inline]
    fn get_max_job_size(&self, window: &LogWindow, now: Instant) -> usize {
        if self.lease_expires_at.is_none_or(|expires_at| now >= expires_at) {
            return 0;
        }
        self.recovery.get_max_job_size(self.buffer.unstored_outcome_count, || window.jobs.iter().map(Vec::len).sum())
    }

    #[inline]
    fn take_isolation_flag(&mut self) -> bool {
        self.recovery.take_isolation_flag()
    }

    #[inline]
    fn check_admission(&self, item: &LogItem) -> Admission {
        let Some(key) = item.key else { return Admission::Run };
        let LogOrigin { entry, lane, .. } = &item.origin;
        if self.is_halted() || item.status.is_none() && self.delays.blocks_event(*lane, entry.stored_at) {
            Admission::Wait
        } else if self.queues.has_unloaded_rows(key) {
            Admission::Hold
        } else {
            Admission::Run
        }
    }

    #[inline]
    fn find_rejection(&self, item: &LogItem) -> Option<HandlerError> {
        let get_event_type = || item.get_event().event_type();
        (self.types.has_unhandled && !self.config.handled_types.matches(get_event_type())).then(|| {
            let text = format!(
                "the subscriber is registered for {}, which this program does not handle; \
                 deploy one that does, or narrow the types with `sendoff subscriber types`",
                get_event_type(),
            );
            HandlerError::new(ErrorKind::TooNew, &text)
        })
    }

    #[inline]
    fn complete_item(&mut self, item: LogItem, now: Instant) {
        self.buffer.record_outcome(item.get_event());
        self.congestion.outcome_count += 1;
        self.release_budget(&item);
        match self.build_completion(&item, now) {
            // Its executor waits for the write.
            Some(write) if item.is_suspect => {
                self.buffer.mark_unloaded(write.get_outbox_id());
                self.buffer.add_write(write);
            }
            Some(write) => self.buffer.add_completion(write),
            None => {}
        }
        self.tracker.get_lane_mut(item.origin.lane).record_handled(item.origin.entry);
    }

    fn fail_item(&mut self, item: LogItem, error: &HandlerError, transition: Transition<'_>, now: Instant) {
        if error.kind == ErrorKind::TooNew {
            self.too_new_ids.insert(item.origin.lane, item.origin.entry.id);
        }
        self.buffer.record_outcome(item.get_event());
        self.congestion.outcome_count += 1;
        let status = self.join_key_queue(&item);
        let slot = status.queue_slot;
        let status = status.apply(transition, self.get_time(now));
        if let Transition::DeadLetter { error, .. } = transition {
            let (subscriber, event) = (self.config.subscriber.clone(), item.get_event().clone());
            let (attempts, error) = (status.attempts, error.to_owned());
            self.buffer.dead_letters.push(crate::DeadLetter { subscriber, event, attempts, error, is_on_bus: false });
        }
        match (slot, status.queue_slot) {
            (_, Some(slot)) => self.queues.block_at(slot),
            // It joined the queue and left it at once, so there is no row to load.
            (Some(slot), None) if !has_queue_slot(&item) => self.queues.mark_loaded(slot),
            _ => {}
        }
        self.write_status(&item, status);
        self.remove_from_window(&item);
    }

    fn hold_item(&mut self, item: LogItem, now: Instant) {
        let slot = item.status.as_ref().and_then(|status| status.queue_slot);
        if let Some(slot) = slot {
            self.queues.mark_unloaded(slot, get_backlog_id(&item));
        }
        // Only a row that was loaded as held, and has not started since, is stored as held.
        if slot.is_none() || item.origin.budget != Budget::Queued || item.is_suspect {
            let status = self.join_key_queue(&item).apply(Transition::Hold, self.get_time(now));
            self.write_status(&item, status);
        }
        self.remove_from_window(&item);
    }

    fn hold_items(&mut self, items: VecDeque<LogItem>, window: &mut LogWindow, now: Instant) {
        if self.config.policy.order != Order::Sequential {
            return items.into_iter().for_each(|item| self.hold_item(item, now));
        }
        for item in items.into_iter().rev() {
            if has_queue_slot(&item) { self.hold_item(item, now) } else { window.incoming.push_front(item) }
        }
    }

    fn record_transition(&mut self, item: &mut LogItem, transition: Transition<'_>, now: Instant) {
        let status = self.join_key_queue(item);
        if let Some(slot) = status.queue_slot.filter(|_| !has_queue_slot(item)) {
            self.queues.mark_loaded(slot);
        }
        self.write_status(item, status.clone().apply(transition, self.get_time(now)));
        self.buffer.mark_loaded(item.origin.entry.id);
        item.status = Some(Box::new(status));
    }

    fn retain_item(&mut self, item: LogItem) -> Option<LogItem> {
        if self.tracker.get_active_lane(item.origin.lane).is_some() {
            return Some(item);
        }
        self.abandon_item(item);
        None
    }

    #[inline]
    fn release_key(&mut self, key: OrderingKey, now: Instant) {
        self.queues.release_key(key, now);
    }

    fn get_pending_batch_number(&self) -> u64 {
        self.buffer.get_pending_batch_number()
    }

    #[inline]
    fn take_wakeups(&mut self, _: &LogWindow) -> Wakeups {
        let reader = self.tasks.is_reader_waiting && self.has_page_capacity();
        self.tasks.is_reader_waiting &= !reader;
        let urgency = self.get_urgency();
        let has_rows_to_fetch = self.has_rows_to_fetch();
        let coordinator = urgency > self.tasks.seen_urgency || has_rows_to_fetch && !self.tasks.has_seen_rows_to_fetch;
        (self.tasks.seen_urgency, self.tasks.has_seen_rows_to_fetch) = (urgency, has_rows_to_fetch);
        Wakeups { reader, coordinator }
    }

    fn build_transaction_commit(&self, items: &[&LogItem], now: Instant) -> Option<CheckpointCommit> {
        Some(self.build_commit_for_items(items, now))
    }

    fn record_versions(&mut self, commit: &CheckpointCommit, versions: &[u64], now: Instant) -> bool {
        self.tracker.record_versions(&commit.lanes, versions, now)
    }
}

pub(super) fn has_queue_slot(item: &LogItem) -> bool {
    item.status.as_ref().is_some_and(|status| status.queue_slot.is_some())
}

impl LogSource {
    /// The status of `item`, with a new slot at the end of its key's queue if it has none.
    fn join_key_queue(&mut self, item: &LogItem) -> DeliveryStatus {
        let lane = item.origin.lane;
        let mut status = item.status.as_deref().cloned().unwrap_or_else(|| DeliveryStatus::new(lane));
        if let Some(key) = item.key.filter(|_| status.queue_slot.is_none()) {
            status.queue_slot =
                Some(self.queues.append_row(key, lane, get_backlog_id(item), self.buffer.get_next_batch_number()));
        }
        status
    }

    fn write_status(&mut self, item: &LogItem, status: DeliveryStatus) {
        let LogOrigin { entry, lane, .. } = &item.origin;
        self.tracker.get_lane_mut(*lane).record_position(entry.position);
        self.buffer.add_write(match item.status {
            Some(_) => DeliveryWrite::Update(entry.id, status),
            None => DeliveryWrite::Upsert(entry.clone(), status),
        });
    }

    /// What success does to the row of `item`; `None` if it has no row.
    #[inline]
    pub(super) fn build_completion(&self, item: &LogItem, now: Instant) -> Option<DeliveryWrite> {
        let status = item.status.as_deref()?.clone().apply_success(self.get_time(now));
        let id = item.origin.entry.id;
        Some(status.map_or(DeliveryWrite::Delete(id), |status| DeliveryWrite::Update(id, status)))
    }
}
