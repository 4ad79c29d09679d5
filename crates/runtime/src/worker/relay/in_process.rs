//! Relays to in-process buses: one for each service, which is recognised by the ids of its bus subscribers.

use super::{
    ID_PREFIX,
    registry::{Registry, Relays, find_unused_id},
};
use crate::{Error, HandlerError, subscriber::ErrorKind};
use sendoff_core::{Uuid, WorkerId};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Followed by a worker id.
const RECORD_PREFIX: &str = "relay/worker/";

/// A worker that needs a relay.
pub(super) struct Request {
    pub worker_id: WorkerId,
    pub instance_id: Uuid,
    pub is_named: bool,
    pub default_id: String,
    pub subscribers: BTreeSet<String>,
}

/// A worker that runs a relay or ran it last.
#[derive(Serialize, Deserialize)]
struct WorkerRecord {
    relay_id: String,
    /// Workers on one instance of a bus feed each other's subscribers.
    instance_id: Uuid,
    subscribers: BTreeSet<String>,
}

/// By worker id.
type WorkerRecords = BTreeMap<String, WorkerRecord>;

pub(super) struct InProcessGuard {
    worker_id: String,
    record: WorkerRecord,
}

impl InProcessGuard {
    /// The caller holds the registry's lock.
    pub async fn select_relay(registry: &Registry, request: Request) -> Result<Self, Error> {
        let relays = registry.list_relays().await?;
        let mut records: WorkerRecords = registry.list_records(RECORD_PREFIX).await?;
        let unregistered = records.extract_if(.., |_, record| !relays.contains_key(&record.relay_id));
        let mut obsolete_keys: Vec<_> = unregistered.map(|(worker_id, _)| worker_id).collect();
        let record = WorkerRecord {
            relay_id: request.select_id(&relays, &records)?,
            instance_id: request.instance_id,
            subscribers: request.subscribers,
        };
        for (worker_id, other) in records.into_iter().filter(|(_, other)| other.relay_id == record.relay_id) {
            // The bus keeps the queues of a stopped worker, so its record stays true while the instance lasts.
            let has_other_queues = other.instance_id == record.instance_id && other.subscribers != record.subscribers;
            if !has_other_queues && !is_live(&relays, &worker_id, &other) {
                obsolete_keys.push(worker_id);
            }
        }
        let worker_id = request.worker_id.to_string();
        registry.put_record(RECORD_PREFIX, &worker_id, &record).await?;
        for key in obsolete_keys {
            registry.delete_record(RECORD_PREFIX, &key).await?;
        }
        Ok(Self { worker_id, record })
    }

    pub fn get_relay_id(&self) -> &str {
        &self.record.relay_id
    }

    /// Defers a batch while a live worker of this relay has a subscriber that this process lacks, as in a rolling
    /// deploy. [`ErrorKind::TooNew`] spends no attempt, and moves the lanes of the batch to another worker.
    pub async fn find_deferral(&self, registry: &Registry) -> Result<Option<HandlerError>, Error> {
        let mut records: WorkerRecords = registry.list_records(RECORD_PREFIX).await?;
        if !records.contains_key(&self.worker_id) {
            // A starting worker deleted it while this one had no heartbeat.
            registry.put_record(RECORD_PREFIX, &self.worker_id, &self.record).await?;
        }
        records.retain(|_, record| record.relay_id == self.record.relay_id);
        let local_records = records.values().filter(|record| record.instance_id == self.record.instance_id);
        let local_ids: BTreeSet<_> = local_records.chain([&self.record]).flat_map(|it| &it.subscribers).collect();
        let is_missing = |subscriber: &&String| !local_ids.contains(subscriber);
        if !records.values().flat_map(|record| &record.subscribers).any(|id| is_missing(&id)) {
            return Ok(None);
        }
        let relays = registry.list_relays().await?;
        let live_records = records.iter().filter(|(worker_id, record)| is_live(&relays, worker_id, record));
        let missing_id = live_records.flat_map(|(_, record)| &record.subscribers).find(is_missing);
        Ok(missing_id.map(|id| {
            HandlerError::new(ErrorKind::TooNew, &format!("deferred to a worker that has the bus subscriber {id:?}"))
        }))
    }
}

