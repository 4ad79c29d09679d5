//! `sendoff maintain`.

use crate::{
    output::{self, stderr, text::count},
    session::Session,
    values,
};
use anyhow::{Result, ensure};
use sendoff::admin::Retention;
use serde_json::json;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    /// Delete events this old that every consumer has passed [default: 7d]
    #[arg(long, value_name = "AGE", value_parser = values::duration)]
    retention: Option<Duration>,
    /// Delete dead letters that were resolved this long ago [default: 30d]
    #[arg(long, value_name = "AGE", value_parser = values::duration)]
    resolved_retention: Option<Duration>,
    /// Delete inbox records and idempotency keys this old [default: 30d]
    #[arg(long, value_name = "AGE", value_parser = values::duration)]
    inbox_retention: Option<Duration>,
    /// Delete trail records this old [default: 7d]
    #[arg(long, value_name = "AGE", value_parser = values::duration)]
    trail_retention: Option<Duration>,
    /// Delete the retention policy that is stored under this name, instead of making a pass
    #[arg(long, value_name = "NAME",
          conflicts_with_all = ["retention", "resolved_retention", "inbox_retention", "trail_retention"])]
    forget: Option<String>,
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let admin = session.store().await?.admin();
        if let Some(owner) = &self.forget {
            ensure!(admin.forget_retention(owner).await?, "no retention policy is stored under the name {owner:?}");
            return session.confirm(&format!("forgot the retention policy of {owner}"), &json!({ "forgotten": owner }));
        }
        let usual = Retention::default();
        let retention = Retention {
            events: self.retention.unwrap_or(usual.events),
            resolved: self.resolved_retention.unwrap_or(usual.resolved),
            inbox: self.inbox_retention.unwrap_or(usual.inbox),
            trail: self.trail_retention.unwrap_or(usual.trail),
            ..usual
        };
        let deleted = admin.maintain(&retention).await?;
        for (owner, policy) in admin.list_retention_policies().await? {
            stderr::note(&format!("the stored policy of {owner} keeps {}", describe_periods(&policy)));
        }
        for subscriber in admin.list_keeping_subscribers().await? {
            stderr::note(&format!("{subscriber} keeps the log from the first event of its types, for rebuilds"));
        }
        if session.json {
            return output::json(&deleted);
        }
        output::line(&format!(
            "deleted {}, {}, {} and {}",
            count(deleted.events, "event"),
            count(deleted.resolved, "resolved dead letter"),
            count(deleted.inbox, "inbox record"),
            count(deleted.trail, "trail record"),
        ))
    }
}

/// The periods that differ from their defaults.
fn describe_periods(policy: &Retention) -> String {
    let default = Retention::default();
    let periods = [
        ("events", policy.events, default.events),
        ("resolved dead letters", policy.resolved, default.resolved),
        ("inbox records", policy.inbox, default.inbox),
        ("trail records", policy.trail, default.trail),
    ];
    let configured = periods.into_iter().filter(|(_, period, default)| period != default);
    let descriptions = configured.map(|(records, period, _)| format!("{records} for {}", format_period(period)));
    descriptions.collect::<Vec<_>>().join(", ")
}

/// humantime would write 365 days in months, days and seconds.
fn format_period(period: Duration) -> String {
    match (period.as_secs() / 86_400, period.as_secs() % 86_400) {
        (day_count @ 1.., 0) => count(day_count, "day"),
        _ => humantime::format_duration(period).to_string(),
    }
}
