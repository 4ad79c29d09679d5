//! Deletes old records in batches, for retention and for the repositories' clean-up.
//!
//! [`prune_log`] is the only caller of [`delete_entries`](crate::EventLog::delete_entries). It keeps the events that
//! subscribers have [declared](declare_kept_events), and records the types of those that it deletes.

mod declarations;
mod pruned_types;
mod state;

pub use declarations::{
    declare_kept_events, delete_declaration, list_keeping_subscribers, release_kept_events, renew_declarations,
};
pub(crate) use pruned_types::{LowerBound, has_pruned_events};

use crate::{Bounds, Consumer, Expirable, MAX_DELAY, Position, Store, StoreError, TypeFilter, Uuid, to_unix_micros};
use state::{RetentionState, update_state};
use std::time::Duration;

/// Small enough that no one waits long for a lock that a batch holds.
const BATCH_SIZE: usize = 5000;
/// How long after it was recorded a batch counts as abandoned. A store call has the same timeout.
const BATCH_TIMEOUT: Duration = Duration::from_secs(30);

/// Deletes the entries that [`delete_entries`](crate::EventLog::delete_entries) may, up to the first one that a
/// subscriber [keeps](declare_kept_events), and returns how many.
pub async fn prune_log(store: &dyn Store, mut through: Position, age: Duration) -> Result<u64, StoreError> {
    let age = age.min(MAX_DELAY);
    // The store checks `age` too. This bound keeps a batch from recording entries that will stay.
    if !age.is_zero() {
        let cutoff = store.get_time().await? - age;
        through = through.min(store.find_position_before(cutoff + Duration::from_micros(1)).await?);
    }
    let (batch_id, mut total) = (Uuid::new_v4(), 0);
    while let Some(last_position) = record_batch(store, batch_id, through).await? {
        let deleted_count = store.delete_entries(last_position, age, BATCH_SIZE).await?;
        metrics::counter!("sendoff_pruned_total").increment(deleted_count);
        update_state(store, |state| _ = state.batch_deadlines.remove(&batch_id)).await?;
        if deleted_count == 0 {
            break;
        }
        total += deleted_count;
    }
    Ok(total)
}

/// Selects the next entries to delete, records their types, and returns the last position; `None` if there are none.
///
/// The record is a compare-and-set on the setting that holds the declarations. So either the batch has seen a
/// declaration, or the worker that makes the declaration sees the batch.
async fn record_batch(store: &dyn Store, batch_id: Uuid, through: Position) -> Result<Option<Position>, StoreError> {
    loop {
        // In this order: `state` must cover `pruned`, and `consumers` must have the types of each declaration in `state`.
        let Bounds { pruned, head } = store.get_bounds().await?;
        let (mut state, stored_json) = RetentionState::load(store).await?;
        let consumers = store.list_consumers(None).await?;

        let min_checkpoint = consumers.iter().map(Consumer::position).min().unwrap_or(0);
        let mut last_position = through.min(head).min(min_checkpoint).min(pruned + BATCH_SIZE as u64);
        if last_position <= pruned {
            return Ok(None);
        }
        let mut headers = store.find_headers(pruned, last_position, &TypeFilter::all()).await?;
        let keeping: Vec<_> = consumers.iter().filter(|consumer| state.keeps_events_of(consumer)).collect();
        let is_kept = |event_type| keeping.iter().any(|consumer| consumer.types.matches(event_type));
        if let Some(index) = headers.iter().position(|header| is_kept(&header.event_type)) {
            last_position = headers[index].position - 1;
            headers.truncate(index);
        }
        if last_position <= pruned {
            return Ok(None);
        }

        let now = store.get_time().await?;
        state.pruned_types.record_unknown_types(pruned, now);
        state.pruned_types.record_headers(&headers, last_position);
        state.batch_deadlines.retain(|_, deadline| *deadline > to_unix_micros(now));
        state.batch_deadlines.insert(batch_id, to_unix_micros(now + BATCH_TIMEOUT));
        if state.save_if(store, stored_json.as_deref()).await? {
            return Ok(Some(last_position));
        }
    }
}

/// Deletes all `records` that are at least `age` old, and returns how many.
pub async fn delete_expired_records(store: &dyn Store, records: Expirable, age: Duration) -> Result<u64, StoreError> {
    let mut total = 0;
    loop {
        let deleted_count = store.delete_expired(records, age.min(MAX_DELAY), BATCH_SIZE).await?;
        total += deleted_count;
        if deleted_count < BATCH_SIZE as u64 {
            return Ok(total);
        }
    }
}
