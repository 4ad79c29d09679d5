use crate::support::*;
use sendoff::{Envelope, Start, Subscriber};
use std::io::Read;

fn as_application(cli: &Cli, work: impl AsyncFnOnce(&sendoff::Sendoff)) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let sendoff = sendoff::connect(&cli.url).await.unwrap();
        work(&sendoff).await;
        sendoff.close().await;
    });
}

on!(sqlite, postgres => each_event_is_printed_once_with_its_key_in_order via Cli::with_migrated);
fn each_event_is_printed_once_with_its_key_in_order(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..5000, 13));
    assert_eq!(parse_numbers(&cli.drain("c", &[])), Vec::from_iter(0..5000));
    assert_eq!(cli.drain("c", &[]), "");
    assert_eq!(cli.counts("c"), [0, 0, 0]);
}

on!(sqlite, postgres => from_now_applies_only_to_a_new_name via Cli::with_migrated);
fn from_now_applies_only_to_a_new_name(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..2, 1));
    assert_eq!(cli.drain("c", &["--from-now"]), "");
    cli.publish(&build_event_lines("a", 2..3, 1));
    assert_eq!(parse_numbers(&cli.drain("c", &["--from-now"])), [2]);
}

on!(sqlite, postgres => stored_types_are_kept_and_never_narrowed via Cli::with_migrated);
fn stored_types_are_kept_and_never_narrowed(cli: &Cli) {
    let mixed = |n: u64| {
        build_event_lines("order.paid", n..n + 1, 1)
            + &build_event_lines("user", n + 1..n + 2, 1)
            + &build_event_lines("noise", n + 2..n + 3, 1)
    };
    cli.publish(&mixed(0));
    assert_eq!(parse_numbers(&cli.drain("c", &["--type", "order.*", "--type", "user"])), [0, 1]);
    cli.publish(&mixed(3));
    assert_eq!(parse_numbers(&cli.drain("c", &[])), [3, 4]);
    cli.publish(&mixed(6));
    let refusal = cli.fails(&["consume", "c", "--until-idle", "--type", "user"]);
    assert_contains(&refusal, &["sendoff subscriber types \"c\" 'user'"]);
    cli.ok(&["subscriber", "types", "c", "user"]);
    assert_eq!(parse_numbers(&cli.drain("c", &["--type", "user"])), [7]);
    assert_contains(&cli.fails(&["consume", "d", "--type", "order*"]), &["type pattern"]);
}

on!(sqlite, postgres => an_applications_name_is_refused via Cli::with_migrated);
fn an_applications_name_is_refused(cli: &Cli) {
    as_application(cli, async |sendoff| {
        let mailer = Subscriber::new("mailer", Start::Beginning, |_| async { Ok(()) });
        sendoff.worker().subscribe(mailer).run_until_idle().await.unwrap();
    });
    cli.publish(&build_event_lines("a", 0..1, 1));
    assert_contains(&cli.fails(&["consume", "mailer", "--until-idle"]), &["another name"]);
    assert_eq!(cli.counts("mailer"), [1, 0, 0]);
}

on!(sqlite, postgres => a_payload_with_newlines_is_one_line via Cli::with_migrated);
fn a_payload_with_newlines_is_one_line(cli: &Cli) {
    as_application(cli, async |sendoff| {
        let event = Envelope::builder_raw("a", "{\r\n  \"text\": \"a\\nb\"\n}").build().unwrap();
        sendoff.publish(event).await.into_result().unwrap();
    });
    let printed = cli.drain("c", &[]);
    assert!(!printed.contains('\r'));
    assert_eq!(parse_json_lines(&printed)[0]["payload"]["text"], "a\nb");
}

on!(sqlite, postgres => a_closed_pipe_loses_nothing via Cli::with_migrated);
fn a_closed_pipe_loses_nothing(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..3000, 5));
    cli.run_with_closed_stdout(&["consume", "c", "--max-attempts", "1"]).quiet();
    assert_eq!(cli.counts("c"), [3000, 0, 0]);
    assert_eq!(parse_numbers(&cli.drain("c", &[])), Vec::from_iter(0..3000));
}

on!(sqlite, postgres => a_stalled_reader_spends_no_attempt_and_does_not_block_a_stop via Cli::with_migrated);
fn a_stalled_reader_spends_no_attempt_and_does_not_block_a_stop(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..5000, 5));
    let (mut reader, writer) = std::io::pipe().unwrap();
    let args = ["consume", "c", "--max-attempts", "1", "--timeout", "1ms"];
    let consume = cli.start_with(&args, |command| command.stdout(writer));
    reader.read_exact(&mut [0]).unwrap();
    consume.interrupt().quiet();
    assert_eq!(cli.counts("c")[1..], [0, 0]);

    let mut written = "{".to_owned();
    reader.read_to_string(&mut written).unwrap();
    let whole_lines = written.rsplit_once('\n').map_or("", |(whole, _)| whole);
    let mut seen = [parse_numbers(whole_lines), parse_numbers(&cli.drain("c", &[]))].concat();
    seen.sort_unstable();
    seen.dedup();
    assert_eq!(seen, Vec::from_iter(0..5000));
}

on!(sqlite, postgres => tail_prints_new_events_and_leaves_no_trace via Cli::with_migrated);
fn tail_prints_new_events_and_leaves_no_trace(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..1, 1));
    let tail = cli.start(&["tail", "--type", "a"]);
    tail.wait_for_stderr_line("listening");
    cli.publish(&(build_event_lines("b", 1..2, 1) + &build_event_lines("a", 2..4, 1)));
    wait_until_blocking("two lines", || tail.stdout().lines().count() == 2);
    assert!(cli.json(&["subscriber", "list"]).is_empty());
    assert_eq!(parse_numbers(&tail.interrupt().ok()), [2, 3]);
}

#[test]
fn sqlite_file_uri_names_the_file_after_the_scheme() {
    let cli = Cli::with_url("sqlite:file:app.db").migrate();
    cli.publish(&build_event_lines("a", 0..1, 1));
    assert_eq!(parse_numbers(&cli.drain("c", &["--database", "sqlite://app.db"])), [0]);

    // Where version 0.1.0 stored the events.
    std::fs::rename(cli.path("app.db"), cli.path("file:app.db")).unwrap();
    assert_contains(&cli.fails(&["migrate"]), &["literal name", "./"]);
    assert_eq!(parse_numbers(&cli.drain("d", &["--database", "sqlite:./file:app.db"])), [0]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error_that_spends_no_attempt() {
    let cli = Cli::with_migrated(Db::sqlite());
    cli.publish(&build_event_lines("a", 0..1, 1));
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let outcome = cli.start_with(&["consume", "c", "--max-attempts", "1"], |command| command.stdout(full)).finish();
    assert_eq!(outcome.code, Some(1));
    assert_contains(&outcome.stderr, &["cannot write to stdout"]);
    assert_eq!(cli.counts("c"), [1, 0, 0]);
}
