//! Idempotency keys, `event cancel` and `event erase`.

use crate::support::*;

const EVENT_ID: &str = "00000000-0000-4000-8000-000000000001";

on!(sqlite, postgres => publish_skips_and_counts_duplicates via Cli::with_migrated);
fn publish_skips_and_counts_duplicates(cli: &Cli) {
    cli.write("events", "{\"event_type\":\"a\",\"payload\":1,\"idempotency_key\":\"k\"}\n".repeat(2));
    let result = cli.json(&["publish", "events"]);
    let first_event_id = &cli.json(&["event", "list"])[0]["event"]["event_id"];
    assert_eq!(result, [serde_json::json!({ "published": 1, "duplicates": 1, "first_event_ids": [first_event_id] })]);
    assert_contains(&cli.start(&["publish", "events"]).finish().stderr, &["published 0 events", "2 duplicates"]);
    assert_eq!(cli.head(), 1);
}

on!(sqlite, postgres => cancel_says_whether_it_was_too_late via Cli::with_migrated);
fn cancel_says_whether_it_was_too_late(cli: &Cli) {
    cli.publish(&format!(
        r#"{{"event_id":"{EVENT_ID}","event_type":"a","payload":"due","key":"k","deliver_at":"2001-01-01T00:00:00Z"}}
           {{"event_type":"a","payload":"ahead","key":"k","deliver_at":"2999-01-01T00:00:00Z"}}"#
    ));
    assert_contains(&cli.fails(&["event", "cancel", EVENT_ID]), &["too late for 1 event"]);
    let expected = serde_json::json!({ "cancelled_count": 1, "too_late_count": 1 });
    assert_eq!(cli.json(&["event", "cancel", "--key", "k"]), [expected]);
    assert_contains(&cli.fails(&["event", "cancel", "--key", "unknown"]), &["no delayed event"]);
    cli.fails_with_usage_error(&["event", "cancel", EVENT_ID, "--key", "k"]);
    assert_eq!(parse_json_lines(&cli.drain("main", &[])).len(), 1);
    assert_eq!(cli.subscriber("main")["delayed"], 0);
}

on!(sqlite, postgres => erase_needs_confirmation_and_reaches_a_running_consumer via Cli::with_migrated);
fn erase_needs_confirmation_and_reaches_a_running_consumer(cli: &Cli) {
    cli.publish(&format!(r#"{{"event_id":"{EVENT_ID}","event_type":"a","payload":"secret","key":"k"}}"#));
    let consumer = cli.start(&["consume", "main", "--exec", "cat >> handled; sleep 600"]);
    wait_until_blocking("the handler has started", || cli.path("handled").exists());
    assert_contains(&cli.fails(&["event", "erase", "--key", "k"]), &["--yes", "--dry-run"]);
    assert_contains(&cli.ok(&["event", "erase", "--key", "k", "--dry-run"]), &["would erase 1 event"]);
    assert_contains(&cli.ok(&["event", "show", EVENT_ID]), &["secret"]);

    assert_contains(&cli.ok(&["event", "erase", "--key", "k", "--yes"]), &["erased 1 event", "main", "backups"]);
    let shown = cli.ok(&["event", "show", EVENT_ID]);
    assert!(shown.contains("erased") && !shown.contains("secret"), "{shown}");
    assert_contains(&cli.fails(&["event", "erase", "--tenant", "", "--yes"]), &["tenant_id must not be empty"]);
    consumer.interrupt().ok();
}
