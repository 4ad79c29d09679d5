//! Finds or creates the one row of an event that a caller reports as failed.
//!
//! A row is keyed by subscriber and outbox id, but a caller can put any id in an [`Entry`]. An id is therefore used only
//! if the log or an existing row has that event under it. Any other event gets a negative id, derived from its content.

use super::outbox::Drain;
use crate::{
    ConditionalWrite, Consumer, ConsumerKind, DeliveryStatus, Entry, Envelope, Error, Failure, FailureFilter,
    FailureId, FailureState, Limit, Lookup, OutboxId, Store, SubscriberId, Transition, consumers::find_consumer,
    hash_key, select_lane,
};
use twox_hash::XxHash3_64;

/// The row that an event has, or the entry with which to create it.
enum RowLookup {
    Existing(Box<Failure>),
    Vacant(Entry),
}

pub(super) async fn record_failure(
    store: &dyn Store,
    subscriber: &SubscriberId,
    entry: &Entry,
    error: &str,
) -> Result<FailureId, Error> {
    store.get_loop_state().histories.require_current_id(store, subscriber, entry.id).await?;
    let consumer = find_consumer(store, subscriber).await?;
    let transition = Transition::DeadLetter { error, spends_attempt: true, releases_key: false };
    loop {
        let lookup = find_row(store, subscriber, entry).await?;
        let now = store.get_time().await?;
        let (outbox_id, write) = match lookup {
            RowLookup::Existing(row) => {
                require_no_owner(consumer.as_ref(), &row)?;
                let (expected, _) = row.into_parts();
                let status = expected.status.clone().apply(transition, now);
                (expected.outbox_id, ConditionalWrite::Update { expected, status })
            }
            RowLookup::Vacant(entry) => {
                let lane_count = consumer.as_ref().map_or(1, |consumer| consumer.lanes.len());
                let lane = select_lane(hash_key(entry.event.key(), entry.event.event_id()), lane_count);
                let status = DeliveryStatus::new(lane).apply(transition, now);
                (entry.id, ConditionalWrite::Insert { subscriber: subscriber.clone(), entry, status })
            }
        };
        let Some(id) = store.write_deliveries_if(&[write]).await?.pop() else { continue };
        // Until its checkpoint covers the entry, a drain finds it in the log as pending.
        if consumer.is_some_and(|consumer| consumer.kind == ConsumerKind::Drain) {
            let _ = Drain::new(store, subscriber.clone()).mark_failed(outbox_id, error).await?;
        }
        return Ok(id);
    }
}

async fn find_row(store: &dyn Store, subscriber: &SubscriberId, entry: &Entry) -> Result<RowLookup, Error> {
    let read_row = async |outbox_id| {
        let (subscriber, outbox_ids) = (Some(subscriber.clone()), Some(vec![outbox_id]));
        let filter = FailureFilter { subscriber, outbox_ids, ..FailureFilter::any_state() };
        store.list_deliveries(&filter, Limit { count: 1, bytes: 1 }).await.map(|mut rows| rows.pop())
    };
    let has_same_event = |other: &Entry| get_identity(&other.event) == get_identity(&entry.event);

    match read_row(entry.id).await? {
        Some(row) if has_same_event(&row.entry) => return Ok(RowLookup::Existing(row.into())),
        None if entry.id > 0 => {
            if let Some(logged) = store.find_entries(Lookup::Ids(&[entry.id])).await?.pop().filter(has_same_event) {
                return Ok(RowLookup::Vacant(logged));
            }
        }
        _ => {}
    }
    let mut id = derive_outbox_id(&entry.event);
    while let Some(row) = read_row(id).await? {
        if has_same_event(&row.entry) {
            return Ok(RowLookup::Existing(row.into()));
        }
        // A hash collision.
        id -= 1;
    }
    Ok(RowLookup::Vacant(Entry { id, position: 0, stored_at: store.get_time().await?, event: entry.event.clone() }))
}

/// Leaves out the timestamp and the metadata, which can differ each time that a loop builds the envelope.
fn get_identity(event: &Envelope) -> (crate::Uuid, &str, &str) {
    (event.event_id(), event.event_type(), event.payload())
}

/// Stored rows depend on this function. The result has 52 bits, so that JSON readers keep it exact.
fn derive_outbox_id(event: &Envelope) -> OutboxId {
    let (event_id, event_type, payload) = get_identity(event);
    let hash = XxHash3_64::oneshot(format!("{event_id} {event_type} {payload}").as_bytes());
    -1 - (hash >> 12).cast_signed()
}

/// A worker would overwrite a change to a row that it has yet to process.
fn require_no_owner(consumer: Option<&Consumer>, row: &Failure) -> Result<(), Error> {
    let is_final = row.state == FailureState::Dead || (row.state == FailureState::Resolved && row.due_at.is_none());
    if is_final || consumer.is_none_or(|consumer| consumer.kind.is_hand_written()) {
        return Ok(());
    }
    let (subscriber, id, state) = (&row.subscriber, row.id, row.state.as_str());
    Err(Error::Misconfigured(format!(
        "delivery {id} of {subscriber:?} is {state}, and only its worker may change it; return \
         `HandlerError::permanent` from the handler instead"
    )))
}
