use crate::support::*;
use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

/// The whole response, from the server that `url` names.
pub fn get(url: &str, path: &str) -> String {
    let address = url.strip_prefix("http://").unwrap().split('/').next().unwrap();
    let mut stream = TcpStream::connect(address).unwrap();
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").as_bytes())
        .unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn a_consumer_serves_metrics_and_readiness() {
    let cli = Cli::with_migrated(Db::sqlite());
    cli.publish(&build_event_lines("a", 0..3, 1));
    let consume = cli.start(&["consume", "c", "--metrics", "127.0.0.1:0"]);
    let url = consume.wait_for_stderr_line("metrics at ");
    wait_until_blocking("readiness", || get(&url, "/ready").starts_with("HTTP/1.1 200"));
    let caught_up = |page: &String| page.contains("sendoff_lag_events{subscriber=\"c\"} 0");
    let page = wait_for_value("no lag", || Some(get(&url, "/metrics")).filter(caught_up));
    assert_contains(&page, &["sendoff_attempts_total{", "sendoff_store_seconds_bucket{", "le=\"0.001\""]);
    consume.interrupt().ok();
}

#[test]
fn a_relay_without_its_bus_is_not_ready() {
    let cli = Cli::with_migrated(Db::sqlite());
    cli.publish(&build_event_lines("a", 0..1, 1));
    let bus = format!("redis://{}", crate::setup::unused_address());
    let relay = cli.start(&["relay", "--bus", &bus, "--metrics", "127.0.0.1:0"]);
    let url = relay.wait_for_stderr_line("metrics at ");
    let answer = wait_for_value("the outage", || Some(get(&url, "/ready")).filter(|answer| answer.contains("the bus")));
    assert!(answer.starts_with("HTTP/1.1 503"), "{answer}");
}

#[test]
fn an_address_in_use_names_the_option() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    assert_contains(
        &Cli::with_migrated(Db::sqlite()).fails(&["tail", "--metrics", &address]),
        &[&address, "--metrics"],
    );
}

#[test]
#[cfg(feature = "dashboard")]
fn the_dashboard_serves_on_loopback_and_needs_a_token_elsewhere() {
    let cli = Cli::with_migrated(Db::sqlite());
    cli.drain("mailer", &[]);
    assert_contains(&cli.fails(&["dashboard", "--listen", "0.0.0.0:0"]), &["--token"]);
    let args = ["dashboard", "--listen", "127.0.0.1:0"];
    let open = cli.start(&args);
    assert_contains(&get(&open.wait_for_stderr_line("dashboard at "), "/"), &["HTTP/1.1 200", "mailer"]);
    open.interrupt().ok();

    let token = "a-long-enough-secret-for-tests";
    let guarded = cli.start_with(&args, |command| command.env("SENDOFF_DASHBOARD_TOKEN", token));
    assert!(!get(&guarded.wait_for_stderr_line("dashboard at "), "/").contains("mailer"));
    assert!(!guarded.interrupt().stderr.contains(token));
    let help = cli.start_with(&["dashboard", "--help"], |command| command.env("SENDOFF_DASHBOARD_TOKEN", token));
    assert!(!help.finish().ok().contains(token));
}

#[test]
#[cfg(feature = "dashboard")]
fn dashboard_flags_restrict_access() {
    let cli = Cli::with_migrated(Db::sqlite());
    for (flag, search_status) in [("--read-only", "HTTP/1.1 200"), ("--hide-payloads", "HTTP/1.1 403")] {
        let dashboard = cli.start(&["dashboard", "--listen", "127.0.0.1:0", flag]);
        let url = dashboard.wait_for_stderr_line("dashboard at ");
        assert_contains(&get(&url, "/resolve"), &["HTTP/1.1 403", "read-only"]);
        assert_contains(&get(&url, "/dead-letters?error=a"), &[search_status]);
        dashboard.interrupt().ok();
    }
}

#[test]
#[cfg(feature = "dashboard")]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn dashboard_shows_the_bus_that_it_is_given() {
    let (cli, redis) = (Cli::with_migrated(Db::sqlite()), sendoff_test_support::Redis::start());
    let dashboard = cli.start(&["dashboard", "--listen", "127.0.0.1:0", "--bus", &redis.url()]);
    let url = dashboard.wait_for_stderr_line("dashboard at ");
    assert_contains(&get(&url, "/bus-dead-letters"), &["HTTP/1.1 200", "Nothing here"]);
    dashboard.interrupt().ok();
}
