use crate::support::*;
use serde_json::json;
use std::time::{Duration, Instant};

/// Events with distinct keys whose payloads are `0..count`, of the tenants `t0` and `t1` in turn.
fn build_tenant_lines(count: u64) -> String {
    let build_event =
        |n| json!({ "event_type": "a", "key": format!("k{n}"), "tenant_id": format!("t{}", n % 2), "payload": n });
    (0..count).map(|n| format!("{}\n", build_event(n))).collect()
}

/// Runs two processes with each limit, and `options`. `cli` must have 12 events of [`build_tenant_lines`].
fn check_each_limit(cli: &Cli, options: &[&str]) {
    // `mkdir` fails if another command has the directory, and the event then becomes a dead letter.
    let lock_all = "mkdir all && cat && sleep 0.02 && rmdir all";
    let lock_tenant = r#"line=$(cat); tenant=$(echo "$line" | grep -o '"t[01]"')
        mkdir $tenant && echo "$line" && sleep 0.02 && rmdir $tenant"#;
    let cases: [(&str, &[&str], u64); 4] = [
        ("--rate-limit", &["20/s"], 550),
        ("--tenant-rate-limit", &["600/min"], 500),
        ("--global-concurrency", &["1", "--exec", lock_all], 240),
        ("--tenant-concurrency", &["1", "--exec", lock_tenant], 120),
    ];
    for (flag, values, min_millis) in cases {
        let name = flag.trim_start_matches('-');
        let args = [&["consume", name, "--until-idle", "--max-attempts", "1", flag], values, options].concat();
        let started_at = Instant::now();
        let printed = [cli.start(&args), cli.start(&args)].map(|process| process.finish().ok()).concat();
        assert!(started_at.elapsed() >= Duration::from_millis(min_millis), "{flag} was exceeded");
        assert_eq!(parse_numbers(&printed), Vec::from_iter(0..12), "{flag}");
    }
}

on!(sqlite, postgres => each_limit_holds_across_processes via Cli::with_migrated);
fn each_limit_holds_across_processes(cli: &Cli) {
    cli.publish(&build_tenant_lines(12));
    check_each_limit(cli, &[]);
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn each_limit_holds_on_a_bus() {
    let (redis, cli) = (sendoff_test_support::Redis::start(), Cli::with_migrated(Db::sqlite()));
    cli.publish(&build_tenant_lines(12));
    cli.ok(&["relay", "--bus", &redis.url(), "--until-idle"]);
    check_each_limit(&cli, &["--bus", &redis.url()]);

    let error = Cli::with_url("").fails(&["consume", "c", "--bus", &redis.url(), "--rate-limit", "1/s"]);
    assert_contains(&error, &["a limit", "--database"]);
}

#[test]
fn zero_or_malformed_limit_is_a_usage_error() {
    let cli = Cli::with_url("");
    let cases = [
        ("--rate-limit", "0/s", "above 0"),
        ("--rate-limit", "20", "such as 20/s"),
        ("--tenant-rate-limit", "1/0s", "above 0"),
        ("--global-concurrency", "0", "1.."),
        ("--tenant-concurrency", "many", "invalid"),
    ];
    for (flag, value, cause) in cases {
        assert_contains(&cli.fails_with_usage_error(&["consume", "c", flag, value]), &[flag, cause]);
    }
}

on!(sqlite, postgres => status_names_the_limit_that_events_wait_for via Cli::with_migrated);
fn status_names_the_limit_that_events_wait_for(cli: &Cli) {
    cli.publish(&build_tenant_lines(6));
    let consume = cli.start(&["consume", "c", "--tenant-rate-limit", "1/h"]);
    wait_until_blocking("the reason", || cli.subscriber("c")["waiting_for"] == json!(["tenant_rate_limit"]));
    wait_until_blocking("each tenant's first event", || cli.counts("c") == [4, 0, 0]);
    assert_contains(&cli.ok(&["status"]), &["c is waiting for: tenant rate limit"]);
    assert_contains(&cli.fails(&["status", "--check", "--max-lag-events", "0"]), &["waiting for: tenant rate limit"]);
    assert_eq!(parse_numbers(&consume.interrupt().ok()), [0, 1]);
}
