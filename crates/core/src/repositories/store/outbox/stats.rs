use super::Drain;
use crate::{
    Error, FailureFilter, FailureState, Progress,
    repositories::{EntryStatus, OutboxStats},
};

/// Beside a loop that never pauses, the last attempt is returned, and may overstate `pending` by a batch.
const MAX_COUNT_ATTEMPTS: u32 = 3;

impl Drain<'_> {
    /// To a drain that is not registered, every entry is pending.
    pub(super) async fn get_stats(&self) -> Result<OutboxStats, Error> {
        let mut lane = self.find_lane().await?;
        let mut attempt_count = 0;
        loop {
            let stats = self.count_entries(lane.as_ref().map_or_default(|lane| lane.finished.clone())).await?;
            attempt_count += 1;
            // Entries that a loop claimed meanwhile were counted twice, in the log and as rows.
            let earlier_lane = std::mem::replace(&mut lane, self.find_lane().await?);
            if lane == earlier_lane || attempt_count == MAX_COUNT_ATTEMPTS {
                return Ok(stats);
            }
        }
    }

    async fn count_entries(&self, mut finished: Progress) -> Result<OutboxStats, Error> {
        let bounds = self.store.get_bounds().await?;
        finished.merge(&Progress::through(bounds.pruned));
        let filter = self.select_rows(&FailureState::ALL);
        let counts = self.store.count_deliveries(&filter).await?;
        let pruned_counts =
            self.store.count_deliveries(&FailureFilter { through: Some(bounds.pruned), ..filter }).await?;
        let first_unread = self.store.read_headers(finished.position(), 1).await?.pop();

        let filter_counts = |status| counts.iter().filter(move |count| EntryStatus::from(count.state) == status);
        let count_rows = |status| filter_counts(status).map(|count| count.rows).sum::<u64>();
        let total = bounds.head - bounds.pruned + pruned_counts.iter().map(|count| count.rows).sum::<u64>();
        let pending = bounds.head.saturating_sub(finished.count()) + count_rows(EntryStatus::Pending);
        let failed = count_rows(EntryStatus::Failed);
        let retry_count: u64 = filter_counts(EntryStatus::Pending).map(|count| count.attempts).sum();
        let pending_row_times = filter_counts(EntryStatus::Pending).map(|count| count.oldest);
        Ok(OutboxStats {
            pending,
            published: total.saturating_sub(pending + failed),
            failed,
            oldest_pending: pending_row_times.chain(first_unread.map(|header| header.stored_at)).min(),
            mean_retries: retry_count as f64 / pending.max(1) as f64,
        })
    }
}
