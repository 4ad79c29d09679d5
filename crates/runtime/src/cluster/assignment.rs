//! The rule that shares a subscriber's lanes. Every worker computes the same shares from the same snapshot.

use sendoff_core::{Consumer, Lane, LiveWorker, Uuid, WorkerId, hash_key};

/// The lanes that `worker_id` should own.
pub(crate) fn assign_lanes(consumer: &Consumer, worker_id: WorkerId) -> Vec<Lane> {
    if consumer.paused || consumer.workers.is_empty() {
        return Vec::new();
    }
    let eligible = prefer_workers(consumer.workers.iter().collect(), |worker| !worker.outdated);
    // The offset keeps the single lanes of sequential subscribers from all going to the first worker.
    let offset = hash_key(Some(&consumer.id), Uuid::nil());
    let select_worker = |workers: &[&LiveWorker], lane: Lane| {
        let worker_count = workers.len() as u64;
        ((offset % worker_count + u64::from(lane)) % worker_count) as usize
    };
    let find_owner = |lane: Lane| {
        let owner = eligible[select_worker(&eligible, lane)];
        if !owner.declined_lanes.contains(&lane) {
            return owner.id;
        }
        let candidates = prefer_workers(eligible.clone(), |worker| !worker.declined_lanes.contains(&lane));
        candidates[select_worker(&candidates, lane)].id
    };
    consumer.lanes.iter().map(|state| state.lane).filter(|&lane| find_owner(lane) == worker_id).collect()
}

/// Those of `workers` that are preferred, or all of them if none is.
fn prefer_workers(mut workers: Vec<&LiveWorker>, is_preferred: impl Fn(&LiveWorker) -> bool) -> Vec<&LiveWorker> {
    if workers.iter().any(|worker| is_preferred(worker)) {
        workers.retain(|worker| is_preferred(worker));
    }
    workers
}
