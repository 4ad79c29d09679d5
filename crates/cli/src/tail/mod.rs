//! `sendoff tail`.

mod cursor;

use crate::{
    monitor::Monitor,
    output::{self, Printer, stderr},
    service::{ServiceArgs, Stop},
    session::Session,
    values::Types,
};
use anyhow::Result;
use cursor::Cursor;
use sendoff::{
    Entry, StoreError, TypeFilter,
    ports::{Store, error_chain},
};
use std::time::Duration;

/// Hints may be lost, and SQLite has none between processes.
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    types: Types,
    #[command(flatten)]
    service: ServiceArgs,
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let types = self.types.filter()?.unwrap_or_else(TypeFilter::all);
        let (sendoff, stop) = (session.store().await?, Stop::default());
        let work = async |monitor: &Monitor| {
            monitor.set_problem(None);
            let following = follow(&**sendoff.store()?, &types, Printer::start(stop.clone()));
            stop.unless_requested(following).await.unwrap_or(Ok(()))
        };
        self.service.run(&sendoff, &stop, work).await
    }
}

async fn follow(store: &dyn Store, types: &TypeFilter, printer: Printer) -> Result<()> {
    let mut hints = store.subscribe_notifications();
    let (mut cursor, mut failing) = (Cursor::start_at_head(store).await?, false);
    stderr::note("listening for new events");
    loop {
        let entries = match cursor.read_entries(store).await {
            // While a restore drops and creates the tables, statements fail in many ways.
            Err(error) if !matches!(error, StoreError::Corrupt(_) | StoreError::SchemaAhead { .. }) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!("{}; waiting for it", error_chain(&error));
                }
                tokio::time::sleep(POLL).await;
                continue;
            }
            entries => entries?,
        };
        failing = false;
        if entries.is_empty() {
            let _ = tokio::time::timeout(POLL, hints.recv()).await;
            // One read answers all the hints so far.
            hints = hints.resubscribe();
            continue;
        }
        let mut lines = Vec::new();
        let is_shown =
            |Entry { event, .. }: &&Entry| types.matches(event.event_type()) && event.get_tombstone().is_none();
        for Entry { event, position, .. } in entries.iter().filter(is_shown) {
            if output::push_json(&mut lines, event).is_err() {
                tracing::warn!(position, event_id = %event.event_id(), "skipped a stored event that is not JSON");
            }
        }
        // The printer has given the cause to the stop.
        if printer.print(lines).await.is_err() {
            return Ok(());
        }
    }
}
