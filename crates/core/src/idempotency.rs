//! Publishing an event once for its [idempotency key](Envelope::idempotency_key).

use crate::{Envelope, Lookup, OutboxId, Store, StoreError, Transaction, TransactionKind};
use uuid::Uuid;

/// The result of staging one event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StagedEvent {
    /// It has this id in the outbox.
    Stored(OutboxId),
    /// It was not stored, because the event with this id has its idempotency key.
    Duplicate(Uuid),
}

impl StagedEvent {
    /// `None` for a duplicate.
    pub fn get_outbox_id(self) -> Option<OutboxId> {
        match self {
            Self::Stored(id) => Some(id),
            Self::Duplicate(_) => None,
        }
    }

    /// The id of the earlier event, for a duplicate.
    pub fn get_first_event_id(self) -> Option<Uuid> {
        match self {
            Self::Stored(_) => None,
            Self::Duplicate(event_id) => Some(event_id),
        }
    }

    /// Takes the next of `outbox_ids` for each `None` in `first_event_ids`, which has an item for each event.
    pub fn merge_ids(
        first_event_ids: impl IntoIterator<Item = Option<Uuid>>,
        outbox_ids: impl IntoIterator<Item = OutboxId>,
    ) -> Vec<Self> {
        let mut stored = outbox_ids.into_iter().map(Self::Stored);
        first_event_ids.into_iter().filter_map(|first| first.map(Self::Duplicate).or_else(|| stored.next())).collect()
    }
}

/// Whether any of `events` has an idempotency key.
pub fn has_idempotency_key(events: &[Envelope]) -> bool {
    events.iter().any(|event| event.idempotency_key().is_some())
}

/// Stages those of `events` that are no duplicates.
pub async fn stage_events(
    transaction: &mut dyn Transaction,
    events: &[Envelope],
) -> Result<Vec<StagedEvent>, StoreError> {
    if has_idempotency_key(events) {
        return transaction.stage_idempotent(events).await;
    }
    Ok(transaction.stage(events).await?.into_iter().map(StagedEvent::Stored).collect())
}

/// [`stage_events`] in a transaction of their own.
pub async fn append_events(store: &dyn Store, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
    if !has_idempotency_key(events) {
        return Ok(store.append_events(events).await?.into_iter().map(StagedEvent::Stored).collect());
    }
    let mut transaction = store.begin(TransactionKind::Application).await?;
    let staged = transaction.stage_idempotent(events).await?;
    transaction.commit().await?;
    Ok(staged)
}

/// For a duplicate, it gives the outbox id of the first event; 0 if that is pruned or not committed.
pub async fn find_outbox_ids(store: &dyn Store, staged: Vec<StagedEvent>) -> Result<Vec<OutboxId>, StoreError> {
    let mut ids = Vec::with_capacity(staged.len());
    for event in staged {
        ids.push(match event {
            StagedEvent::Stored(id) => id,
            StagedEvent::Duplicate(event_id) => {
                store.find_entries(Lookup::Event(event_id)).await?.first().map_or(0, |entry| entry.id)
            }
        });
    }
    Ok(ids)
}
