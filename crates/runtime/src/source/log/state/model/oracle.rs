//! The guarantees, stated over a plain list of the events.

use crate::{Order, engine::DispatchPolicy};
use sendoff_core::{Entry, Header, OffsetDateTime, Position};

pub(super) const SUBSCRIBED_TYPE: &str = "subscribed";

struct EventRecord {
    entry: Entry,
    success_count: u32,
    /// It was a dead letter that later events of its key may pass.
    is_skippable: bool,
}

impl EventRecord {
    fn is_subscribed(&self) -> bool {
        self.entry.event.event_type() == SUBSCRIBED_TYPE
    }

    fn is_settled(&self) -> bool {
        !self.is_subscribed() || self.success_count > 0 || self.is_skippable
    }

    /// Due order, and then log order.
    fn get_rank(&self) -> (OffsetDateTime, Position) {
        (Header::from(&self.entry).get_due_at(), self.entry.position)
    }
}

pub(super) struct Oracle {
    policy: DispatchPolicy,
    /// By position, from 1.
    events: Vec<EventRecord>,
    /// How often the worker's memory was discarded. Each time can repeat an event once.
    pub restart_count: u32,
}

impl Oracle {
    pub fn new(policy: DispatchPolicy) -> Self {
        Self { policy, events: Vec::new(), restart_count: 0 }
    }

    pub fn get_head(&self) -> Position {
        self.events.len() as Position
    }

    pub fn get_entry(&self, position: Position) -> &Entry {
        &self.get_record(position).entry
    }

    fn get_record(&self, position: Position) -> &EventRecord {
        &self.events[position as usize - 1]
    }

    pub fn record_entry(&mut self, entry: Entry) {
        self.events.push(EventRecord { entry, success_count: 0, is_skippable: false });
    }

    pub fn mark_skippable(&mut self, position: Position) {
        self.events[position as usize - 1].is_skippable = true;
    }

    pub fn record_success(&mut self, position: Position) {
        let max_count = if self.policy.is_transactional { 1 } else { 1 + self.restart_count };
        let record = &mut self.events[position as usize - 1];
        record.success_count += 1;
        assert!(record.success_count <= max_count, "{position} was handled again");
    }

    fn are_ordered(&self, first: &EventRecord, second: &EventRecord) -> bool {
        let (first_key, second_key) = (first.entry.event.key(), second.entry.event.key());
        match self.policy.order {
            Order::Unordered => false,
            Order::Sequential => true,
            Order::PerKey | Order::SkipDead => first_key.is_some() && first_key == second_key,
        }
    }

    fn must_not_overlap(&self, first: &EventRecord, second: &EventRecord) -> bool {
        let are_copies = self.policy.deduplicates && first.entry.event.event_id() == second.entry.event.event_id();
        !second.is_skippable && (are_copies || self.are_ordered(first, second))
    }

    /// Checks that `job` may start at the store's time `now`, while the events at `running` are in other jobs.
    pub fn check_job_start(&self, job: &[Position], running: &[Position], now: OffsetDateTime) {
        for (index, &position) in job.iter().enumerate() {
            let (record, earlier_in_job) = (self.get_record(position), &job[..index]);
            assert!(record.is_subscribed(), "{position} has another type");
            assert!(!running.contains(&position), "{position} is in two jobs");
            assert!(!record.entry.event.is_delayed(now), "{position} started before its deliver_at");
            // The replay of a dead letter that its key has passed runs outside the key's order.
            if record.is_skippable {
                continue;
            }
            let conflicts = |&other: &Position| self.must_not_overlap(record, self.get_record(other));
            assert!(!running.iter().any(conflicts), "{position} runs beside its own key");
            assert!(self.policy.allows_key_runs || !earlier_in_job.iter().any(conflicts), "a batch has a key twice");
            for other in &self.events {
                let is_before = self.are_ordered(record, other) && other.get_rank() < record.get_rank();
                let is_done = other.is_settled() || earlier_in_job.contains(&other.entry.position);
                assert!(is_done || !is_before, "{position} overtook {}", other.entry.position);
            }
        }
    }

    pub fn check_nothing_is_lost(&self) {
        for record in &self.events {
            assert!(record.is_settled(), "{} was lost", record.entry.position);
        }
    }
}
