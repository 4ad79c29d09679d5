//! Busy tenants, failing keys, limits and contended rows.

mod fairness;
mod held;
mod limits;
mod row_counter;
mod upserts;

use super::contender::Ours;
use anyhow::Result;
use sendoff::{RunningWorker, Sendoff, Subscriber};
use sendoff_bench_harness::{Contender, Figures, Job, until};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;

pub use fairness::BacklogLimit;
pub use limits::{Lanes, RATE_LIMIT_BURST};

const SUBSCRIBER_ID: &str = "isolation";

/// The scenarios of the group `isolation`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Isolation {
    SmallTenant(BacklogLimit),
    FailingKeys,
    HoldAndRelease,
    DrainCountingRows,
    DrainWithTenantLimits,
    UpsertsSerially,
    UpsertsOnTwoWorkers,
    RateLimit(Lanes),
    ConcurrencyLimit(Lanes),
}

impl Isolation {
    pub async fn run(self, ours: &Ours, job: &Job) -> Result<Figures> {
        match self {
            Self::SmallTenant(limit) => fairness::measure_small_tenant(ours, job, limit).await,
            Self::FailingKeys => fairness::measure_healthy_keys(ours, job).await,
            Self::HoldAndRelease => held::hold_and_release(ours, job).await,
            Self::DrainCountingRows => row_counter::drain_counting_rows(job).await,
            Self::DrainWithTenantLimits => limits::drain_with_tenant_limits(ours, job).await,
            Self::UpsertsSerially => {
                upserts::measure_upserts(ours, job, 1, |subscriber| subscriber.concurrency(1)).await
            }
            Self::UpsertsOnTwoWorkers => upserts::measure_upserts(ours, job, 2, |subscriber| subscriber).await,
            Self::RateLimit(lanes) => limits::measure_rate_limit(ours, job, lanes).await,
            Self::ConcurrencyLimit(lanes) => limits::measure_concurrency_limit(ours, job, lanes).await,
        }
    }
}

/// Workers in this process that share nothing but the database: each has its own handle and connections.
struct Workers {
    running: Vec<(Sendoff, RunningWorker)>,
    lane_count: usize,
}

impl Workers {
    /// Returns once every lane has an owner and every worker owns its share.
    async fn start(job: &Job, worker_count: usize, subscriber: Subscriber) -> Result<Self> {
        let mut running = Vec::new();
        for _ in 0..worker_count {
            let sendoff = Ours::connect(job).await?.sendoff;
            let worker = sendoff.worker().subscribe(subscriber.clone()).start().await?;
            running.push((sendoff, worker));
        }
        let store = running[0].0.store()?;
        let mut lane_count = 0;
        until(1, async || {
            let consumers = store.list_consumers(None).await?;
            let owners: Vec<_> = consumers.iter().flat_map(|consumer| &consumer.lanes).map(|lane| lane.owner).collect();
            lane_count = owners.len();
            let has_share = |owner| owners.iter().filter(|&other| other == owner).count() >= lane_count / worker_count;
            let is_assigned = !owners.contains(&None) && HashSet::<_>::from_iter(&owners).len() == worker_count;
            Ok((is_assigned && owners.iter().all(has_share)).into())
        })
        .await?;
        Ok(Self { running, lane_count })
    }

    async fn stop(self) {
        for (sendoff, worker) in self.running {
            worker.stop().await;
            sendoff.close().await;
        }
    }
}
