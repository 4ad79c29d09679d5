//! What one bus subscriber has received and has left to tell the bus, in one process. Nothing here does I/O.

use super::message_state::{decode_status, encode_status};
use crate::{
    HandlerError,
    engine::{Admission, DispatchPolicy, Item, Origin, Source, Wakeups, Window},
    handle::Clock,
};
use foldhash::{HashMap, HashSet};
use sendoff_core::{
    DeliveryStatus, Envelope, FailureState, Limit, Message, OffsetDateTime, OrderingKey, Transition, hash_key,
};
use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

/// The most that a replica holds unacknowledged.
const MAX_WINDOW: Limit = Limit { count: 4096, bytes: 16 << 20 };
const MAX_RECEIVE: Limit = Limit { count: 512, bytes: 4 << 20 };
/// A crash counts against every message that the replica held. After this many, each of them runs alone.
const CRASHES_UNTIL_ISOLATION: u32 = 2;

impl Origin for Message {
    #[inline]
    fn get_event(&self) -> &Envelope {
        &self.event
    }
}

type BusItem = Item<Message>;

pub(crate) struct BusSource {
    policy: DispatchPolicy,
    clock: Clock,
    /// The id of every message that is received and not yet acknowledged or stored as a dead letter.
    unsettled_ids: HashSet<String>,
    /// The size of those of them whose events are still in memory.
    window_bytes: usize,
    /// The messages that wait for a retry, by due time.
    retries: BTreeMap<(OffsetDateTime, String), BusItem>,
    /// For each key that has a message in `retries`, the messages behind it.
    held: HashMap<OrderingKey, VecDeque<BusItem>>,
    batch: OutcomeBatch,
    dead_letters: VecDeque<DeadLetter>,
    /// Rises with each outcome, so that an idle check can tell that nothing ran meanwhile.
    pub(super) outcome_count: u64,
    is_receiver_waiting: bool,
    /// There is a new write or a new due time since the coordinator was last woken.
    has_coordinator_work: bool,
}

/// What the bus is told in one round.
#[derive(Default)]
pub(super) struct OutcomeBatch {
    pub number: u64,
    pub acknowledged_ids: Vec<String>,
    /// The new state of each message id.
    pub states: BTreeMap<String, String>,
    /// The failures of a best-effort handler, which are logged and acknowledged.
    pub discarded: Vec<(Envelope, String)>,
}

impl OutcomeBatch {
    fn is_empty(&self) -> bool {
        self.acknowledged_ids.is_empty() && self.states.is_empty()
    }
}

#[derive(Clone)]
pub(super) struct DeadLetter {
    pub message: Message,
    pub attempts: u32,
    pub error: String,
}

impl BusSource {
    pub(super) fn new(policy: DispatchPolicy, clock: Clock) -> Self {
        Self {
            policy,
            clock,
            unsettled_ids: HashSet::default(),
            window_bytes: 0,
            retries: BTreeMap::new(),
            held: HashMap::default(),
            batch: OutcomeBatch { number: 1, ..OutcomeBatch::default() },
            dead_letters: VecDeque::new(),
            outcome_count: 0,
            is_receiver_waiting: false,
            has_coordinator_work: false,
        }
    }

    fn get_free_capacity(&self) -> Option<Limit> {
        let count = MAX_WINDOW.count.saturating_sub(self.unsettled_ids.len()).min(MAX_RECEIVE.count);
        let bytes = MAX_WINDOW.bytes.saturating_sub(self.window_bytes).min(MAX_RECEIVE.bytes);
        (count > 0 && bytes > 0).then_some(Limit { count, bytes })
    }

    /// The limit of the next receive. If it is `None`, the receiver is woken when there is capacity.
    pub(super) fn plan_receive(&mut self) -> Option<Limit> {
        let capacity = self.get_free_capacity();
        self.is_receiver_waiting = capacity.is_none();
        capacity
    }

    /// A message that is here already, as when a bus repeats itself after a reconnection, is ignored.
    pub(super) fn admit_messages(&mut self, messages: Vec<Message>, window: &mut Window<Message>) {
        for mut message in messages {
            if !self.unsettled_ids.insert(message.id.clone()) {
                continue;
            }
            let event = &message.event;
            self.window_bytes += event.size();
            let key = self.policy.get_ordering_key(event, hash_key(event.key(), event.event_id()));
            let tenant = self.policy.get_tenant(event);
            let is_suspect = message.crashes >= CRASHES_UNTIL_ISOLATION;
            let mut item = match message.state.take().as_deref().and_then(decode_status) {
                Some(status) => Item::with_status(message, key, tenant, status),
                None => Item::new(message, key, tenant),
            };
            item.is_suspect |= is_suspect;
            item.runs_alone |= is_suspect;
            window.push_incoming(item);
        }
    }

    /// Returns the retries that are due to the window, each with the messages behind it.
    pub(super) fn resume_due_retries(&mut self, window: &mut Window<Message>) -> bool {
        let now = (self.clock)();
        let mut has_resumed = false;
        while let Some(entry) = self.retries.first_entry().filter(|entry| entry.key().0 <= now) {
            let item = entry.remove();
            let held = item.key.and_then(|key| self.held.remove(&key)).unwrap_or_default();
            for item in std::iter::once(item).chain(held) {
                window.resume_item(item);
            }
            has_resumed = true;
        }
        has_resumed
    }

    /// The time until the first retry is due.
    pub(super) fn get_retry_delay(&self) -> Option<Duration> {
        let (&(due_at, _), _) = self.retries.first_key_value()?;
        Some((due_at - (self.clock)()).try_into().unwrap_or_default())
    }

