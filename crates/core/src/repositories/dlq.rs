use super::Marked;
use crate::{Entry, Envelope, Error, Failure, FailureCount, FailureFilter, FailureId, FailureState, OffsetDateTime};
use async_trait::async_trait;
use serde::Serialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// The dead letters of every subscriber, relay, drain and hand-written loop.
///
/// Every method is safe to call from many tasks and processes at once.
#[async_trait]
pub trait DLQRepository: Send + Sync {
    /// Records that `subscriber` failed to handle `entry`, and returns the id of the dead letter.
    ///
    /// For an event from an external source, pass `&envelope.into()`. A repeat for the same event counts one more
    /// attempt on the same row and makes it dead again. Events that differ in id, type or payload never share a row.
    ///
    /// If `subscriber` is a drain, the entry becomes failed there. It fails with [`Error::Misconfigured`] if a worker
    /// has yet to process the row.
    async fn add_failed_event(&self, subscriber: &str, entry: &Entry, error: &str) -> Result<FailureId, Error>;

    /// Up to `limit` matching rows, oldest first; fewer if they are large. For the next page, set `filter.after` to
    /// the last id, until a page is empty.
    async fn get_failed_events(&self, filter: &FailureFilter, limit: usize) -> Result<Vec<Failure>, Error>;

    /// The matching rows, counted for each subscriber and state that has any.
    async fn count_by_subscriber(&self, filter: &FailureFilter) -> Result<Vec<FailureCount>, Error>;

    /// Makes every matching dead letter `Retrying`, with no attempts, and returns how many.
    ///
    /// A worker or a drain then delivers it, and the events held behind it. Any other loop fetches it with
    /// [`get_retrying_events`](Self::get_retrying_events).
    async fn replay(&self, filter: &FailureFilter) -> Result<u64, Error>;

    /// Resolves every matching dead letter without delivering it, and returns how many. Held events are released.
    ///
    /// If `filter.states` has `Retrying`, it also resolves replayed rows that no worker or drain would deliver.
    async fn resolve(&self, filter: &FailureFilter, by: &str) -> Result<u64, Error>;

    /// Deletes the rows that were resolved at least `age` ago, and returns how many.
    async fn delete_resolved_events(&self, age: Duration) -> Result<u64, Error>;

    /// One row, in any state.
    async fn get_failed_event_by_id(&self, id: FailureId) -> Result<Option<Failure>, Error> {
        Ok(self.get_failed_events(&select_by_id(id), 1).await?.pop())
    }

    /// Up to `limit` replayed dead letters of a hand-written loop, oldest first. Handle each, and then call
    /// [`mark_resolved`](Self::mark_resolved) or [`add_failed_event`](Self::add_failed_event).
    async fn get_retrying_events(&self, subscriber: &str, limit: usize) -> Result<Vec<Failure>, Error> {
        let subscriber = Some(subscriber.parse()?);
        let filter = FailureFilter { subscriber, states: vec![FailureState::Retrying], ..FailureFilter::default() };
        self.get_failed_events(&filter, limit).await
    }

    /// How many rows match.
    async fn count(&self, filter: &FailureFilter) -> Result<u64, Error> {
        Ok(self.count_by_subscriber(filter).await?.iter().map(|count| count.rows).sum())
    }

    /// [`replay`](Self::replay) for one dead letter.
    async fn mark_retrying(&self, id: FailureId) -> Result<Marked<FailureState>, Error> {
        let changed_count = self.replay(&select_by_id(id)).await?;
        describe_change(self, id, changed_count).await
    }

    /// [`resolve`](Self::resolve) for one dead letter, or for a replayed one that no worker or drain would deliver.
    async fn mark_resolved(&self, id: FailureId, by: &str) -> Result<Marked<FailureState>, Error> {
        let changed_count = self.resolve(&select_by_id(id), by).await?;
        describe_change(self, id, changed_count).await
    }

    /// The totals over every subscriber.
    async fn get_failure_stats(&self) -> Result<FailureStats, Error> {
        let states = vec![FailureState::Dead, FailureState::Retrying, FailureState::Resolved];
        let counts = self.count_by_subscriber(&FailureFilter { states, ..FailureFilter::default() }).await?;
        let filter_counts = |state| counts.iter().filter(move |count| count.state == state);
        let count_rows = |state| filter_counts(state).map(|count| count.rows).sum();
        let open_counts = filter_counts(FailureState::Dead).chain(filter_counts(FailureState::Retrying));
        Ok(FailureStats {
            dead: count_rows(FailureState::Dead),
            retrying: count_rows(FailureState::Retrying),
            resolved: count_rows(FailureState::Resolved),
            affected_subscribers: open_counts.map(|count| &count.subscriber).collect::<BTreeSet<_>>().len() as u64,
            oldest_dead: filter_counts(FailureState::Dead).map(|count| count.oldest).min(),
        })
    }

    /// The number of dead letters of each subscriber that has any.
    async fn get_failure_counts(&self) -> Result<BTreeMap<String, u64>, Error> {
        let counts = self.count_by_subscriber(&FailureFilter::default()).await?;
        Ok(counts.into_iter().map(|count| (count.subscriber.to_string(), count.rows)).collect())
    }
}

fn select_by_id(id: FailureId) -> FailureFilter {
    FailureFilter { ids: Some(vec![id]), ..FailureFilter::any_state() }
}

async fn describe_change(
    dlq: &(impl DLQRepository + ?Sized),
    id: FailureId,
    changed_count: u64,
) -> Result<Marked<FailureState>, Error> {
    if changed_count > 0 {
        return Ok(Marked::Done);
    }
    Ok(dlq.get_failed_event_by_id(id).await?.map_or(Marked::Unknown, |row| Marked::Forbidden(row.state)))
}

/// Counts over every subscriber.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct FailureStats {
    /// Dead letters that wait for an operator.
    pub dead: u64,
    /// Deliveries that will run again, replayed ones included.
    pub retrying: u64,
    /// Dead letters that were resolved, and are still kept.
    pub resolved: u64,
    /// How many subscribers have dead or retrying rows.
    pub affected_subscribers: u64,
    /// When the oldest dead letter's event was stored.
    #[serde(with = "time::serde::rfc3339::option")]
    pub oldest_dead: Option<OffsetDateTime>,
}

/// An event from an external source, for [`DLQRepository::add_failed_event`]. Its id and position are 0.
impl From<Envelope> for Entry {
    fn from(event: Envelope) -> Self {
        Self { id: 0, position: 0, stored_at: event.timestamp(), event }
    }
}
