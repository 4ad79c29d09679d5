//! The warnings of `sendoff subscriber reset`, and subscribers that keep their events.

use crate::support::*;
use sendoff::Subscriber;
use sendoff_test_harness::{Probe, run_scenario};

/// Runs `subscriber` as an application does, until it is idle.
fn run_subscriber(cli: &Cli, subscriber: Subscriber) {
    run_scenario(async { Ok(cli.db().open().await?.worker().subscribe(subscriber).run_due().await?) });
}

/// The stderr of a successful reset.
fn run_reset(cli: &Cli, args: &[&str]) -> String {
    let outcome = cli.start(&[&["subscriber", "reset"], args].concat()).finish();
    let stderr = outcome.stderr.clone();
    assert_eq!(outcome.ok(), "");
    stderr
}

on!(sqlite, postgres => reset_warns_only_if_pruned_events_had_its_types via Cli::with_migrated);
fn reset_warns_only_if_pruned_events_had_its_types(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..3, 1));
    cli.drain("of-a", &["--type", "a"]);
    cli.drain("of-b", &["--type", "b"]);
    cli.ok(&["maintain", "--retention", "0s"]);

    let stderr = run_reset(cli, &["of-a"]);
    assert_contains(&stderr, &["warning: events are missing", "through position 3"]);
    assert_eq!(stderr.lines().count(), 2, "{stderr}");
    assert_eq!(run_reset(cli, &["of-a", "--to", "3"]), "of-a continues after position 3\n");
    assert_eq!(run_reset(cli, &["of-b"]), "of-b continues after position 3\n");
    let expected =
        serde_json::json!({ "id": "of-a", "position": 3, "has_missing_events": true, "has_inbox_records": false });
    assert_eq!(cli.json(&["subscriber", "reset", "of-a"]), [expected]);
}

on!(sqlite, postgres => reset_warns_if_deduplication_will_skip_events via Cli::with_migrated);
fn reset_warns_if_deduplication_will_skip_events(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..3, 1));
    run_subscriber(cli, Probe::default().main().deduplicate());
    assert_contains(&run_reset(cli, &["main"]), &["warning: deduplication will skip", "rebuild"]);
    assert_eq!(cli.json(&["subscriber", "reset", "main"])[0]["has_inbox_records"], true);
    assert_eq!(run_reset(cli, &["main", "--to", "now"]), "main continues after position 3\n");
}

on!(sqlite, postgres => maintain_keeps_declared_events_until_the_declaration_is_forgotten via Cli::with_migrated);
fn maintain_keeps_declared_events_until_the_declaration_is_forgotten(cli: &Cli) {
    cli.publish(&build_event_lines("other", 0..1, 1));
    cli.publish(&build_event_lines("a", 1..4, 1));
    run_subscriber(cli, Probe::default().main().types(["a"]).keep_events());
    let pass = cli.start(&["maintain", "--retention", "0s"]).finish();
    assert_contains(&pass.stderr, &["main keeps the log"]);
    assert_contains(&pass.ok(), &["deleted 1 event,"]);

    cli.ok(&["maintain", "--forget", "main"]);
    assert_contains(&cli.ok(&["maintain", "--retention", "0s"]), &["deleted 3 events"]);
}
