//! Reading delivery rows.

use super::{
    budget::Budget,
    clock::get_elapsed,
    row_index::{RowIndex, RowTotals},
    rows::Rows,
};
use itertools::Itertools;
use sendoff_core::{
    DueQuery, DueRows, Failure, FailureCount, FailureFilter, FailureId, FailureState, KeyQueue, Lane, QueueSlot,
    RowLag, SubscriberId, TypeFilter,
};
use std::{
    collections::{BTreeMap, HashSet},
    ops::Bound::{Excluded, Unbounded},
};
use time::OffsetDateTime;

impl Rows {
    fn get_row(&self, id: FailureId) -> &Failure {
        &self.by_id[&id]
    }

    pub(super) fn list_due(&self, query: &DueQuery<'_>, now: OffsetDateTime) -> DueRows {
        let mut due = DueRows { rows: Vec::new(), next_due_at: None, now };
        let Some(index) = self.by_subscriber.get(query.subscriber) else { return due };
        let excluded: HashSet<_> = query.excluded.iter().filter_map(|id| index.by_outbox_id.get(id)).collect();
        let due_by = query.due_by.map_or(now, |due_by| due_by.min(now));
        let mut budget = Budget::new(query.limit);

        let lanes = index.iter_due_keys(query.is_delayed).filter(|(lane, _)| query.lanes.contains(lane));
        for &(due_at, _, id) in lanes.map(|(_, keys)| keys).kmerge().filter(|(_, _, id)| !excluded.contains(id)) {
            let row = self.get_row(id);
            if due_at > due_by || !budget.try_admit(&row.entry) {
                due.next_due_at = Some(due_at);
                break;
            }
            due.rows.push(row.clone());
        }
        due
    }

    /// The earliest due time among the subscriber's `Delayed` rows, or among its other rows.
    pub(super) fn find_first_due_at(&self, subscriber: &SubscriberId, is_delayed: bool) -> Option<OffsetDateTime> {
        let lanes = self.by_subscriber.get(subscriber)?.iter_due_keys(is_delayed);
        lanes.filter_map(|(_, keys)| keys.first()).map(|&(due_at, ..)| due_at).min()
    }

    pub(super) fn list_key_queues(&self, subscriber: &SubscriberId, lanes: &[Lane]) -> Vec<KeyQueue> {
        let Some(index) = self.by_subscriber.get(subscriber) else { return Vec::new() };
        let summarize_queue = |lane, key| {
            let (first_sequence_number, head_id) = index.iter_queue(key, i64::MIN).next()?;
            let (last_sequence_number, _) = index.iter_queue(key, i64::MIN).next_back()?;
            let head_state = self.get_row(head_id).state;
            Some(KeyQueue { lane, key, head_state, first_sequence_number, last_sequence_number })
        };
        let keys = lanes.iter().flat_map(|&lane| index.iter_queue_keys(lane).map(move |key| (lane, key)));
        keys.filter_map(|(lane, key)| summarize_queue(lane, key)).collect()
    }

    /// The rows of the key of `cursor` that have a higher sequence number, in order.
    pub(super) fn iter_queued(&self, subscriber: &SubscriberId, cursor: QueueSlot) -> impl Iterator<Item = &Failure> {
        let start = self.by_subscriber.get(subscriber).zip(cursor.sequence_number.checked_add(1));
        let slots = start.into_iter().flat_map(move |(index, first)| index.iter_queue(cursor.key, first));
        slots.map(|(_, id)| self.get_row(id))
    }

