//! The workloads that have targets. A peer runs only where it could lead the other peers.

use super::*;
use crate::{
    comparison::Target::{AtLeast, AtMost},
    ours::{Handler, Scenario, Via},
};

pub fn workloads(soak_seconds: f64) -> Vec<Workload> {
    vec![
        Workload::new("drain", Store::Postgres)
            .race(drain(400_000), &[OBIX])
            .ours("keyed", Job { keys: Some(10_000), ..drain(400_000) }, Setup::default())
            .row("PostgreSQL drain, keyless", SENDOFF, DELIVERIES)
            .versus_peers(AtLeast(5.0))
            .row("PostgreSQL drain, 10,000 keys", "keyed", DELIVERIES)
            .versus_peers(AtLeast(5.0)),
        Workload::new("fanout", Store::Postgres)
            .race(Job { subscribers: 8, ..drain(200_000) }, &[OBIX])
            .row("PostgreSQL fan-out to 8 subscribers", SENDOFF, DELIVERIES)
            .versus_peers(AtLeast(15.0))
            .row("WAL for an event delivered to 8 subscribers", SENDOFF, "wal_bytes")
            .versus_peers(AtMost(1.1)),
        write(8),
        write(64),
        Workload::new("batch", Store::Postgres)
            .race(batches(), &[PGMQ])
            .row("PostgreSQL batch publish", SENDOFF, EVENTS)
            .versus_peers(AtLeast(1.5)),
        Workload::new("sustained", Store::Postgres)
            .race(Job { writers: 4, per_transaction: 100, ..sustain(150_000) }, &[OBIX, PGMQ])
            .row("PostgreSQL sustained, 4 writers of 100 events a transaction", SENDOFF, DELIVERIES)
            .versus_peers(AtLeast(2.0)),
        Workload::new("transactional", Store::Postgres)
            .ours("loop", drain(5_000), Setup::of(Scenario::CommitPerEvent))
            .ours("each", drain(25_000), Setup { handler: Handler::Transactional, ..Setup::default() })
            .ours("batch", drain(150_000), Setup { handler: Handler::TransactionalBatch, ..Setup::default() })
            .row("Transactional handler, against a commit for each event", "each", DELIVERIES)
            .against(Against::Entrant("loop"))
            .target(AtLeast(3.0))
            .row("Transactional batch handler, against the same", "batch", DELIVERIES)
            .against(Against::Entrant("loop"))
            .target(AtLeast(20.0)),
        Workload::new("sqlite-drain", Store::Sqlite)
            .race(drain(200_000), &[APALIS])
            .row("SQLite drain", SENDOFF, DELIVERIES)
            .versus_peers(AtLeast(30.0)),
        Workload::new("sqlite-batch", Store::Sqlite)
            .race(batches(), &[APALIS])
            .row("SQLite batch publish", SENDOFF, EVENTS)
            .versus_peers(AtLeast(12.0)),
        Workload::new("sqlite-write", Store::Sqlite)
            .race(small_transactions(8), &[APALIS, RIVER])
            .ours("transact", small_transactions(8), Setup { via: Via::Closure, ..Setup::default() })
            .row("SQLite row and event, 8 writers, `transact`", "transact", TRANSACTIONS)
            .versus_peers(AtLeast(4.0))
            .row("SQLite row and event, 8 writers, `begin`", SENDOFF, TRANSACTIONS)
            .against(Against::BestPeer),
        Workload::new("memory", Store::Memory)
            .race(sustain(1_000_000), &[])
            .ours("prebuilt", sustain(1_000_000), Setup::of(Scenario::Prebuilt))
            .row("Memory, publish to handler", "prebuilt", DELIVERIES)
            .row("Memory, with building, encoding and decoding each payload", SENDOFF, DELIVERIES),
        Workload::new("idle", Store::CountingPostgres)
            .ours(SENDOFF, Job { subscribers: 50, seconds: 6.0, ..sustain(100) }, Setup::of(Scenario::Idle))
            .row("Idle worker with 50 subscribers, share of a core", SENDOFF, "cpu_percent")
            .target(AtMost(1.0))
            .row("Idle worker with 50 subscribers, queries", SENDOFF, "queries_per_s")
            .target(AtMost(20.0)),
        Workload::new("relay", Store::PostgresAndRedis)
            .ours("xadd", drain(150_000), Setup::of(Scenario::BareXadd))
            .ours(SENDOFF, drain(150_000), Setup::of(Scenario::Relay))
            .row("Relay from PostgreSQL to Redis, against pipelined XADD", SENDOFF, EVENTS)
            .against(Against::Entrant("xadd"))
            .target(AtLeast(0.6)),
        Workload::new("soak", Store::Postgres)
            .group(Group::Long)
            .ours(SENDOFF, Job { seconds: soak_seconds, ..latency(Step::Latency) }, Setup::of(Scenario::Soak))
            .row("Last minute's p99 with a writer and a snapshot held open", SENDOFF, "last_minute_p99_ms")
            .against(Against::Figure("first_minute_p99_ms"))
            .target(AtMost(1.5)),
        build_indexing_workload("search-index", Store::Postgres),
        build_indexing_workload("sqlite-search-index", Store::Sqlite),
        backlog("backlog", Store::Postgres),
        backlog("sqlite-backlog", Store::Sqlite),
    ]
}

