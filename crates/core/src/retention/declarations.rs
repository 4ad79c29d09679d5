//! A subscriber's declaration that pruning must keep the events of its types.

use super::{
    BATCH_TIMEOUT,
    state::{RetentionState, update_state},
};
use crate::{Consumer, Store, StoreError, SubscriberId, WorkerId, from_unix_micros};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, time::Duration};
use tokio::time::{Instant, sleep};

const BATCH_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Declaration {
    /// The worker that started last runs the subscriber without the declaration.
    is_released: bool,
    /// The workers that made it. It outlasts a release while one is live, because in a rolling deploy a replica of the
    /// previous version can restart, and what is pruned meanwhile is lost.
    worker_ids: BTreeSet<WorkerId>,
}

impl Declaration {
    pub fn is_in_effect(&self, consumer: &Consumer) -> bool {
        !self.is_released || consumer.workers.iter().any(|worker| self.worker_ids.contains(&worker.id))
    }
}

/// For a starting worker: makes every process keep the events of the stored types of `subscribers`, which it has
/// registered. It returns after any batch of such events that another process had already begun to delete.
pub async fn declare_kept_events(
    store: &dyn Store,
    subscribers: &[SubscriberId],
    worker_id: WorkerId,
) -> Result<(), StoreError> {
    let consumers = store.list_consumers(Some(subscribers)).await?;
    let state = update_state(store, |state| {
        for consumer in &consumers {
            let declaration = state.declarations.entry(consumer.id.to_string()).or_default();
            declaration.is_released = false;
            declaration.worker_ids.retain(|&id| consumer.workers.iter().any(|worker| worker.id == id));
            // The new id always changes the setting, which fails a batch that was selected by narrower types.
            declaration.worker_ids.insert(worker_id);
        }
    })
    .await?;
    wait_for_batches(store, &state, &consumers).await
}

/// Waits until the batches in `state` have ended or timed out, if they can have events of `consumers`.
async fn wait_for_batches(store: &dyn Store, state: &RetentionState, consumers: &[Consumer]) -> Result<(), StoreError> {
    let Some(&last_deadline) = state.batch_deadlines.values().max() else { return Ok(()) };
    let pruned = store.get_bounds().await?.pruned;
    if !consumers.iter().any(|consumer| state.pruned_types.has_types_above(&consumer.types, pruned)) {
        return Ok(());
    }
    let remaining_time = from_unix_micros(last_deadline) - store.get_time().await?;
    let deadline = Instant::now() + Duration::try_from(remaining_time).unwrap_or_default().min(BATCH_TIMEOUT);
    while Instant::now() < deadline {
        let (current_state, _) = RetentionState::load(store).await?;
        if !state.batch_deadlines.keys().any(|batch_id| current_state.batch_deadlines.contains_key(batch_id)) {
            break;
        }
        sleep(BATCH_POLL_INTERVAL).await;
    }
    Ok(())
}

/// For a running worker: stores its declarations again if a restore has undone them. It does not undo a release.
pub async fn renew_declarations(
    store: &dyn Store,
    subscribers: &[SubscriberId],
    worker_id: WorkerId,
) -> Result<(), StoreError> {
    let add_worker = |state: &mut RetentionState| {
        for id in subscribers {
            state.declarations.entry(id.to_string()).or_default().worker_ids.insert(worker_id);
        }
    };
    update_state(store, add_worker).await.map(drop)
}

/// For a starting worker that runs `subscribers` without the declaration: each one's ends with the last worker that made it.
pub async fn release_kept_events(store: &dyn Store, subscribers: &[SubscriberId]) -> Result<(), StoreError> {
    let release = |state: &mut RetentionState| {
        for id in subscribers {
            if let Some(declaration) = state.declarations.get_mut(id.as_str()) {
                declaration.is_released = true;
            }
        }
    };
    update_state(store, release).await.map(drop)
}

/// Deletes the declaration of `subscriber`. False if there was none.
pub async fn delete_declaration(store: &dyn Store, subscriber: &str) -> Result<bool, StoreError> {
    let mut exists = false;
    update_state(store, |state| exists = state.declarations.remove(subscriber).is_some()).await?;
    Ok(exists)
}

/// The subscribers whose declaration is in effect, sorted.
pub async fn list_keeping_subscribers(store: &dyn Store) -> Result<Vec<SubscriberId>, StoreError> {
    let (state, _) = RetentionState::load(store).await?;
    let consumers = store.list_consumers(None).await?;
    Ok(consumers.into_iter().filter(|consumer| state.keeps_events_of(consumer)).map(|consumer| consumer.id).collect())
}
