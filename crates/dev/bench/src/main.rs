//! The driver of `cargo xtask bench`. It runs itself again, once for each job, as sendoff's contender.

mod catalogue;
mod comparison;
mod driver;
mod ours;
mod report;

use anyhow::Result;
use clap::Parser;
use std::{path::PathBuf, process::ExitCode};

/// The first argument of a process that is to run one of sendoff's jobs.
const AS_CONTENDER: &str = "--job";

/// Measures sendoff, alone or beside its peers
///
/// It starts its own servers, unless SENDOFF_BENCH_POSTGRES_URL (a superuser's) or SENDOFF_BENCH_REDIS_URL is set.
/// It fails if a run fails or loses an event, and not for a missed target.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Args {
    /// Workloads, or the groups `default`, `wide`, `isolation` and `sinks`
    #[arg(default_value = "default")]
    workloads: Vec<String>,
    /// List the workloads and their contenders
    #[arg(long)]
    list: bool,
    /// Print every figure of every run, as JSON
    #[arg(long)]
    json: bool,
    /// Run the peers too
    #[arg(long)]
    peers: bool,
    /// Runs to take the median of [default: 3, and 1 for `soak` and `backlog`]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Multiply every size and duration
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = positive)]
    scale: f64,
    /// How long `soak` lasts
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = positive)]
    soak_seconds: f64,
    /// A JSON Lines file, to use in place of the generated 8 KB payloads
    #[arg(long, value_name = "FILE")]
    payloads: Option<PathBuf>,
    /// Run only these contenders
    #[arg(long, value_name = "CONTENDER", value_delimiter = ',')]
    only: Vec<String>,
    /// Run each measured process under this command, such as "perf record -g -o target/perf.data"
    #[arg(long, value_name = "COMMAND")]
    wrap: Option<String>,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number| number > 0.0 && number <= 1e6).ok_or("give a number above 0, up to a million")
}

fn main() -> Result<ExitCode> {
    if std::env::args().nth(1).is_some_and(|first| first == AS_CONTENDER) {
        ours::main();
    }
    let args = Args::parse();
    let workloads = catalogue::all(&args)?;
    if args.list {
        workloads.iter().for_each(|workload| println!("{}", workload.summary()));
        return Ok(ExitCode::SUCCESS);
    }
    let workloads = catalogue::choose(workloads, &args)?;
    let measured = driver::measure(&workloads, &args)?;
    println!("{}", report::render(&workloads, &measured, args.json)?);
    Ok(if measured.runs.iter().all(|run| run.error.is_none()) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
