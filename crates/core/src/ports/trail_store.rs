use crate::StoreError;
use async_trait::async_trait;
use serde::Serialize;
use std::time::Duration;
use time::OffsetDateTime;
use uuid::Uuid;

/// An optional record of each publish and each attempt, for people to read. Nothing depends on it.
///
/// With the provided methods, the store keeps no trail.
#[async_trait]
pub trait TrailStore: Send + Sync + 'static {
    /// Stores `records`, in order, each with the store's time in place of its `at`.
    async fn append_trail(&self, _records: &[TrailRecord]) -> Result<(), StoreError> {
        Err(StoreError::Misconfigured("this store keeps no trail".into()))
    }

    /// The first `limit` records of one event, oldest first.
    async fn list_trail(&self, _event_id: Uuid, _limit: usize) -> Result<Vec<TrailRecord>, StoreError> {
        Ok(Vec::new())
    }

    /// The newest `limit` records stored within the last `window`, counted for each subscriber, route and outcome
    /// that has any.
    async fn count_trail(&self, _window: Duration, _limit: usize) -> Result<Vec<TrailCount>, StoreError> {
        Ok(Vec::new())
    }
}

/// One publish, or one attempt to handle an event.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct TrailRecord {
    /// When it was recorded.
    #[serde(with = "time::serde::rfc3339")]
    pub at: OffsetDateTime,
    /// The event.
    pub event_id: Uuid,
    /// Its type.
    pub event_type: String,
    /// Who attempted it; `None` for a publish.
    pub subscriber: Option<String>,
    /// `outbox` or `bus`.
    pub route: String,
    /// `published`, `staged`, `handled`, `failed` or `deferred`.
    pub outcome: String,
    /// How long it took.
    pub duration_micros: u64,
    /// The name of the process.
    pub worker: String,
    /// What went wrong.
    pub error: Option<String>,
}

/// The records with one subscriber, route and outcome.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct TrailCount {
    /// As in [`TrailRecord`].
    pub subscriber: Option<String>,
    /// As in [`TrailRecord`].
    pub route: String,
    /// As in [`TrailRecord`].
    pub outcome: String,
    /// How many.
    pub count: u64,
    /// The sum of their durations.
    pub total_micros: u64,
    /// The longest of their durations.
    pub max_micros: u64,
}
