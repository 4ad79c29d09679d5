//! `sendoff consume`.

#[cfg_attr(windows, path = "child_windows.rs")]
mod child;
mod exec;

use crate::{
    limits::{LimitArgs, apply_limits},
    output::{self, Printer},
    service::{Stop, WorkerArgs},
    session::Session,
    stored_types::select_types,
    values::{self, Types},
};
use anyhow::{Context, Result};
use sendoff::{
    BusSubscriber, Envelope, HandlerError, HandlerResult, Order, RetryPolicy, Sendoff, Start, Subscriber, SubscriberId,
    TypeFilter, ports::ConsumerKind,
};
use std::{sync::Arc, time::Duration};

const EXEC_CONCURRENCY: u16 = 16;
/// A bus hands over one event at a time, so only those that wait together can share a write.
const PRINT_CONCURRENCY: u16 = 256;
/// A write that takes longer than this has a reader who is not reading.
const PRINT_GRACE: Duration = Duration::from_secs(1);
/// Without it, a backoff of 10 ms would double to ten minutes.
const BACKOFF_GROWTH: u32 = 30;

#[derive(clap::Args)]
pub struct Args {
    /// The subscriber's name, under which its progress is kept
    name: SubscriberId,
    #[command(flatten)]
    types: Types,
    /// If the name is new, skip the events published so far
    #[arg(long)]
    from_now: bool,
    /// Read from this bus instead of the store: redis://HOST:PORT
    #[arg(long, value_name = "URL", conflicts_with = "lease")]
    bus: Option<String>,
    /// With --bus, keep no order by key, so that all replicas read a stream at once
    #[arg(long, requires = "bus")]
    unordered: bool,
    /// Run this shell command for each event, with the envelope on its stdin. A non-zero exit is a failure
    #[arg(long, value_name = "CMD", value_parser = command_line)]
    exec: Option<String>,
    /// Attempts before an event becomes a dead letter [default: 25]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_attempts: Option<u32>,
    /// The wait after a first failure, which then doubles [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    backoff: Option<Duration>,
    /// The longest wait between attempts [default: 10m, or 30 times --backoff if that is given]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    max_backoff: Option<Duration>,
    /// How many commands run at once in this process. Events with one key still run in order [default: 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    concurrency: Option<u16>,
    /// Kill a command that runs for longer, and count it as failed
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = values::nonzero_duration)]
    timeout: Duration,
    #[command(flatten)]
    worker: WorkerArgs,
    #[command(flatten)]
    limits: LimitArgs,
}

/// An unset shell variable gives an empty command, which would succeed and so discard every event.
fn command_line(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("the command is empty") } else { Ok(text.to_owned()) }
}

#[derive(Clone)]
enum Sink {
    Stdout(Printer),
    Command(Arc<exec::Shell>),
}

impl Sink {
    async fn take(self, events: Vec<Envelope>) -> HandlerResult {
        let mut lines = Vec::with_capacity(events.iter().map(|event| event.size() + 256).sum());
        for event in &events {
            output::push_json(&mut lines, event)
                .map_err(|error| HandlerError::permanent(format!("the stored event is not JSON: {error}")))?;
        }
        match self {
            Self::Stdout(printer) => printer.print(lines).await.map_err(HandlerError::unavailable),
            Self::Command(shell) => shell.run(&lines).await,
        }
    }
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        session.trail = self.worker.trail;
        let (types, stop) = (self.types.filter()?, Stop::default());
        let (sink, timeout, concurrency) = match &self.exec {
            Some(line) => (Sink::Command(Arc::new(exec::Shell::new(line, &stop)?)), self.timeout, EXEC_CONCURRENCY),
            // A reader may stall for as long as it likes: a pager does.
            None => (Sink::Stdout(Printer::start(stop.clone())), Duration::MAX, PRINT_CONCURRENCY),
        };
        let concurrency = usize::from(self.concurrency.unwrap_or(concurrency));
        let (name, start) = (self.name.as_str(), if self.from_now { Start::Now } else { Start::Beginning });
        let many = move |events| sink.clone().take(events);

        let (sendoff, worker) = if let Some(bus) = &self.bus {
            let (sendoff, types) = (self.open_bus(session, bus).await?, types.unwrap_or_else(TypeFilter::all));
            let order = if self.unordered { Order::Unordered } else { Order::PerKey };
            let subscriber = BusSubscriber::new(name, move |event| many(vec![event])).start(start).order(order);
            let subscriber = apply_limits!(subscriber.types(types.patterns()).concurrency(concurrency), self.limits);
            (sendoff.clone(), sendoff.worker().listen(subscriber.retry(self.retry()).timeout(timeout)))
        } else {
            let sendoff = session.store().await?;
            let subscriber = match self.exec {
                Some(_) => Subscriber::new(name, start, move |event| many(vec![event])).concurrency(concurrency),
                None => Subscriber::batch(name, start, many).whole_keys().concurrency(1),
            };
            let types = select_types(&sendoff, &self.name, ConsumerKind::Command, types).await?;
            let subscriber = subscriber.for_command_line().types(types.patterns());
            let subscriber = apply_limits!(subscriber, self.limits);
            (sendoff.clone(), sendoff.worker().subscribe(subscriber.retry(self.retry()).timeout(timeout)))
        };
        let worker = if self.exec.is_some() { worker } else { worker.grace(PRINT_GRACE) };
        self.worker.run(&sendoff, &stop, worker.without_relay()).await
    }

    async fn open_bus(&self, session: &mut Session, url: &str) -> Result<Sendoff> {
        if !self.limits.is_set() {
            return session.bus(url).await;
        }
        session.database().context("a limit is shared through the database, also with --bus")?;
        session.store_and_bus(url).await
    }

    fn retry(&self) -> RetryPolicy {
        let mut policy = RetryPolicy::default();
        if let Some(attempts) = self.max_attempts {
            policy = policy.max_attempts(attempts);
        }
        if let Some(first) = self.backoff {
            policy = policy.backoff(first).max_backoff(first * BACKOFF_GROWTH);
        }
        self.max_backoff.map_or(policy, |cap| policy.max_backoff(cap))
    }
}
