//! A consumer's lag: its unread events in the log together with its rows.

mod backlog;

pub(crate) use backlog::BacklogCache;
pub use backlog::is_finished;

use crate::{
    Bounds, Consumer, Error, FailureCount, FailureFilter, FailureState, OffsetDateTime, Store, SubscriberId, TypeFilter,
};
use backlog::{Backlog, get_earliest};
use std::time::Duration;

/// The events that are due and that a consumer has yet to handle. Dead letters are not among them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Lag {
    /// How many.
    pub events: u64,
    /// Counting was cut short, so there may be more.
    pub capped: bool,
    /// How long the oldest has been due. [`Duration::MAX`] if that is unknown, so that it exceeds every threshold.
    pub oldest: Option<Duration>,
    /// The search for the oldest reached its limit. The next call on the same store continues it.
    pub oldest_unknown: bool,
}

/// The lag of one consumer, and its parts.
pub struct ConsumerLag {
    /// The total.
    pub lag: Lag,
    /// Due events that have had no attempt and are not held.
    pub pending_count: u64,
    /// Events that are not due yet.
    pub delayed_count: u64,
    /// `lag.events`, plus whatever was not counted.
    pub max_events: u64,
}

/// The lag of several consumers at one moment.
pub struct LagReport {
    /// The ends of the log.
    pub bounds: Bounds,
    /// The store's time.
    pub now: OffsetDateTime,
    /// In the order of the consumers.
    pub lags: Vec<ConsumerLag>,
    row_counts: Vec<FailureCount>,
}

impl LagReport {
    /// The rows of `subscriber` in `state`, if it has any. Resolved rows are not counted.
    pub fn find_row_count(&self, subscriber: &SubscriberId, state: FailureState) -> Option<&FailureCount> {
        self.row_counts.iter().find(|count| count.state == state && count.subscriber == *subscriber)
    }

    /// The number of those rows.
    pub fn count_rows(&self, subscriber: &SubscriberId, state: FailureState) -> u64 {
        self.find_row_count(subscriber, state).map_or(0, |count| count.rows)
    }
}

/// Measures each of `consumers` in its own types, or in those of them that are also among `types`.
///
/// The caller reads `consumers` first: after the rows, it could miss an event that became a row in between.
pub async fn measure_lag(
    store: &dyn Store,
    consumers: &[Consumer],
    types: Option<&TypeFilter>,
) -> Result<LagReport, Error> {
    let search = store.get_loop_state().backlog_cache.start_search(store).await?;
    let now = search.now;
    let states = vec![FailureState::Retrying, FailureState::Held, FailureState::Delayed, FailureState::Dead];
    let filter = FailureFilter { states, types: types.cloned(), ..FailureFilter::default() };
    let measure_rows =
        async { Ok::<_, Error>((store.measure_row_lag(types, now).await?, store.count_deliveries(&filter).await?)) };
    let measure_backlogs = async {
        let mut backlogs = Vec::new();
        for consumer in consumers {
            backlogs.push(match intersect_types(&consumer.types, types.unwrap_or(&consumer.types)) {
                Some(types) => search.measure_backlog(consumer, &types).await?,
                None => Backlog::default(),
            });
        }
        Ok(backlogs)
    };
    let ((row_lags, row_counts), backlogs) = tokio::try_join!(measure_rows, measure_backlogs)?;

    let mut report = LagReport { bounds: search.bounds, now, lags: Vec::new(), row_counts };
    for (consumer, backlog) in consumers.iter().zip(backlogs) {
        let count_rows = |state| report.count_rows(&consumer.id, state);
        let row_lag = row_lags.get(&consumer.id);
        let overdue_count = row_lag.map_or(0, |lag| lag.overdue_count);
        let pending_count = backlog.due_count + overdue_count;
        let events = pending_count + count_rows(FailureState::Retrying) + count_rows(FailureState::Held);
        let earliest_unread = backlog.earliest_due_at.filter(|&due_at| due_at <= now || backlog.due_count > 0);
        let earliest_due_at = get_earliest(earliest_unread, row_lag.map(|lag| lag.earliest_due_at));
        let oldest_unknown = backlog.is_search_incomplete;
        let oldest = if oldest_unknown { Some(Duration::MAX) } else { earliest_due_at.map(|at| measure_age(now, at)) };
        let delayed_count = backlog.delayed_count + count_rows(FailureState::Delayed).saturating_sub(overdue_count);
        report.lags.push(ConsumerLag {
            lag: Lag { events, capped: backlog.uncounted > 0, oldest, oldest_unknown },
            pending_count,
            delayed_count,
            max_events: events + backlog.uncounted,
        });
    }
    Ok(report)
}

/// The types in both filters; `None` if there is none.
fn intersect_types(a: &TypeFilter, b: &TypeFilter) -> Option<TypeFilter> {
    // Two patterns are disjoint unless one covers the other.
    let patterns = a.patterns().iter().chain(b.patterns());
    TypeFilter::new(patterns.filter(|pattern| a.matches(pattern) && b.matches(pattern))).ok()
}

/// The time from `then` until `now`; zero if `then` is later.
pub fn measure_age(now: OffsetDateTime, then: OffsetDateTime) -> Duration {
    (now - then).try_into().unwrap_or_default()
}
