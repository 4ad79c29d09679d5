//! `tail` while the database is restored.

use crate::support::*;
use sendoff_test_harness::Backup;

fn wait_for_lines(tail: &Process, line_count: usize) {
    wait_until_blocking("the lines", || tail.stdout().lines().count() >= line_count);
}

on!(sqlite, postgres => tail_skips_nothing_after_a_restore via Cli::with_migrated);
fn tail_skips_nothing_after_a_restore(cli: &Cli) {
    let tail = cli.start(&["tail"]);
    tail.wait_for_stderr_line("listening");
    cli.publish(&build_event_lines("a", 0..2, 1));
    wait_for_lines(&tail, 2);
    let backup = Backup::create(cli.db()).unwrap();
    cli.publish(&build_event_lines("a", 2..5, 1));
    wait_for_lines(&tail, 5);

    // The new events are added to a copy, so that `tail` never sees the head fall.
    let copy = Cli::with_migrated(if cli.db().is_postgres() { Db::postgres() } else { Db::sqlite() });
    backup.restore(copy.db()).unwrap();
    copy.publish(&build_event_lines("a", 101..107, 1));
    Backup::create(copy.db()).unwrap().restore(cli.db()).unwrap();
    wait_for_lines(&tail, 11);
    assert_eq!(parse_numbers(&tail.interrupt().ok()), Vec::from_iter((0..5).chain(101..107)));
}

on!(sqlite, postgres => tail_skips_nothing_after_a_restore_from_before_its_start via Cli::with_migrated);
fn tail_skips_nothing_after_a_restore_from_before_its_start(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..2, 1));
    let backup = Backup::create(cli.db()).unwrap();
    cli.publish(&build_event_lines("a", 2..5, 1));
    let tail = cli.start(&["tail"]);
    tail.wait_for_stderr_line("listening");
    backup.restore(cli.db()).unwrap();
    cli.publish(&build_event_lines("a", 101..107, 1));
    wait_for_lines(&tail, 6);
    assert_eq!(parse_numbers(&tail.interrupt().ok()), Vec::from_iter(101..107));
}
