use crate::{
    Anchor, DeliveryWrite, Entry, FailureState, Lane, LiveWorker, Position, Progress, StoreError, SubscriberId,
    TypeFilter, WorkerId,
};
use async_trait::async_trait;
use serde::Serialize;
use std::time::Duration;
use time::OffsetDateTime;
use uuid::Uuid;

/// The consumers of the log, and the checkpoint of each of their lanes.
#[async_trait]
pub trait ConsumerStore: Send + Sync + 'static {
    /// Creates the consumer, each lane finished through `start`. It changes nothing if the id exists.
    async fn create_consumer(&self, registration: &Registration) -> Result<(), StoreError>;

    /// The consumers with these ids, or all of them, sorted by id. Unknown ids are left out.
    async fn list_consumers(&self, ids: Option<&[SubscriberId]>) -> Result<Vec<Consumer>, StoreError>;

    /// Applies `update`, and sends [`Notification::Control`](crate::Notification::Control). False, with nothing
    /// written, if there is no such consumer or the update's condition fails.
    async fn update_consumer(&self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError>;

    /// Stores `commit.lanes` and applies `commit.writes` in one transaction. Idempotent, apart from the versions.
    ///
    /// This is the fence. It writes nothing unless the log has the anchor, every lane has this worker, this token and
    /// at least its `min_version`, and the consumer has these types. The worker need not be live.
    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError>;
}

/// What reads the log under a name. One name has one kind, so that one consumer cannot take another's events.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ConsumerKind {
    /// An application's durable subscriber.
    Subscriber,
    /// `sendoff consume`.
    Command,
    /// A relay to a bus.
    Relay,
    /// A hand-written loop that marks entries one by one.
    Drain,
    /// A hand-written loop that saves a position.
    Checkpoint,
}

impl ConsumerKind {
    /// Whether the application's own loop reads for it, so that no worker ever runs it.
    pub fn is_hand_written(self) -> bool {
        matches!(self, Self::Drain | Self::Checkpoint)
    }

    /// The name under which a store keeps the kind.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Subscriber => "subscriber",
            Self::Command => "command",
            Self::Relay => "relay",
            Self::Drain => "drain",
            Self::Checkpoint => "checkpoint",
        }
    }

    /// The inverse of [`as_str`](Self::as_str).
    pub fn parse(name: &str) -> Result<Self, StoreError> {
        [Self::Subscriber, Self::Command, Self::Relay, Self::Drain, Self::Checkpoint]
            .into_iter()
            .find(|kind| kind.as_str() == name)
            .ok_or_else(|| StoreError::Corrupt(format!("unknown consumer kind {name:?}").into()))
    }
}

/// A consumer to [create](ConsumerStore::create_consumer).
#[derive(Debug, Clone)]
pub struct Registration {
    /// Its name.
    pub id: SubscriberId,
    /// What it is.
    pub kind: ConsumerKind,
    /// The event types that it consumes.
    pub types: TypeFilter,
    /// How many lanes it has, permanently; at least 1.
    pub lanes: Lane,
    /// It consumes the events above this position.
    pub start: Position,
}

/// A registered consumer.
#[derive(Debug, Clone)]
pub struct Consumer {
    /// Its name.
    pub id: SubscriberId,
    /// What it is.
    pub kind: ConsumerKind,
    /// The event types that it consumes.
    pub types: TypeFilter,
    /// Whether an operator paused it.
    pub paused: bool,
    /// Its lanes, in order.
    pub lanes: Vec<LaneState>,
    /// The live workers whose heartbeat names it, sorted by id.
    pub workers: Vec<LiveWorker>,
    /// How long until its first row that is not `Delayed` is due; zero if one is due already.
    pub next_due: Option<Duration>,
    /// The same for its `Delayed` rows.
    pub next_delayed: Option<Duration>,
}

impl Consumer {
    /// Every lane has finished everything up to and including this position.
    pub fn position(&self) -> Position {
        self.lanes.iter().map(|lane| lane.finished.position()).min().unwrap_or(0)
    }
}

