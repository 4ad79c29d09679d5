//! Moves a consumer in the log, and reports the events that it will not get.

use super::Admin;
use crate::Error;
use sendoff_core::{
    Position, SubscriberId,
    consumers::{ResetPlan, ResetTo},
};
use serde::Serialize;

/// The result of a [reset](Admin::reset).
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ResetReport {
    /// The consumer.
    pub id: SubscriberId,
    /// It continues after this position.
    pub position: Position,
    /// Events of its types between the target and `position` were or may have been pruned.
    pub has_missing_events: bool,
    /// Its inbox has events above `position`, which it skips if it [deduplicates](crate::Subscriber::deduplicate).
    pub has_inbox_records: bool,
}

impl ResetReport {
    /// One sentence for each reason why the consumer will not get every event after the target.
    pub fn list_warnings(&self) -> Vec<String> {
        let Self { id, position, .. } = self;
        let mut warnings = Vec::new();
        if self.has_missing_events {
            warnings.push(format!(
                "events are missing: retention has deleted the log through position {position}, which had or may have \
                 had events for {id}"
            ));
        }
        if self.has_inbox_records {
            warnings.push(format!(
                "deduplication will skip the events that are in the inbox of {id}; `Admin::rebuild` also clears the inbox"
            ));
        }
        warnings
    }
}

impl Admin {
    /// Moves a consumer back or forward. It logs each of the report's [warnings](ResetReport::list_warnings).
    ///
    /// Retries and dead letters of the events that it will read again are deleted; the others stay. A hand-written loop
    /// keeps its dead letters. To empty a projection and fill it again, call [`rebuild`](Self::rebuild) instead.
    pub async fn reset(&self, subscriber: &str, to: ResetTo) -> Result<ResetReport, Error> {
        let (store, id) = (&**self.0.store()?, SubscriberId::new(subscriber)?);
        loop {
            let plan = ResetPlan::load(store, &id, to).await?;
            // Before the reset, because running workers add inbox records after it.
            let report = ResetReport {
                id: id.clone(),
                position: plan.position,
                has_missing_events: plan.has_missing_events(store).await?,
                has_inbox_records: plan.has_inbox_records(store).await?,
            };
            if plan.apply(store).await? {
                for warning in report.list_warnings() {
                    tracing::warn!(subscriber, "{warning}");
                }
                return Ok(report);
            }
        }
    }
}
