//! `sendoff relay`.

use crate::{
    limits::{LimitArgs, apply_limits},
    service::{Stop, WorkerArgs},
    session::Session,
    stored_types::select_types,
    values::Types,
};
use anyhow::{Context, Result, bail, ensure};
use sendoff::{RetryPolicy, Start, Subscriber, ports::ConsumerKind};

const BUS_VAR: &str = "SENDOFF_BUS_URL";
const SINK_VAR: &str = "SENDOFF_SINK_URL";

#[derive(clap::Args)]
pub struct Args {
    /// The bus: redis://HOST:PORT or rediss://HOST:PORT
    #[arg(long, value_name = "URL", env = BUS_VAR, hide_env_values = true, required_unless_present = "sink")]
    bus: Option<String>,
    /// The sink: kafka://HOST?topic=NAME, nats://HOST, amqp://HOST or https://HOST/PATH
    #[arg(long, value_name = "URL", env = SINK_VAR, hide_env_values = true)]
    sink: Option<String>,
    #[command(flatten)]
    worker: WorkerArgs,
    #[command(flatten)]
    sink_options: SinkArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "With --sink")]
struct SinkArgs {
    /// Keep the progress under sink:NAME, so that the URL can change [default: the sink's address]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    #[command(flatten)]
    types: Types,
    /// If the relay is new, skip the events published so far
    #[arg(long)]
    from_now: bool,
    /// Attempts before an event that the sink refuses becomes a dead letter [default: 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_attempts: Option<u32>,
    /// How many requests or batches this process sends at once [default: 16 for a webhook, otherwise 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    concurrency: Option<u16>,
    #[command(flatten)]
    limits: LimitArgs,
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        session.trail = self.worker.trail;
        let is_from_env = |variable, url: &str| std::env::var(variable).is_ok_and(|value| value == url);
        match (&self.bus, &self.sink) {
            (Some(bus), None) => self.relay_to_bus(session, bus).await,
            (None, Some(sink)) => self.relay_to_sink(session, sink).await,
            // An option wins over the other destination's variable.
            (Some(bus), Some(sink)) => match (is_from_env(BUS_VAR, bus), is_from_env(SINK_VAR, sink)) {
                (false, true) => self.relay_to_bus(session, bus).await,
                (true, false) => self.relay_to_sink(session, sink).await,
                _ => bail!("give either --bus ({BUS_VAR}) or --sink ({SINK_VAR}), and run a process for each"),
            },
            (None, None) => unreachable!("clap requires one of them"),
        }
    }

    async fn relay_to_bus(&self, session: &mut Session, url: &str) -> Result<()> {
        ensure!(
            !self.sink_options.is_set()?,
            "a relay to a bus sends every event; --type, --name, --from-now and the limits need --sink"
        );
        let sendoff = session.store_and_bus(url).await?;
        if self.worker.until_idle {
            // A service waits for its bus. A script with a mistyped address would hang, and leave a relay registered.
            sendoff.bus()?.publish(&[]).await?;
        }
        self.worker.run(&sendoff, &Stop::default(), sendoff.worker()).await
    }

    async fn relay_to_sink(&self, session: &mut Session, url: &str) -> Result<()> {
        let (options, sink) = (&self.sink_options, sendoff::open_sink(url)?);
        let sendoff = session.store().await?;
        if self.worker.until_idle {
            sink.send(&[]).await.with_context(|| format!("cannot reach {}; check the --sink URL", sink.name()))?;
        }
        let id = format!("sink:{}", options.name.clone().unwrap_or_else(|| sink.name()));
        let types = select_types(&sendoff, &id.parse()?, ConsumerKind::Subscriber, options.types.filter()?).await?;
        let start = if options.from_now { Start::Now } else { Start::Beginning };
        let mut relay = apply_limits!(Subscriber::relay(id, start, sink).types(types.patterns()), options.limits);
        if let Some(attempt_count) = options.max_attempts {
            relay = relay.retry(RetryPolicy::default().max_attempts(attempt_count));
        }
        if let Some(call_count) = options.concurrency {
            relay = relay.concurrency(call_count.into());
        }
        self.worker.run(&sendoff, &Stop::default(), sendoff.worker().subscribe(relay)).await
    }
}

impl SinkArgs {
    fn is_set(&self) -> Result<bool> {
        let has_limit = self.max_attempts.is_some() || self.concurrency.is_some() || self.limits.is_set();
        Ok(has_limit || self.from_now || self.name.is_some() || self.types.filter()?.is_some())
    }
}
