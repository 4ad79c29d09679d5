//! The checker passes sendoff as it is, and fails it when a safeguard is taken away.

use std::process::Command;

/// Whether the run was clean, and what it printed.
fn run_chaos(arguments: &str) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_sendoff-chaos")).args(arguments.split(' ')).output().unwrap();
    (output.status.success(), String::from_utf8_lossy_owned([output.stdout, output.stderr].concat()))
}

/// Sabotage does harm only if a race goes one way, as when a successor is done before the frozen worker thaws. On a
/// busy machine a short run can miss that and is rightly clean, so each run is longer than the last.
fn assert_caught(arguments: &str, violations: &[&str]) {
    let mut reports = String::new();
    for secs in [5, 20, 60, 120] {
        let (is_clean, report) = run_chaos(&format!("--seed 1 --secs {secs} {arguments}"));
        assert!(report.contains("violations: "), "the run did not finish:\n{report}");
        if violations.iter().all(|violation| report.contains(violation)) {
            return assert!(!is_clean, "{report}");
        }
        reports += &report;
    }
    panic!("no run reported {violations:?}:\n{reports}");
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn without_fencing_the_checker_finds_effects_applied_twice() {
    assert_caught("--database postgres --only freeze-in-transaction --sabotage fencing", &["applied twice: "]);
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn with_fencing_the_same_freezes_do_no_harm() {
    let (clean, report) = run_chaos("--database postgres --seed 1 --secs 8 --only freeze-in-transaction");
    assert!(clean && report.contains("violations: 0"), "{report}");
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn without_sealing_the_checker_finds_lost_events() {
    assert_caught("--database postgres --only stop-worker --sabotage sealing", &["lost: "]);
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn without_the_anchor_check_the_checker_finds_lost_events_on_postgres() {
    assert_caught("--database postgres --only rewind-events --sabotage anchor", &["lost: "]);
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn without_the_anchor_check_a_lost_seal_loses_events() {
    assert_caught("--database postgres --only lose-seal --sabotage anchor", &["lost: "]);
}

#[test]
fn without_the_anchor_check_the_checker_finds_lost_events_on_sqlite() {
    assert_caught("--database sqlite --only rewind-events --sabotage anchor", &["lost: "]);
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn without_the_version_check_the_checker_finds_lost_effects_on_postgres() {
    assert_caught("--database postgres --only rewind-progress --sabotage version", &["lost: "]);
}

#[test]
fn without_the_version_check_the_checker_finds_lost_effects_on_sqlite() {
    assert_caught("--database sqlite --only rewind-progress --sabotage version", &["lost: "]);
}

#[test]
fn without_shared_limit_records_the_checker_finds_limits_exceeded() {
    let violations = ["rate limit exceeded: ", "concurrency limit exceeded: "];
    assert_caught("--database sqlite --only burst --sabotage limits", &violations);
}

#[test]
fn a_fault_of_the_other_database_is_refused() {
    let (clean, report) = run_chaos("--database sqlite --only crash-database");
    assert!(!clean && report.contains("does not apply to sqlite"), "{report}");
}
