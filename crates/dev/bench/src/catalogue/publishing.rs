//! Each way of publishing on PostgreSQL: the time to the handler, and SQL's throughput against the library's.

use super::*;
use crate::{
    comparison::Target::{AtLeast, AtMost},
    ours::Via,
};

const JOINED: &str = "joined";
const FROM_BEGIN: [(&str, &str); 2] = [("p50", "p50_ms"), ("p99", "p99_ms")];
const FROM_COMMIT: [(&str, &str); 2] = [("p50", "commit_p50_ms"), ("p99", "commit_p99_ms")];

pub fn list_workloads() -> Vec<Workload> {
    let (together, apart) = (latency(Step::Latency), latency(Step::LatencyApart));
    let sparse = Job { seconds: 20.0, events_per_second: 1, ..apart.clone() };
    let joined = || Setup::via(Via::CallersTransaction);
    let peers = |ratio| (Against::BestPeer, ratio);
    vec![
        Workload::new("latency-apart", Store::Postgres)
            .race(apart.clone(), &[OUTBOX, RIVER])
            .ours(JOINED, apart.clone(), joined())
            .add_latency_rows("BEGIN to handler across processes, caller's transaction", JOINED, FROM_BEGIN, peers(1.1))
            .add_latency_rows("BEGIN to handler across processes, unit of work", SENDOFF, FROM_BEGIN, peers(1.1)),
        Workload::new("latency", Store::Postgres)
            .race(together.clone(), &[OBIX, OUTBOX])
            .ours(JOINED, together, joined())
            .ours("joined-apart", apart.clone(), joined())
            .add_latency_rows("BEGIN to handler in one process, unit of work", SENDOFF, FROM_BEGIN, peers(1.5))
            .add_latency_rows(
                "BEGIN to handler in one process, caller's transaction",
                JOINED,
                FROM_BEGIN,
                (Against::Entrant("joined-apart"), 1.0),
            ),
        Workload::new("sql-latency", Store::Postgres)
            .add_peers(&sparse, &[OUTBOX, RIVER])
            .ours(SENDOFF, sparse, Setup::via(Via::SqlFunction))
            .add_latency_rows("BEGIN to handler, one event a second from SQL", SENDOFF, FROM_BEGIN, peers(1.3)),
        Workload::new("distant-latency", Store::DistantPostgres)
            .race(apart.clone(), &[OUTBOX, RIVER])
            .ours(JOINED, apart, joined())
            .add_latency_rows("Commit to handler 2 ms away, caller's transaction", JOINED, FROM_COMMIT, peers(1.0))
            .add_latency_rows("Commit to handler 2 ms away, unit of work", SENDOFF, FROM_COMMIT, peers(1.0)),
        compare_sql_with_library("sql-write", "row and event, 8 writers", small_transactions(8), 0.9),
        compare_sql_with_library("sql-batch", "batch publish", batches(), 0.7),
    ]
}

fn compare_sql_with_library(name: &str, title: &str, job: Job, min_ratio: f64) -> Workload {
    Workload::new(name, Store::Postgres)
        .ours("library", job.clone(), Setup::via(Via::CallersTransaction))
        .ours("sql", job, Setup::via(Via::SqlFunction))
        .row(&format!("PostgreSQL {title}, from SQL against the library"), "sql", EVENTS)
        .against(Against::Entrant("library"))
        .target(AtLeast(min_ratio))
}

impl Workload {
    fn add_latency_rows(
        self,
        title: &str,
        entrant: &'static str,
        percentiles: [(&str, &'static str); 2],
        (against, max_ratio): (Against, f64),
    ) -> Self {
        percentiles.into_iter().fold(self, |workload, (percentile, figure)| {
            workload.row(&format!("{title}, {percentile}"), entrant, figure).against(against).target(AtMost(max_ratio))
        })
    }
}
