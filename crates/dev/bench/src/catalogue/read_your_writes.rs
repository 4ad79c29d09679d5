//! What `wait_until_handled` adds to a handler's time.

use super::*;
use crate::ours::Scenario;

pub fn list_workloads() -> [Workload; 3] {
    let stores = [
        (Store::Postgres, "wait", "PostgreSQL"),
        (Store::Sqlite, "sqlite-wait", "SQLite"),
        (Store::Memory, "memory-wait", "Memory"),
    ];
    let rows = [("p50", "p50_ms"), ("p99", "p99_ms"), ("p50 of a first wait", "cold_p50_ms")];
    stores.map(|(store, name, label)| {
        let setup = Setup::of(Scenario::ReadYourWrites);
        let workload = Workload::new(name, store).group(Group::Wide).ours(SENDOFF, sustain(200), setup);
        rows.iter().fold(workload, |workload, (statistic, figure)| {
            let title = format!("{label}, read your writes, time after the handler: {statistic}");
            workload.row(&title, SENDOFF, figure).target(Target::AtMost(20.0))
        })
    })
}
