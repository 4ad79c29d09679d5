//! `event list`, `dlq errors`, and the states that they and `event show` report.

use crate::support::*;
use serde_json::{Value, json};

fn list_field(cli: &Cli, args: &[&str], pointer: &str) -> Vec<Value> {
    cli.json(args).iter().map(|line| line.pointer(pointer).cloned().unwrap_or_default()).collect()
}

fn publish_orders(cli: &Cli, count: u64) {
    let build_line = |number: u64| {
        let (key, tenant_id) = (format!("order-{}", number % 5), format!("t{}", number % 2));
        let metadata = json!({ "request_id": format!("r/{number}") });
        format!(
            "{}\n",
            json!({ "event_type": "a.b", "payload": number, "key": key, "tenant_id": tenant_id, "metadata": metadata })
        )
    };
    cli.publish(&String::from_iter((0..count).map(build_line)));
}

on!(sqlite, postgres => event_list_searches_and_says_how_to_continue via Cli::with_migrated);
fn event_list_searches_and_says_how_to_continue(cli: &Cli) {
    publish_orders(cli, 300);
    let list_payloads = |options: &[&str]| list_field(cli, &[&["event", "list"], options].concat(), "/event/payload");
    assert_eq!(list_payloads(&[]), Vec::from_iter((250..300).rev()));
    assert_eq!(list_payloads(&["--key", "order-1"]).len(), 60);
    assert_eq!(list_payloads(&["--request-id", "r/29"]), [29]);
    assert_eq!(list_payloads(&["--tenant", "t0", "--type", "a.*", "--since", "1h", "--before", "6"]), [4, 2, 0]);
    assert!(list_payloads(&["--until", "1h"]).is_empty() && list_payloads(&["--type", "b"]).is_empty());
    assert_contains(&cli.start(&["event", "list", "--limit", "2"]).finish().stderr, &["--before 299"]);
    assert_contains(&cli.fails(&["event", "list", "--key", ""]), &["key must not be empty"]);
}

on!(sqlite, postgres => errors_are_grouped_and_each_outcome_is_named via Cli::with_migrated);
fn errors_are_grouped_and_each_outcome_is_named(cli: &Cli) {
    publish_orders(cli, 6);
    let script = r#"n=$(sed 's/.*"payload":\([0-9]*\).*/\1/'); [ $n -lt 3 ] && cause="no order $n" || cause="HTTP 503"
                    printf 'Traceback:\n  frame\n\033[31mError\033[0m: %s\n' "$cause" >&2; exit 1"#;
    cli.start(&["consume", "main", "--until-idle", "--max-attempts", "1", "--exec", script]).finish();
    let groups = cli.json(&["dlq", "errors"]);
    let summaries = Vec::from_iter(groups.iter().map(|it| json!([it["pattern"], it["count"], it["tenants"]["count"]])));
    assert_eq!(summaries, [json!(["Error: no order *", 3, 2]), json!(["Error: HTTP 503", 2, 2])]);
    assert_contains(&cli.ok(&["dlq", "errors", "--key", "order-3"]), &["1 (order-3)", "Error: HTTP 503"]);

    let held = cli.json(&["event", "list", "--key", "order-0"]).remove(0);
    let blocker_id = held["deliveries"][0]["blocked_by"]["id"].to_string();
    assert_eq!(cli.json(&["dlq", "show", &blocker_id])[0]["waiting"][0]["event_id"], held["event"]["event_id"]);
    assert_contains(&cli.ok(&["event", "show", held["event"]["event_id"].as_str().unwrap()]), &["held behind event"]);

    assert_contains(&cli.ok(&["dlq", "replay", "--cause", groups[0]["cause"].as_str().unwrap()]), &["replayed 3"]);
    assert_contains(&cli.ok(&["dlq", "resolve", "--tenant", "t1", "--by", "ada"]), &["resolved 1"]);
    cli.drain("main", &[]);
    let delivered = cli.ok(&["dlq", "list", "--state", "delivered"]);
    assert!(delivered.matches("delivered after replay").count() == 3 && !delivered.contains("Error"), "{delivered}");
    assert_eq!(list_field(cli, &["dlq", "list", "--state", "discarded"], "/event/payload"), [3]);
    assert_contains(&cli.ok(&["dlq", "list", "--state", "resolved"]), &["discarded by ada at 20"]);
    cli.fails_with_usage_error(&["dlq", "replay", "--cause", ""]);

    cli.drain("late", &["--from-now"]);
    let shown = cli.ok(&["event", "show", held["event"]["event_id"].as_str().unwrap()]);
    assert_contains(&shown, &["skipped: it was published before the subscriber's start", "done"]);
}
