//! A drain is a consumer with one lane. An entry that its checkpoint does not cover is pending. One that it covers is
//! published, unless a delivery row says otherwise: an entry gets one when it is claimed, delayed, retried or failed.

mod cleanup;
mod entry_state;
mod marking;
mod pending;
mod publication_times;
mod stats;

use super::{histories::LoopHistories, lane_update::LaneUpdate};
use crate::{
    ConsumerKind, Entry, Envelope, Error, FailureFilter, FailureState, LaneState, Limit, Lookup, MAX_DELAY, OutboxId,
    Position, Progress, Store, SubscriberId,
    consumers::{find_consumer, require_kind},
    repositories::{
        DLQRepository, EntryStatus, Marked, OutboxEntry, OutboxRepository, OutboxStats, provider::OutboxProvider,
    },
};
use async_trait::async_trait;
use entry_state::EntryState;
use publication_times::PublicationTimes;
use std::{collections::HashMap, time::Duration};

const PAGE_LIMIT: Limit = Limit { count: 4096, bytes: 16 << 20 };
const NO_LIMIT: Limit = Limit { count: i32::MAX as usize, bytes: i32::MAX as usize };

#[async_trait]
#[diagnostic::do_not_recommend]
impl<P: OutboxProvider + ?Sized> OutboxRepository for P {
    async fn add_events(&self, events: Vec<Envelope>) -> Result<Vec<OutboxId>, Error> {
        if events.is_empty() { Ok(Vec::new()) } else { self.store_events(events).await }
    }

    async fn claim_pending_events(&self, limit: usize, hold: Duration) -> Result<Vec<OutboxEntry>, Error> {
        Drain::open(self)?.fetch_pending(limit.min(NO_LIMIT.count), hold.min(MAX_DELAY)).await
    }

    async fn mark_many_published(&self, ids: &[OutboxId]) -> Result<Vec<Marked<EntryStatus>>, Error> {
        Drain::open(self)?.mark_published(ids).await
    }

    async fn increment_retry(&self, id: OutboxId, error: &str) -> Result<Marked<EntryStatus>, Error> {
        Drain::open(self)?.increment_retry(id, error).await
    }

    async fn mark_failed(&self, id: OutboxId, error: &str) -> Result<Marked<EntryStatus>, Error> {
        Drain::open(self)?.mark_failed(id, error).await
    }

    async fn requeue(&self, id: OutboxId) -> Result<Marked<EntryStatus>, Error> {
        let drain = Drain::open(self)?;
        if drain.replay_failed(Some(vec![id])).await? > 0 {
            return Ok(Marked::Done);
        }
        Ok(drain.get_entry(id).await?.map_or(Marked::Unknown, |entry| Marked::Forbidden(entry.status)))
    }

    async fn requeue_failed(&self) -> Result<u64, Error> {
        Drain::open(self)?.replay_failed(None).await
    }

    async fn get_entry(&self, id: OutboxId) -> Result<Option<OutboxEntry>, Error> {
        Drain::open(self)?.get_entry(id).await
    }

    async fn get_stats(&self) -> Result<OutboxStats, Error> {
        Drain::open(self)?.get_stats().await
    }

    async fn cleanup_published(&self, age: Duration) -> Result<u64, Error> {
        Drain::open(self)?.delete_published(age.min(MAX_DELAY)).await
    }

    async fn read(&self, mut after: Position, limit: usize) -> Result<Vec<Entry>, Error> {
        let store = self.get_store()?;
        if limit == 0 {
            return Ok(Vec::new());
        }
        // On PostgreSQL this assigns positions to the latest commits.
        store.get_bounds().await?;
        let limit = Limit { count: limit.min(NO_LIMIT.count), ..PAGE_LIMIT };
        let history = store.get_loop_state().histories.get_log_history();
        loop {
            let mut entries = history.read_page(store, after, limit).await?.entries;
            let Some(last) = entries.last() else { return Ok(entries) };
            after = last.position;
            entries.retain(|entry| entry.event.get_tombstone().is_none());
            if !entries.is_empty() {
                return Ok(entries);
            }
        }
    }
}

/// For the drain `name` after a reset: stores that the entries whose rows it kept are not pending in the log.
pub(crate) async fn skip_entries_with_rows(store: &dyn Store, name: &SubscriberId) -> Result<(), Error> {
    let drain = Drain::new(store, name.clone());
    while !drain.begin_update().await?.commit().await? {}
    Ok(())
}

