//! Groups failures by cause.

use super::Admin;
use crate::Error;
use foldhash::{HashMap, HashSet};
use sendoff_core::{
    BusDeadLetter, Envelope, ErrorRecord, FailureFilter, FailureId, OffsetDateTime, Uuid, extract_cause, hash_key,
    normalize_error,
};
use serde::Serialize;
use std::{
    cmp::Reverse,
    sync::{Arc, Mutex, PoisonError},
};
use time::serde::rfc3339;

const MAX_EXAMPLE_COUNT: usize = 3;
const BUS_PAGE_SIZE: usize = 500;

/// One subscriber's failures whose errors [normalize](normalize_error) to the same text.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct ErrorGroup {
    /// Whose failures they are.
    pub subscriber: String,
    /// Identifies `pattern`, in every process.
    pub cause: String,
    /// The normalized error.
    pub pattern: String,
    /// The [cause](extract_cause) in the latest error.
    pub excerpt: String,
    /// The number of failures.
    pub count: u64,
    /// The ordering keys of their events.
    pub keys: AffectedValues,
    /// The tenant ids of their events.
    pub tenants: AffectedValues,
    /// When the first of them first failed.
    #[serde(with = "rfc3339::option")]
    pub first_failed_at: Option<OffsetDateTime>,
    /// When the latest of them failed.
    #[serde(with = "rfc3339::option")]
    pub last_failed_at: Option<OffsetDateTime>,
    /// The id of the row that failed last; `None` on a bus.
    pub latest_id: Option<FailureId>,
}

/// The distinct values of one field in an [`ErrorGroup`].
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct AffectedValues {
    /// How many there are.
    pub count: u64,
    /// Up to three of them.
    pub examples: Vec<String>,
}

impl AffectedValues {
    fn add_value(&mut self, seen_hashes: &mut HashSet<u64>, value: Option<&str>) {
        if let Some(value) = value.filter(|value| seen_hashes.insert(hash_text(value))) {
            self.count += 1;
            if self.examples.len() < MAX_EXAMPLE_COUNT {
                self.examples.push(value.to_owned());
            }
        }
    }
}

/// The [`ErrorGroup::cause`] of `error`.
pub fn identify_cause(error: &str) -> String {
    format_cause(hash_text(&normalize_error(error)))
}

fn format_cause(pattern_hash: u64) -> String {
    format!("{:012x}", pattern_hash >> 16)
}

fn hash_text(text: &str) -> u64 {
    hash_key(Some(text), Uuid::nil())
}

#[derive(Default)]
struct GroupState {
    /// Its `excerpt` is the whole error until the end.
    group: ErrorGroup,
    key_hashes: HashSet<u64>,
    tenant_hashes: HashSet<u64>,
}

/// By the hashes of the subscriber and of the pattern.
#[derive(Default)]
struct Grouper(HashMap<(u64, u64), GroupState>);

impl Grouper {
    fn add_record(&mut self, record: &ErrorRecord<'_>) {
        let pattern = normalize_error(record.error);
        let pattern_hash = hash_text(&pattern);
        let GroupState { group, key_hashes, tenant_hashes } =
            self.0.entry((hash_text(record.subscriber), pattern_hash)).or_default();
        if group.count == 0 {
            (group.subscriber, group.cause, group.pattern) =
                (record.subscriber.to_owned(), format_cause(pattern_hash), pattern);
        }
        group.count += 1;
        group.keys.add_value(key_hashes, record.key);
        group.tenants.add_value(tenant_hashes, record.tenant_id);
        group.first_failed_at = group.first_failed_at.into_iter().chain(record.first_failed_at).min();
        if (record.last_failed_at, Some(record.id)) >= (group.last_failed_at, group.latest_id) {
            (group.last_failed_at, group.latest_id) = (record.last_failed_at, Some(record.id));
            record.error.clone_into(&mut group.excerpt);
        }
    }

    fn take_groups(&mut self) -> Vec<ErrorGroup> {
        let finish = |(_, GroupState { group, .. })| ErrorGroup { excerpt: extract_cause(&group.excerpt), ..group };
        let mut groups = Vec::from_iter(self.0.drain().map(finish));
        groups.sort_by_key(|group| Reverse((group.count, group.last_failed_at, group.latest_id)));
        groups
    }
}

impl Admin {
    /// The rows that match and have an error, grouped by subscriber and cause, largest group first. It reads them all.
    pub async fn group_errors(&self, filter: &FailureFilter) -> Result<Vec<ErrorGroup>, Error> {
        Ok(self.fold_errors(filter, Grouper::add_record).await?.take_groups())
    }

    /// [`group_errors`](Self::group_errors) for the [bus's dead letters](Self::bus_dead_letters).
    pub async fn group_bus_errors(&self, filter: &FailureFilter) -> Result<Vec<ErrorGroup>, Error> {
        let (mut grouper, mut after) = (Grouper::default(), None);
        loop {
            let mut page = self.bus_dead_letters(filter, after.as_deref(), BUS_PAGE_SIZE).await?;
            for BusDeadLetter { subscriber, error, event, failed_at, .. } in &page {
                let (key, tenant_id) =
                    (event.as_ref().and_then(Envelope::key), event.as_ref().and_then(Envelope::tenant_id));
                let (first_failed_at, last_failed_at) = (Some(*failed_at), Some(*failed_at));
                grouper.add_record(&ErrorRecord {
                    id: 0,
                    subscriber,
                    error,
                    key,
                    tenant_id,
                    first_failed_at,
                    last_failed_at,
                });
            }
            let Some(last) = page.pop() else { break };
            after = Some(last.id);
        }
        Ok(grouper.take_groups().into_iter().map(|group| ErrorGroup { latest_id: None, ..group }).collect())
    }

    /// `filter`, with the ids of the rows that match it now and whose error has this [`cause`](ErrorGroup::cause).
    pub async fn narrow_to_cause(&self, filter: &FailureFilter, cause: &str) -> Result<FailureFilter, Error> {
        let cause = u64::from_str_radix(cause, 16).ok();
        let add_match = move |ids: &mut Vec<_>, record: &ErrorRecord<'_>| {
            ids.extend((Some(hash_text(&normalize_error(record.error)) >> 16) == cause).then_some(record.id));
        };
        let mut ids = self.fold_errors(filter, add_match).await?;
        ids.sort_unstable();
        Ok(FailureFilter { ids: Some(ids), ..filter.clone() })
    }

    async fn fold_errors<T: Default + Send + 'static>(
        &self,
        filter: &FailureFilter,
        add_record: impl Fn(&mut T, &ErrorRecord<'_>) + Send + Sync + 'static,
    ) -> Result<T, Error> {
        let state = Arc::new(Mutex::new(T::default()));
        let shared_state = state.clone();
        let visitor = move |record: ErrorRecord<'_>| {
            add_record(&mut shared_state.lock().unwrap_or_else(PoisonError::into_inner), &record);
        };
        self.0.store()?.visit_errors(filter, Arc::new(visitor)).await?;
        Ok(std::mem::take(&mut state.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}
