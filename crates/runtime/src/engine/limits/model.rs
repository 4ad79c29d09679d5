//! Workers that join, leave and crash share one limit in simulated time, with slow and racing store calls.

use super::{
    Allowances, Limit, LimitScope, Limits,
    allowance::{Grant, Round},
    record::LimitRecord,
};
use crate::{Rate, engine::fairness::TenantLoad};
use proptest::{prelude::*, test_runner::RngSeed};
use sendoff_core::WorkerId;
use std::time::{Duration, Instant};

const SCOPE: LimitScope = LimitScope::Subscriber;
const EXECUTOR_COUNT: usize = 16;
const RUN_MILLIS: u64 = 8000;
const PERMIT_TTL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
struct WorkerPlan {
    join_millis: u64,
    end_millis: u64,
    /// Otherwise it stops taking items at `end_millis`, and releases its permits.
    crashes: bool,
    handler_millis: u64,
    write_millis: u64,
}

/// A compare-and-set that the store has not executed yet.
struct PendingWrite {
    execute_millis: u64,
    expected: Option<String>,
    value: Option<String>,
    grant: Grant,
}

struct Worker {
    plan: WorkerPlan,
    id: WorkerId,
    allowances: Allowances,
    job_end_millis: Vec<u64>,
    pending_write: Option<PendingWrite>,
}

struct Simulation {
    epoch: Instant,
    record: Option<String>,
    start_millis: Vec<u64>,
}

impl Simulation {
    fn start_jobs(&mut self, worker: &mut Worker, millis: u64) {
        let now = self.epoch + Duration::from_millis(millis);
        while worker.job_end_millis.len() < EXECUTOR_COUNT
            && worker.allowances.check_scope(SCOPE, worker.job_end_millis.len(), now).is_ok()
        {
            worker.allowances.use_slot(SCOPE, now);
            worker.job_end_millis.push(millis + worker.plan.handler_millis);
            self.start_millis.push(millis);
        }
    }

    fn synchronize(&mut self, worker: &mut Worker, millis: u64) {
        if let Some(write) = worker.pending_write.take_if(|write| write.execute_millis <= millis)
            && write.expected == self.record
        {
            self.record = write.value;
            worker.allowances.apply_grant(write.grant);
        }
        let now = self.epoch + Duration::from_millis(millis);
        let job_count = worker.job_end_millis.len();
        let load = TenantLoad { ready_count: if millis < worker.plan.end_millis { 1000 } else { 0 }, job_count };
        let idle_executor_count = EXECUTOR_COUNT - job_count;
        if worker.pending_write.is_some()
            || worker.allowances.plan_round(|_| load, idle_executor_count, 1, now).is_empty()
        {
            return;
        }
        let store_time = millis.cast_signed() * 1_000_000;
        let round = Round {
            worker_id: worker.id,
            permit_ttl: PERMIT_TTL,
            idle_executor_count,
            store_time,
            requested_at: now,
            answered_at: now,
            write_time: Duration::from_millis(worker.plan.write_millis),
        };
        let mut record = LimitRecord::decode(self.record.as_deref(), store_time);
        let grant = worker.allowances.request_grant(SCOPE, &mut record, load, &round);
        let (execute_millis, value) = (millis + worker.plan.write_millis, record.encode(store_time));
        worker.pending_write = Some(PendingWrite { execute_millis, expected: self.record.clone(), value, grant });
    }
}

/// Returns the time of each start, and the number of running jobs in each millisecond.
fn simulate(limit: Limit, plans: Vec<WorkerPlan>) -> (Vec<u64>, Vec<usize>) {
    let create_worker = |(id, plan)| Worker {
        plan,
        id: WorkerId::from_u128(id),
        allowances: Allowances::new(Limits { subscriber: limit, ..Limits::default() }),
        job_end_millis: Vec::new(),
        pending_write: None,
    };
    let mut workers: Vec<_> = (0..).zip(plans).map(create_worker).collect();
    let mut simulation = Simulation { epoch: Instant::now(), record: None, start_millis: Vec::new() };
    let mut job_counts = Vec::new();
    for millis in 0..RUN_MILLIS {
        workers.retain(|worker| !worker.plan.crashes || millis < worker.plan.end_millis);
        for worker in workers.iter_mut().filter(|worker| millis >= worker.plan.join_millis) {
            worker.job_end_millis.retain(|&end_millis| millis < end_millis);
            if millis < worker.plan.end_millis {
                simulation.start_jobs(worker, millis);
            }
            simulation.synchronize(worker, millis);
        }
        job_counts.push(workers.iter().map(|worker| worker.job_end_millis.len()).sum());
    }
    (simulation.start_millis, job_counts)
}

fn generate_plans() -> impl Strategy<Value = Vec<WorkerPlan>> {
    let plan = (0..RUN_MILLIS / 2, 1..RUN_MILLIS, any::<bool>(), 1..1500u64, 1..40u64).prop_map(
        |(join_millis, lifetime_millis, crashes, handler_millis, write_millis)| {
            let end_millis = join_millis + lifetime_millis;
            WorkerPlan { join_millis, end_millis, crashes, handler_millis, write_millis }
        },
    );
    prop::collection::vec(plan, 1..5)
}

fn create_steady_plan(handler_millis: u64, write_millis: u64) -> WorkerPlan {
    WorkerPlan { join_millis: 0, end_millis: RUN_MILLIS, crashes: false, handler_millis, write_millis }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_period_exceeds_the_rate_by_more_than_its_burst(rate in 1..400u32, plans in generate_plans()) {
        let (start_millis, _) = simulate(Limit { rate: Some(Rate::per_second(rate)), concurrency: None }, plans);
        // The lead of each start over an even pace, in events. A period's excess is the difference of two of them.
        let mut lowest_lead = f64::INFINITY;
        for (index, &millis) in start_millis.iter().enumerate() {
            let lead = index as f64 - millis as f64 * f64::from(rate) / 1000.0;
            lowest_lead = lowest_lead.min(lead);
            let burst = (f64::from(rate) / 10.0).max(1.0) + 1.0;
            prop_assert!(lead - lowest_lead + 1.0 <= burst + 1e-6, "start {index} at {millis} ms exceeds the burst");
        }
    }

    #[test]
    fn running_jobs_never_exceed_the_concurrency(concurrency in 1..24usize, plans in generate_plans()) {
        let (_, job_counts) = simulate(Limit { rate: None, concurrency: Some(concurrency) }, plans);
        prop_assert!(job_counts.iter().all(|&job_count| job_count <= concurrency));
    }

    #[test]
    fn one_worker_uses_nine_tenths_of_a_rate(rate in 2..2000u32, write_millis in 1..20u64) {
        let limit = Limit { rate: Some(Rate::per_second(rate)), concurrency: None };
        let (start_millis, _) = simulate(limit, vec![create_steady_plan(1, write_millis)]);
        prop_assert!(start_millis.len() as u64 * 1000 >= u64::from(rate) * RUN_MILLIS * 9 / 10);
    }

    #[test]
    fn workers_use_nine_tenths_of_a_concurrency(concurrency in 1..16usize, worker_count in 1..4usize, handler_millis in 5..200u64) {
        let limit = Limit { rate: None, concurrency: Some(concurrency) };
        let (_, job_counts) = simulate(limit, vec![create_steady_plan(handler_millis, 2); worker_count]);
        prop_assert!(job_counts.iter().sum::<usize>() >= concurrency * job_counts.len() * 9 / 10);
    }
}
