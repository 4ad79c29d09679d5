//! `sendoff event list`.

use crate::{
    output::{self, Table, stderr, text},
    session::Session,
    values::{self, Types},
};
use anyhow::Result;
use sendoff::admin::{EventQuery, FoundEvent};
use std::time::{Duration, Instant};

const PAGE_SIZE: usize = 500;
/// A search that has to scan the log stops when it has found nothing for this long.
const MAX_SCAN_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Only events with this ordering key
    #[arg(long)]
    key: Option<String>,
    /// Only events with this request id
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// Only events with this tenant id
    #[arg(long, value_name = "ID")]
    tenant: Option<String>,
    #[command(flatten)]
    types: Types,
    /// Only events stored less than this long ago, such as 2h
    #[arg(long, value_name = "AGE", value_parser = values::duration)]
    since: Option<Duration>,
    /// Only events stored more than this long ago
    #[arg(long, value_name = "AGE", value_parser = values::duration)]
    until: Option<Duration>,
    /// Only events below this position, to continue a search
    #[arg(long, value_name = "POSITION")]
    before: Option<u64>,
    /// Stop after this many [default: all for --key or --request-id, and otherwise 50]
    #[arg(long, value_name = "N", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..))]
    limit: Option<usize>,
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let sendoff = session.store().await?;
        let now = sendoff.store()?.get_time().await?;
        let is_complete = self.key.is_some() || self.request_id.is_some();
        let limit = self.limit.unwrap_or(if is_complete { usize::MAX } else { 50 });
        let mut query = EventQuery {
            types: self.types.filter()?,
            key: self.key,
            request_id: self.request_id,
            tenant_id: self.tenant,
            since: self.since.map(|age| now - age),
            until: self.until.map(|age| now - age),
            before: self.before,
            limit: 0,
        };
        let mut table = Table::new(["POSITION", "STORED", "EVENT ID", "TYPE", "KEY", "TENANT", "DELIVERIES"]);
        let (mut printed_count, mut found_at) = (0, Instant::now());
        loop {
            query.limit = PAGE_SIZE.min(limit - printed_count);
            let mut page = sendoff.admin().search_events(&query).await?;
            for found in &mut page.events {
                found.event = output::to_displayable(&found.event);
            }
            if session.json {
                output::json_lines(&page.events)?
            } else {
                table.print(page.events.iter().map(format_row))?
            }
            if !page.events.is_empty() {
                (printed_count, found_at) = (printed_count + page.events.len(), Instant::now());
            }
            query.before = page.next_before;
            match page.next_before {
                Some(_) if printed_count < limit && found_at.elapsed() < MAX_SCAN_TIME => continue,
                Some(before) if page.is_cut_short => {
                    stderr::note(&format!("the search was cut short; continue it with --before {before}"));
                }
                Some(before) => stderr::note(&format!("more events match; continue with --before {before}")),
                None if printed_count == 0 && !session.json => stderr::note("nothing matches"),
                None => {}
            }
            return Ok(());
        }
    }
}

fn format_row(FoundEvent { publication, event, .. }: &FoundEvent) -> [String; 7] {
    let states = publication.deliveries.iter().map(|delivery| format!("{}: {}", delivery.subscriber, delivery.state));
    [
        publication.position.to_string(),
        text::time(publication.stored_at),
        event.event_id().to_string(),
        event.event_type().to_owned(),
        text::or_dash(event.key().map(|key| text::truncate_chars(key, 40))),
        text::or_dash(event.tenant_id().map(|tenant_id| text::truncate_chars(tenant_id, 40))),
        text::or_dash(states.reduce(|list, state| format!("{list}, {state}"))),
    ]
}