impl Request {
    fn select_id(&self, relays: &Relays, records: &WorkerRecords) -> Result<String, Error> {
        if self.is_named {
            return Ok(self.default_id.clone());
        }
        if let Some(record) = records.values().find(|record| record.instance_id == self.instance_id) {
            return Ok(record.relay_id.clone());
        }
        let derived_prefix = format!("{}:", self.default_id);
        let is_unnamed = |id: &str| id == self.default_id || id.starts_with(&derived_prefix);
        let find_relays = |matches: &dyn Fn(&BTreeSet<String>) -> bool| -> Vec<&str> {
            let matching = records.values().filter(|it| is_unnamed(&it.relay_id) && matches(&it.subscribers));
            matching.map(|record| &*record.relay_id).collect::<BTreeSet<_>>().into_iter().collect()
        };
        let equal = find_relays(&|subscribers| *subscribers == self.subscribers);
        let nested = find_relays(&|subscribers| self.is_nested_with(subscribers));
        let overlapping = find_relays(&|subscribers| !subscribers.is_disjoint(&self.subscribers));
        match (&equal[..], &nested[..], &overlapping[..]) {
            ([relay_id], ..) => Ok((*relay_id).to_owned()),
            ([], [relay_id], _) if !self.has_live_conflict(relay_id, relays, records) => Ok((*relay_id).to_owned()),
            (.., []) => Ok(self.select_unclaimed_id(relays, records)),
            _ => Err(self.report_ambiguity(&overlapping)),
        }
    }

    /// Whether a deploy that only adds subscribers, or only removes them, explains the difference.
    fn is_nested_with(&self, subscribers: &BTreeSet<String>) -> bool {
        subscribers.is_subset(&self.subscribers) || subscribers.is_superset(&self.subscribers)
    }

    /// Whether a live process and this one each lack a subscriber of the other, so that neither could relay.
    fn has_live_conflict(&self, relay_id: &str, relays: &Relays, records: &WorkerRecords) -> bool {
        let is_compatible = |instance_id| {
            records.values().any(|record| record.instance_id == instance_id && self.is_nested_with(&record.subscribers))
        };
        records.iter().any(|(worker_id, record)| {
            record.relay_id == relay_id && is_live(relays, worker_id, record) && !is_compatible(record.instance_id)
        })
    }

    /// The first service gets the default id, and so the checkpoint of a relay from release 0.1.0, which has no record.
    fn select_unclaimed_id(&self, relays: &Relays, records: &WorkerRecords) -> String {
        let is_claimed = records.values().any(|record| record.relay_id == self.default_id);
        match self.subscribers.first().filter(|_| is_claimed) {
            Some(subscriber) => find_unused_id(&format!("{}:{subscriber}", self.default_id), relays),
            None => self.default_id.clone(),
        }
    }

    fn report_ambiguity(&self, relay_ids: &[&str]) -> Error {
        let urls: Vec<_> = relay_ids.iter().map(|id| format!("memory://{}", id.trim_prefix(ID_PREFIX))).collect();
        Error::Misconfigured(format!(
            "the bus subscribers {:?} partly match those of {}, so this worker may be a new version of that service \
             or another service. To continue from that checkpoint, open the bus as {}; for another service, as \
             memory://NAME with a new name",
            self.subscribers,
            relay_ids.join(" and "),
            urls.join(" or "),
        ))
    }
}

fn is_live(relays: &Relays, worker_id: &str, record: &WorkerRecord) -> bool {
    let mut workers = relays.get(&record.relay_id).into_iter().flat_map(|relay| &relay.workers);
    workers.any(|worker| worker.id.to_string() == worker_id)
}
