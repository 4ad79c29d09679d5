//! Writing delivery rows.

use super::row_index::RowIndex;
use sendoff_core::{
    ConditionalWrite, DeliveryStatus, DeliveryWrite, Entry, Failure, FailureId, FailureState, OutboxId, SubscriberId,
    Tombstone,
};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};
use time::OffsetDateTime;
use uuid::Uuid;

/// A row is updated by removing and inserting it, which keeps every index consistent.
#[derive(Default)]
pub(super) struct Rows {
    pub(super) by_id: HashMap<FailureId, Box<Failure>>,
    pub(super) by_subscriber: BTreeMap<SubscriberId, RowIndex>,
    pub(super) by_event_id: BTreeSet<(Uuid, FailureId)>,
    expirable: BTreeSet<(OffsetDateTime, FailureId)>,
    last_id: FailureId,
}

/// `None` for a row that must not expire.
fn get_expiry_key(row: &Failure) -> Option<(OffsetDateTime, FailureId)> {
    row.resolved_at.filter(|_| row.due_at.is_none()).map(|resolved_at| (resolved_at, row.id))
}

impl Rows {
    fn insert(&mut self, row: Failure) {
        self.by_subscriber.entry(row.subscriber.clone()).or_default().insert(&row);
        self.by_event_id.insert((row.entry.event.event_id(), row.id));
        self.expirable.extend(get_expiry_key(&row));
        self.by_id.insert(row.id, Box::new(row));
    }

    fn remove(&mut self, id: FailureId) -> Option<Box<Failure>> {
        let row = self.by_id.remove(&id)?;
        self.by_subscriber.get_mut(&row.subscriber)?.remove(&row);
        self.by_event_id.remove(&(row.entry.event.event_id(), id));
        if let Some(key) = get_expiry_key(&row) {
            self.expirable.remove(&key);
        }
        Some(row)
    }

    fn find_id(&self, subscriber: &SubscriberId, outbox_id: OutboxId) -> Option<FailureId> {
        self.by_subscriber.get(subscriber)?.by_outbox_id.get(&outbox_id).copied()
    }

    fn create(&mut self, subscriber: &SubscriberId, entry: &Entry, status: &DeliveryStatus) -> FailureId {
        self.last_id += 1;
        self.insert(Failure::new(self.last_id, subscriber.clone(), entry.clone(), status.clone()));
        self.last_id
    }

    fn replace_status(&mut self, id: FailureId, status: &DeliveryStatus) {
        if let Some(row) = self.remove(id) {
            self.insert(Failure::new(id, row.subscriber, row.entry, status.clone()));
        }
    }

    pub(super) fn write(&mut self, subscriber: &SubscriberId, write: &DeliveryWrite) {
        match (self.find_id(subscriber, write.get_outbox_id()), write) {
            (Some(id), DeliveryWrite::Upsert(_, status) | DeliveryWrite::Update(_, status)) => {
                self.replace_status(id, status);
            }
            (Some(id), DeliveryWrite::Delete(_)) => drop(self.remove(id)),
            (None, DeliveryWrite::Upsert(entry, status)) => _ = self.create(subscriber, entry, status),
            (None, DeliveryWrite::Update(..) | DeliveryWrite::Delete(_)) => {}
        }
    }

    /// The id of the written row; `None` if the condition fails.
    pub(super) fn write_if(&mut self, write: &ConditionalWrite) -> Option<FailureId> {
        match write {
            ConditionalWrite::Insert { subscriber, entry, status } => {
                self.find_id(subscriber, entry.id).is_none().then(|| self.create(subscriber, entry, status))
            }
            ConditionalWrite::Update { expected, status } => {
                let row = self.by_id.get(&expected.id)?;
                let is_unchanged = row.state == expected.status.state
                    && row.attempts == expected.status.attempts
                    && row.replays == expected.status.replays
                    && row.queue_slot == expected.status.queue_slot;
                if !is_unchanged {
                    return None;
                }
                self.replace_status(expected.id, status);
                Some(expected.id)
            }
        }
    }

    /// The rows of every subscriber for the entry `outbox_id`.
    pub(super) fn find_ids(&self, outbox_id: OutboxId) -> Vec<FailureId> {
        self.by_subscriber.values().filter_map(|index| index.by_outbox_id.get(&outbox_id)).copied().collect()
    }

    pub(super) fn delete_delayed(&mut self, outbox_id: OutboxId) {
        for id in self.find_ids(outbox_id) {
            if self.by_id[&id].state == FailureState::Delayed {
                self.remove(id);
            }
        }
    }

    pub(super) fn erase_entry(&mut self, outbox_id: OutboxId) {
        for id in self.find_ids(outbox_id) {
            if let Some(row) = self.by_id.get_mut(&id) {
                (row.entry.event, row.error) = (Tombstone::Erased.apply_to(&row.entry.event), None);
            }
        }
    }

    pub(super) fn delete_where(&mut self, subscriber: &SubscriberId, predicate: impl Fn(&Failure) -> bool) {
        let Some(index) = self.by_subscriber.get(subscriber) else { return };
        let ids: Vec<_> = index.by_outbox_id.values().copied().filter(|id| predicate(&self.by_id[id])).collect();
        for id in ids {
            self.remove(id);
        }
    }

    pub(super) fn delete_expired(&mut self, age: Duration, limit: usize, now: OffsetDateTime) -> usize {
        let expired = self.expirable.iter().take(limit).take_while(|(resolved_at, _)| now - *resolved_at >= age);
        let ids: Vec<_> = expired.map(|&(_, id)| id).collect();
        for &id in &ids {
            self.remove(id);
        }
        ids.len()
    }
}
