use crate::support::*;
use rustix::process::{Pid, Signal, kill_process_group};
use std::{io::Read, process::ChildStdout, process::Stdio};

on!(sqlite, postgres => the_envelope_is_on_stdin_and_need_not_be_read via Cli::with_migrated);
fn the_envelope_is_on_stdin_and_need_not_be_read(cli: &Cli) {
    cli.publish(&build_exact_event());
    assert_contains(&cli.drain("c", &["--exec", "cat"]), &[EXACT]);
    cli.publish(&build_event_lines("a", 0..40, 3));
    assert_eq!(parse_numbers(&cli.drain("c", &["--exec", "cat"])), Vec::from_iter(0..40));
    cli.publish(&format!(r#"{{"event_type":"a","payload":"{}"}}"#, "x".repeat(500_000)));
    cli.drain("c", &["--exec", "true", "--max-attempts", "1"]);
    assert_eq!(cli.counts("c"), [0, 0, 0]);
    assert_contains(&cli.fails_with_usage_error(&["consume", "c", "--exec", " "]), &["empty"]);
}

on!(sqlite, postgres => a_failure_is_retried_and_keeps_the_end_of_its_stderr via Cli::with_migrated);
fn a_failure_is_retried_and_keeps_the_end_of_its_stderr(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..2, 1));
    let command = "echo run; seq 20000 >&2; echo the cause >&2; exit 3";
    let args = ["consume", "c", "--until-idle", "--exec", command, "--max-attempts", "3", "--backoff", "10ms"];
    let outcome = cli.start(&args).finish();
    assert_eq!(outcome.stderr.lines().filter(|&line| line == "the cause").count(), 3);
    assert_eq!(outcome.ok(), "run\n".repeat(3));
    let letter = cli.json(&["dlq", "list"]).remove(0);
    let error = letter["error"].as_str().unwrap();
    assert!(
        error.starts_with("exit status 3: ") && error.ends_with("20000\nthe cause") && error.len() < 4096,
        "{error}"
    );
    assert_eq!((&letter["attempts"], &cli.subscriber("c")["held"]), (&3.into(), &1.into()));
}

/// Starts a consumer of one event, and waits until its command has written its process id to `started`.
fn running(cli: &Cli, command: &str, options: &[&str]) -> (Process, ChildStdout, Pid) {
    cli.publish(&build_event_lines("a", 0..1, 1));
    let command = format!("echo $$ > started; {command}");
    let args = [&["consume", "c", "--max-attempts", "1", "--exec", &command], options].concat();
    let mut consume = cli.start_with(&args, |command| command.stdout(Stdio::piped()));
    let shell = wait_for_value("the command", || Pid::from_raw(cli.read("started").strip_suffix('\n')?.parse().ok()?));
    let stdout = consume.child.stdout.take().unwrap();
    (consume, stdout, shell)
}

/// A pipe ends only when every process that has it is gone.
fn rest_of(mut stdout: ChildStdout) -> String {
    let mut rest = String::new();
    stdout.read_to_string(&mut rest).unwrap();
    rest
}

const LINGERS: &str = "(sleep 50; echo survived) & wait";

on!(sqlite, postgres => a_timeout_kills_what_the_command_started via Cli::with_migrated);
fn a_timeout_kills_what_the_command_started(cli: &Cli) {
    let (consume, stdout, _) = running(cli, LINGERS, &["--timeout", "1s", "--until-idle"]);
    consume.finish().ok();
    assert_eq!(rest_of(stdout), "");
    assert_contains(&cli.ok(&["dlq", "list"]), &["timed out after 1s"]);
}

on!(sqlite, postgres => a_stop_lets_the_command_finish via Cli::with_migrated);
fn a_stop_lets_the_command_finish(cli: &Cli) {
    let (consume, stdout, _) = running(cli, "until [ -e go ]; do sleep 0.05; done; echo finished", &[]);
    consume.signal(Signal::TERM);
    cli.write("go", "");
    consume.finish().quiet();
    assert_eq!(rest_of(stdout), "finished\n");
    assert_eq!(cli.counts("c"), [0, 0, 0]);
}

on!(sqlite, postgres => a_signal_to_the_whole_service_spends_no_attempt via Cli::with_migrated);
fn a_signal_to_the_whole_service_spends_no_attempt(cli: &Cli) {
    let (consume, _stdout, shell) = running(cli, LINGERS, &[]);
    consume.signal(Signal::TERM);
    kill_process_group(shell, Signal::TERM).unwrap();
    consume.finish().ok();
    assert_eq!(cli.counts("c"), [1, 0, 0]);
}

