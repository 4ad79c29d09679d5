use crate::support::*;
use serde_json::json;

pub fn fail_with(cli: &Cli, name: &str, error: &str, options: &[&str]) {
    let command = format!("printf '{error}' >&2; exit 1");
    cli.drain(name, &[&["--exec", &command, "--max-attempts", "1", "--backoff", "1ms"], options].concat());
}

on!(sqlite, postgres => an_incident_is_seen_and_repaired via Cli::with_migrated);
fn an_incident_is_seen_and_repaired(cli: &Cli) {
    let command = "if [ -e down ]; then echo SMTP refused >&2; exit 1; fi; cat";
    let mailer = cli.start(&["consume", "mailer", "--exec", command, "--max-attempts", "2", "--backoff", "10ms"]);
    let handled = |count| wait_until_blocking("the events", || cli.subscriber("mailer")["processed"] == count);
    cli.publish(&build_event_lines("mail", 0..5, 5));
    handled(5);
    cli.ok(&["status", "--check"]);

    cli.write("down", "");
    cli.publish(&build_event_lines("mail", 5..20, 5));
    wait_until_blocking("dead letters", || cli.counts("mailer") == [0, 0, 5]);
    let shown = cli.ok(&["status"]);
    let row = shown.lines().find(|line| line.starts_with("mailer")).unwrap();
    assert_eq!(row.split_whitespace().take(6).collect::<Vec<_>>(), ["mailer", "0", "0", "5", "10", "5"]);
    assert_contains(&cli.fails(&["status", "--check"]), &["mailer has 5 dead letters"]);
    assert_eq!(cli.run_with_closed_stdout(&["status", "--check"]).code, Some(1));
    cli.ok(&["status", "--check", "--max-dead", "5"]);
    assert_contains(&cli.fails(&["status", "--check", "--max-dead", "5", "--max-lag-events", "9"]), &["10 events"]);
    assert_contains(&cli.fails(&["status", "--check", "--max-dead", "5", "--max-lag", "0s"]), &["s behind"]);
    assert_eq!(cli.json(&["dlq", "list", "--error", "smtp"]).len(), 5);

    std::fs::remove_file(cli.path("down")).unwrap();
    assert_eq!(cli.ok(&["dlq", "replay", "--error", "smtp", "--dry-run"]), "would replay 5 dead letters\n");
    assert_eq!(cli.counts("mailer"), [0, 0, 5]);
    assert_eq!(cli.ok(&["dlq", "replay", "--error", "smtp"]), "replayed 5 dead letters\n");
    handled(20);
    cli.ok(&["status", "--check", "--max-lag-events", "0"]);
    assert_eq!(cli.ok(&["dlq", "list"]), "");
    for (name, is_unknown) in [("mailer", false), ("mailr", true)] {
        let stderr = cli.start(&["dlq", "replay", "--subscriber", name]).finish().stderr;
        assert_eq!(stderr.contains("there is no subscriber named"), is_unknown, "{stderr}");
    }
    assert_eq!(parse_numbers(&mailer.interrupt().ok()), Vec::from_iter(0..20));
}

on!(sqlite, postgres => filters_and_ids_choose_dead_letters via Cli::with_migrated);
fn filters_and_ids_choose_dead_letters(cli: &Cli) {
    cli.publish(&(build_event_lines("a.x", 0..2, 9) + &build_event_lines("b", 2..3, 9)));
    fail_with(cli, "one", "100%% full", &[]);
    fail_with(cli, "two", "refused", &[]);
    let all = cli.json(&["dlq", "list"]);
    let id = all[4]["id"].to_string();
    let cases: [(&[&str], usize); 10] = [
        (&[], 6),
        (&["--subscriber", "one"], 3),
        (&["--type", "a.*"], 4),
        (&["--error", "%"], 3),
        (&["--error", "REFUSED", "--type", "b"], 1),
        (&["--older-than", "1h"], 0),
        (&["--newer-than", "1h"], 6),
        (&["--limit", "4"], 4),
        (&["--state", "retrying,held"], 0),
        (&[&id], 1),
    ];
    for (options, count) in cases {
        assert_eq!(cli.json(&[&["dlq", "list"], options].concat()).len(), count, "{options:?}");
    }
    assert_eq!(cli.json(&["dlq", "show", &id]), all[4..5]);
    assert_eq!(cli.json(&["dlq", "replay", &id, &id]), [json!({ "replayed": 1, "dry_run": false })]);
    assert_eq!(cli.json(&["dlq", "list", "--state", "retrying"])[0]["id"], all[4]["id"]);
    assert_eq!(cli.json(&["dlq", "resolve", "--all"])[0]["resolved"], 5);
}

