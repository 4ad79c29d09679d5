//! `sendoff event`.

mod cancel;
mod erase;
mod list;

use crate::{
    output::{self, Table, text},
    session::Session,
    values,
};
use anyhow::{Context, Result};
use sendoff::{
    Uuid,
    admin::{Delivery, EventReport},
};
use std::time::Duration;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List or search events, newest first, with their state at each subscriber
    List(list::Args),
    /// Show an event's envelope, and what became of it at each subscriber
    Show {
        /// The `event_id` in its envelope
        event_id: Uuid,
    },
    /// Cancel delayed events that are not due yet. Fails if it cancels none
    Cancel(cancel::Args),
    /// Remove the payload, the metadata and the error text of events, so that no subscriber gets them
    Erase(erase::Args),
    /// Wait until a subscriber has handled an event. Fails at once if it is a dead letter, or is held behind one
    Wait {
        /// The `event_id` in its envelope
        event_id: Uuid,
        /// The durable subscriber
        #[arg(long, value_name = "NAME")]
        subscriber: String,
        /// Fail after this long
        #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::nonzero_duration)]
        timeout: Duration,
    },
}

impl Command {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        match self {
            Self::List(args) => args.run(session).await,
            Self::Show { event_id } => Self::show_event(session, event_id).await,
            Self::Cancel(args) => args.run(session).await,
            Self::Erase(args) => args.run(session).await,
            Self::Wait { event_id, subscriber, timeout } => {
                Ok(session.store().await?.wait_until_handled(&subscriber, event_id, timeout).await?)
            }
        }
    }

    async fn show_event(session: &mut Session, event_id: Uuid) -> Result<()> {
        let mut report = (session.store().await?.admin().event(event_id).await?).with_context(|| {
            format!("the store has no event {event_id}; it was never committed, or has been pruned")
        })?;
        report.event = report.event.as_ref().map(output::to_displayable);
        if session.json { output::json(&report) } else { print(&report) }
    }
}

fn describe_state(delivery: &Delivery) -> String {
    let Delivery { state, skip_reason, blocked_by, resolved_by, resolved_at, .. } = delivery;
    let details = [
        skip_reason.map(|reason| format!(": {reason}")),
        blocked_by.map(|blocker| format!(" behind event {} (DLQ id {})", blocker.event_id, blocker.id)),
        resolved_by.as_ref().map(|name| format!(" by {name}")),
        resolved_at.map(|time| format!(" at {}", text::time(time))),
    ];
    std::iter::once(state.to_string()).chain(details.into_iter().flatten()).collect()
}

fn print(report: &EventReport) -> Result<()> {
    match &report.event {
        Some(event) => output::envelope(event)?,
        None => output::line("Only the trail knows this event.")?,
    }
    for publication in &report.publications {
        output::line("")?;
        output::line(&format!("Stored at {}, position {}", text::time(publication.stored_at), publication.position))?;
        if publication.deliveries.is_empty() {
            output::line("No subscriber takes its type.")?;
        }
        let mut table = Table::new(["SUBSCRIBER", "STATE", "DLQ ID", "ATTEMPTS", "DUE", "ERROR"]);
        table.print(publication.deliveries.iter().map(|it| {
            [
                it.subscriber.clone(),
                describe_state(it),
                text::or_dash(it.dead_letter_id),
                text::or_dash(it.attempts),
                text::or_dash(it.due_at.map(text::time)),
                text::error(it.error.as_deref()),
            ]
        }))?;
    }
    if !report.trail.is_empty() {
        output::line("")?;
    }
    let mut table = Table::new(["AT", "SUBSCRIBER", "ROUTE", "OUTCOME", "TOOK", "WORKER", "ERROR"]);
    table.print(report.trail.iter().map(|it| {
        [
            text::time(it.at),
            text::or_dash(it.subscriber.as_ref()),
            it.route.clone(),
            it.outcome.clone(),
            text::micros(it.duration_micros),
            it.worker.clone(),
            text::error(it.error.as_deref()),
        ]
    }))
}
