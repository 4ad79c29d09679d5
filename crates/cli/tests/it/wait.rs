//! `event wait`, with the worker in another process.

use crate::support::*;

on!(sqlite, postgres => wait_reports_a_timeout_a_success_and_a_dead_letter via Cli::with_migrated);
fn wait_reports_a_timeout_a_success_and_a_dead_letter(cli: &Cli) {
    const GOOD_ID: &str = "00000000-0000-4000-8000-000000000001";
    const BAD_ID: &str = "00000000-0000-4000-8000-000000000002";
    cli.drain("main", &[]);
    for (event_id, payload) in [(GOOD_ID, "good"), (BAD_ID, "bad")] {
        cli.publish(&format!(r#"{{"event_id":"{event_id}","event_type":"a","payload":"{payload}"}}"#));
    }
    let build_arguments = |event_id, timeout| ["event", "wait", event_id, "--subscriber", "main", "--timeout", timeout];
    assert_contains(&cli.fails(&build_arguments(GOOD_ID, "50ms")), &["has not handled", "50ms"]);

    let consumer = cli.start(&["consume", "main", "--exec", "grep good >> handled", "--max-attempts", "1"]);
    cli.ok(&build_arguments(GOOD_ID, "1h"));
    assert_contains(&cli.read("handled"), &[GOOD_ID]);
    assert_contains(&cli.fails(&build_arguments(BAD_ID, "1h")), &["is dead letter", "main"]);
    consumer.interrupt().ok();
}
