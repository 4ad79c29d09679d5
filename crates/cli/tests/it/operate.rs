use crate::{dlq::fail_with, support::*};

#[test]
fn unknown_lag_is_null_in_json_and_fails_the_check() {
    let cli = Cli::with_migrated(Db::sqlite());
    cli.drain("c", &["--type", "a"]);
    cli.publish(&build_event_lines("other", 0..1, 1));
    let connection = sendoff::sqlite::rusqlite::Connection::open(cli.url.trim_start_matches("sqlite://")).unwrap();
    connection.execute_batch("UPDATE sqlite_sequence SET seq = 3000000 WHERE name = 'sendoff_outbox'").unwrap();
    cli.publish(&build_event_lines("a", 0..1, 1));
    let subscriber = cli.subscriber("c");
    assert!(subscriber["lag_seconds"].is_null() && subscriber["lag_unknown"] == true, "{subscriber}");
    assert_contains(&cli.ok(&["status"]), &["0+", "unknown"]);
    assert_contains(&cli.fails(&["status", "--check", "--max-lag", "1000d"]), &["c has an unknown lag"]);
}

on!(sqlite, postgres => a_subscriber_is_paused_resumed_and_removed via Cli::with_migrated);
fn a_subscriber_is_paused_resumed_and_removed(cli: &Cli) {
    cli.drain("c", &["--type", "a"]);
    cli.publish(&build_event_lines("a", 0..2, 1));
    cli.ok(&["subscriber", "pause", "c"]);
    assert_contains(&cli.ok(&["subscriber", "list"]), &["command", "(paused)"]);
    let paused = cli.start(&["consume", "c", "--until-idle"]).finish();
    assert_contains(&paused.stderr, &["sendoff subscriber resume"]);
    assert_eq!(paused.ok(), "");
    assert_eq!(cli.json(&["subscriber", "resume", "c"])[0]["paused"], false);
    assert_eq!(parse_numbers(&cli.drain("c", &[])), [0, 1]);
    cli.ok(&["subscriber", "remove", "c"]);
    assert!(cli.json(&["subscriber", "list"]).is_empty());
    for verb in ["pause", "resume", "reset", "remove"] {
        assert_contains(&cli.fails(&["subscriber", verb, "c"]), &["no subscriber named \"c\""]);
    }
}

on!(sqlite, postgres => a_reset_moves_to_the_beginning_a_position_a_time_or_now via Cli::with_migrated);
fn a_reset_moves_to_the_beginning_a_position_a_time_or_now(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..3, 1));
    cli.drain("c", &[]);
    let cases: [(&[&str], &[u64]); 5] = [
        (&[], &[0, 1, 2]),
        (&["--to", "2"], &[2]),
        (&["--to", "2001-01-01T00:00:00+02:00"], &[0, 1, 2]),
        (&["--to", "2999-01-01T00:00:00Z"], &[]),
        (&["--to", "now"], &[]),
    ];
    for (to, expected) in cases {
        cli.ok(&[&["subscriber", "reset", "c"], to].concat());
        assert_eq!(parse_numbers(&cli.drain("c", &[])), expected, "{to:?}");
    }
    assert_contains(&cli.fails(&["subscriber", "reset", "c", "--to", "4"]), &["past the end"]);
    assert_contains(
        &cli.fails_with_usage_error(&["subscriber", "reset", "c", "--to", "2030-01-31"]),
        &["with its zone"],
    );
}

on!(sqlite, postgres => an_event_shows_its_delivery_state_and_its_trail via Cli::with_migrated);
fn an_event_shows_its_delivery_state_and_its_trail(cli: &Cli) {
    cli.drain("idle", &[]);
    cli.run_with_stdin(&["publish", "--trail"], build_exact_event()).ok();
    let event = parse_json_lines(&cli.drain("fine", &["--trail"])).remove(0);
    fail_with(cli, "broken", "no disk", &["--trail"]);
    let args = ["event", "show", event["event_id"].as_str().unwrap()];
    assert_contains(&cli.ok(&args), &[EXACT, "no disk", "published"]);
    let report = cli.json(&args).remove(0);
    let deliveries = report["publications"][0]["deliveries"].as_array().unwrap();
    assert_eq!(deliveries.iter().map(|it| &it["state"]).collect::<Vec<_>>(), ["dead", "done", "pending"]);

    let summary = cli.json(&["trail", "--window", "10m"]);
    assert_eq!(summary.iter().map(|it| &it["outcome"]).collect::<Vec<_>>(), ["published", "failed", "handled"]);
    assert_eq!(cli.ok(&["trail"]).lines().count(), 4);
    let capped = cli.start(&["trail", "--limit", "1"]).finish();
    assert_contains(&capped.stderr, &["only the newest 1 ", "--limit"]);
    assert_eq!(capped.ok().lines().count(), 2);
    assert_eq!(cli.json(&["maintain", "--trail-retention", "0s"])[0]["trail"], 3);
    assert_contains(&cli.fails(&["event", "show", "00000000-0000-4000-8000-000000000000"]), &["no event"]);
}

on!(sqlite, postgres => maintain_deletes_only_what_is_old_and_finished via Cli::with_migrated);
fn maintain_deletes_only_what_is_old_and_finished(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..3, 1));
    cli.drain("c", &[]);
    cli.publish(&build_event_lines("a", 3..4, 1));
    assert_contains(&cli.ok(&["maintain"]), &["deleted 0 events"]);
    assert_eq!(cli.json(&["maintain", "--retention", "0s"])[0]["events"], 3);
    assert_contains(&cli.ok(&["status"]), &["1 event kept of 4", "Retention waits for: c"]);
    assert_eq!(parse_numbers(&cli.drain("c", &[])), [3]);
}