on!(sqlite, postgres => a_change_needs_a_choice_and_known_ids via Cli::with_migrated);
fn a_change_needs_a_choice_and_known_ids(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..1, 1));
    fail_with(cli, "c", "no", &[]);
    let id = cli.json(&["dlq", "list"])[0]["id"].to_string();
    for verb in ["replay", "resolve"] {
        assert_contains(&cli.fails(&["dlq", verb]), &["--all"]);
        assert_contains(&cli.fails(&["dlq", verb, &id, "999"]), &["nothing was", "999"]);
        assert_contains(&cli.fails(&["dlq", verb, "1700-0"]), &["--bus"]);
        cli.fails_with_usage_error(&["dlq", verb, "--error", ""]);
        assert_contains(&cli.fails_with_usage_error(&["dlq", verb, "--older-than", "7"]), &["unit"]);
    }
    assert_contains(&cli.fails(&["dlq", "show", "999"]), &["no dead letter 999"]);
    assert_eq!(cli.counts("c"), [0, 0, 1]);
}

on!(sqlite, postgres => resolving_releases_the_key via Cli::with_migrated);
fn resolving_releases_the_key(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..3, 1));
    fail_with(cli, "c", "no", &[]);
    let id = cli.json(&["dlq", "list"])[0]["id"].to_string();
    cli.ok(&["dlq", "resolve", &id, "--by", "ada"]);
    assert_eq!(parse_numbers(&cli.drain("c", &[])), [1, 2]);
    assert_contains(&cli.ok(&["dlq", "show", &id]), &["resolved", "ada"]);
    assert_contains(&cli.fails(&["dlq", "replay", &id]), &["no open dead letter"]);
}

on!(sqlite, postgres => numbers_are_exact_and_control_codes_are_spelt_out via Cli::with_migrated);
fn numbers_are_exact_and_control_codes_are_spelt_out(cli: &Cli) {
    cli.publish(&(build_exact_event() + "{\"event_type\":\"a\",\"key\":\"\\u001b[2J\",\"payload\":\"\u{9b}2J\"}"));
    fail_with(cli, "c", r"\033[31mred\r\007", &[]);
    assert_contains(&cli.ok(&["dlq", "list", "--json"]), &[EXACT]);
    let letter = cli.json(&["dlq", "list", "--type", "a"]).remove(0);
    let (id, event_id) = (letter["id"].to_string(), letter["event"]["event_id"].as_str().unwrap());
    for args in [&["dlq", "list"][..], &["dlq", "show", &id], &["event", "show", event_id]] {
        let shown = cli.ok(args);
        assert_contains(&shown, &[r"\u{7}", r"\u{1b}[2J"]);
        // Only the whole error keeps its colour codes.
        assert_eq!(shown.contains(r"\u{1b}[31mred"), args.contains(&&*id));
        assert!(shown.chars().all(|c| c == '\n' || !c.is_control()), "{shown:?}");
    }
    cli.ok(&["dlq", "replay", "--all"]);
    assert_contains(&cli.drain("c", &[]), &[EXACT]);
}

#[test]
fn a_list_has_every_match_under_one_heading() {
    let cli = Cli::with_migrated(Db::sqlite());
    cli.publish(&build_event_lines("a", 0..1300, 1));
    fail_with(&cli, "c", "no", &[]);
    let listed = parse_json_lines(&cli.ok(&["dlq", "list", "--state", "all", "--json"]));
    assert!(listed.iter().map(|row| row["event"]["payload"].as_u64().unwrap()).eq(0..1300));
    assert_eq!(cli.ok(&["dlq", "list", "--state", "held", "--limit", "700"]).lines().count(), 701);
}

on!(sqlite, postgres => erased_dead_letter_is_shown_as_erased via Cli::with_migrated);
fn erased_dead_letter_is_shown_as_erased(cli: &Cli) {
    cli.publish(r#"{"event_type":"a","payload":1,"key":"k"}"#);
    fail_with(cli, "mailer", "refused", &[]);
    let id = cli.json(&["dlq", "list"])[0]["id"].to_string();
    cli.ok(&["event", "erase", "--key", "k", "--yes"]);
    let shown = cli.ok(&["dlq", "show", &id]);
    let state = shown.lines().find(|line| line.to_lowercase().starts_with("state"));
    assert_eq!(state.and_then(|line| line.split_whitespace().nth(1)), Some("erased"), "{shown}");
}
