use sendoff_core::Message;
use std::{
    collections::{HashMap, HashSet},
    sync::{Mutex, MutexGuard, PoisonError},
};
use tokio::time::Instant;

/// Sorts the messages of all partitions in the order of delivery: the time of their batch, and their index in it.
pub(crate) type DeliveryRank = (Instant, usize);

/// The messages of one partition that `receive` has returned, and that are not yet acknowledged or dead-lettered.
#[derive(Default)]
pub(crate) struct InFlightMessages {
    messages_by_id: Mutex<HashMap<String, InFlightMessage>>,
}

struct InFlightMessage {
    has_state: bool,
    rank: DeliveryRank,
}

impl InFlightMessages {
    pub(crate) fn insert_messages(&self, messages: &[Message]) {
        let now = Instant::now();
        self.lock().extend(messages.iter().enumerate().map(|(index, message)| {
            (message.id.clone(), InFlightMessage { has_state: message.state.is_some(), rank: (now, index) })
        }));
    }

    pub(crate) fn remove_messages(&self, ids: &[&str]) {
        let mut messages_by_id = self.lock();
        for &id in ids {
            messages_by_id.remove(id);
        }
    }

    pub(crate) fn count_messages(&self) -> usize {
        self.lock().len()
    }

    pub(crate) fn copy_ids(&self) -> HashSet<String> {
        self.lock().keys().cloned().collect()
    }

    pub(crate) fn find_oldest_rank(&self) -> Option<DeliveryRank> {
        self.lock().values().map(|message| message.rank).min()
    }

    pub(crate) fn mark_state_saved(&self, id: &str) {
        if let Some(message) = self.lock().get_mut(id) {
            message.has_state = true;
        }
    }

    /// Those of `ids` that may have a state in Redis, which includes any that is not in flight.
    pub(crate) fn filter_ids_with_state<'a>(&self, ids: &[&'a str]) -> Vec<&'a str> {
        let messages_by_id = self.lock();
        ids.iter().copied().filter(|&id| messages_by_id.get(id).is_none_or(|message| message.has_state)).collect()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, InFlightMessage>> {
        self.messages_by_id.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
