use crate::{
    Result,
    store::{PlainStore, Tables, apply_limit, get_age, read_clock},
};
use sendoff_core::*;
use std::collections::BTreeMap;

fn replace_status(row: &mut Failure, status: &DeliveryStatus) -> FailureId {
    *row = Failure::new(row.id, row.subscriber.clone(), row.entry.clone(), status.clone());
    row.id
}

fn matches_filter(row: &Failure, filter: &FailureFilter) -> bool {
    filter.states.contains(&row.state)
        && filter.ids.as_ref().is_none_or(|ids| ids.contains(&row.id))
        && filter.after < Some(row.id)
        && filter.through.is_none_or(|through| row.entry.position <= through)
        && filter.subscriber.as_ref().is_none_or(|id| *id == row.subscriber)
        && filter.outbox_ids.as_ref().is_none_or(|ids| ids.contains(&row.entry.id))
        && filter.matches_event(&row.entry.event)
        && filter.matches_resolver(row.resolved_by.as_deref())
        && filter.matches_failure(row.error.as_deref(), row.last_failed_at.map(get_age))
}

impl Tables {
    pub fn iter_rows(&self, subscriber: &SubscriberId) -> impl Iterator<Item = &Failure> {
        self.rows.values().filter(move |row| row.subscriber == *subscriber)
    }

    /// The subscriber's queued rows, by key and by sequence number.
    fn group_by_slot(&self, subscriber: &SubscriberId) -> BTreeMap<OrderingKey, BTreeMap<i64, &Failure>> {
        let mut queues = BTreeMap::<_, BTreeMap<_, _>>::new();
        for row in self.iter_rows(subscriber) {
            if let Some(slot) = row.queue_slot {
                queues.entry(slot.key).or_default().insert(slot.sequence_number, row);
            }
        }
        queues
    }

    /// `None` if the row exists.
    fn insert_row(&mut self, subscriber: &SubscriberId, entry: &Entry, status: &DeliveryStatus) -> Option<FailureId> {
        let key = (subscriber.clone(), entry.id);
        if self.rows.contains_key(&key) {
            return None;
        }
        let id = self.next_serial();
        self.rows.insert(key, Failure::new(id, subscriber.clone(), entry.clone(), status.clone()));
        Some(id)
    }

    pub fn write_row(&mut self, subscriber: &SubscriberId, write: &DeliveryWrite) {
        let key = (subscriber.clone(), write.get_outbox_id());
        match (write, self.rows.get_mut(&key)) {
            (DeliveryWrite::Upsert(entry, status), None) => _ = self.insert_row(subscriber, entry, status),
            (DeliveryWrite::Upsert(_, status) | DeliveryWrite::Update(_, status), Some(row)) => {
                replace_status(row, status);
            }
            (DeliveryWrite::Update(..), None) => {}
            (DeliveryWrite::Delete(_), _) => _ = self.rows.remove(&key),
        }
    }

    fn write_row_if(&mut self, write: &ConditionalWrite) -> Option<FailureId> {
        match write {
            ConditionalWrite::Insert { subscriber, entry, status } => self.insert_row(subscriber, entry, status),
            ConditionalWrite::Update { expected: DeliveryRecord { id, status: expected, .. }, status } => {
                let row = self.rows.values_mut().find(|row| row.id == *id)?;
                let is_unchanged = (row.state, row.attempts, row.replays, row.queue_slot)
                    == (expected.state, expected.attempts, expected.replays, expected.queue_slot);
                is_unchanged.then(|| replace_status(row, status))
            }
        }
    }
}

#[async_trait]
impl DeliveryStore for PlainStore {
    async fn list_due(&self, query: &DueQuery<'_>) -> Result<DueRows> {
        let (tables, now) = (self.get_snapshot(), read_clock());
        let is_selected = |row: &&Failure| {
            row.due_at.is_some()
                && query.lanes.contains(&row.lane)
                && (row.state == FailureState::Delayed) == query.is_delayed
                && !query.excluded.contains(&row.entry.id)
        };
        let mut selected: Vec<_> = tables.iter_rows(query.subscriber).filter(is_selected).collect();
        selected.sort_by_key(|row| (row.due_at, row.entry.position));

        let due_by = query.due_by.unwrap_or(now).min(now);
        let due = selected.iter().copied().take_while(|row| row.due_at <= Some(due_by));
        let rows = apply_limit(query.limit, due, |row| &row.entry);
        let next_due_at = selected.get(rows.len()).and_then(|row| row.due_at);
        Ok(DueRows { rows, next_due_at, now })
    }

    async fn list_key_queues(&self, subscriber: &SubscriberId, lanes: &[Lane]) -> Result<Vec<KeyQueue>> {
        let mut summaries = Vec::new();
        for (key, queue) in self.get_snapshot().group_by_slot(subscriber) {
            if let Some((&first_sequence_number, &&Failure { lane, state, .. })) = queue.first_key_value()
                && let Some((&last_sequence_number, _)) = queue.last_key_value()
                && lanes.contains(&lane)
            {
                summaries.push(KeyQueue { lane, key, head_state: state, first_sequence_number, last_sequence_number });
            }
        }
        Ok(summaries)
    }

    async fn list_queued(
        &self,
        subscriber: &SubscriberId,
        cursors: &[QueueSlot],
        rows_per_queue: usize,
        limit: Limit,
    ) -> Result<Vec<Failure>> {
        let tables = self.get_snapshot();
        let queues = tables.group_by_slot(subscriber);
        let mut rows = Vec::new();
        for cursor in cursors {
            let queue = queues.get(&cursor.key).into_iter().flatten();
            let following = queue.filter(|(sequence_number, _)| **sequence_number > cursor.sequence_number);
            rows.extend(following.map(|(_, row)| *row).take(rows_per_queue));
        }
        Ok(apply_limit(limit, rows, |row| &row.entry))
    }

    async fn list_deliveries(&self, filter: &FailureFilter, limit: Limit) -> Result<Vec<Failure>> {
        let tables = self.get_snapshot();
        let mut rows: Vec<_> = tables.rows.values().filter(|row| matches_filter(row, filter)).collect();
        rows.sort_by_key(|row| row.id);
        Ok(apply_limit(limit, rows, |row| &row.entry))
    }

    async fn count_deliveries(&self, filter: &FailureFilter) -> Result<Vec<FailureCount>> {
        let tables = self.get_snapshot();
        let mut rows: Vec<_> = tables.rows.values().filter(|row| matches_filter(row, filter)).collect();
        rows.sort_by_key(|row| (&row.subscriber, row.state, row.entry.stored_at));
        let groups = rows.chunk_by(|a, b| (&a.subscriber, a.state) == (&b.subscriber, b.state));
        let counts = groups.map(|group| FailureCount {
            subscriber: group[0].subscriber.clone(),
            state: group[0].state,
            rows: group.len() as u64,
            queued_count: group.iter().filter(|row| row.queue_slot.is_some()).count() as u64,
            attempts: group.iter().map(|row| u64::from(row.attempts)).sum(),
            oldest: group[0].entry.stored_at,
        });
        Ok(counts.collect())
    }

    async fn write_deliveries_if(&self, writes: &[ConditionalWrite]) -> Result<Vec<FailureId>> {
        self.write_tables(|tables| writes.iter().filter_map(|write| tables.write_row_if(write)).collect()).await
    }
}
