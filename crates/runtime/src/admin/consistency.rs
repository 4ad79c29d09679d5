//! Finds progress that was kept while the log that it refers to was emptied.

use crate::Error;
use sendoff_core::{Store, StoreError};

/// Fails if a consumer has finished positions that the log has not reached, and so would skip the next events.
pub(crate) async fn require_progress_within_log(store: &dyn Store) -> Result<(), Error> {
    // Progress before the head, which only rises.
    let consumers = store.list_consumers(None).await?;
    if consumers.is_empty() {
        return Ok(());
    }
    let head = store.get_bounds().await?.head;
    match consumers.iter().find(|consumer| consumer.lanes.iter().any(|lane| lane.finished.highest() > head)) {
        Some(consumer) => {
            let cause = format!("the checkpoint of {:?} is past the end of the log, at {head}", consumer.id);
            Err(StoreError::from_inconsistent_tables(&cause).into())
        }
        None => Ok(()),
    }
}