    fn iter_indexes<'a>(&'a self, filter: &'a FailureFilter) -> impl Iterator<Item = (&'a SubscriberId, &'a RowIndex)> {
        self.by_subscriber.iter().filter(|(id, _)| filter.subscriber.as_ref().is_none_or(|selected| selected == *id))
    }

    /// Ascending ids from the most selective index that `filter` allows. They already match `ids` and `outbox_ids`.
    fn iter_candidates<'a>(&'a self, filter: &'a FailureFilter) -> Box<dyn Iterator<Item = FailureId> + 'a> {
        if let Some(outbox_ids) = &filter.outbox_ids {
            let ids: Option<HashSet<_>> = filter.ids.as_ref().map(|ids| ids.iter().collect());
            let found = (self.iter_indexes(filter))
                .flat_map(|(_, index)| outbox_ids.iter().filter_map(|id| index.by_outbox_id.get(id)))
                .filter(|id| ids.as_ref().is_none_or(|ids| ids.contains(id)));
            Box::new(found.copied().sorted().dedup())
        } else if let Some(ids) = &filter.ids {
            Box::new(ids.iter().copied().filter(|id| self.by_id.contains_key(id)).sorted().dedup())
        } else if let Some(event_id) = filter.event_id {
            Box::new(self.by_event_id.range((event_id, 0)..=(event_id, FailureId::MAX)).map(|&(_, id)| id))
        } else {
            let groups = self.iter_indexes(filter).flat_map(|(_, index)| &index.by_state);
            let groups = groups.filter(|(state, _)| filter.states.contains(state));
            let id_range = (filter.after.map_or(Unbounded, Excluded), Unbounded);
            Box::new(groups.map(|(_, (ids, _))| ids.range(id_range).copied()).kmerge())
        }
    }

    /// The rows that match, by id.
    pub(super) fn iter_matching<'a>(
        &'a self,
        filter: &'a FailureFilter,
        now: OffsetDateTime,
    ) -> impl Iterator<Item = &'a Failure> {
        self.iter_candidates(filter).map(|id| self.get_row(id)).filter(move |row| {
            let event = &row.entry.event;
            let age = row.last_failed_at.map(|failed_at| get_elapsed(failed_at, now));
            filter.states.contains(&row.state)
                && filter.after.is_none_or(|after| row.id > after)
                && filter.through.is_none_or(|through| row.entry.position <= through)
                && filter.subscriber.as_ref().is_none_or(|subscriber| *subscriber == row.subscriber)
                && filter.matches_event(event)
                && filter.matches_resolver(row.resolved_by.as_deref())
                && filter.matches_failure(row.error.as_deref(), age)
        })
    }

    pub(super) fn count_matching(&self, filter: &FailureFilter, now: OffsetDateTime) -> Vec<FailureCount> {
        let FailureFilter { states, subscriber, .. } = filter.clone();
        let can_use_running_totals = *filter == FailureFilter { states, subscriber, ..FailureFilter::default() };
        if can_use_running_totals {
            let counts = self.iter_indexes(filter).flat_map(|(id, index)| {
                index.by_state.iter().filter_map(|(&state, (_, totals))| totals.to_count(id, state))
            });
            return counts.filter(|count| filter.states.contains(&count.state)).collect();
        }
        let mut groups = BTreeMap::<_, RowTotals>::new();
        for row in self.iter_matching(filter, now) {
            groups.entry((&row.subscriber, row.state)).or_default().add(row);
        }
        groups.into_iter().filter_map(|((subscriber, state), totals)| totals.to_count(subscriber, state)).collect()
    }

    /// Reads the `Delayed` rows through their due times, and so skips those that are not due.
    pub(super) fn measure_lag(
        &self,
        types: Option<&TypeFilter>,
        now: OffsetDateTime,
    ) -> BTreeMap<SubscriberId, RowLag> {
        let mut lags = BTreeMap::new();
        let mut filter = RowLag::build_filter(types);
        filter.states.retain(|&state| state != FailureState::Delayed);
        RowLag::add_rows(&mut lags, self.iter_matching(&filter, now), now);

        for (_, keys) in self.by_subscriber.values().flat_map(|index| index.iter_due_keys(true)) {
            let overdue = keys.iter().take_while(|(due_at, ..)| *due_at <= now).map(|&(_, _, id)| self.get_row(id));
            let selected = overdue.filter(|row| types.is_none_or(|types| types.matches(row.entry.event.event_type())));
            RowLag::add_rows(&mut lags, selected, now);
        }
        lags
    }
}
