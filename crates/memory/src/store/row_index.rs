//! The indexes over one subscriber's rows, so that no frequent call walks rows that it does not return.

use sendoff_core::{
    Failure, FailureCount, FailureId, FailureState, Lane, OrderingKey, OutboxId, Position, SubscriberId,
};
use std::collections::{BTreeMap, BTreeSet, HashMap, btree_map::Entry};
use time::OffsetDateTime;

/// Sorts rows in the order of [`list_due`](sendoff_core::DeliveryStore::list_due).
pub(super) type DueKey = (OffsetDateTime, Position, FailureId);

#[derive(Default)]
pub(super) struct RowIndex {
    pub(super) by_outbox_id: HashMap<OutboxId, FailureId>,
    /// The key, sequence number and id of each row that has a queue slot.
    by_queue_slot: BTreeSet<(OrderingKey, i64, FailureId)>,
    queue_lengths: BTreeMap<(Lane, OrderingKey), usize>,
    /// The rows that have a due time, by whether they are `Delayed` and by lane.
    by_due_time: BTreeMap<(bool, Lane), BTreeSet<DueKey>>,
    pub(super) by_state: BTreeMap<FailureState, (BTreeSet<FailureId>, RowTotals)>,
}

impl RowIndex {
    pub(super) fn insert(&mut self, row: &Failure) {
        self.by_outbox_id.insert(row.entry.id, row.id);
        if let Some(slot) = row.queue_slot {
            self.by_queue_slot.insert((slot.key, slot.sequence_number, row.id));
            *self.queue_lengths.entry((row.lane, slot.key)).or_default() += 1;
        }
        if let Some(due_at) = row.due_at {
            self.get_due_keys_mut(row).insert((due_at, row.entry.position, row.id));
        }
        let (ids, totals) = self.by_state.entry(row.state).or_default();
        ids.insert(row.id);
        totals.add(row);
    }

    pub(super) fn remove(&mut self, row: &Failure) {
        self.by_outbox_id.remove(&row.entry.id);
        if let Some(slot) = row.queue_slot
            && let Entry::Occupied(mut length) = self.queue_lengths.entry((row.lane, slot.key))
        {
            self.by_queue_slot.remove(&(slot.key, slot.sequence_number, row.id));
            *length.get_mut() -= 1;
            if *length.get() == 0 {
                length.remove();
            }
        }
        if let Some(due_at) = row.due_at {
            self.get_due_keys_mut(row).remove(&(due_at, row.entry.position, row.id));
        }
        let (ids, totals) = self.by_state.entry(row.state).or_default();
        ids.remove(&row.id);
        totals.subtract(row);
    }

    fn get_due_keys_mut(&mut self, row: &Failure) -> &mut BTreeSet<DueKey> {
        self.by_due_time.entry((row.state == FailureState::Delayed, row.lane)).or_default()
    }

    /// For each lane, the due times of its `Delayed` rows or of its other rows.
    pub(super) fn iter_due_keys(&self, is_delayed: bool) -> impl Iterator<Item = (Lane, &BTreeSet<DueKey>)> {
        self.by_due_time.range((is_delayed, 0)..=(is_delayed, Lane::MAX)).map(|(&(_, lane), keys)| (lane, keys))
    }

    pub(super) fn iter_queue_keys(&self, lane: Lane) -> impl Iterator<Item = OrderingKey> {
        self.queue_lengths.range((lane, OrderingKey::MIN)..=(lane, OrderingKey::MAX)).map(|(&(_, key), _)| key)
    }

    /// The sequence number and id of each row of `key`, from `first_sequence_number` on.
    pub(super) fn iter_queue(
        &self,
        key: OrderingKey,
        first_sequence_number: i64,
    ) -> impl DoubleEndedIterator<Item = (i64, FailureId)> {
        let slots = (key, first_sequence_number, FailureId::MIN)..=(key, i64::MAX, FailureId::MAX);
        self.by_queue_slot.range(slots).map(|&(_, sequence_number, id)| (sequence_number, id))
    }
}

/// A running [`FailureCount`].
#[derive(Default)]
pub(super) struct RowTotals {
    queued_count: u64,
    attempts: u64,
    by_stored_at: BTreeSet<(OffsetDateTime, FailureId)>,
}

impl RowTotals {
    pub(super) fn add(&mut self, row: &Failure) {
        self.queued_count += u64::from(row.queue_slot.is_some());
        self.attempts += u64::from(row.attempts);
        self.by_stored_at.insert((row.entry.stored_at, row.id));
    }

    fn subtract(&mut self, row: &Failure) {
        self.queued_count -= u64::from(row.queue_slot.is_some());
        self.attempts -= u64::from(row.attempts);
        self.by_stored_at.remove(&(row.entry.stored_at, row.id));
    }

    /// `None` if there are no rows.
    pub(super) fn to_count(&self, subscriber: &SubscriberId, state: FailureState) -> Option<FailureCount> {
        Some(FailureCount {
            subscriber: subscriber.clone(),
            state,
            rows: self.by_stored_at.len() as u64,
            queued_count: self.queued_count,
            attempts: self.attempts,
            oldest: self.by_stored_at.first()?.0,
        })
    }
}
