//! Development tasks, one a file. Run them as `cargo xtask TASK`.

mod bench;
mod chaos;
mod fixtures;
mod install;
mod package;
mod process;
mod test;

use clap::Parser;
use sendoff_test_support::Program;
use std::process::ExitCode;

/// Development tasks
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every test, against throwaway servers
    Test(test::Args),
    /// Run publishers and workers under faults, and check what they delivered
    Chaos(chaos::Args),
    /// Measure sendoff, alone or beside its peers
    Bench(bench::Args),
    /// Package the last commit, and use it from new projects outside the checkout
    Package,
    /// Write the test databases of the current storage format again
    Fixtures,
    /// Install ShellCheck, which CI runs, if it is missing
    InstallShellcheck,
    /// Install OpenSSL's development files, which a build with the `kafka` feature needs, if they are missing
    InstallLibssl,
}

fn main() -> anyhow::Result<ExitCode> {
    process::outlive_signals()?;
    match Task::parse() {
        Task::Test(args) => test::run(args),
        Task::Chaos(args) => chaos::run(args),
        Task::Bench(args) => bench::run(args),
        Task::Package => package::run(),
        Task::Fixtures => fixtures::run(),
        Task::InstallLibssl => install::ensure_libssl().map(|()| ExitCode::SUCCESS),
        Task::InstallShellcheck => install::ensure_installed(&[Program::ShellCheck]).map(|()| ExitCode::SUCCESS),
    }
}
