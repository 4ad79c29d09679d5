//! Drives a dispatcher on the log through random histories, and checks it against a plain list of the events.
//!
//! Each call that the coordinator makes is split into steps, so that executors, publishers, operators, retention and
//! other workers can act in between.

mod oracle;
mod simulation;

use crate::{Order, RetryPolicy, engine::DispatchPolicy, subscriber::Grouping};
use proptest::{prelude::*, test_runner::RngSeed};
use sendoff_core::Lane;
use simulation::{EXECUTOR_COUNT, HOUR, Simulation};

#[derive(Debug, Clone)]
enum Step {
    Publish {
        key: Option<u8>,
        tenant: Option<u8>,
        is_subscribed: bool,
        delay_minutes: Option<u8>,
    },
    /// Publishes again the event with this index, modulo their number.
    Republish(usize),
    ReadPage(usize),
    TakeJob {
        executor: usize,
        max_count: usize,
    },
    /// Each number selects the result of one item.
    FinishJob {
        executor: usize,
        result_codes: Vec<u8>,
    },
    /// Takes a batch, writes it, or confirms it: whichever is next.
    Commit,
    /// Writes the last batch again, as after a lost answer.
    RepeatCommit,
    /// Queries one kind of rows, or loads the answer of the last query.
    Fetch {
        kind: u8,
        max_count: usize,
    },
    /// Spills the budget with this index.
    Spill(usize),
    Retire(Lane),
    Acquire,
    AdvanceClock(u8),
    Prune,
    Replay,
    Resolve,
    /// Another worker takes this lane, and dies.
    LoseLease(Lane),
    Crash,
}

fn generate_step() -> impl Strategy<Value = Step> {
    let delay_minutes = prop::option::weighted(0.2, prop::sample::select(&[10, 10, 30, 70][..]));
    let publish = (
        prop::option::weighted(0.85, 0..3u8),
        prop::option::weighted(0.8, 0..3u8),
        prop::bool::weighted(0.9),
        delay_minutes,
    );
    let result_codes = prop::collection::vec(0..16u8, 3);
    prop_oneof![
        20 => publish.prop_map(|(key, tenant, is_subscribed, delay_minutes)| Step::Publish { key, tenant, is_subscribed, delay_minutes }),
        2 => any::<usize>().prop_map(Step::Republish),
        12 => (1..9usize).prop_map(Step::ReadPage),
        26 => (0..EXECUTOR_COUNT, 1..4usize).prop_map(|(executor, max_count)| Step::TakeJob { executor, max_count }),
        26 => (0..EXECUTOR_COUNT, result_codes).prop_map(|(executor, result_codes)| Step::FinishJob { executor, result_codes }),
        26 => Just(Step::Commit),
        2 => Just(Step::RepeatCommit),
        40 => (0..3u8, 1..6usize).prop_map(|(kind, max_count)| Step::Fetch { kind, max_count }),
        10 => (0..4usize).prop_map(Step::Spill),
        2 => (0..3u16).prop_map(Step::Retire),
        8 => Just(Step::Acquire),
        5 => prop::sample::select(&[15, 60][..]).prop_map(Step::AdvanceClock),
        2 => Just(Step::Prune),
        2 => Just(Step::Replay),
        2 => Just(Step::Resolve),
        1 => (0..3u16).prop_map(Step::LoseLease),
        1 => Just(Step::Crash),
    ]
}

#[derive(Debug, Clone, Copy)]
struct Settings {
    order: Order,
    allows_key_runs: bool,
    is_transactional: bool,
    deduplicates: bool,
    is_fair: bool,
}

fn generate_settings() -> impl Strategy<Value = Settings> {
    let orders = &[Order::PerKey, Order::PerKey, Order::SkipDead, Order::Unordered, Order::Sequential][..];
    (prop::sample::select(orders), any::<[bool; 4]>()).prop_map(
        |(order, [allows_key_runs, is_transactional, deduplicates, is_fair])| Settings {
            order,
            allows_key_runs,
            is_transactional,
            deduplicates,
            is_fair,
        },
    )
}

fn build_policy(settings: Settings) -> DispatchPolicy {
    DispatchPolicy {
        order: settings.order,
        retry: Some(RetryPolicy::default().max_attempts(2).backoff(HOUR / 2).max_backoff(HOUR / 2)),
        concurrency: EXECUTOR_COUNT,
        allows_key_runs: settings.allows_key_runs || settings.is_transactional,
        is_transactional: settings.is_transactional,
        deduplicates: settings.deduplicates,
        grouping: if settings.is_fair { Grouping::TenantId } else { Grouping::Off },
        limits: Default::default(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_lost_and_keys_stay_in_order(settings in generate_settings(), steps in prop::collection::vec(generate_step(), 0..600)) {
        fastrand::seed(7);
        let mut simulation = Simulation::new(build_policy(settings));
        simulation.apply_step(&Step::Acquire);
        for step in &steps {
            simulation.apply_step(step);
        }
        simulation.run_to_completion();
    }
}
