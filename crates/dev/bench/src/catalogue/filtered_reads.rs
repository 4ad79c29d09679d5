//! The workloads in which the database leaves out what a worker does not need.

use super::*;
use crate::{
    comparison::Target::{AtLeast, AtMost},
    ours::{FilteredReads, Payloads, Scenario, TypeSelection},
};

const TYPE_COUNT: u64 = 100;

pub fn list_workloads() -> Vec<Workload> {
    let share_lanes =
        |worker_count| Setup::of(Scenario::FilteredReads(FilteredReads { worker_count, document_types: None }));
    let select_types = |selection| {
        let scenario = FilteredReads { worker_count: 1, document_types: Some((TYPE_COUNT, selection)) };
        Setup {
            narrow: Some(TYPE_COUNT),
            payloads: Payloads::Nested(8_000),
            ..Setup::of(Scenario::FilteredReads(scenario))
        }
    };
    vec![
        Workload::new("shared-subscriber", Store::Postgres)
            .ours("one", drain(400_000), share_lanes(1))
            .ours("eight", drain(400_000), share_lanes(8))
            .row("Eight workers share one subscriber: bytes against one worker", "eight", "received_mb")
            .against(Against::Entrant("one"))
            .target(AtMost(1.5))
            .row("Eight workers share one subscriber: time against one worker", "eight", "seconds")
            .against(Against::Entrant("one"))
            .target(AtMost(1.25)),
        Workload::new("narrow-subscriber", Store::Postgres)
            .ours("all", drain(50_000), select_types(TypeSelection::All))
            .ours("narrow", drain(50_000), select_types(TypeSelection::First))
            .row("A subscriber of 1% of 8 KB events: bytes against reading all", "narrow", "received_mb")
            .against(Against::Entrant("all"))
            .target(AtMost(0.05))
            .row("Reading all 8 KB events: time against a subscriber of 1%", "all", "seconds")
            .against(Against::Entrant("narrow"))
            .target(AtLeast(5.0)),
    ]
}
