//! Ties the positions and outbox ids that a process has given to hand-written loops to the history that they are from.
//!
//! The loops hand them back as bare numbers, which after a restore can name other events.

use crate::{History, OutboxId, Progress, Store, StoreError, SubscriberId};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

#[derive(Default)]
pub(super) struct LoopHistories(Mutex<State>);

#[derive(Default)]
struct State {
    /// The history of `OutboxRepository::read`, which is not told whose read it is.
    log: Arc<History>,
    /// The history in which each checkpoint was loaded, or first saved.
    checkpoints: HashMap<SubscriberId, Arc<History>>,
    drains: HashMap<SubscriberId, DrainHistory>,
}

#[derive(Default)]
struct DrainHistory {
    history: Arc<History>,
    highest_fetched_id: u64,
    /// The ids up to this one were fetched in an earlier history, and are stale unless they are in `refetched_ids`.
    highest_stale_id: u64,
    refetched_ids: Progress,
}

impl LoopHistories {
    fn lock_state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if state.log.has_changed() {
            state.log = Arc::default();
        }
        state
    }

    pub fn get_log_history(&self) -> Arc<History> {
        self.lock_state().log.clone()
    }

    /// Call it before the checkpoint is read: the loop continues from that position, in the store's current history.
    pub async fn reload_checkpoint(&self, store: &dyn Store, name: &SubscriberId) -> Result<(), StoreError> {
        self.get_log_history().detect_change(store).await?;
        let mut state = self.lock_state();
        let history = state.log.clone();
        state.checkpoints.insert(name.clone(), history);
        Ok(())
    }

    /// It stays the same after it has changed, so that every save fails until the checkpoint is reloaded.
    pub fn get_checkpoint_history(&self, name: &SubscriberId) -> Arc<History> {
        let state = &mut *self.lock_state();
        state.checkpoints.entry(name.clone()).or_insert_with(|| state.log.clone()).clone()
    }

    fn with_drain<T>(&self, name: &SubscriberId, access: impl FnOnce(&mut DrainHistory) -> T) -> T {
        let mut state = self.lock_state();
        let drain = state.drains.entry(name.clone()).or_default();
        if drain.history.has_changed() {
            let highest_id = drain.highest_fetched_id;
            *drain = DrainHistory { highest_fetched_id: highest_id, highest_stale_id: highest_id, ..<_>::default() };
        }
        access(drain)
    }

    pub fn get_drain_history(&self, name: &SubscriberId) -> Arc<History> {
        self.with_drain(name, |drain| drain.history.clone())
    }

    pub fn record_fetched_ids(&self, name: &SubscriberId, ids: impl Iterator<Item = OutboxId> + Clone) {
        let ids = ids.filter_map(|id| u64::try_from(id).ok());
        self.with_drain(name, |drain| {
            drain.highest_fetched_id = ids.clone().fold(drain.highest_fetched_id, u64::max);
            drain.refetched_ids.merge(&Progress::from_positions(ids.filter(|&id| id <= drain.highest_stale_id)));
        });
    }

    /// Those of `ids` that the drain did not fetch in an earlier history only. An id that is not positive is
    /// not from the log, so no restore gives it to another event.
    pub fn filter_current_ids(&self, name: &SubscriberId, ids: &[OutboxId]) -> Vec<OutboxId> {
        self.with_drain(name, |drain| {
            let is_current = |id: u64| id > drain.highest_stale_id || drain.refetched_ids.contains(id);
            ids.iter().copied().filter(|id| *id <= 0 || is_current(id.unsigned_abs())).collect()
        })
    }

    /// Fails with [`StoreError::HistoryChanged`] if the loop `name` has the entry `id` from an earlier history.
    pub async fn require_current_id(
        &self,
        store: &dyn Store,
        name: &SubscriberId,
        id: OutboxId,
    ) -> Result<(), StoreError> {
        let (drain_history, checkpoint_history) = {
            let state = self.lock_state();
            (state.drains.get(name).map(|drain| drain.history.clone()), state.checkpoints.get(name).cloned())
        };
        if let Some(history) = drain_history {
            history.renew_anchor(store).await?;
            if self.filter_current_ids(name, &[id]).is_empty() {
                return Err(StoreError::HistoryChanged);
            }
        } else if let Some(history) = checkpoint_history {
            history.renew_anchor(store).await?;
        }
        Ok(())
    }
}
