//! The `sendoff` command. It parses and prints; the logic is in the library.

mod cli;
mod consume;
#[cfg(feature = "dashboard")]
mod dashboard;
mod dlq;
mod event;
mod limits;
mod maintain;
mod migrate;
mod monitor;
mod output;
mod publish;
mod relay;
mod service;
mod session;
mod status;
mod stored_types;
mod subscriber;
mod tail;
mod trail;
mod values;

use clap::Parser;
use cli::Cli;
use output::stderr;
use sendoff::{BusError, ports::error_chain};
use std::{process::ExitCode, time::Duration};

/// Long enough to drop every task, which kills the commands that they started.
const TEARDOWN: Duration = Duration::from_millis(500);

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(usage) => {
            stderr::lines(&usage.to_string());
            return ExitCode::from(2);
        }
    };
    stderr::start_logging();
    let ran = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let ran = runtime.block_on(cli.run());
        runtime.shutdown_timeout(TEARDOWN);
        ran
    });
    match ran {
        Err(error) if !error.is::<output::Closed>() => {
            stderr::note(&format!("error: {}{}", error_chain(&*error), get_remedy(&error)));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// To the library a bus that does not answer is an outage. At a prompt it is more often a wrong address.
fn get_remedy(error: &anyhow::Error) -> &'static str {
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(BusError::Unavailable(_)), _) | (_, Some(sendoff::Error::Bus(BusError::Unavailable(_)))) => {
            "; check that Redis is running, and the host and port in the --bus URL"
        }
        _ => "",
    }
}
