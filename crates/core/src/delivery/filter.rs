use crate::{
    DeliveryStatus, Envelope, EventFilter, Failure, FailureId, FailureState, Header, OutboxId, Position, SubscriberId,
    TypeFilter,
};
use std::{collections::BTreeMap, time::Duration};
use time::OffsetDateTime;
use uuid::Uuid;

/// Selects rows. A row must meet every condition given. The default selects all dead letters.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FailureFilter {
    /// In one of these states.
    pub states: Vec<FailureState>,
    /// With one of these ids.
    pub ids: Option<Vec<FailureId>>,
    /// With an id above this, for paging.
    pub after: Option<FailureId>,
    /// Of this subscriber.
    pub subscriber: Option<SubscriberId>,
    /// For one of these outbox entries.
    pub outbox_ids: Option<Vec<OutboxId>>,
    /// For entries at or below this position.
    pub through: Option<Position>,
    /// For this event.
    pub event_id: Option<Uuid>,
    /// For events of these types.
    pub types: Option<TypeFilter>,
    /// For events with this ordering key.
    pub key: Option<String>,
    /// For events with this tenant id.
    pub tenant_id: Option<String>,
    /// For events whose metadata, as stored, holds this text.
    pub metadata_contains: Option<String>,
    /// Resolved by a delivery, or if it is false, discarded. See [`Resolution`](crate::Resolution).
    pub is_delivered: Option<bool>,
    /// Whose error holds this text, taken literally, ignoring the case of ASCII letters.
    pub error_contains: Option<String>,
    /// Whose last failure is at least this old.
    pub older_than: Option<Duration>,
    /// Whose last failure is less than this old.
    pub newer_than: Option<Duration>,
}

impl Default for FailureFilter {
    fn default() -> Self {
        Self {
            states: vec![FailureState::Dead],
            ids: None,
            after: None,
            subscriber: None,
            outbox_ids: None,
            through: None,
            event_id: None,
            types: None,
            key: None,
            tenant_id: None,
            metadata_contains: None,
            is_delivered: None,
            error_contains: None,
            older_than: None,
            newer_than: None,
        }
    }
}

impl FailureFilter {
    /// Selects every row, in any state.
    pub fn any_state() -> Self {
        Self { states: FailureState::ALL.to_vec(), ..Self::default() }
    }

    /// Whether `event` passes `event_id`, `types`, `key`, `tenant_id` and `metadata_contains`.
    pub fn matches_event(&self, event: &Envelope) -> bool {
        let Self { types, key, tenant_id, metadata_contains, .. } = self;
        self.event_id.is_none_or(|id| id == event.event_id())
            && EventFilter::match_fields(event, key, tenant_id, types, metadata_contains)
    }

    /// Whether a row with this `resolved_by` passes `is_delivered`.
    pub fn matches_resolver(&self, resolved_by: Option<&str>) -> bool {
        let is_delivered = resolved_by.map(|by| DeliveryStatus::RESOLVED_BY_DELIVERY.contains(&by));
        self.is_delivered.is_none() || self.is_delivered == is_delivered
    }

    /// Whether a row with this error and age passes `error_contains`, `older_than` and `newer_than`.
    pub fn matches_failure(&self, error: Option<&str>, age: Option<Duration>) -> bool {
        let contains =
            |text: &String| error.is_some_and(|error| error.to_ascii_lowercase().contains(&text.to_ascii_lowercase()));
        self.error_contains.as_ref().is_none_or(contains)
            && self.older_than.is_none_or(|min_age| age.is_some_and(|age| age >= min_age))
            && self.newer_than.is_none_or(|max_age| age.is_some_and(|age| age < max_age))
    }
}

/// What grouping by cause needs of a row that has an error.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of `Failure` and `Envelope`")]
pub struct ErrorRecord<'a> {
    pub id: FailureId,
    pub subscriber: &'a str,
    /// The error, or its [abbreviation](crate::abbreviate_error).
    pub error: &'a str,
    pub key: Option<&'a str>,
    pub tenant_id: Option<&'a str>,
    pub first_failed_at: Option<OffsetDateTime>,
    pub last_failed_at: Option<OffsetDateTime>,
}

/// Receives each [`ErrorRecord`] of a read. It is shared, because a store may read on another thread.
pub type ErrorVisitor = std::sync::Arc<dyn Fn(ErrorRecord<'_>) + Send + Sync>;

/// The rows of one subscriber in one state.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FailureCount {
    /// Whose rows.
    pub subscriber: SubscriberId,
    /// In which state.
    pub state: FailureState,
    /// How many.
    pub rows: u64,
    /// How many of them are in a key queue.
    pub queued_count: u64,
    /// The sum of their attempts.
    pub attempts: u64,
    /// The earliest `stored_at` of their entries.
    pub oldest: OffsetDateTime,
}

/// The rows of one subscriber that count as lag: the `Retrying` and `Held` ones, and the `Delayed` ones that are due.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RowLag {
    /// How many of them are `Delayed`.
    pub overdue_count: u64,
    /// The earliest [due time](Header::get_due_at) of their entries.
    pub earliest_due_at: OffsetDateTime,
}

impl RowLag {
    /// Selects the rows that [`add_rows`](Self::add_rows) takes.
    pub fn build_filter(types: Option<&TypeFilter>) -> FailureFilter {
        let states = vec![FailureState::Retrying, FailureState::Held, FailureState::Delayed];
        FailureFilter { states, types: types.cloned(), ..FailureFilter::default() }
    }

    /// Adds to `lags` those of `rows` that are lag at `now`.
    pub fn add_rows<'a>(
        lags: &mut BTreeMap<SubscriberId, Self>,
        rows: impl IntoIterator<Item = &'a Failure>,
        now: OffsetDateTime,
    ) {
        for row in rows {
            let is_delayed = row.state == FailureState::Delayed;
            if is_delayed && row.due_at > Some(now) {
                continue;
            }
            let due_at = Header::from(&row.entry).get_due_at();
            let lag = lags.entry(row.subscriber.clone()).or_insert(Self { overdue_count: 0, earliest_due_at: due_at });
            lag.overdue_count += u64::from(is_delayed);
            lag.earliest_due_at = lag.earliest_due_at.min(due_at);
        }
    }
}
