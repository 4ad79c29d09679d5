use super::{MemoryBus, State, parse_ids, queue::Queue};
use async_trait::async_trait;
use sendoff_core::{
    BusDeadLetter, BusError, BusOrder, Limit, Message, OffsetDateTime, SubscriberId, Subscription, TypeFilter,
};
use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

/// A subscription to a [`MemoryBus`]. Dropping it without closing it counts as a crash.
pub(super) struct Replica {
    bus: MemoryBus,
    name: SubscriberId,
    types: TypeFilter,
    order: BusOrder,
    id: u64,
    /// Read and written under the bus's lock.
    is_closed: AtomicBool,
}

impl Replica {
    pub(super) fn new(bus: &MemoryBus, name: &SubscriberId, types: &TypeFilter, order: BusOrder, id: u64) -> Self {
        Self {
            bus: bus.clone(),
            name: name.clone(),
            types: types.clone(),
            order,
            id,
            is_closed: AtomicBool::new(false),
        }
    }

    /// Returns `None` if the caller should wait for a message.
    fn try_receive(&self, limit: Limit) -> Result<Option<Vec<Message>>, BusError> {
        let mut state = self.bus.lock_if_available()?;
        if limit.count == 0 || self.is_closed.load(Ordering::Relaxed) {
            return Ok(Some(Vec::new()));
        }
        let Some(queue) = state.queues.get_mut(&self.name) else { return Ok(None) };
        if self.order.is_ordered() && queue.is_held_by_other(self.id) {
            return Ok(None);
        }
        Ok(Some(queue.claim_messages(self.id, &self.types, self.order, limit)).filter(|messages| !messages.is_empty()))
    }

    /// Wakes the replicas that waited for this one to finish its messages.
    fn wake_other_replicas(&self, queue: &Queue) {
        if queue.is_ready_for_others(self.id) {
            self.bus.0.changed.notify_waiters();
        }
    }

    fn release_messages(&self, state: &mut State, added_crashes: u32) {
        self.is_closed.store(true, Ordering::Relaxed);
        state.replicas.remove(&self.id);
        if let Some(queue) = state.queues.get_mut(&self.name) {
            queue.release_messages(self.id, added_crashes);
        }
        self.bus.0.changed.notify_waiters();
    }
}

#[async_trait]
impl Subscription for Replica {
    async fn receive(&self, limit: Limit, wait: Duration) -> Result<Vec<Message>, BusError> {
        let next = async {
            loop {
                // Created before `try_receive`, so that no notification is missed.
                let changed = self.bus.0.changed.notified();
                if let Some(messages) = self.try_receive(limit)? {
                    return Ok(messages);
                }
                changed.await;
            }
        };
        if wait.is_zero() {
            // A timer would round up to its next tick.
            return Ok(self.try_receive(limit)?.unwrap_or_default());
        }
        tokio::time::timeout(wait, next).await.unwrap_or(Ok(Vec::new()))
    }

    async fn acknowledge(&self, ids: &[String]) -> Result<(), BusError> {
        if let Some(queue) = self.bus.lock_if_available()?.queues.get_mut(&self.name) {
            for id in parse_ids(ids) {
                queue.remove(id);
            }
            self.wake_other_replicas(queue);
        }
        Ok(())
    }

    async fn dead_letter(&self, message: &Message, attempts: u32, error: &str) -> Result<(), BusError> {
        let mut state = self.bus.lock_if_available()?;
        let Some((queue, message_id)) = state.queues.get_mut(&self.name).zip(message.id.parse().ok()) else {
            return Ok(());
        };
        if !queue.remove(message_id) {
            return Ok(());
        }
        self.wake_other_replicas(queue);
        let id = state.allocate_id();
        let dead_letter = BusDeadLetter {
            id: id.to_string(),
            subscriber: self.name.to_string(),
            attempts,
            error: error.to_owned(),
            failed_at: OffsetDateTime::now_utc(),
            event: Some(message.event.clone()),
            fields: Vec::new(),
        };
        state.dead_letters.insert(id, dead_letter);
        Ok(())
    }

    async fn save_states(&self, states: &[(String, String)]) -> Result<(), BusError> {
        if let Some(queue) = self.bus.lock_if_available()?.queues.get_mut(&self.name) {
            for (id, state) in states {
                if let Ok(id) = id.parse() {
                    queue.save_state(self.id, id, state);
                }
            }
        }
        Ok(())
    }

    async fn is_idle(&self) -> Result<bool, BusError> {
        Ok(self.bus.lock_if_available()?.queues.get(&self.name).is_none_or(|queue| queue.len() == 0))
    }

    async fn close(&self) -> Result<(), BusError> {
        self.release_messages(&mut *self.bus.lock_if_available()?, 0);
        Ok(())
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.release_messages(&mut self.bus.lock(), 1);
    }
}
