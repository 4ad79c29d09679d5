use super::clock::get_elapsed;
use sendoff_core::SubscriberId;
use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};
use time::OffsetDateTime;
use uuid::Uuid;

/// A consumer and the id of an event that it has processed.
pub(super) type InboxRecord = (SubscriberId, Uuid);

#[derive(Default)]
pub(super) struct Inbox {
    records: HashSet<InboxRecord>,
    by_age: VecDeque<(OffsetDateTime, InboxRecord)>,
}

impl Inbox {
    pub(super) fn contains(&self, record: &InboxRecord) -> bool {
        self.records.contains(record)
    }

    pub(super) fn insert(&mut self, record: InboxRecord, now: OffsetDateTime) {
        self.records.insert(record.clone());
        self.by_age.push_back((now, record));
    }

    pub(super) fn count_records(&self, consumer: &SubscriberId) -> usize {
        self.records.iter().filter(|(owner, _)| owner == consumer).count()
    }

    pub(super) fn clear(&mut self, consumer: &SubscriberId) {
        self.records.retain(|(owner, _)| owner != consumer);
        self.by_age.retain(|(_, (owner, _))| owner != consumer);
    }

    pub(super) fn delete_expired(&mut self, age: Duration, limit: usize, now: OffsetDateTime) -> usize {
        let oldest = self.by_age.iter().take(limit);
        let expired_count = oldest.take_while(|(created_at, _)| get_elapsed(*created_at, now) >= age).count();
        for (_, record) in self.by_age.drain(..expired_count) {
            self.records.remove(&record);
        }
        expired_count
    }
}
