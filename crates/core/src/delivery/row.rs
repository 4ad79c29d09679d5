use crate::{Entry, FailureId, Lane, OrderingKey, OutboxId, StoreError, SubscriberId};
use serde::Serialize;
use time::OffsetDateTime;

/// The state of a delivery row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureState {
    /// It failed, was deferred or was replayed, and runs again when due.
    Retrying,
    /// It waits for the rows before it in its key queue.
    Held,
    /// It has a `deliver_at`, and has not run yet. It is in no key queue.
    Delayed,
    /// It waits for an operator.
    Dead,
    /// It needs no delivery. It stays in its key queue, with a due time, until the lane's owner has released the key.
    Resolved,
}

impl FailureState {
    /// Every state.
    pub const ALL: [Self; 5] = [Self::Retrying, Self::Held, Self::Delayed, Self::Dead, Self::Resolved];

    /// The name under which a store keeps the state.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Retrying => "retrying",
            Self::Held => "held",
            Self::Delayed => "delayed",
            Self::Dead => "dead",
            Self::Resolved => "resolved",
        }
    }

    /// The inverse of [`as_str`](Self::as_str).
    pub fn parse(name: &str) -> Result<Self, StoreError> {
        (Self::ALL.into_iter().find(|state| state.as_str() == name))
            .ok_or_else(|| StoreError::Corrupt(format!("unknown delivery state {name:?}").into()))
    }
}

/// A row's slot in the queue of one subscriber's rows that share an ordering key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QueueSlot {
    /// Identifies the queue.
    pub key: OrderingKey,
    /// Orders the queue, lowest first. It is unique within the queue, and may be negative.
    pub sequence_number: i64,
}

/// The mutable columns of a delivery row. [`apply`](Self::apply) computes them, and a store writes them as given.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeliveryStatus {
    /// The lane whose owner runs it.
    pub lane: Lane,
    /// Its slot in a key queue.
    pub queue_slot: Option<QueueSlot>,
    /// Its state.
    pub state: FailureState,
    /// Attempts spent since it was last replayed.
    pub attempts: u32,
    /// How many consecutive attempts started in isolation and never reported a result.
    pub crashes: u32,
    /// How often it was replayed.
    pub replays: u32,
    /// The last error.
    pub error: Option<String>,
    /// When the lane's owner must next load it.
    pub due_at: Option<OffsetDateTime>,
    /// When it first got an error.
    pub first_failed_at: Option<OffsetDateTime>,
    /// When it last got an error.
    pub last_failed_at: Option<OffsetDateTime>,
    /// When it was resolved, while it is.
    pub resolved_at: Option<OffsetDateTime>,
    /// Who resolved it, while it is.
    pub resolved_by: Option<String>,
}

impl DeliveryStatus {
    /// Whether a row that is [upserted](crate::DeliveryWrite::Upsert) with this status can do without its own copy of
    /// the event.
    pub fn can_refer_to_log(&self) -> bool {
        matches!(self.state, FailureState::Held | FailureState::Delayed)
    }
}

impl DeliveryStatus {
    /// The status of a delivery in `lane` that has no row yet.
    pub fn new(lane: Lane) -> Self {
        Self {
            lane,
            queue_slot: None,
            state: FailureState::Held,
            attempts: 0,
            crashes: 0,
            replays: 0,
            error: None,
            due_at: None,
            first_failed_at: None,
            last_failed_at: None,
            resolved_at: None,
            resolved_by: None,
        }
    }
}

/// A delivery row without its entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeliveryRecord {
    /// The row's id.
    pub id: FailureId,
    /// Whose delivery it is.
    pub subscriber: SubscriberId,
    /// The id of its entry.
    pub outbox_id: OutboxId,
    /// Its status.
    pub status: DeliveryStatus,
}

/// A delivery row: its identity, the fields of its [`DeliveryStatus`], and its entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    /// Its id, which stays the same through every change.
    pub id: FailureId,
    /// Whose delivery it is.
    pub subscriber: SubscriberId,
    /// The lane whose owner runs it.
    pub lane: Lane,
    /// Its slot in a key queue.
    pub queue_slot: Option<QueueSlot>,
    /// Its state.
    pub state: FailureState,
    /// Attempts spent since it was last replayed.
    pub attempts: u32,
    /// How many consecutive attempts started in isolation and never reported a result.
    pub crashes: u32,
    /// How often it was replayed.
    pub replays: u32,
    /// The last error.
    pub error: Option<String>,
    /// When the lane's owner must next load it.
    pub due_at: Option<OffsetDateTime>,
    /// When it first got an error.
    pub first_failed_at: Option<OffsetDateTime>,
    /// When it last got an error.
    pub last_failed_at: Option<OffsetDateTime>,
    /// When it was resolved, while it is.
    pub resolved_at: Option<OffsetDateTime>,
    /// Who resolved it, while it is.
    pub resolved_by: Option<String>,
    /// Its copy of the entry.
    pub entry: Entry,
}

impl Failure {
    /// Assembles a row that a store has read.
    pub fn new(id: FailureId, subscriber: SubscriberId, entry: Entry, status: DeliveryStatus) -> Self {
        Self {
            id,
            subscriber,
            lane: status.lane,
            queue_slot: status.queue_slot,
            state: status.state,
            attempts: status.attempts,
            crashes: status.crashes,
            replays: status.replays,
            error: status.error,
            due_at: status.due_at,
            first_failed_at: status.first_failed_at,
            last_failed_at: status.last_failed_at,
            resolved_at: status.resolved_at,
            resolved_by: status.resolved_by,
            entry,
        }
    }

    /// The inverse of [`new`](Self::new).
    pub fn into_parts(self) -> (DeliveryRecord, Entry) {
        let status = DeliveryStatus {
            lane: self.lane,
            queue_slot: self.queue_slot,
            state: self.state,
            attempts: self.attempts,
            crashes: self.crashes,
            replays: self.replays,
            error: self.error,
            due_at: self.due_at,
            first_failed_at: self.first_failed_at,
            last_failed_at: self.last_failed_at,
            resolved_at: self.resolved_at,
            resolved_by: self.resolved_by,
        };
        (DeliveryRecord { id: self.id, subscriber: self.subscriber, outbox_id: self.entry.id, status }, self.entry)
    }
}
