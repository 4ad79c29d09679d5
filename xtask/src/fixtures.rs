//! `cargo xtask fixtures`: writes the current format's files in `crates/cli/tests/fixtures`, and tests them.
//!
//! The files of a released format stand for users' data, and must never be written again.

use crate::{
    install::ensure_installed,
    process::{cargo, exit_code, wait_for},
};
use anyhow::Result;
use sendoff_test_support::{POSTGRES_URL_VAR, Postgres, Program};
use std::process::ExitCode;

pub fn run() -> Result<ExitCode> {
    ensure_installed(&[Program::Postgres])?;
    let postgres = Postgres::start();
    let mut tests = cargo();
    tests.args(["test", "--all-features", "-p", "sendoff-cli", "--test", "it", "stored_data"]);
    tests.args(["--", "--include-ignored"]);
    tests.env(POSTGRES_URL_VAR, postgres.url()).env("SENDOFF_TEST_WRITE_FIXTURES", "1");
    Ok(exit_code(wait_for(&mut tests)?))
}