pub(super) struct Drain<'a> {
    store: &'a dyn Store,
    name: SubscriberId,
}

impl<'a> Drain<'a> {
    pub fn new(store: &'a dyn Store, name: SubscriberId) -> Self {
        Self { store, name }
    }

    fn open(provider: &'a (impl OutboxProvider + ?Sized)) -> Result<Self, Error> {
        Ok(Self::new(provider.get_store()?, provider.get_drain_name().parse()?))
    }

    fn get_histories(&self) -> &LoopHistories {
        &self.store.get_loop_state().histories
    }

    fn select_rows(&self, states: &[FailureState]) -> FailureFilter {
        FailureFilter { subscriber: Some(self.name.clone()), states: states.to_vec(), ..FailureFilter::default() }
    }

    /// The drain's stored lane, without taking its lease; `None` if the drain is not registered.
    async fn find_lane(&self) -> Result<Option<LaneState>, Error> {
        let Some(mut consumer) = find_consumer(self.store, &self.name).await? else { return Ok(None) };
        require_kind(&consumer, ConsumerKind::Drain)?;
        Ok(consumer.lanes.pop())
    }

    async fn begin_update(&self) -> Result<LaneUpdate<'_>, Error> {
        let mut update = LaneUpdate::begin(self.store, &self.name, ConsumerKind::Drain).await?;
        // A new or reset lane has no state, and can have dead letters that its checkpoint does not cover.
        if update.lane.consumer_state.is_none() {
            update.lane.finished.merge(&self.find_positions_with_rows().await?);
            update.lane.consumer_state = Some(PublicationTimes::default().encode());
        }
        Ok(update)
    }

    async fn find_positions_with_rows(&self) -> Result<Progress, Error> {
        let (mut filter, mut positions) = (self.select_rows(&FailureState::ALL), Progress::default());
        loop {
            let records = self.store.list_delivery_records(&filter, PAGE_LIMIT.count).await?;
            let Some(last) = records.last() else { return Ok(positions) };
            filter.after = Some(last.id);
            let ids: Vec<_> = records.iter().map(|record| record.outbox_id).collect();
            let entries = self.store.find_entries(Lookup::Ids(&ids)).await?;
            positions.merge(&Progress::from_positions(entries.iter().map(|entry| entry.position)));
        }
    }

    async fn replay_failed(&self, outbox_ids: Option<Vec<OutboxId>>) -> Result<u64, Error> {
        // Fails if the name is a worker's subscriber, whose dead letters are not this drain's.
        self.find_lane().await?;
        self.store.replay(&FailureFilter { outbox_ids, ..self.select_rows(&[FailureState::Dead]) }).await
    }

    async fn get_entry(&self, id: OutboxId) -> Result<Option<OutboxEntry>, Error> {
        // The lane before the rows: the other order could show an entry that was claimed in between as published.
        let lane = self.find_lane().await?;
        let finished = lane.as_ref().map_or_default(|lane| lane.finished.clone());
        let Some(state) = self.find_states(&finished, &[id]).await?.remove(&id) else { return Ok(None) };
        let mut entry = OutboxEntry::from(state);
        if let Some(lane) = lane.filter(|_| entry.status == EntryStatus::Published && entry.published_at.is_none()) {
            // An entry that a reset skipped has no recorded time.
            entry.published_at = PublicationTimes::decode(&lane).get_time(entry.position).or(Some(lane.updated_at));
        }
        Ok(Some(entry))
    }

    async fn find_states(&self, finished: &Progress, ids: &[OutboxId]) -> Result<HashMap<OutboxId, EntryState>, Error> {
        let filter = FailureFilter { outbox_ids: Some(ids.to_vec()), ..self.select_rows(&FailureState::ALL) };
        let rows = self.store.list_deliveries(&filter, NO_LIMIT).await?;
        let mut states: HashMap<_, _> = rows.into_iter().map(|row| (row.entry.id, EntryState::from_row(row))).collect();
        let ids_without_row: Vec<_> = ids.iter().copied().filter(|id| !states.contains_key(id)).collect();
        if !ids_without_row.is_empty() {
            let entries = self.store.find_entries(Lookup::Ids(&ids_without_row)).await?;
            states.extend(entries.into_iter().map(|entry| (entry.id, EntryState::from_log(entry, finished))));
        }
        Ok(states)
    }
}
