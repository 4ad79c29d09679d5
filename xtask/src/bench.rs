//! `cargo xtask bench`: builds the benchmark in `crates/dev/bench`, and its peers if they are requested, and runs it.

use crate::{
    install::{ensure_installed, ensure_libpq, ensure_libssl},
    process::{cargo, exit_code, wait_for},
};
use anyhow::{Context, Result, ensure};
use sendoff_test_support::Program;
use std::{
    env,
    process::{Command, ExitCode},
};

const PEERS: &str = "crates/dev/bench/peers/Cargo.toml";
const PEER_BUILDS: [(&str, &[&str]); 3] = [
    // outbox-postgres turns on sqlx's `time` feature, under which a dependency of obix does not compile.
    (PEERS, &["--workspace", "--exclude=peer-outbox", "--bin=peer-obix"]),
    (PEERS, &["--workspace", "--bin=peer-apalis", "--bin=peer-outbox", "--bin=peer-pgmq"]),
    ("crates/dev/bench/peers/river/Cargo.toml", &[]),
];

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// `[--json] [--peers] [--rounds N] [WORKLOAD...]`, and more that `--help` shows
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    bench_args: Vec<String>,
}

pub fn run(Args { bench_args }: Args) -> Result<ExitCode> {
    ensure_installed(&[Program::Postgres, Program::Redis])?;
    // This program is `debug/xtask` in the target directory, wherever that is.
    let xtask = env::current_exe()?;
    let target = xtask.ancestors().nth(2).context("cannot find the target directory")?;
    let peers = target.join("peers");

    let needs_drivers = bench_args.iter().any(|word| word.ends_with("drivers"));
    if needs_drivers {
        ensure_libpq()?;
    }
    let needs_sinks = bench_args.iter().any(|word| word.starts_with("sink"));
    if needs_sinks {
        ensure_installed(&[Program::Nats, Program::RabbitMq, Program::OpenSsl])?;
        ensure_libssl()?;
    }
    let features = [needs_drivers.then_some("--features=drivers"), needs_sinks.then_some("--features=sinks")];
    build(cargo().args(["build", "--package=sendoff-bench"]).args(features.into_iter().flatten()))?;
    // Built apart, or its features would be added to those of the library that is measured.
    if bench_args.iter().any(|word| ["wide", "cli", "sqlite-cli", "backlog", "sqlite-backlog"].contains(&word.as_str()))
    {
        build(cargo().args(["build", "--package=sendoff-cli"]))?;
    }
    if bench_args.iter().any(|word| word == "--peers") {
        for (manifest, selection) in PEER_BUILDS {
            let mut cargo = cargo();
            cargo.args(["build", "--locked", "--manifest-path", manifest]).args(selection);
            build(cargo.arg("--target-dir").arg(&peers).env("SQLX_OFFLINE", "true"))?;
        }
    }
    let mut bench = Command::new(target.join("release/sendoff-bench"));
    bench.args(bench_args).env("SENDOFF_BENCH_PEERS", peers.join("release"));
    Ok(exit_code(wait_for(&mut bench)?))
}

fn build(cargo: &mut Command) -> Result<()> {
    ensure!(wait_for(cargo.arg("--release"))?.success(), "the build failed");
    Ok(())
}
