//! Databases that each release wrote, from `tests/fixtures`. `cargo xtask fixtures` writes the current format's.

mod deliveries;
mod operations;

use crate::support::*;
use std::{env, fs, path::PathBuf};

const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

fn is_writing_fixtures() -> bool {
    env::var_os("SENDOFF_TEST_WRITE_FIXTURES").is_some()
}

fn get_fixture_path(db: &Db, name: &str, format: u32) -> PathBuf {
    format!("{FIXTURE_DIRECTORY}/{name}-{format}.{}", if db.is_postgres() { "sql" } else { "db" }).into()
}

fn read_format(db: &Db) -> u32 {
    match db.is_postgres() {
        true => db.scratch_database().psql("select max(version) from sendoff.format_version").parse().unwrap(),
        false => {
            let connection = db.connect_sqlite().unwrap();
            connection.query_row("SELECT max(version) FROM sendoff_migrations", [], |row| row.get(0)).unwrap()
        }
    }
}

/// The store must be closed.
fn save_fixture(cli: &Cli, name: &str) {
    let path = get_fixture_path(cli.db(), name, read_format(cli.db()));
    match cli.db().is_postgres() {
        true => fs::write(path, make_portable(&sendoff_test_support::dump(&cli.url))).unwrap(),
        false => drop(fs::copy(cli.db().sqlite_path(), path).unwrap()),
    }
}

/// A dump without its comments, and without what only some releases or builds of PostgreSQL accept.
fn make_portable(dump: &str) -> String {
    let excluded_prefixes = ["--", "\\restrict", "\\unrestrict", "SET transaction_timeout"];
    let is_portable = |line: &&str| {
        !(line.is_empty()
            || line.contains("SET COMPRESSION")
            || excluded_prefixes.iter().any(|start| line.starts_with(start)))
    };
    dump.lines().filter(is_portable).flat_map(|line| [line, "\n"]).collect()
}

/// A copy of the fixture `name` in each format from `first_format` to the current one.
fn load_fixtures(create_db: fn() -> Db, name: &str, first_format: u32) -> Vec<Cli> {
    let load_fixture = |format| {
        let cli = Cli::with_db(create_db());
        let path = get_fixture_path(cli.db(), name, format);
        assert!(path.exists(), "{} is missing; run `cargo xtask fixtures`", path.display());
        match cli.db().is_postgres() {
            true => sendoff_test_support::restore(&cli.url, &fs::read_to_string(path).unwrap()),
            false => fs::write(cli.db().sqlite_path(), fs::read(path).unwrap()).unwrap(),
        }
        cli
    };
    (first_format..=read_format(Cli::with_migrated(create_db()).db())).map(load_fixture).collect()
}

fn assert_refused_as_too_new(cli: &Cli) {
    for args in [&["migrate"][..], &["status"], &["publish"], &["consume", "a", "--until-idle"], &["maintain"]] {
        assert_contains(&cli.fails(args), &["version 1000", "upgrade sendoff"]);
    }
}

#[test]
fn a_newer_format_is_refused_on_sqlite() {
    let cli = Cli::with_migrated(Db::sqlite());
    cli.db().connect_sqlite().unwrap().execute("INSERT INTO sendoff_migrations VALUES (1000)", []).unwrap();
    assert_refused_as_too_new(&cli);
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn a_newer_format_is_refused_on_postgres() {
    let cli = Cli::with_migrated(Db::postgres());
    cli.db().scratch_database().psql("insert into sendoff.format_version values (1000)");
    assert_refused_as_too_new(&cli);
}
