//! The state of one event at every consumer.

use super::{Admin, Blocker, Delivery, DeliveryState};
use crate::Error;
use sendoff_core::{
    Consumer, Entry, Envelope, Failure, FailureFilter, FailureState, Header, Limit, Lookup, OffsetDateTime,
    OrderingKey, OutboxId, Position, QueueSlot, Store, SubscriberId, TrailRecord, Uuid, lag::is_finished,
    skipping::SkipHistory,
};
use serde::Serialize;
use std::collections::{
    HashMap,
    hash_map::Entry::{Occupied, Vacant},
};
use time::serde::rfc3339;

const MAX_RECORDS: usize = 1000;

/// Everything that the store knows of one event.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct EventReport {
    /// The envelope; `None` if only the trail knows the event.
    pub event: Option<Envelope>,
    /// One for each time that it was put in the outbox.
    pub publications: Vec<Publication>,
    /// Its first 1,000 trail records.
    pub trail: Vec<TrailRecord>,
}

/// One entry of the outbox, and its deliveries.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Publication {
    /// The entry's id.
    pub outbox_id: OutboxId,
    /// Its position in the log.
    pub position: Position,
    /// When it was staged.
    #[serde(with = "rfc3339")]
    pub stored_at: OffsetDateTime,
    /// One for each consumer of its type.
    pub deliveries: Vec<Delivery>,
}

impl Admin {
    /// An event and its state at each consumer; `None` if the store knows nothing of it.
    pub async fn event(&self, event_id: Uuid) -> Result<Option<EventReport>, Error> {
        let store = &**self.0.store()?;
        let mut entries = store.find_entries(Lookup::Event(event_id)).await?;
        // A row outlives its entry's pruning.
        let through = if entries.is_empty() { None } else { Some(store.get_bounds().await?.pruned) };
        let filter = FailureFilter { event_id: Some(event_id), through, ..FailureFilter::any_state() };
        entries.extend(self.0.dlq().get_failed_events(&filter, MAX_RECORDS).await?.into_iter().map(|row| row.entry));
        entries.sort_by_key(|entry| (entry.position, entry.id));
        entries.dedup_by_key(|entry| entry.id);
        let trail = store.list_trail(event_id, MAX_RECORDS).await?;
        if entries.is_empty() && trail.is_empty() {
            return Ok(None);
        }
        let event = entries.first().map(|entry| entry.event.clone());
        Ok(Some(EventReport { event, publications: describe_publications(store, &entries).await?, trail }))
    }

    /// The first row of the key queue in which `row` waits; `None` if `row` is that, or is in no queue.
    pub async fn find_blocker(&self, row: &Failure) -> Result<Option<Failure>, Error> {
        let Some(slot) = row.queue_slot else { return Ok(None) };
        Ok(find_queue_head(&**self.0.store()?, &row.subscriber, slot.key).await?.filter(|head| head.id != row.id))
    }

    /// The first `limit` rows that wait behind `row`, in the order in which they will run.
    pub async fn list_waiting(&self, row: &Failure, limit: usize) -> Result<Vec<Failure>, Error> {
        let Some(slot) = row.queue_slot.filter(|_| limit > 0) else { return Ok(Vec::new()) };
        Ok(self
            .0
            .store()?
            .list_queued(&row.subscriber, &[slot], limit, Limit { count: limit, bytes: 16 << 20 })
            .await?)
    }
}

pub(crate) async fn find_queue_head(
    store: &dyn Store,
    subscriber: &SubscriberId,
    key: OrderingKey,
) -> Result<Option<Failure>, Error> {
    let cursor = QueueSlot { key, sequence_number: i64::MIN };
    Ok(store.list_queued(subscriber, &[cursor], 1, Limit { count: 1, bytes: 1 }).await?.pop())
}

/// A publication for each of `entries`, in their order.
pub(super) async fn describe_publications(store: &dyn Store, entries: &[Entry]) -> Result<Vec<Publication>, Error> {
    // Progress before rows: the other order could show an event that became a row in between as done.
    let consumers = store.list_consumers(None).await?;
    let histories = SkipHistory::load_all(store, &consumers).await?;
    let outbox_ids = Some(entries.iter().map(|entry| entry.id).collect());
    let records =
        store.list_delivery_records(&FailureFilter { outbox_ids, ..FailureFilter::any_state() }, usize::MAX).await?;
    let (mut publications, mut queue_heads) = (Vec::new(), HashMap::new());
    for entry in entries {
        let mut deliveries = Vec::new();
        for record in records.iter().filter(|record| record.outbox_id == entry.id) {
            let mut delivery = Delivery::from_record(record, entry.event.get_tombstone());
            if let Some(QueueSlot { key, .. }) =
                record.status.queue_slot.filter(|_| record.status.state == FailureState::Held)
            {
                let head = match queue_heads.entry((&record.subscriber, key)) {
                    Occupied(known) => *known.get(),
                    Vacant(vacant) => *vacant
                        .insert(find_queue_head(store, &record.subscriber, key).await?.as_ref().map(Blocker::from)),
                };
                delivery.blocked_by = head.filter(|head| head.id != record.id);
            }
            deliveries.push(delivery);
        }
        for (consumer, history) in consumers.iter().zip(&histories) {
            // An event from an external source has no position, and no consumer reads it from the log.
            let is_consumed = entry.position > 0 && consumer.types.matches(entry.event.event_type());
            if is_consumed && deliveries.iter().all(|delivery| delivery.subscriber != consumer.id.as_str()) {
                deliveries.push(Delivery::without_row(consumer.id.to_string(), get_state(entry, consumer, history)));
            }
        }
        deliveries.sort_by(|a, b| a.subscriber.cmp(&b.subscriber));
        let &Entry { id: outbox_id, position, stored_at, .. } = entry;
        publications.push(Publication { outbox_id, position, stored_at, deliveries });
    }
    Ok(publications)
}

/// For a consumer that has no row for `entry`.
fn get_state(entry: &Entry, consumer: &Consumer, history: &SkipHistory) -> DeliveryState {
    let header = Header::from(entry);
    match entry.event.get_tombstone() {
        Some(tombstone) => DeliveryState::Removed(tombstone),
        None if is_finished(consumer, &header) => {
            history.find_reason(&header).map_or(DeliveryState::Done, DeliveryState::Skipped)
        }
        None => DeliveryState::Pending,
    }
}
