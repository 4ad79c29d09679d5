use crate::{dlq::fail_with, support::*};
use sendoff_test_support::Redis;

fn events_reach_the_bus(cli: &Cli) {
    let (redis, elsewhere) = (Redis::start(), Cli::with_url(""));
    let bus = redis.url();
    cli.publish(&(build_event_lines("a", 0..2000, 7) + &build_exact_event()));
    cli.drain("c", &[]);
    assert_eq!(elsewhere.drain("early", &["--bus", &bus]), "", "consume must not relay");
    cli.ok(&["relay", "--bus", &bus, "--until-idle"]);
    let relay = cli.json(&["subscriber", "list"]).pop().unwrap();
    assert_eq!((&relay["kind"], &relay["processed"]), (&"relay".into(), &2001.into()));

    elsewhere.run_with_closed_stdout(&["consume", "c", "--bus", &bus, "--type", "a", "--max-attempts", "1"]).quiet();
    assert_eq!(parse_numbers(&elsewhere.drain("c", &["--bus", &bus, "--type", "a"])), Vec::from_iter(0..2000));
    assert_eq!(elsewhere.drain("c", &["--bus", &bus, "--type", "a"]), "");
    assert_contains(&elsewhere.drain("big", &["--bus", &bus, "--type", "big.*"]), &[EXACT]);
    assert_eq!(elsewhere.drain("late", &["--bus", &bus, "--from-now"]), "");
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn events_reach_the_bus_from_sqlite() {
    events_reach_the_bus(&Cli::with_migrated(Db::sqlite()));
}

#[test]
#[ignore = "needs PostgreSQL and Redis; run `cargo xtask test`"]
fn events_reach_the_bus_from_postgres() {
    events_reach_the_bus(&Cli::with_migrated(Db::postgres()));
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn the_dead_letters_of_a_bus_are_listed_replayed_and_resolved() {
    let (redis, cli) = (Redis::start(), Cli::with_migrated(Db::sqlite()));
    let bus = redis.url();
    cli.publish(&(build_exact_event() + &build_event_lines("a", 0..2, 2)));
    cli.ok(&["relay", "--bus", &bus, "--until-idle"]);
    fail_with(&cli, "c", "card declined", &["--bus", &bus, "--trail"]);
    assert_eq!(cli.json(&["trail"])[0]["route"], "bus");
    let dlq = |args: &[&str]| cli.ok(&[&["dlq"], args, &["--bus", &bus]].concat());

    assert_contains(&dlq(&["list", "--json", "--error", "DECLINED"]), &[EXACT]);
    assert_eq!(dlq(&["list", "--limit", "2"]).lines().count(), 3);
    let letters = cli.json(&["dlq", "--bus", &bus, "list", "--type", "a"]);
    let id = letters[1]["id"].as_str().unwrap();
    assert_contains(&dlq(&["show", id]), &[letters[1]["event"]["event_id"].as_str().unwrap(), "card declined"]);
    assert_contains(&cli.fails(&["dlq", "resolve", id, "1-1", "--bus", &bus]), &["nothing was resolved", "1-1"]);
    assert_contains(&cli.fails(&["dlq", "list", "--state", "held", "--bus", &bus]), &["only dead letters"]);
    assert_eq!(dlq(&["resolve", id]), "resolved 1 dead letter\n");
    assert_eq!(dlq(&["replay", "--all", "--dry-run"]), "would replay 2 dead letters\n");
    assert_eq!(dlq(&["replay", "--subscriber", "c"]), "replayed 2 dead letters\n");
    let replayed = cli.drain("c", &["--bus", &bus]);
    assert_contains(&replayed, &[EXACT]);
    assert_eq!((replayed.lines().count(), &*dlq(&["list"])), (2, ""));

    let remove = ["subscriber", "remove", "c", "--bus", &bus];
    cli.ok(&remove);
    assert_contains(&cli.fails(&remove), &["no subscriber named \"c\""]);
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn a_relay_waits_for_its_bus() {
    let (mut redis, cli) = (Redis::start(), Cli::with_migrated(Db::sqlite()));
    redis.kill();
    cli.publish(&build_event_lines("a", 0..3, 1));
    let relay = cli.start(&["relay", "--bus", &redis.url()]);
    assert_contains(&relay.wait_for_stderr_line(""), &["failed; retrying"]);
    redis.restart();
    wait_until_blocking("the relay", || cli.json(&["subscriber", "list"])[0]["processed"] == 3);
    relay.interrupt().ok();
    assert_eq!(parse_numbers(&cli.drain("c", &["--bus", &redis.url()])), [0, 1, 2]);
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn relay_continues_at_a_new_address_and_rejects_an_unknown_server() {
    let (redis, unknown, cli) = (Redis::start(), Redis::start(), Cli::with_migrated(Db::sqlite()));
    for (range, url) in [(0..3, redis.url()), (3..6, redis.url().replace("127.0.0.1", "localhost"))] {
        cli.publish(&build_event_lines("a", range, 1));
        cli.ok(&["relay", "--bus", &url, "--until-idle"]);
    }
    assert_eq!(parse_numbers(&cli.drain("c", &["--bus", &redis.url()])), [0, 1, 2, 3, 4, 5]);
    assert_contains(&cli.fails(&["relay", "--bus", &unknown.url(), "--until-idle"]), &["`name=redis:127.0.0.1:"]);
    assert_eq!(cli.json(&["subscriber", "list"]).len(), 1);
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn status_shows_and_checks_the_lag_on_a_partitioned_bus() {
    let (redis, cli, elsewhere) = (Redis::start(), Cli::with_migrated(Db::sqlite()), Cli::with_url(""));
    let bus = format!("{}?partitions=4", redis.url());
    assert_eq!(elsewhere.ok(&["status", "--bus", &bus]), "No subscribers yet.\n");
    elsewhere.drain("c", &["--bus", &bus]);
    cli.publish(&build_event_lines("a", 0..20, 7));
    cli.ok(&["relay", "--bus", &bus, "--until-idle"]);
    assert_contains(&elsewhere.ok(&["status", "--bus", &bus]), &["REPLICAS", " 20 "]);
    assert_eq!(elsewhere.json(&["status", "--bus", &bus])[0]["subscribers"][0]["lag_events"], 20);
    let check = ["status", "--bus", &bus, "--check", "--max-lag-events", "19", "--max-lag", "0s"];
    assert_contains(
        &elsewhere.fails(&check),
        &["c is 20 events behind (no replica runs it)", "behind (no replica runs it); c is"],
    );
    assert_contains(&elsewhere.fails(&["status", "--bus", &redis.url()]), &["`partitions=4`"]);

    assert_eq!(elsewhere.drain("c", &["--bus", &bus]).lines().count(), 20);
    elsewhere.ok(&check);
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn unordered_consumer_runs_two_events_of_one_key_at_once() {
    let (redis, cli, directory) = (Redis::start(), Cli::with_migrated(Db::sqlite()), tempfile::tempdir().unwrap());
    let bus = redis.url();
    cli.publish(&build_event_lines("a", 0..2, 1));
    cli.ok(&["relay", "--bus", &bus, "--until-idle"]);
    // Each command ends only once both have started.
    let command = format!(
        "cd '{}' && touch $$ && until [ $(ls | wc -l) -eq 2 ]; do sleep 0.01; done",
        directory.path().display()
    );
    cli.drain("c", &["--bus", &bus, "--unordered", "--max-attempts", "1", "--exec", &command]);
    assert_eq!(cli.ok(&["dlq", "list", "--bus", &bus]), "");
    assert_eq!(directory.path().read_dir().unwrap().count(), 2);
}
