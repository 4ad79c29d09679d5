use crate::Error;
use sendoff_core::{FailureId, StoreError, Tombstone, Uuid};
use std::time::Duration;

/// Why [`Sendoff::wait_until_handled`](crate::Sendoff::wait_until_handled) did not see the event handled.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum WaitError {
    /// The timeout passed. The event may still be handled.
    #[error(
        "{subscriber:?} has not handled the event {event_id} within {timeout:?}; see `sendoff event show {event_id}`"
    )]
    TimedOut { subscriber: String, event_id: Uuid, timeout: Duration },
    /// The event is a dead letter.
    #[error("the event {event_id} is dead letter {id} of {subscriber:?}: {error}")]
    DeadLetter { subscriber: String, event_id: Uuid, id: FailureId, error: String },
    /// An earlier event of its key is a dead letter.
    #[error("the event {event_id} is held behind dead letter {dead_letter_id} of {subscriber:?}")]
    Held { subscriber: String, event_id: Uuid, dead_letter_id: FailureId },
    /// The event was a dead letter, which an operator resolved.
    #[error("the event {event_id} was a dead letter of {subscriber:?}, and was resolved without being handled")]
    Resolved { subscriber: String, event_id: Uuid },
    /// The event was cancelled or erased.
    #[error("the event {event_id} was {}", tombstone.as_str())]
    Removed { event_id: Uuid, tombstone: Tombstone },
    /// The subscriber's types exclude the event's.
    #[error("{subscriber:?} does not take events of type {event_type}")]
    NotSubscribed { subscriber: String, event_type: String },
    /// The event is not in the outbox.
    #[error("the outbox has no event {0}; it has not been committed, went straight to the bus, or has been pruned")]
    UnknownEvent(Uuid),
    /// The subscriber is not registered, or the store failed.
    #[error(transparent)]
    Failed(#[from] Error),
}

impl From<StoreError> for WaitError {
    fn from(error: StoreError) -> Self {
        Self::Failed(error.into())
    }
}
