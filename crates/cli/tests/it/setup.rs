use crate::support::*;
use std::net::TcpListener;

const NEED_THE_STORE: [&[&str]; 10] = [
    &["status"],
    &["publish"],
    &["consume", "a", "--until-idle"],
    &["tail"],
    &["dlq", "list"],
    &["dlq", "replay", "--all"],
    &["subscriber", "list"],
    &["event", "show", "00000000-0000-4000-8000-000000000000"],
    &["trail"],
    &["maintain"],
];

/// An address that was free a moment ago.
pub fn unused_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

#[test]
fn a_missing_or_unknown_url_names_the_fix() {
    assert_contains(&Cli::with_url("").fails(&["status"]), &["--database", "DATABASE_URL"]);
    for url in ["app.db", "memory://", "mysql://localhost/shop"] {
        assert_contains(&Cli::with_url(url).fails(&["migrate"]), &["postgres://", "sqlite://"]);
    }
}

#[test]
fn only_migrate_creates_a_sqlite_file() {
    let mut cli = Cli::with_db(Db::sqlite());
    cli.url.push_str("?mode=rwc");
    for args in NEED_THE_STORE {
        assert_contains(&cli.fails(args), &["does not exist", "sendoff migrate"]);
    }
    cli.ok(&["migrate", "--print"]);
    assert!(!cli.db().sqlite_path().exists());
    assert_eq!(cli.migrate().migrate().head(), 0);
}

fn missing_tables_name_the_fix(cli: &Cli) {
    for args in NEED_THE_STORE {
        assert_contains(&cli.fails(args), &["sendoff migrate"]);
    }
}

#[test]
fn missing_tables_name_the_fix_on_sqlite() {
    let cli = Cli::with_db(Db::sqlite());
    std::fs::write(cli.db().sqlite_path(), "").unwrap();
    missing_tables_name_the_fix(&cli);
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn missing_tables_name_the_fix_and_the_printed_schema_supplies_them() {
    let cli = Cli::with_db(Db::postgres());
    missing_tables_name_the_fix(&cli);
    cli.db().scratch_database().psql(&Cli::with_url("").ok(&["migrate", "--print"]));
    assert_eq!(cli.head(), 0);
}

#[test]
fn the_printed_schema_follows_the_url() {
    assert_contains(&Cli::with_db(Db::sqlite()).ok(&["migrate", "--print"]), &["sendoff_"]);
    let printed = Cli::with_url("postgres://localhost/shop?schema=events").json(&["migrate", "--print"]);
    assert_contains(printed[0]["sql"].as_str().unwrap(), &["\"events\".event"]);
}

#[test]
fn global_options_work_on_either_side_and_beat_the_environment() {
    let (cli, elsewhere) = (Cli::with_migrated(Db::sqlite()), Cli::with_url("sqlite://absent.db"));
    for args in [["--database", &cli.url, "--json", "status"], ["status", "--json", "--database", &cli.url]] {
        assert_contains(&elsewhere.ok(&args), &[r#""subscribers":[]"#]);
    }
    elsewhere.ok(&["--database", &cli.url, "dlq", "list"]);
    elsewhere.ok(&["dlq", "--database", &cli.url, "list"]);
    elsewhere.ok(&["dlq", "list", "--database", &cli.url]);
}

#[test]
fn no_password_is_printed() {
    let (address, sqlite) = (unused_address(), Cli::with_migrated(Db::sqlite()));
    let (url, bus) = (format!("postgres://me:hunter2@{address}/shop"), format!("redis://:hunter2@{address}"));
    let cli = Cli::with_url(&url);
    let unreachable = cli.fails(&["status"]);
    assert_contains(&unreachable, &[&address, "check that it is running"]);
    let no_bus = sqlite.fails(&["relay", "--bus", &bus, "--until-idle"]);
    assert_contains(&no_bus, &["check that Redis is running"]);
    assert!(sqlite.json(&["subscriber", "list"]).is_empty());
    let help = cli.start_with(&["relay", "--help"], |command| command.env("SENDOFF_BUS_URL", &bus)).finish().ok();
    let others = [
        cli.fails_with_usage_error(&["status", &url]),
        cli.fails(&["publish", &url]),
        cli.fails(&["consume", "a", "--bus", &bus]),
    ];
    for stderr in [unreachable, no_bus, help].iter().chain(&others) {
        assert!(!stderr.contains("hunter2"), "{stderr}");
    }
}

#[test]
fn a_closed_stdout_ends_a_command_quietly() {
    let cli = Cli::with_migrated(Db::sqlite());
    for args in [&["status"][..], &["status", "--json"], &["migrate", "--print"], &["completions", "zsh"], &["--help"]]
    {
        cli.run_with_closed_stdout(args).quiet();
    }
}

#[test]
fn completions_need_no_database() {
    assert_contains(&Cli::with_url("").ok(&["completions", "bash"]), &["--until-idle", "replay"]);
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn migrate_prints_the_schema_that_it_used() {
    let mut cli = Cli::with_db(Db::postgres());
    assert_contains(&cli.start(&["migrate"]).finish().stderr, &["`sendoff`"]);
    cli.url.push_str(if cli.url.contains('?') { "&schema=events" } else { "?schema=events" });
    assert_eq!(cli.json(&["migrate"])[0]["schema"], "events");
}
