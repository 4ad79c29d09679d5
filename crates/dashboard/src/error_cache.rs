//! The error groups on the overview.
//!
//! Grouping reads every failing row. A few rows are grouped for each request. Many are grouped by the sampler, and a
//! request reads only those that have failed since, to find the latest error.

use sendoff_core::{FailureFilter, FailureState, OffsetDateTime};
use sendoff_runtime::{
    Error, Sendoff,
    admin::{ErrorGroup, Status},
};
use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

pub(crate) const FAILING_STATES: [FailureState; 2] = [FailureState::Dead, FailureState::Retrying];
const MAX_UNCACHED_ROWS: u64 = 2000;
/// A snapshot is renewed at this age if the counts in the status have changed.
const MIN_AGE: Duration = Duration::from_secs(4);
const MAX_AGE: Duration = Duration::from_secs(30);
/// A worker commits a row some time after the failure that the row records.
const COMMIT_MARGIN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct ErrorCache(Mutex<Option<Arc<ErrorSnapshot>>>);

pub(crate) struct ErrorSnapshot {
    /// By the store's clock, just before the rows were read.
    pub taken_at: OffsetDateTime,
    /// The largest first.
    pub groups: Vec<(FailureState, ErrorGroup)>,
    row_counts: [u64; 2],
}

pub(crate) struct ErrorReport {
    pub snapshot: Arc<ErrorSnapshot>,
    /// The groups of the rows that have failed since a cached snapshot.
    recent_groups: Vec<ErrorGroup>,
}

impl ErrorCache {
    fn get_snapshot(&self) -> Option<Arc<ErrorSnapshot>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_snapshot(&self, snapshot: Option<ErrorSnapshot>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = snapshot.map(Arc::new);
    }

    /// Takes a snapshot if requests need one and the last is out of date. If that fails, the cache is empty.
    pub async fn refresh_snapshot(&self, sendoff: &Sendoff, status: &Status) {
        if !needs_cache(status) {
            return self.set_snapshot(None);
        }
        let is_current = self.get_snapshot().is_some_and(|snapshot| {
            let max_age = if snapshot.row_counts == count_failing_rows(status) { MAX_AGE } else { MIN_AGE };
            snapshot.get_age(status.at) < max_age
        });
        if !is_current {
            self.set_snapshot(ErrorSnapshot::load(sendoff, status).await.ok());
        }
    }

    /// `None` until the sampler has taken the first snapshot of many rows.
    pub async fn load_report(&self, sendoff: &Sendoff, status: &Status) -> Result<Option<ErrorReport>, Error> {
        if !needs_cache(status) {
            let snapshot = Arc::new(ErrorSnapshot::load(sendoff, status).await?);
            return Ok(Some(ErrorReport { snapshot, recent_groups: Vec::new() }));
        }
        let Some(snapshot) = self.get_snapshot() else { return Ok(None) };
        let newer_than = Some(snapshot.get_age(status.at) + COMMIT_MARGIN);
        let filter = FailureFilter { states: FAILING_STATES.to_vec(), newer_than, ..FailureFilter::default() };
        Ok(Some(ErrorReport { snapshot, recent_groups: sendoff.admin().group_errors(&filter).await? }))
    }
}

impl ErrorSnapshot {
    async fn load(sendoff: &Sendoff, status: &Status) -> Result<Self, Error> {
        let row_counts = count_failing_rows(status);
        let mut groups = Vec::new();
        for (state, _) in FAILING_STATES.into_iter().zip(row_counts).filter(|&(_, row_count)| row_count > 0) {
            let filter = FailureFilter { states: vec![state], ..FailureFilter::default() };
            groups.extend(sendoff.admin().group_errors(&filter).await?.into_iter().map(|group| (state, group)));
        }
        groups.sort_by_key(|(_, group)| std::cmp::Reverse(group.count));
        Ok(Self { taken_at: status.at, groups, row_counts })
    }

    fn get_age(&self, now: OffsetDateTime) -> Duration {
        (now - self.taken_at).try_into().unwrap_or_default()
    }
}

impl ErrorReport {
    /// The group with the last failure of `subscriber`. If it is cached, its latest row may have changed since.
    pub fn find_latest_group(&self, subscriber: &str) -> Option<&ErrorGroup> {
        let groups = self.snapshot.groups.iter().map(|(_, group)| group).chain(&self.recent_groups);
        groups
            .filter(|group| group.subscriber == subscriber)
            .max_by_key(|group| (group.last_failed_at, group.latest_id))
    }
}

/// In the order of [`FAILING_STATES`].
fn count_failing_rows(status: &Status) -> [u64; 2] {
    let subscribers = || status.subscribers.iter();
    [subscribers().map(|it| it.dead).sum(), subscribers().map(|it| it.retrying).sum()]
}

fn needs_cache(status: &Status) -> bool {
    count_failing_rows(status).iter().sum::<u64>() > MAX_UNCACHED_ROWS
}
