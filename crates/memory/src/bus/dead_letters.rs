use sendoff_core::BusDeadLetter;
use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
};

/// The dead letters of all subscribers, by id.
#[derive(Default)]
pub(super) struct DeadLetters {
    by_id: BTreeMap<u64, BusDeadLetter>,
    /// By subscriber. Every publish reads these.
    counts: HashMap<String, usize>,
}

impl DeadLetters {
    pub(super) fn insert(&mut self, id: u64, dead_letter: BusDeadLetter) {
        *self.counts.entry(dead_letter.subscriber.clone()).or_default() += 1;
        self.by_id.insert(id, dead_letter);
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<BusDeadLetter> {
        let dead_letter = self.by_id.remove(&id)?;
        self.counts.entry(dead_letter.subscriber.clone()).and_modify(|count| *count -= 1);
        Some(dead_letter)
    }

    pub(super) fn get(&self, id: u64) -> Option<&BusDeadLetter> {
        self.by_id.get(&id)
    }

    pub(super) fn list_after(&self, id: u64, limit: usize) -> Vec<BusDeadLetter> {
        let entries = self.by_id.range((Bound::Excluded(id), Bound::Unbounded));
        entries.take(limit).map(|(_, dead_letter)| dead_letter.clone()).collect()
    }

    pub(super) fn count_for_subscriber(&self, subscriber: &str) -> usize {
        self.counts.get(subscriber).copied().unwrap_or_default()
    }
}
