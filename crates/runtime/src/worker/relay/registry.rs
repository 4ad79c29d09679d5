//! The store's relays, and the JSON records in its settings that say what each of them feeds.

use crate::Error;
use sendoff_core::{Consumer, ConsumerKind, Store, StoreError, WorkerId, limits, list_json_settings};
use serde::{Serialize, de::DeserializeOwned};
use std::{collections::BTreeMap, sync::Arc, time::Duration};

/// How long a worker that crashes with the lock delays the others.
const LOCK_LEASE: Duration = Duration::from_secs(15);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Leaves space for the numeric suffix of [`find_unused_id`].
const BASE_ID_CHARS: usize = limits::SUBSCRIBER_ID_CHARS - 10;

/// Relays by id.
pub(super) type Relays = BTreeMap<String, Consumer>;

#[derive(Clone)]
pub(super) struct Registry {
    pub store: Arc<dyn Store>,
}

impl Registry {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store }
    }

    /// Runs `work` in one worker at a time for each `lock_name`.
    pub async fn run_with_lock<T>(
        &self,
        lock_name: &str,
        worker_id: WorkerId,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let claim_lock = |lease| self.store.acquire_job_lease(lock_name, worker_id, lease);
        while !claim_lock(LOCK_LEASE).await? {
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        }
        let result = work.await;
        // If the release fails, the lease expires.
        let _ = claim_lock(Duration::ZERO).await;
        result
    }

    pub async fn list_relays(&self) -> Result<Relays, Error> {
        let consumers = self.store.list_consumers(None).await?;
        let relays = consumers.into_iter().filter(|consumer| consumer.kind == ConsumerKind::Relay);
        Ok(relays.map(|relay| (relay.id.to_string(), relay)).collect())
    }

    /// The records whose setting names start with `prefix`, by the rest of the name.
    pub async fn list_records<T: DeserializeOwned>(&self, prefix: &str) -> Result<BTreeMap<String, T>, Error> {
        Ok(list_json_settings(&*self.store, prefix).await?)
    }

    pub async fn put_record(&self, prefix: &str, key: &str, record: &impl Serialize) -> Result<(), Error> {
        let json = serde_json::to_string(record).map_err(|error| StoreError::Rejected(error.into()))?;
        Ok(self.store.put_setting(&format!("{prefix}{key}"), Some(&json)).await?)
    }

    pub async fn delete_record(&self, prefix: &str, key: &str) -> Result<(), Error> {
        Ok(self.store.put_setting(&format!("{prefix}{key}"), None).await?)
    }
}

/// `base_id`, with a numeric suffix if one of `relays` has that id.
pub(super) fn find_unused_id(base_id: &str, relays: &Relays) -> String {
    let base_id: String = base_id.chars().take(BASE_ID_CHARS).collect();
    let (mut relay_id, mut suffix) = (base_id.clone(), 1);
    while relays.contains_key(&relay_id) {
        suffix += 1;
        relay_id = format!("{base_id}:{suffix}");
    }
    relay_id
}
