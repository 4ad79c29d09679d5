//! The stored state of one limit, and how a worker takes its part of it. Times are the store's, in Unix nanoseconds.

use sendoff_core::WorkerId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// When there are too few permits to share evenly, the worker that gets the remainder changes this often.
const ROTATION_NANOS: i64 = 2_000_000_000;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct LimitRecord {
    /// A rate limit is a sequence of evenly spaced slots, one for each start. Those before this time are taken.
    pub next_slot_at: i64,
    /// The workers that hold or need permits of a concurrency limit.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    holders: BTreeMap<WorkerId, Holder>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Holder {
    /// No other worker may use these.
    permit_count: usize,
    demand: usize,
    expires_at: i64,
}

/// What one worker asks of a concurrency limit.
#[derive(Clone, Copy)]
pub(super) struct PermitRequest {
    pub worker_id: WorkerId,
    pub limit: usize,
    /// Its jobs that are running. Their permits cannot be given up.
    pub job_count: usize,
    /// The jobs that it could run, with those.
    pub demand: usize,
    pub ttl: i64,
}

pub(super) struct PermitGrant {
    /// A job may start while fewer than this many are running.
    pub max_job_count: usize,
    /// The permits that the record has for the worker.
    pub permit_count: usize,
    pub expires_at: i64,
}

impl LimitRecord {
    /// An unreadable record counts as new, and the next write replaces it. Holders that had expired by `now` are left out.
    pub fn decode(json: Option<&str>, now: i64) -> Self {
        let mut record: Self = json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        record.holders.retain(|_, holder| holder.expires_at > now);
        record
    }

    /// `None` if it says no more than an absent record does.
    pub fn encode(&self, now: i64) -> Option<String> {
        let is_needed = self.next_slot_at > now || !self.holders.is_empty();
        is_needed.then(|| serde_json::to_string(self).expect("a record of numbers and UUIDs is valid JSON"))
    }

    /// Takes up to `max_count` slots from `earliest` to `latest`. Returns the time of the first, and their number.
    pub fn reserve_slots(&mut self, interval: i64, earliest: i64, latest: i64, max_count: usize) -> (i64, usize) {
        // No reservation reaches that far, unless the limit was raised or the store's clock was set back.
        let max_next_slot_at = latest.saturating_add(interval).saturating_add(ROTATION_NANOS);
        self.next_slot_at = self.next_slot_at.min(max_next_slot_at);
        let first_at = self.next_slot_at.max(earliest);
        let slot_count =
            if first_at > latest { 0 } else { max_count.min(((latest - first_at) / interval + 1) as usize) };
        if slot_count > 0 {
            self.next_slot_at = first_at.saturating_add(interval * slot_count as i64);
        }
        (first_at, slot_count)
    }

    /// Records the worker's demand, and moves its permits towards its fair share of the limit.
    pub fn update_permits(&mut self, request: PermitRequest, now: i64) -> PermitGrant {
        let PermitRequest { worker_id, limit, job_count, demand, ttl } = request;
        let old = self.holders.remove(&worker_id);
        // Renewing only after half of the time leaves most polls with nothing to write.
        let expires_at = old.map(|holder| holder.expires_at).filter(|&at| at - now > ttl / 2).unwrap_or(now + ttl);
        let taken_count = self.holders.values().fold(0, |sum, holder| holder.permit_count.saturating_add(sum));
        let mut holder = Holder { permit_count: 0, demand: demand.min(limit), expires_at };
        self.holders.insert(worker_id, holder);
        let max_job_count = self.find_share(worker_id, limit, now).min(limit.saturating_sub(taken_count));
        holder.permit_count = max_job_count.max(job_count);
        if holder.permit_count > 0 || holder.demand > 0 {
            self.holders.insert(worker_id, holder);
        } else {
            self.holders.remove(&worker_id);
        }
        PermitGrant { max_job_count, permit_count: holder.permit_count, expires_at }
    }

    /// Divides `limit` evenly, gives no holder more than its demand, and passes what is left to the others.
    fn find_share(&self, worker_id: WorkerId, limit: usize, now: i64) -> usize {
        let mut shares: Vec<_> = self.holders.iter().map(|(&id, holder)| (id, holder.demand, 0)).collect();
        let holder_count = shares.len();
        shares.rotate_left((now / ROTATION_NANOS).unsigned_abs() as usize % holder_count);
        let mut remaining_count = limit;
        for (index, (_, demand, share)) in shares.iter_mut().enumerate() {
            *share = remaining_count.div_ceil(holder_count - index).min(*demand);
            remaining_count -= *share;
        }
        for (_, demand, share) in &mut shares {
            let extra_count = remaining_count.min(*demand - *share);
            *share += extra_count;
            remaining_count -= extra_count;
        }
        shares.iter().find(|&&(id, ..)| id == worker_id).map_or(0, |&(.., share)| share)
    }
}
