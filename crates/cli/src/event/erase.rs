//! `sendoff event erase`.

use crate::{
    output::{self, text},
    session::Session,
};
use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
use sendoff::{Uuid, admin::EraseTarget};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub struct Args {
    /// The `event_id` in its envelope
    #[arg(group = "target")]
    event_id: Option<Uuid>,
    /// Every event with this ordering key
    #[arg(long, group = "target")]
    key: Option<String>,
    /// Every event with this `tenant_id`
    #[arg(long, group = "target")]
    tenant: Option<String>,
    /// Confirm the erase, which cannot be undone
    #[arg(long)]
    yes: bool,
    /// Show what would be erased, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        ensure!(
            self.yes || self.dry_run,
            "an erase cannot be undone; preview it with --dry-run, or confirm it with --yes"
        );
        let target = (self.event_id.map(EraseTarget::EventId))
            .or(self.key.map(EraseTarget::Key))
            .or(self.tenant.map(EraseTarget::Tenant))
            .context("give an event id, --key or --tenant")?;
        let admin = session.store().await?.admin();
        let erasure = if self.dry_run { admin.preview_erase(&target).await? } else { admin.erase(&target).await? };
        if session.json {
            return output::json(&erasure);
        }
        let (erased, resolved) = if self.dry_run { ("would erase", "resolve") } else { ("erased", "resolved") };
        let events = text::count(erasure.event_count, "event");
        output::line(&format!(
            "{erased} {events} and {resolved} {}",
            text::count(erasure.dead_letter_count, "dead letter")
        ))?;
        output::line("Copies may remain in:")?;
        erasure.unreachable.iter().try_for_each(|location| output::line(&format!("  {}", text::visible(location))))
    }
}