on!(sqlite, postgres => a_second_signal_kills_the_command via Cli::with_migrated);
fn a_second_signal_kills_the_command(cli: &Cli) {
    let (consume, stdout, _) = running(cli, LINGERS, &[]);
    // Two of one kind could be merged into one.
    consume.signal(Signal::TERM);
    assert_contains(&consume.interrupt().failed(), &["delivered again"]);
    assert_eq!(rest_of(stdout), "");
    assert_eq!(cli.counts("c"), [1, 0, 0]);
}

// Sends SIGTERM twice, as GNU `timeout` does. The wait between them keeps the kernel from merging the two.
on!(sqlite, postgres => duplicate_sigterm_stops_gracefully via Cli::with_migrated);
fn duplicate_sigterm_stops_gracefully(cli: &Cli) {
    let command = "until [ -e go ]; do sleep 0.05; done; echo finished";
    let (consume, stdout, _) = running(cli, command, &["--metrics", "127.0.0.1:0"]);
    let url = consume.wait_for_stderr_line("metrics at ");
    consume.signal(Signal::TERM);
    wait_until_blocking("the stop to begin", || crate::serving::get(&url, "/ready").contains("stopping"));
    consume.signal(Signal::TERM);
    cli.write("go", "");
    consume.finish().ok();
    assert_eq!(rest_of(stdout), "finished\n");
    assert_eq!(cli.counts("c"), [0, 0, 0]);
}

on!(sqlite, postgres => later_sigterm_kills_the_command via Cli::with_migrated);
fn later_sigterm_kills_the_command(cli: &Cli) {
    let (mut consume, stdout, _) = running(cli, LINGERS, &[]);
    wait_for_value("a repeated SIGTERM to end the process", || {
        consume.signal(Signal::TERM);
        consume.child.try_wait().unwrap()
    });
    assert_contains(&consume.finish().failed(), &["delivered again"]);
    assert_eq!(rest_of(stdout), "");
}

/// A subreaper inherits orphans as PID 1 does, and needs no privilege. The attribute survives `exec` but not `fork`, so
/// this test starts its own binary again, which sets it and then executes `sendoff`.
#[test]
#[cfg(target_os = "linux")]
fn orphans_of_commands_are_reaped() {
    use rustix::process::{getpid, kill_process, set_child_subreaper};
    use std::{os::unix::process::CommandExt, path::Path, process::Command};

    const SUBREAPER_VARIABLE: &str = "SENDOFF_TEST_EXEC_AS_SUBREAPER";
    // `detached` leaves the command's process group. `grouped` is killed with the shell when the command times out.
    const COMMAND: &str = "(setsid sleep 50 & echo $! > detached); sleep 50 & echo $! > grouped; wait";
    if std::env::var_os(SUBREAPER_VARIABLE).is_some() {
        set_child_subreaper(Some(getpid())).unwrap();
        let args = ["consume", "c", "--max-attempts", "1", "--timeout", "1s", "--exec", COMMAND];
        panic!("exec failed: {}", Command::new(env!("CARGO_BIN_EXE_sendoff")).args(args).exec());
    }

    let cli = Cli::with_migrated(Db::sqlite());
    cli.publish(&build_event_lines("a", 0..1, 1));
    let consume = cli.start_with(&[], |command| {
        *command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", "exec::orphans_of_commands_are_reaped"])
            .env(SUBREAPER_VARIABLE, "1")
            .env("RUST_LOG", "error");
        command.current_dir(cli.path("")).env("DATABASE_URL", &cli.url).stdout(Stdio::null())
    });
    let [detached_pid, grouped_pid] =
        ["detached", "grouped"].map(|name| wait_for_value(name, || cli.read(name).strip_suffix('\n')?.parse().ok()));
    let status = std::fs::read_to_string(format!("/proc/{detached_pid}/status")).unwrap();
    kill_process(Pid::from_raw(detached_pid).unwrap(), Signal::KILL).unwrap();
    assert_contains(&status, &[&format!("PPid:\t{}\n", consume.child.id())]);
    for pid in [detached_pid, grouped_pid] {
        wait_until_blocking("an orphan to be reaped", || !Path::new(&format!("/proc/{pid}")).exists());
    }
    wait_until_blocking("the dead letter", || cli.counts("c") == [0, 0, 1]);
    consume.interrupt().ok();
}

on!(sqlite, postgres => a_closed_pipe_is_not_the_commands_failure via Cli::with_migrated);
fn a_closed_pipe_is_not_the_commands_failure(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..3, 3));
    cli.run_with_closed_stdout(&["consume", "c", "--exec", "cat", "--max-attempts", "1"]).quiet();
    assert_eq!(cli.counts("c"), [3, 0, 0]);
}
