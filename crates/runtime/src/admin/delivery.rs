//! The state of a delivery, as an operator is told.

use sendoff_core::{
    DeliveryRecord, Failure, FailureId, FailureState, OffsetDateTime, Resolution, Tombstone, Uuid, skipping::SkipReason,
};
use serde::Serialize;
use std::fmt;
use time::serde::rfc3339;

/// The delivery of an entry to one consumer.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Delivery {
    /// The consumer.
    pub subscriber: String,
    /// Its state.
    pub state: DeliveryState,
    /// Why it was skipped, if it was.
    pub skip_reason: Option<SkipReason>,
    /// Its row's id, for replaying or resolving it.
    pub dead_letter_id: Option<FailureId>,
    /// Attempts on its row.
    pub attempts: Option<u32>,
    /// The last error, unless it was delivered after that.
    pub error: Option<String>,
    /// When it runs next.
    #[serde(with = "rfc3339::option")]
    pub due_at: Option<OffsetDateTime>,
    /// Who discarded it.
    pub resolved_by: Option<String>,
    /// When it was discarded, or delivered after it had failed.
    #[serde(with = "rfc3339::option")]
    pub resolved_at: Option<OffsetDateTime>,
    /// What a held delivery waits for; `None` if it only waits for its turn.
    pub blocked_by: Option<Blocker>,
}

impl Delivery {
    pub(super) fn without_row(subscriber: String, state: DeliveryState) -> Self {
        Self {
            subscriber,
            state,
            skip_reason: if let DeliveryState::Skipped(reason) = state { Some(reason) } else { None },
            dead_letter_id: None,
            attempts: None,
            error: None,
            due_at: None,
            resolved_by: None,
            resolved_at: None,
            blocked_by: None,
        }
    }

    pub(super) fn from_record(record: &DeliveryRecord, tombstone: Option<Tombstone>) -> Self {
        let (status, resolution) = (&record.status, record.status.get_resolution());
        let is_delivered = resolution.is_some_and(Resolution::is_delivered);
        let state = resolution.map_or(DeliveryState::Row(status.state), DeliveryState::Resolved);
        Self {
            dead_letter_id: Some(record.id),
            attempts: Some(status.attempts),
            error: status.error.clone().filter(|_| !is_delivered),
            // The due time of a resolved row is that of releasing its key, not of an attempt.
            due_at: status.due_at.filter(|_| status.state != FailureState::Resolved),
            resolved_by: status.resolved_by.clone().filter(|_| !is_delivered),
            resolved_at: status.resolved_at,
            ..Self::without_row(record.subscriber.to_string(), tombstone.map_or(state, DeliveryState::Removed))
        }
    }
}

/// The first row of a key queue, for which the others wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Blocker {
    /// The row's id.
    pub id: FailureId,
    /// Its event.
    pub event_id: Uuid,
    /// Its state. It is `Held` if the queue only waits for a worker.
    pub state: FailureState,
}

impl From<&Failure> for Blocker {
    fn from(row: &Failure) -> Self {
        Self { id: row.id, event_id: row.entry.event.event_id(), state: row.state }
    }
}

/// The state of a delivery.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeliveryState {
    /// It has not finished a first attempt, or that is not stored yet.
    Pending,
    /// It was handled.
    Done,
    /// The consumer passed it without handling it.
    Skipped(SkipReason),
    /// The event was cancelled, or erased whether or not the consumer had handled it.
    Removed(Tombstone),
    /// It has a row that is not resolved.
    Row(FailureState),
    /// It has a resolved row.
    Resolved(Resolution),
}

impl DeliveryState {
    /// Its name in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Done => "done",
            Self::Skipped(_) => "skipped",
            Self::Removed(tombstone) => tombstone.as_str(),
            Self::Row(state) => state.as_str(),
            Self::Resolved(resolution) => resolution.as_str(),
        }
    }
}

/// The name, in words. A skip's reason has its own text.
impl fmt::Display for DeliveryState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resolved(resolution) => resolution.fmt(f),
            _ => f.write_str(self.as_str()),
        }
    }
}

impl Serialize for DeliveryState {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}