    /// `None` if there is nothing to write.
    pub(super) fn take_batch(&mut self) -> Option<OutcomeBatch> {
        let next_batch = OutcomeBatch { number: self.batch.number + 1, ..OutcomeBatch::default() };
        (!self.batch.is_empty()).then(|| std::mem::replace(&mut self.batch, next_batch))
    }

    /// The bus has acknowledged these messages.
    pub(super) fn confirm_acknowledged(&mut self, ids: &[String]) {
        for id in ids {
            self.unsettled_ids.remove(id);
        }
    }

    pub(super) fn restore_acknowledged(&mut self, ids: Vec<String>) {
        self.batch.acknowledged_ids.extend(ids);
    }

    /// Puts back the states that could not be saved, unless their messages have newer ones.
    pub(super) fn restore_states(&mut self, states: Vec<(String, String)>) {
        for (id, state) in states {
            self.batch.states.entry(id).or_insert(state);
        }
    }

    pub(super) fn peek_dead_letter(&self) -> Option<DeadLetter> {
        self.dead_letters.front().cloned()
    }

    /// Ends a write of the first dead letter. One that failed goes last, so that it does not block the others.
    pub(super) fn pop_dead_letter(&mut self, is_stored: bool) {
        let Some(dead_letter) = self.dead_letters.pop_front() else { return };
        if is_stored {
            self.window_bytes -= dead_letter.message.event.size();
            self.unsettled_ids.remove(&dead_letter.message.id);
        } else {
            self.dead_letters.push_back(dead_letter);
        }
    }

    fn acknowledge_message(&mut self, message: Message) {
        self.window_bytes -= message.event.size();
        if !self.batch.states.is_empty() {
            self.batch.states.remove(&message.id);
        }
        self.batch.acknowledged_ids.push(message.id);
    }

    /// A replica that starts may receive a message whose retry is not due yet.
    fn get_future_due_at(&self, item: &BusItem) -> Option<OffsetDateTime> {
        item.status.as_ref()?.due_at.filter(|&due_at| due_at > (self.clock)())
    }

    fn schedule_retry(&mut self, item: BusItem, due_at: OffsetDateTime) {
        if let Some(key) = item.key {
            self.held.entry(key).or_default();
        }
        self.retries.insert((due_at, item.origin.id.clone()), item);
        self.has_coordinator_work = true;
    }

    fn get_next_status(&self, item: &BusItem, transition: Transition<'_>) -> DeliveryStatus {
        item.status.as_deref().cloned().unwrap_or_else(|| DeliveryStatus::new(0)).apply(transition, (self.clock)())
    }

    fn save_status(&mut self, item: &BusItem, status: &DeliveryStatus) {
        self.batch.states.insert(item.origin.id.clone(), encode_status(status));
        self.has_coordinator_work = true;
    }
}

impl Source for BusSource {
    type Origin = Message;

    /// With [`CRASHES_UNTIL_ISOLATION`], ten crashes. A restarted replica meets the same message first, so with a low
    /// limit a crash loop of any other cause would make dead letters of one message after another.
    const MAX_CRASH_COUNT: u32 = 8;

    fn get_time(&self, _: Instant) -> OffsetDateTime {
        (self.clock)()
    }

    #[inline]
    fn check_admission(&self, item: &BusItem) -> Admission {
        let is_key_held = item.key.is_some_and(|key| self.held.contains_key(&key));
        if is_key_held || self.get_future_due_at(item).is_some() { Admission::Hold } else { Admission::Run }
    }

    #[inline]
    fn complete_item(&mut self, item: BusItem, _: Instant) {
        self.outcome_count += 1;
        self.has_coordinator_work |= self.batch.is_empty();
        self.acknowledge_message(item.origin);
    }

    fn fail_item(&mut self, mut item: BusItem, error: &HandlerError, transition: Transition<'_>, _: Instant) {
        self.outcome_count += 1;
        self.has_coordinator_work = true;
        let status = self.get_next_status(&item, transition);
        if status.state == FailureState::Retrying {
            self.save_status(&item, &status);
            let due_at = status.due_at.unwrap_or(OffsetDateTime::UNIX_EPOCH);
            (item.status, item.is_suspect, item.is_attempt_recorded) = (Some(Box::new(status)), false, false);
            self.schedule_retry(item, due_at);
        } else if self.policy.retry.is_some() {
            self.batch.states.remove(&item.origin.id);
            self.dead_letters.push_back(DeadLetter {
                message: item.origin,
                attempts: status.attempts,
                error: error.to_string(),
            });
        } else {
            self.batch.discarded.push((item.get_event().clone(), error.to_string()));
            self.acknowledge_message(item.origin);
        }
    }

    fn hold_item(&mut self, item: BusItem, _: Instant) {
        if let Some(held) = item.key.and_then(|key| self.held.get_mut(&key)) {
            return held.push_back(item);
        }
        let due_at = self.get_future_due_at(&item).unwrap_or(OffsetDateTime::UNIX_EPOCH);
        self.schedule_retry(item, due_at);
    }

    fn record_transition(&mut self, item: &mut BusItem, transition: Transition<'_>, _: Instant) {
        self.save_status(item, &self.get_next_status(item, transition));
    }

    fn release_key(&mut self, _: OrderingKey, _: Instant) {}

    fn get_pending_batch_number(&self) -> u64 {
        self.batch.number - u64::from(self.batch.is_empty())
    }

    #[inline]
    fn take_wakeups(&mut self, _: &Window<Message>) -> Wakeups {
        let reader = self.is_receiver_waiting && self.get_free_capacity().is_some();
        self.is_receiver_waiting &= !reader;
        Wakeups { reader, coordinator: std::mem::take(&mut self.has_coordinator_work) }
    }
}
