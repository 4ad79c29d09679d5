use crate::{
    Result,
    store::{PlainStore, Tables, read_clock},
};
use sendoff_core::*;
use std::time::Duration;

impl Tables {
    fn iter_live_heartbeats(&self) -> impl Iterator<Item = &Heartbeat> {
        self.heartbeats.values().filter(|(_, expires_at)| *expires_at > read_clock()).map(|(heartbeat, _)| heartbeat)
    }

    pub fn list_live_workers(&self, id: &SubscriberId) -> Vec<LiveWorker> {
        let mut workers = Vec::new();
        for heartbeat in self.iter_live_heartbeats().filter(|heartbeat| heartbeat.subscribers.contains(id)) {
            let outdated = heartbeat.outdated.contains(id);
            let declined_lanes = heartbeat.declined_lanes.get(id.as_str()).cloned().unwrap_or_default();
            workers.push(LiveWorker { id: heartbeat.worker, name: heartbeat.name.clone(), outdated, declined_lanes });
        }
        workers
    }
}

#[async_trait]
impl LeaseStore for PlainStore {
    async fn record_heartbeat(&self, heartbeat: &Heartbeat) -> Result<()> {
        self.write_tables(|tables| {
            tables.heartbeats.insert(heartbeat.worker, (heartbeat.clone(), read_clock() + heartbeat.ttl));
        })
        .await
    }

    async fn acquire_lanes(
        &self,
        id: &SubscriberId,
        worker: WorkerId,
        claims: &[LaneClaim],
    ) -> Result<Option<Consumer>> {
        self.write_tables(|tables| {
            let token = tables.next_serial();
            let live_workers: Vec<_> = tables.iter_live_heartbeats().map(|heartbeat| heartbeat.worker).collect();
            let consumer = tables.consumers.get_mut(id)?;
            let mut acquired = Vec::new();
            for lane in &mut consumer.lanes {
                if let Some(claim) = claims.iter().find(|claim| claim.lane == lane.lane)
                    && claim.expected_token == lane.token
                    && lane.owner.is_none_or(|owner| owner == worker || !live_workers.contains(&owner))
                {
                    *lane = LaneState { owner: Some(worker), token, crashes: claim.crashes, ..lane.clone() };
                    acquired.push(lane.clone());
                }
            }
            Some(Consumer { lanes: acquired, ..consumer.clone() })
        })
        .await
    }

    async fn acquire_job_lease(&self, name: &str, worker: WorkerId, ttl: Duration) -> Result<bool> {
        self.write_tables(|tables| {
            let now = read_clock();
            let (owner, expires_at) = tables.job_leases.entry(name.to_owned()).or_insert((worker, now));
            if *owner == worker || *expires_at <= now {
                (*owner, *expires_at) = (worker, now + ttl);
            }
            *owner == worker
        })
        .await
    }
}
