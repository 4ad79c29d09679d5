//! `sendoff event cancel`.

use crate::{output::text, session::Session};
use anyhow::{Context, Result, ensure};
use sendoff::{CancelTarget, Uuid};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Args {
    /// The `event_id` in its envelope
    event_id: Option<Uuid>,
    /// Every delayed event with this ordering key
    #[arg(long)]
    key: Option<String>,
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let target = self.event_id.map(CancelTarget::EventId).or(self.key.map(CancelTarget::Key));
        let sendoff = session.store().await?;
        let mut unit = sendoff.begin().await?;
        let cancellation = sendoff.cancel_on_commit(&mut unit, target.context("give an event id or --key")?).await?;
        unit.commit().await.context("the commit was not confirmed")?;

        let too_late = format!("too late for {}", text::count(cancellation.too_late_count, "event"));
        ensure!(!cancellation.is_too_late(), "{too_late}, whose `deliver_at` has passed; nothing was cancelled");
        ensure!(
            cancellation.cancelled_count > 0,
            "no delayed event matches; it has no `deliver_at`, is cancelled already, was never committed or is pruned"
        );
        let mut summary = format!("cancelled {}", text::count(cancellation.cancelled_count, "event"));
        if cancellation.too_late_count > 0 {
            summary = format!("{summary}; {too_late}");
        }
        session.confirm(&summary, &serde_json::to_value(cancellation)?)
    }
}
