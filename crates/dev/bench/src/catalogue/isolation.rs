//! The workloads that show whether tenants, keys and transactions are isolated from each other.

use super::*;
use crate::{
    comparison::Target::{AtLeast, AtMost},
    ours::{BacklogLimit, Isolation, Lanes, RATE_LIMIT_BURST, Scenario},
};

pub fn list_workloads() -> Vec<Workload> {
    let mut workloads = Vec::new();
    for (store, prefix, label) in [(Store::Postgres, "", "PostgreSQL"), (Store::Sqlite, "sqlite-", "SQLite")] {
        let create_workload = |name| Workload::new(format!("{prefix}{name}"), store);
        let mut on_store = [
            define_small_tenant(create_workload("small-tenant")),
            define_limited_small_tenant(create_workload("small-tenant-limited")),
            define_failing_keys(create_workload("failing-keys")),
            define_held(create_workload("held")),
            define_tenant_drain(create_workload("tenant-drain")),
            define_upserts(create_workload("upserts")),
            define_limit(create_workload("rate-limit"), "rate limit of 200/s", Isolation::RateLimit, RATE_LIMIT_BURST),
            define_limit(create_workload("concurrency-limit"), "concurrency of 12", Isolation::ConcurrencyLimit, 0.0),
            define_many_tenants(create_workload("many-tenants")),
        ];
        for row in on_store.iter_mut().flat_map(|workload| &mut workload.rows) {
            row.title = format!("{label}, {}", row.title);
        }
        workloads.extend(on_store);
    }
    let bus_drain = Workload::new("bus-drain", Store::PostgresAndRedis)
        .ours(SENDOFF, sustain(50_000), Setup::of(Scenario::BusDrain))
        .row("Redis, drain by a bus subscriber", SENDOFF, DELIVERIES);
    workloads.push(bus_drain);
    workloads.into_iter().map(|workload| workload.group(Group::Isolation)).collect()
}

fn create_setup(scenario: Isolation, tenant_count: Option<u64>) -> Setup {
    Setup { tenant_count, ..Setup::of(Scenario::Isolation(scenario)) }
}

/// Gives each event its own key.
fn with_unique_keys(job: Job) -> Job {
    Job { keys: Some(u64::MAX), ..job }
}

fn add_small_tenant(workload: Workload, name: &'static str, limit: BacklogLimit) -> Workload {
    workload.ours(name, with_unique_keys(drain(100_000)), create_setup(Isolation::SmallTenant(limit), Some(1)))
}

fn define_small_tenant(workload: Workload) -> Workload {
    add_small_tenant(workload, SENDOFF, BacklogLimit::None)
        .row("small tenant behind 100,000 events: first start", SENDOFF, "first_start_ms")
        .target(AtMost(3000.0))
        .row("small tenant behind 100,000 events: slowest later start", SENDOFF, "later_start_max_ms")
        .target(AtMost(200.0))
}

fn define_limited_small_tenant(workload: Workload) -> Workload {
    let workload = add_small_tenant(workload, "subscriber", BacklogLimit::Subscriber);
    add_small_tenant(workload, "tenant", BacklogLimit::Tenant)
        .row("small tenant behind a limit of 10/s: first start", "subscriber", "first_start_ms")
        .target(AtMost(3000.0))
        .row("small tenant behind a tenant limit of 10/s: first start", "tenant", "first_start_ms")
        .target(AtMost(3000.0))
}

fn define_failing_keys(workload: Workload) -> Workload {
    workload
        .ours(SENDOFF, with_unique_keys(drain(10_000)), create_setup(Isolation::FailingKeys, None))
        .row("100 healthy keys behind 10,000 failing ones: last start", SENDOFF, "last_start_ms")
        .target(AtMost(1000.0))
}

fn define_held(workload: Workload) -> Workload {
    let job = Job { keys: Some(1), ..drain(100_000) };
    workload
        .ours("plain", job.clone(), Setup::default())
        .ours(SENDOFF, job, create_setup(Isolation::HoldAndRelease, None))
        .row("100,000 events held behind a dead letter, against a drain", SENDOFF, "held_per_s")
        .against(Against::EntrantFigure("plain", DELIVERIES))
        .target(AtLeast(0.5))
        .row("100,000 held events released, against a drain", SENDOFF, DELIVERIES)
        .against(Against::Entrant("plain"))
        .target(AtLeast(0.5))
}

fn define_tenant_drain(workload: Workload) -> Workload {
    let create_drain = |tenant_count| create_setup(Isolation::DrainCountingRows, tenant_count);
    let mut workload = workload.ours("plain", drain(200_000), create_drain(None));
    for (name, title, tenant_count) in [("1", "one tenant", 1), ("1000", "1,000 tenants", 1000)] {
        workload = workload
            .ours(name, drain(200_000), create_drain(Some(tenant_count)))
            .row(&format!("{title}: drain"), name, DELIVERIES)
            .against(Against::Entrant("plain"))
            .target(AtLeast(0.9))
            .row(&format!("{title}: rows written"), name, "rows_written")
            .target(AtMost(0.0));
    }
    workload
}

fn define_upserts(workload: Workload) -> Workload {
    let job = with_unique_keys(sustain(10_000));
    let workload = workload
        .ours("serial", job.clone(), create_setup(Isolation::UpsertsSerially, None))
        .ours(SENDOFF, job, create_setup(Isolation::UpsertsOnTwoWorkers, None))
        .row("upserts on 20 rows by two workers, against one with concurrency 1", SENDOFF, DELIVERIES)
        .against(Against::Entrant("serial"))
        .target(AtLeast(0.5));
    // SQLite has one lock, so it cannot deadlock.
    if workload.store == Store::Sqlite {
        return workload;
    }
    workload.row("upserts on 20 rows by two workers: deadlocks", SENDOFF, "deadlock_count").target(AtMost(0.0))
}

fn define_limit(mut workload: Workload, limit: &str, scenario: fn(Lanes) -> Isolation, burst: f64) -> Workload {
    for (name, title, lanes) in [("one-lane", "one lane", Lanes::One), ("all-lanes", "all lanes", Lanes::All)] {
        workload = workload
            .ours(name, Job { seconds: 5.0, ..sustain(0) }, create_setup(scenario(lanes), None))
            .row(&format!("{limit}, three workers, {title}: used"), name, "used_percent")
            .target(AtLeast(90.0))
            .row(&format!("{limit}, three workers, {title}: calls in excess"), name, "excess_count")
            .target(AtMost(burst));
    }
    workload
}

fn define_many_tenants(workload: Workload) -> Workload {
    let job = Job { seconds: 12.0, ..with_unique_keys(drain(200_000)) };
    workload
        .ours(SENDOFF, job.clone(), create_setup(Isolation::DrainCountingRows, Some(100_000)))
        .ours("limited", job, create_setup(Isolation::DrainWithTenantLimits, Some(100_000)))
        .row("100,000 tenants: peak memory", SENDOFF, "peak_rss_mib")
        .target(AtMost(100.0))
        .row("100,000 tenants with tenant limits: peak memory", "limited", "peak_rss_mib")
        .target(AtMost(100.0))
        .row("100,000 tenants with tenant limits: drain", "limited", DELIVERIES)
}
