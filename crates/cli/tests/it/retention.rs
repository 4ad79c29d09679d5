use crate::support::*;

on!(sqlite, postgres => maintain_keeps_a_stored_period_until_it_is_forgotten via Cli::with_migrated);
fn maintain_keeps_a_stored_period_until_it_is_forgotten(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..3, 1));
    cli.drain("audit", &[]);
    cli.ok(&["maintain", "--retention", "365d"]);
    let purge = cli.start(&["maintain", "--retention", "0s"]).finish();
    assert_contains(&purge.stderr, &["the stored policy of maintenance keeps events for 365 days"]);
    assert_contains(&purge.ok(), &["deleted 0 events"]);

    assert_contains(&cli.fails(&["maintain", "--forget", "audit"]), &["no retention policy", "audit"]);
    cli.ok(&["maintain", "--forget", "maintenance"]);
    assert_contains(&cli.ok(&["maintain", "--retention", "0s"]), &["deleted 3 events"]);
}
