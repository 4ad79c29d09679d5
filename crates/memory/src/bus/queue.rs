use sendoff_core::{BusOrder, Envelope, Limit, Message, TypeFilter};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

/// One subscriber's unacknowledged messages, by id.
pub(super) struct Queue {
    /// The union of every replica's types so far, so that a narrower replica loses no event for a wider one.
    types: TypeFilter,
    ready: BTreeMap<u64, QueuedMessage>,
    /// The messages that each replica has received, by replica id.
    in_flight: BTreeMap<u64, HashMap<u64, QueuedMessage>>,
}

struct QueuedMessage {
    message: Message,
    queued_at: Instant,
}

impl Queue {
    pub(super) fn new(types: &TypeFilter) -> Self {
        Self { types: types.clone(), ready: BTreeMap::new(), in_flight: BTreeMap::new() }
    }

    pub(super) fn add_types(&mut self, types: &TypeFilter) {
        self.types = self.types.union(types);
    }

    pub(super) fn matches(&self, event: &Envelope) -> bool {
        self.types.matches(event.event_type())
    }

    pub(super) fn len(&self) -> usize {
        self.ready.len() + self.in_flight.values().map(HashMap::len).sum::<usize>()
    }

    /// Zero if the queue is empty.
    pub(super) fn measure_oldest_age(&self) -> Duration {
        let candidates = self.ready.values().take(1).chain(self.in_flight.values().flat_map(HashMap::values));
        candidates.map(|queued| queued.queued_at).min().map_or_default(|queued_at| queued_at.elapsed())
    }

    /// Whether any replica but `replica_id` has an unacknowledged message.
    pub(super) fn is_held_by_other(&self, replica_id: u64) -> bool {
        self.in_flight.iter().any(|(&holder_id, messages)| holder_id != replica_id && !messages.is_empty())
    }

    /// Whether messages are ready, and `replica_id` keeps no ordered replica from them.
    pub(super) fn is_ready_for_others(&self, replica_id: u64) -> bool {
        !self.ready.is_empty() && self.in_flight.get(&replica_id).is_none_or(HashMap::is_empty)
    }

    pub(super) fn push(&mut self, id: u64, event: &Envelope, queued_at: Instant) {
        let message = Message { id: id.to_string(), crashes: 0, state: None, event: event.clone() };
        self.ready.insert(id, QueuedMessage { message, queued_at });
    }

    /// Assigns to the replica the oldest ready messages that match `types`, and follow none of their key that does not.
    pub(super) fn claim_messages(
        &mut self,
        replica_id: u64,
        types: &TypeFilter,
        order: BusOrder,
        limit: Limit,
    ) -> Vec<Message> {
        let (mut messages, mut byte_count) = (Vec::new(), 0);
        let in_flight = self.in_flight.entry(replica_id).or_default();
        let mut blocked_keys = HashSet::new();
        let matching = self.ready.extract_if(.., |_, queued| {
            let event = &queued.message.event;
            let order_key = order.get_order_key(event);
            if !types.matches(event.event_type()) {
                blocked_keys.extend(order_key.map(str::to_owned));
                return false;
            }
            order_key.is_none_or(|key| !blocked_keys.contains(key))
        });
        for (id, queued) in matching.take(limit.count) {
            byte_count += queued.message.event.size();
            messages.push(queued.message.clone());
            in_flight.insert(id, queued);
            if byte_count >= limit.bytes {
                break;
            }
        }
        messages
    }

    /// Does nothing unless the replica holds the message.
    pub(super) fn save_state(&mut self, replica_id: u64, id: u64, state: &str) {
        if let Some(queued) = self.in_flight.get_mut(&replica_id).and_then(|messages| messages.get_mut(&id)) {
            queued.message.state = Some(state.to_owned());
        }
    }

    /// Returns false if the queue does not contain the message.
    pub(super) fn remove(&mut self, id: u64) -> bool {
        self.in_flight.values_mut().any(|messages| messages.remove(&id).is_some()) || self.ready.remove(&id).is_some()
    }

    /// Makes the replica's messages ready again, in their original order.
    pub(super) fn release_messages(&mut self, replica_id: u64, added_crashes: u32) {
        for (id, mut queued) in self.in_flight.remove(&replica_id).unwrap_or_default() {
            queued.message.crashes += added_crashes;
            self.ready.insert(id, queued);
        }
    }
}
