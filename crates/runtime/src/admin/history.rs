//! For a client that acts later on what it read earlier, when a restore may have reused positions and ids.

use super::Admin;
use crate::Error;
use sendoff_core::{Anchor, FailureFilter, FailureId};

impl Admin {
    /// The anchor of the head of the log. Fails with [`HistoryChanged`](sendoff_core::StoreError::HistoryChanged) if
    /// the log no longer has `anchor`. Start with `Anchor::default()`.
    pub async fn renew_anchor(&self, anchor: Anchor) -> Result<Anchor, Error> {
        Ok(self.0.store()?.renew_anchor(anchor).await?)
    }

    /// The ids of the first `limit` rows that match, in ascending order.
    pub async fn list_failure_ids(&self, filter: &FailureFilter, limit: usize) -> Result<Vec<FailureId>, Error> {
        Ok(self.0.store()?.list_delivery_ids(filter, limit).await?)
    }
}
