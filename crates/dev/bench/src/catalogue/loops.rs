//! Loops that an application writes on the repositories.

use super::*;
use crate::{
    comparison::Target::AtLeast,
    ours::{Payloads, RepositoryScenario, Scenario},
};

pub fn list_workloads() -> Vec<Workload> {
    let mut workloads = Vec::new();
    for (store, prefix, label) in [(Store::Postgres, "", "PostgreSQL"), (Store::Sqlite, "sqlite-", "SQLite")] {
        let create_workload = |name: &str| Workload::new(format!("{prefix}{name}"), store).group(Group::Wide);
        workloads.push(
            create_workload("loop")
                .ours("bare", drain(5_000), Setup::of(Scenario::BareLoop))
                .ours(SENDOFF, drain(5_000), Setup::of(Scenario::MarkEach))
                .row(&format!("{label}, drain loop marking one by one, against an UPDATE each"), SENDOFF, DELIVERIES)
                .against(Against::Entrant("bare"))
                .target(AtLeast(0.7)),
        );
        for (name, title, scenario, event_count, rows) in CASES {
            let small = Setup::of(Scenario::Repository(scenario));
            let large = Setup { payloads: Payloads::Nested(8_000), ..small.clone() };
            let mut workload =
                create_workload(name).ours(SENDOFF, drain(event_count), small).ours("8kb", drain(2_000), large);
            for (operation, figure) in rows {
                workload = workload.row(&format!("{label}, {title}: {operation}"), SENDOFF, figure);
                workload = workload.row("The same with 8 KB payloads", "8kb", figure);
            }
            workloads.push(workload);
        }
    }
    workloads
}

/// The name, the title, the scenario, the number of small events, and each row's operation and figure.
type Case = (&'static str, &'static str, RepositoryScenario, u64, &'static [(&'static str, &'static str)]);

const CASES: [Case; 4] = [
    ("drain-loop", "`DrainLoop`", RepositoryScenario::DrainLoop, 20_000, &[("drain", DELIVERIES)]),
    ("claim-loop", "claiming loop", RepositoryScenario::ClaimLoop, 2_000, &[("mark one by one", DELIVERIES)]),
    ("checkpoint-loop", "checkpoint loop", RepositoryScenario::CheckpointLoop, 2_000, &[("save each", DELIVERIES)]),
    (
        "dlq",
        "dead letters",
        RepositoryScenario::DeadLetters,
        2_000,
        &[("add one by one", "added_per_s"), ("list", "listed_per_s"), ("resolve one by one", "resolved_per_s")],
    ),
];