/// One lane of a consumer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LaneState {
    /// Its number.
    pub lane: Lane,
    /// The worker that last acquired it and has not released it, live or not.
    pub owner: Option<WorkerId>,
    /// The fence for writes.
    pub token: i64,
    /// Every [`CheckpointCommit`] of the lane adds one to it, and only a restore or a failover lowers it while the token stays.
    pub version: u64,
    /// The value of the last [claim](crate::LaneClaim::crashes), unless a commit has [cleared](LaneCommit::clears_crashes) it.
    pub crashes: u32,
    /// The positions that were handled, have a row, or belong to other lanes or types.
    pub finished: Progress,
    /// How many events were handled.
    pub processed: u64,
    /// The last event handled.
    pub last_event: Option<LastEvent>,
    /// Text that the runtime keeps with the lane.
    pub consumer_state: Option<String>,
    /// When it was registered, reset or last committed.
    pub updated_at: OffsetDateTime,
}

/// The event that a lane handled last.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct LastEvent {
    /// Its position in the log.
    pub position: Position,
    /// Its id.
    pub event_id: Uuid,
    /// Its type.
    pub event_type: String,
}

impl From<&Entry> for LastEvent {
    fn from(Entry { position, event, .. }: &Entry) -> Self {
        Self { position: *position, event_id: event.event_id(), event_type: event.event_type().to_owned() }
    }
}

/// A change to a consumer.
#[derive(Debug, Clone)]
pub enum ConsumerUpdate {
    /// Sets `paused`. It waits for commits that have passed the fence.
    SetPaused(bool),
    /// Replaces the types, if they equal `expected`. Tokens stay. It waits for commits that have passed the fence.
    SetTypes {
        /// The types that the caller read.
        expected: TypeFilter,
        /// The new types.
        types: TypeFilter,
    },
    /// Makes every lane finished through exactly `position`, with a new token, the same owner, and no `crashes`,
    /// `processed`, `last_event` or `consumer_state`, if the log is not [pruned](crate::Bounds::pruned) past `position`.
    Reset {
        /// The new position.
        position: Position,
        /// The consumer's rows in these states are deleted if their position is above `position`.
        deleted_states: Vec<FailureState>,
    },
    /// Gives every lane this token and keeps its owner, which then has to discard its memory and acquire the lane again.
    SetToken(i64),
    /// Deletes the consumer with its lanes and all its rows.
    Remove,
}

/// One write of progress and delivery rows.
#[derive(Debug, Clone)]
pub struct CheckpointCommit {
    /// Whose progress.
    pub subscriber: SubscriberId,
    /// Who owns the lanes.
    pub worker: WorkerId,
    /// Covers every position that the caller has read.
    pub anchor: Anchor,
    /// The types by which the caller skipped events. `None` if it skips none, which needs no check.
    pub types: Option<TypeFilter>,
    /// Each lane at most once.
    pub lanes: Vec<LaneCommit>,
    /// At most one for an outbox id, and each for a row in one of `lanes`. New rows get their ids in this order.
    /// One may take a queue slot that another frees.
    pub writes: Vec<DeliveryWrite>,
}

/// One lane's part of a [`CheckpointCommit`].
#[derive(Debug, Clone, Default)]
pub struct LaneCommit {
    /// The lane.
    pub lane: Lane,
    /// The token that acquiring it gave.
    pub token: i64,
    /// The highest version that the caller has seen stored. A lower one means that earlier commits were undone.
    pub min_version: u64,
    /// Merged into the stored set, which therefore never shrinks.
    pub finished: Progress,
    /// Replaces the stored count if it is higher.
    pub processed: u64,
    /// Replaces the stored event if given.
    pub last_event: Option<LastEvent>,
    /// Replaces the stored text if given.
    pub consumer_state: Option<String>,
    /// Sets `crashes` to 0.
    pub clears_crashes: bool,
    /// Frees the lane after the write.
    pub releases_lane: bool,
}

/// The result of a [`CheckpointCommit`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub enum CommitOutcome {
    /// It is stored.
    Committed {
        /// The new version of each of its lanes, in their order: one more than that lane had.
        ///
        /// A version that is returned twice means a rewind. A [`Transaction`](crate::Transaction) may return none if the
        /// store cannot be rewound, or if it [defers](crate::Transaction::get_deferred_versions) them.
        versions: Vec<u64>,
    },
    /// A lane has another owner or token, or is gone, or the database was rewound. Nothing was written.
    LeaseLost,
    /// The leases hold, but the consumer has other types. Nothing was written.
    TypesChanged,
    /// The consumer is paused, or another transaction is updating it. Nothing was written. Only a
    /// [`Transaction`](crate::Transaction) returns this, so that other handlers can still store their progress.
    Paused,
}
