use super::clock::get_elapsed;
use sendoff_core::{TrailCount, TrailRecord};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};
use time::OffsetDateTime;
use uuid::Uuid;

/// The trail's records, oldest first.
#[derive(Default)]
pub(super) struct Trail {
    records: VecDeque<TrailRecord>,
    expired_count: usize,
    /// Records are numbered from the first one ever stored.
    by_event_id: BTreeSet<(Uuid, usize)>,
}

impl Trail {
    pub(super) fn append(&mut self, records: &[TrailRecord], at: OffsetDateTime) {
        for record in records {
            self.by_event_id.insert((record.event_id, self.expired_count + self.records.len()));
            self.records.push_back(TrailRecord { at, ..record.clone() });
        }
    }

    pub(super) fn list_records(&self, event_id: Uuid, limit: usize) -> Vec<TrailRecord> {
        let numbers = self.by_event_id.range((event_id, 0)..=(event_id, usize::MAX));
        numbers.take(limit).map(|(_, number)| self.records[number - self.expired_count].clone()).collect()
    }

    pub(super) fn clear_errors(&mut self, event_id: Uuid) {
        for (_, number) in self.by_event_id.range((event_id, 0)..=(event_id, usize::MAX)) {
            self.records[number - self.expired_count].error = None;
        }
    }

    pub(super) fn count_records(&self, window: Duration, limit: usize, now: OffsetDateTime) -> Vec<TrailCount> {
        let mut counts = BTreeMap::new();
        for record in self.records.iter().rev().take(limit).take_while(|record| get_elapsed(record.at, now) < window) {
            let TrailRecord { subscriber, route, outcome, duration_micros, .. } = record;
            let count = counts.entry((subscriber, route, outcome)).or_insert_with(|| TrailCount {
                subscriber: subscriber.clone(),
                route: route.clone(),
                outcome: outcome.clone(),
                count: 0,
                total_micros: 0,
                max_micros: 0,
            });
            count.count += 1;
            count.total_micros = count.total_micros.saturating_add(*duration_micros);
            count.max_micros = count.max_micros.max(*duration_micros);
        }
        counts.into_values().collect()
    }

    pub(super) fn delete_expired(&mut self, age: Duration, limit: usize, now: OffsetDateTime) -> usize {
        let expired_count_before = self.expired_count;
        while self.expired_count - expired_count_before < limit
            && let Some(record) = self.records.pop_front_if(|record| get_elapsed(record.at, now) >= age)
        {
            self.by_event_id.remove(&(record.event_id, self.expired_count));
            self.expired_count += 1;
        }
        self.expired_count - expired_count_before
    }
}
