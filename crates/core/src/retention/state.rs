//! The one setting that pruning and the subscribers' declarations share.

use super::{declarations::Declaration, pruned_types::PrunedTypes};
use crate::{Consumer, Store, StoreError, Uuid, settings::decode_setting};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const SETTING_NAME: &str = "log_retention";

/// This is a stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct RetentionState {
    /// By subscriber id.
    pub declarations: BTreeMap<String, Declaration>,
    pub pruned_types: PrunedTypes,
    /// For each batch that is being deleted, when it counts as abandoned, in Unix microseconds.
    pub batch_deadlines: BTreeMap<Uuid, i64>,
}

impl RetentionState {
    /// The state, and the stored text for [`save_if`](Self::save_if).
    ///
    /// Fails on a state that cannot be read, because ignoring it could delete what it keeps.
    pub async fn load(store: &dyn Store) -> Result<(Self, Option<String>), StoreError> {
        let json = store.get_setting(SETTING_NAME).await?;
        let state = json.as_deref().map(|json| decode_setting(SETTING_NAME, json)).transpose()?;
        Ok((state.unwrap_or_default(), json))
    }

    /// False, with nothing written, if the stored text is no longer `expected_json`.
    pub async fn save_if(&self, store: &dyn Store, expected_json: Option<&str>) -> Result<bool, StoreError> {
        store.put_setting_if(SETTING_NAME, expected_json, Some(&serde_json::json!(self).to_string())).await
    }

    pub fn keeps_events_of(&self, consumer: &Consumer) -> bool {
        self.declarations.get(consumer.id.as_str()).is_some_and(|declaration| declaration.is_in_effect(consumer))
    }
}

/// Applies `update` atomically, and returns the new state. It writes nothing if nothing changes.
pub(super) async fn update_state(
    store: &dyn Store,
    mut update: impl FnMut(&mut RetentionState),
) -> Result<RetentionState, StoreError> {
    loop {
        let (stored_state, stored_json) = RetentionState::load(store).await?;
        let mut state = stored_state.clone();
        update(&mut state);
        if state == stored_state || state.save_if(store, stored_json.as_deref()).await? {
            return Ok(state);
        }
    }
}
