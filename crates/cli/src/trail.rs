//! `sendoff trail`.

use crate::{
    output::{self, Table, stderr, text},
    session::Session,
    values,
};
use anyhow::Result;
use sendoff::admin::TrailSummary;
use std::{num::NonZeroUsize, time::Duration};

#[derive(clap::Args)]
pub struct Args {
    /// How far back to count
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::nonzero_duration)]
    window: Duration,
    /// The most records to count, newest first
    #[arg(long, value_name = "N", default_value_t = NonZeroUsize::new(100_000).unwrap())]
    limit: NonZeroUsize,
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let admin = session.store().await?.admin();
        let TrailSummary { counts, capped, .. } = admin.trail_summary(self.window, self.limit.get()).await?;
        if capped {
            stderr::note(&format!("only the newest {} records were counted; raise --limit for more", self.limit));
        }
        if session.json {
            return output::json_lines(&counts);
        }
        if counts.is_empty() {
            stderr::note("nothing was recorded in that time; the trail is off unless a process runs with --trail");
        }
        Table::new(["SUBSCRIBER", "ROUTE", "OUTCOME", "COUNT", "MEAN", "MAX"]).print(counts.into_iter().map(|it| {
            let (mean, max) = (text::micros(it.total_micros / it.count.max(1)), text::micros(it.max_micros));
            [text::or_dash(it.subscriber), it.route, it.outcome, it.count.to_string(), mean, max]
        }))
    }
}
