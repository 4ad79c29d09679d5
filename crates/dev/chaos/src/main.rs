//! Runs real publisher and worker processes while it breaks them, their connections and their database, and then
//! checks what they delivered. `cargo xtask chaos` runs it.
//!
//! `run` injects the faults of a seeded `schedule` into copies of this program (`child`). Once things have
//! settled, `check` compares the business table with the effects, using none of sendoff's code. The faults in `rewind`
//! restore backups, and tell `check` which changes that destroyed. `limits` checks one subscriber's rate and concurrency.

mod check;
mod child;
mod journal;
mod limits;
mod process;
mod rewind;
mod run;
mod sabotage;
mod schedule;
mod seal_loss;
mod settle;
mod sql;

use clap::{Parser, Subcommand, ValueEnum};
use sql::Engine;
use std::{
    process::ExitCode,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Run publishers and workers under faults, and check what they delivered
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Args {
    /// Fixes the schedule of faults, though not the timing of the processes [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How long to inject faults, on each database
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(5..=86_400))]
    secs: u64,
    /// The database to run on [default: one after the other]
    #[arg(long)]
    database: Option<Engine>,
    /// Inject only this kind of fault
    #[arg(long)]
    only: Option<schedule::Kind>,
    /// Break a safeguard in the run's database, to see the checker fail
    #[arg(long, requires = "database")]
    sabotage: Option<sabotage::Sabotage>,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Child(child::Args),
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    if let Some(Role::Child(child)) = args.role {
        return child::run(child).await.map(|()| ExitCode::SUCCESS);
    }
    ctrlc::set_handler(|| INTERRUPTED.store(true, Relaxed))?;
    let seed = args.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    let mut clean = true;
    for &engine in Engine::value_variants().iter().filter(|&&engine| args.database.is_none_or(|only| only == engine)) {
        let plan = schedule::plan(engine, seed, args.secs, args.only)?;
        println!("{}: seed {seed}, {} s", name_of(engine), args.secs);
        clean &= run::run(engine, &plan, args.sabotage).await?;
    }
    Ok(if clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Every long loop calls it, so that Ctrl-C runs the destructors that end the children and the server.
fn check_interrupt() -> anyhow::Result<()> {
    anyhow::ensure!(!INTERRUPTED.load(Relaxed), "interrupted");
    Ok(())
}

/// How `value` is spelled on the command line.
fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().to_owned()
}
