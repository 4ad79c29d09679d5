//! sendoff alone, on the inputs and through the interfaces that the targets leave out.

use super::*;
use crate::ours::{Payloads, Scenario};
use std::path::PathBuf;

/// Rows of a workload with one contender: what each shows, and its figure.
type Rows = &'static [(&'static str, &'static str)];

const HANDLED: Rows = &[("drain", DELIVERIES)];
const BOTH_WAYS: Rows = &[("publish", "preloaded_per_s"), ("drain", DELIVERIES), ("peak memory", "peak_rss_mib")];
const PERCENTILES: Rows = &[("p50", "p50_ms"), ("p99", "p99_ms")];
const DELAYED: Rows = &[("set aside", "set_aside_per_s"), ("live events beside them", DELIVERIES)];
const REPLAYED: Rows = &[("dead-letter", "dead_per_s"), ("the call", "replay_ms"), ("deliver again", DELIVERIES)];
const PIPED: Rows = &[("publish", "published_per_s"), ("consume", DELIVERIES)];
const RATE: Rows = &[("rate", EVENTS)];
const COMMITS: Rows = &[("row and event, 8 writers", TRANSACTIONS)];

pub fn workloads(file: Option<PathBuf>) -> Vec<Workload> {
    let (plain, of) = (Setup::default, Setup::of);
    let carrying = |payloads| Setup { payloads, ..plain() };
    let keyed = |keys, events| Job { keys: Some(keys), ..drain(events) };
    let eight_kb = carrying(file.map_or(Payloads::Nested(8_000), Payloads::File));
    let one_mib = carrying(Payloads::Nested((1 << 20) - 1000));
    let on_both = [
        ("8kb", "8 KB payloads", drain(20_000), eight_kb, BOTH_WAYS),
        ("1mib", "1 MiB payloads", Job { per_transaction: 10, ..drain(200) }, one_mib, BOTH_WAYS),
        ("hot-key", "one hot key", keyed(1, 200_000), plain(), HANDLED),
        ("many-keys", "a million keys", keyed(1_000_000, 1_000_000), plain(), BOTH_WAYS),
        ("filters", "200 narrow filters", drain(200_000), Setup { narrow: Some(200), ..plain() }, HANDLED),
        ("failing", "10% failing once", drain(200_000), Setup { fail_one_in: Some(10), ..plain() }, HANDLED),
        ("delayed", "a million delayed events", sustain(1_000_000), of(Scenario::Delayed), DELAYED),
        ("replay", "bulk replay", drain(30_000), of(Scenario::Replay), REPLAYED),
        ("loop-batch", "drain loop, marking batches", drain(200_000), of(Scenario::MarkBatches), HANDLED),
        ("retention", "retention", drain(300_000), of(Scenario::Retention), RATE),
        ("trail", "the trail on", drain(100_000), Setup { trail: true, ..plain() }, BOTH_WAYS),
        ("cli", "command line", sustain(200_000), of(Scenario::CommandLine), PIPED),
    ];
    let distant = [
        ("distant-drain", "2 ms away", drain(200_000), plain(), BOTH_WAYS),
        ("distant-write", "2 ms away", small_transactions(8), plain(), COMMITS),
    ];
    let on_sqlite = [("latency", "latency", latency(Step::Latency), plain(), PERCENTILES)];

    let mut workloads = Vec::new();
    for (store, prefix, label, cases) in [
        (Store::Postgres, "", "PostgreSQL", &on_both[..]),
        (Store::DistantPostgres, "", "PostgreSQL", &distant),
        (Store::Sqlite, "sqlite-", "SQLite", &on_both),
        (Store::Sqlite, "sqlite-", "SQLite", &on_sqlite),
    ] {
        for (name, title, job, setup, rows) in cases.iter().cloned() {
            let workload = Workload::new(format!("{prefix}{name}"), store).group(Group::Wide).ours(SENDOFF, job, setup);
            workloads.push(rows.iter().fold(workload, |workload, (what, figure)| {
                workload.row(&format!("{label}, {title}: {what}"), SENDOFF, figure)
            }));
        }
    }
    workloads
}
