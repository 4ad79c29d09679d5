//! The commands, and the options that they all take.

use crate::{
    consume, dlq, event, maintain, migrate, output, publish, relay, session::Session, status, subscriber, tail, trail,
};
use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

/// Publish, consume and operate a transactional outbox
#[derive(Parser)]
#[command(name = "sendoff", version)]
pub struct Cli {
    /// The store: postgres://USER:PASSWORD@HOST/DATABASE or sqlite://PATH
    #[arg(long, global = true, env = "DATABASE_URL", hide_env_values = true, value_name = "URL", display_order = 100)]
    database: Option<String>,
    /// A direct URL of that PostgreSQL database, for LISTEN, if --database leads to a pooler
    #[arg(
        long,
        global = true,
        env = "SENDOFF_LISTEN_URL",
        hide_env_values = true,
        value_name = "URL",
        display_order = 101
    )]
    listen_url: Option<String>,
    /// Print JSON, one object a line
    #[arg(long, global = true, display_order = 102)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Create or upgrade the tables
    Migrate(migrate::Args),
    /// Publish events from JSON Lines, all of them or none
    Publish(publish::Args),
    /// Run a durable subscriber that prints each event, or gives it to a command
    Consume(consume::Args),
    /// Print new events, leaving no trace in the store
    Tail(tail::Args),
    /// Send the outbox's events to a bus, a broker or a webhook
    Relay(relay::Args),
    /// Show the outbox, and how far behind each subscriber is
    Status(status::Args),
    /// List, replay and resolve dead letters
    Dlq(dlq::Args),
    /// List, pause, reset and remove subscribers
    #[command(subcommand)]
    Subscriber(subscriber::Command),
    /// Look up an event, or wait until it is handled
    #[command(subcommand)]
    Event(event::Command),
    /// Summarise the recorded publishes and attempts
    Trail(trail::Args),
    /// Make one pass of retention
    Maintain(maintain::Args),
    /// Serve the dashboard
    #[cfg(feature = "dashboard")]
    Dashboard(crate::dashboard::Args),
    /// Print a completion script
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

impl Cli {
    pub async fn run(self) -> Result<()> {
        let session = &mut Session::new(self.database, self.listen_url, self.json);
        let ran = match self.command {
            Command::Migrate(args) => args.run(session).await,
            Command::Publish(args) => args.run(session).await,
            Command::Consume(args) => args.run(session).await,
            Command::Tail(args) => args.run(session).await,
            Command::Relay(args) => args.run(session).await,
            Command::Status(args) => args.run(session).await,
            Command::Dlq(args) => args.run(session).await,
            Command::Subscriber(command) => command.run(session).await,
            Command::Event(command) => command.run(session).await,
            Command::Trail(args) => args.run(session).await,
            Command::Maintain(args) => args.run(session).await,
            #[cfg(feature = "dashboard")]
            Command::Dashboard(args) => args.run(session).await,
            Command::Completions { shell } => {
                // The generator panics if its writer fails.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "sendoff", &mut script);
                output::write(&script)
            }
        };
        session.close().await;
        ran
    }
}

#[test]
fn definitions_are_consistent() {
    Cli::command().debug_assert();
}
