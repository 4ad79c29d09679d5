//! `cargo xtask chaos`: real processes under faults. The work is in `crates/dev/chaos`, so that other tasks build quickly.

use crate::{
    install::ensure_installed,
    process::{cargo, exit_code, wait_for},
};
use anyhow::Result;
use sendoff_test_support::Program;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// Such as `--seed 7 --secs 600 --database sqlite`; `--help` lists them all
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    chaos_args: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure_installed(&[Program::Postgres])?;
    Ok(exit_code(wait_for(cargo().args(["run", "-p", "sendoff-chaos", "--"]).args(args.chaos_args))?))
}
