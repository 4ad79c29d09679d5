use crate::support::*;
use std::{io::Write, process::Stdio};

on!(sqlite, postgres => a_bad_line_publishes_nothing via Cli::with_migrated);
fn a_bad_line_publishes_nothing(cli: &Cli) {
    let input = build_event_lines("a", 0..10_000, 7) + "\n{\"payload\":1}\n";
    cli.write("in.jsonl", &input);
    let file = std::fs::File::open(cli.path("in.jsonl")).unwrap();
    let redirected = cli.start_with(&["publish", "-"], |command| command.stdin(file)).finish().failed();
    for error in [redirected, cli.fails(&["publish", "in.jsonl"]), cli.run_with_stdin(&["publish"], &input).failed()] {
        assert_contains(&error, &["nothing was published", "line 10002", "event_type"]);
    }
    assert_eq!(cli.head(), 0);
}

on!(sqlite, postgres => marks_line_endings_and_blank_lines_are_ordinary via Cli::with_migrated);
fn marks_line_endings_and_blank_lines_are_ordinary(cli: &Cli) {
    assert_eq!(cli.json(&["publish"])[0]["published"], 0);
    let windows = format!("\u{feff}{}\r\n \t\r\n", build_event_lines("a", 0..2, 1).replace('\n', "\r\n"));
    cli.write("in.jsonl", format!("{windows}\u{feff}{}", build_event_lines("a", 2..3, 1).trim_end()));
    assert_eq!(cli.json(&["publish", "in.jsonl"])[0]["published"], 3);
    assert_eq!(parse_numbers(&cli.drain("c", &[])), [0, 1, 2]);
}

on!(sqlite, postgres => what_consume_prints_is_published_unchanged via Cli::with_migrated);
fn what_consume_prints_is_published_unchanged(cli: &Cli) {
    let full = r#"{"event_type":"a","source":"s","schema_version":3,"aggregate_type":"order","aggregate_id":"7","tenant_id":"t","metadata":{"b":1, "a":2},"payload":[1,  2]}"#;
    cli.publish(&format!("{}{full}\n", build_exact_event()));
    let printed = cli.drain("c", &[]);
    assert_contains(&printed, &[EXACT, r#""metadata":{"b":1, "a":2},"payload":[1,  2]}"#, r#""key":"order:7""#]);
    cli.publish(&printed);
    assert_eq!(cli.drain("c", &[]), printed);
}

on!(sqlite, postgres => a_pipe_from_the_same_store_does_not_deadlock via Cli::with_migrated);
fn a_pipe_from_the_same_store_does_not_deadlock(cli: &Cli) {
    cli.publish(&build_event_lines("a", 0..10_000, 7));
    let (reader, writer) = std::io::pipe().unwrap();
    let consume = cli.start_with(&["consume", "c", "--until-idle"], |command| command.stdout(writer));
    let publish = cli.start_with(&["publish"], |command| command.stdin(reader));
    consume.finish().ok();
    publish.finish().ok();
    assert_eq!(cli.head(), 20_000);
}

on!(sqlite, postgres => an_endless_line_is_refused via Cli::with_migrated);
fn an_endless_line_is_refused(cli: &Cli) {
    let mut publish = cli.start_with(&["publish"], |command| command.stdin(Stdio::piped()));
    let mut stdin = publish.child.stdin.take().unwrap();
    let taken = (0..1024).take_while(|_| stdin.write_all(&[b'x'; 1 << 16]).is_ok()).count();
    assert!(taken < 64, "it read {taken} blocks of one line");
    assert_contains(&publish.finish().failed(), &["line 1", "longer than"]);
}

on!(sqlite, postgres => the_payload_cap_can_be_raised via Cli::with_migrated);
fn the_payload_cap_can_be_raised(cli: &Cli) {
    let line = format!(r#"{{"event_type":"a","payload":"{}"}}"#, "x".repeat(1 << 20));
    assert_contains(&cli.run_with_stdin(&["publish"], &line).failed(), &["line 1", "1048576", "--max-payload-bytes"]);
    cli.run_with_stdin(&["publish", "--max-payload-bytes", "2000000"], &line).ok();
    assert_eq!(parse_json_lines(&cli.drain("c", &[]))[0]["payload"].as_str().unwrap().len(), 1 << 20);
}

#[test]
fn a_wrong_format_is_named() {
    let (cli, good) = (Cli::with_migrated(Db::sqlite()), r#"{"event_type":"a","payload":1}"#);
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let cases: [(Vec<u8>, &str); 13] = [
        (r#"{"event_type":"a","payload":1,"timestamp":"2030-01-31 09:00"}"#.into(), "RFC 3339"),
        (format!("[{good}]").into(), "JSON array"),
        ("{\n  \"event_type\": \"a\",\n  \"payload\": 1\n}".into(), "pretty-printed"),
        (utf16(&format!("\u{feff}{good}")), "UTF-16"),
        (utf16(good), "UTF-16"),
        (b"{\"event_type\":\"a\",\"payload\":\"\xe9\"}".into(), "not UTF-8"),
        (format!("{good}\r{good}").into(), "its own line"),
        ("event_type,payload".into(), "not a JSON object"),
        (r#"{"event_type":"a","payload":nope}"#.into(), "not valid JSON"),
        (r#"{"event_type":"a","payload":1,"key":7}"#.into(), "`key`"),
        (r#"{"event_type":"a","payload":1,"keys":"k"}"#.into(), "unknown field `keys`"),
        (r#"{"event_type":"a","payload":1,"\u001b[2J":1}"#.into(), r"\u{1b}[2J"),
        (r#"{"event_type":"a b","payload":1}"#.into(), "dotted name"),
    ];
    for (input, cause) in cases {
        assert_contains(&cli.run_with_stdin(&["publish"], input).failed(), &["line 1", cause]);
    }
    assert_contains(&cli.fails(&["publish", "absent.jsonl"]), &["cannot open absent.jsonl"]);
    assert_contains(&cli.fails(&["publish", "."]), &["is a directory"]);
}
