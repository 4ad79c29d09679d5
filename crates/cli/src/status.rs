//! `sendoff status`.

use crate::{
    output::{self, Table, text},
    session::Session,
    values,
};
use anyhow::{Result, ensure};
use sendoff::admin::{BusStatus, Status, SubscriberStatus, Thresholds, format_duration};
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    /// Exit with 1 if any subscriber is past a threshold, or its lag is unknown
    #[arg(long)]
    check: bool,
    /// The most dead letters that --check allows a subscriber [default: 0]
    #[arg(long, value_name = "N", requires = "check")]
    max_dead: Option<u64>,
    /// The oldest that its oldest unhandled event may be [default: 5m]
    #[arg(long, value_name = "DURATION", requires = "check", value_parser = values::duration)]
    max_lag: Option<Duration>,
    /// The most events that it may be behind [default: any number]
    #[arg(long, value_name = "N", requires = "check")]
    max_lag_events: Option<u64>,
    /// Show the subscribers of this bus instead of the store's: redis://HOST:PORT
    #[arg(long, value_name = "URL", conflicts_with = "max_dead")]
    bus: Option<String>,
}

#[derive(serde::Serialize)]
struct Checked<'a, S> {
    #[serde(flatten)]
    status: &'a S,
    problems: &'a [String],
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let defaults = Thresholds::default();
        let thresholds = Thresholds {
            dead: self.max_dead.unwrap_or(defaults.dead),
            lag: self.max_lag.unwrap_or(defaults.lag),
            lag_events: self.max_lag_events.or(defaults.lag_events),
        };
        if let Some(bus) = &self.bus {
            let status = session.bus(bus).await?.admin().bus_status().await?;
            return self.report_status(session, &status, &status.problems(&thresholds), print_bus_status);
        }
        let status = session.store().await?.admin().status().await?;
        self.report_status(session, &status, &status.problems(&thresholds), print)
    }

    fn report_status<S: serde::Serialize>(
        &self,
        session: &Session,
        status: &S,
        problems: &[String],
        print_text: fn(&S) -> Result<()>,
    ) -> Result<()> {
        let printed = match session.json {
            true => output::json(&Checked { status, problems }),
            false => print_text(status),
        };
        // A probe gets its answer even if nothing reads the output.
        ensure!(!self.check || problems.is_empty(), problems.join("; "));
        printed
    }
}

fn print(Status { outbox, subscribers, .. }: &Status) -> Result<()> {
    let oldest = outbox.oldest_pending_seconds.map(|age| format!(", the oldest for {}", format_duration(age)));
    let (kept, pending) = (text::count(outbox.events, "event"), outbox.pending);
    output::line(&format!("Outbox: {kept} kept of {}, {pending} pending{}", outbox.head, oldest.unwrap_or_default()))?;
    if !outbox.retention_waits_for.is_empty() {
        output::line(&format!("Retention waits for: {}", outbox.retention_waits_for.join(", ")))?;
    }
    if subscribers.is_empty() {
        return output::line("No subscribers yet.");
    }
    output::line("")?;
    let headings =
        ["SUBSCRIBER", "PENDING", "RETRYING", "DEAD", "HELD", "HELD KEYS", "DELAYED", "LAG", "AGE", "WORKERS"];
    Table::new(headings).print(subscribers.iter().map(|it| {
        let or_more = if it.pending_capped { "+" } else { "" };
        [
            it.id.clone(),
            format!("{}{or_more}", it.pending),
            it.retrying.to_string(),
            it.dead.to_string(),
            it.held.to_string(),
            it.held_keys.to_string(),
            it.delayed.to_string(),
            format!("{}{or_more}", it.lag_events),
            format_duration(it.lag_seconds),
            workers(it),
        ]
    }))?;
    for subscriber in subscribers.iter().filter(|subscriber| !subscriber.waiting_for.is_empty()) {
        let reasons: Vec<_> = subscriber.waiting_for.iter().map(ToString::to_string).collect();
        output::line(&format!("{} is waiting for: {}", subscriber.id, reasons.join(", ")))?;
    }
    if subscribers.iter().any(|it| it.pending_capped) {
        output::line("A + marks a count that was cut short; there may be more.")?;
    }
    Ok(())
}

fn print_bus_status(status: &BusStatus) -> Result<()> {
    if status.subscribers.is_empty() {
        return output::line("No subscribers yet.");
    }
    Table::new(["SUBSCRIBER", "LAG", "AGE", "REPLICAS"]).print(status.subscribers.iter().map(|it| {
        let lag = format!("{}{}", if it.lag_capped { "<=" } else { "" }, it.lag_events);
        [it.id.clone(), lag, format_duration(it.lag_seconds), it.replicas.to_string()]
    }))
}

pub fn workers(subscriber: &SubscriberStatus) -> String {
    format!("{}{}", subscriber.workers.len(), if subscriber.paused { " (paused)" } else { "" })
}
