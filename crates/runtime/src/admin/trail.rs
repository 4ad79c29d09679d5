use super::Admin;
use crate::Error;
use sendoff_core::{MAX_DELAY, TrailCount};
use serde::Serialize;
use std::time::Duration;

/// The trail of a window of time.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct TrailSummary {
    /// One for each subscriber, route and outcome that has records, sorted.
    pub counts: Vec<TrailCount>,
    /// Counting stopped at the limit, so the window may hold older records too.
    pub capped: bool,
}

impl Admin {
    /// Counts the trail of the last `window`: its newest `limit` records, because the cost grows with their number.
    pub async fn trail_summary(&self, window: Duration, limit: usize) -> Result<TrailSummary, Error> {
        let mut counts = self.0.store()?.count_trail(window.min(MAX_DELAY), limit).await?;
        counts.sort_by(|a, b| (&a.subscriber, &a.route, &a.outcome).cmp(&(&b.subscriber, &b.route, &b.outcome)));
        let capped = counts.iter().map(|count| count.count).sum::<u64>() >= limit as u64;
        Ok(TrailSummary { counts, capped })
    }
}