fn write(writers: u32) -> Workload {
    let job = small_transactions(writers);
    let plain_sqlx = Setup::via(Via::CallersTransaction);
    let title = |how| format!("PostgreSQL row and event, {writers} writers, {how}");
    Workload::new(format!("write-{writers}"), Store::Postgres)
        .race(job.clone(), &[OBIX, PGMQ, OUTBOX, RIVER])
        .ours("joined", job.clone(), plain_sqlx.clone())
        .ours("no-event", Job { per_transaction: 0, ..job }, plain_sqlx)
        .row(&title("unit of work"), SENDOFF, TRANSACTIONS)
        .versus_peers(AtLeast(1.3))
        .row(&title("caller's transaction"), "joined", TRANSACTIONS)
        .versus_peers(AtLeast(1.3))
        .row(&title("unit of work against sqlx with no event"), SENDOFF, TRANSACTIONS)
        .against(Against::Entrant("no-event"))
        .target(AtLeast(0.85))
}

fn build_indexing_workload(name: &str, store: Store) -> Workload {
    let job = Job { writers: 4, per_transaction: 100, keys: Some(100_000), ..sustain(4_000_000) };
    Workload::new(name, store)
        .group(Group::Long)
        .ours(SENDOFF, job, Setup { has_request_ids: true, ..Setup::of(Scenario::IndexingShare) })
        .row("Percent of the time that the search index takes while 4 writers publish", SENDOFF, "indexing_percent")
        .target(AtMost(3.0))
}

fn backlog(name: &str, store: Store) -> Workload {
    let drain_orders = |events| Job { keys: Some(events / 10), ..drain(events) };
    let setup = Setup { has_request_ids: true, ..Setup::default() };
    let drains = Workload::new(name, store)
        .group(Group::Long)
        .ours("1m", drain_orders(1_000_000), setup.clone())
        .ours("10m", drain_orders(10_000_000), Setup { scenario: Some(Scenario::DrainThenAdmin), ..setup })
        .row("Backlog of 10 million, against 1 million", "10m", DELIVERIES)
        .against(Against::Entrant("1m"))
        .target(AtLeast(0.8))
        .row("Backlog of 10 million, peak memory against 1 million", "10m", "peak_rss_mib")
        .against(Against::Entrant("1m"))
        .target(AtMost(1.2))
        .row("Backlog of 10 million, peak memory", "10m", "peak_rss_mib")
        .target(AtMost(100.0));
    let views = [
        ("status", "status_ms"),
        ("event look-up", "event_ms"),
        ("search by key", "key_search_ms"),
        ("search by request id", "request_search_ms"),
        ("one page of a scan", "scan_ms"),
        ("group errors", "errors_ms"),
        ("list dead letters", "list_ms"),
        ("search dead letters", "search_ms"),
        ("count dead letters", "count_ms"),
        ("slowest command", "command_ms"),
        ("slowest dashboard page", "page_ms"),
    ];
    views.into_iter().fold(drains, |workload, (view, figure)| {
        workload.row(&format!("10 million events, 100,000 dead: {view}"), "10m", figure).target(AtMost(200.0))
    })
}
