use super::{Drain, PAGE_LIMIT, PublicationTimes};
use crate::{DeliveryWrite, Error, FailureFilter, FailureState, OffsetDateTime, retention::prune_log};
use std::time::Duration;

impl Drain<'_> {
    pub(super) async fn delete_published(&self, age: Duration) -> Result<u64, Error> {
        let cutoff = self.store.get_time().await? - age;
        let Some(lane) = self.find_lane().await? else { return Ok(0) };
        let through = PublicationTimes::decode(&lane).find_position_published_by(cutoff);
        let published_count = self.get_stats().await?.published;
        prune_log(self.store, through, Duration::ZERO).await?;
        self.delete_resolved_rows(cutoff).await?;
        Ok(published_count.saturating_sub(self.get_stats().await?.published))
    }

    /// Deletes the rows that were resolved by `cutoff` and whose entries are no longer in the log.
    async fn delete_resolved_rows(&self, cutoff: OffsetDateTime) -> Result<(), Error> {
        let pruned = self.store.get_bounds().await?.pruned;
        let mut filter = FailureFilter { through: Some(pruned), ..self.select_rows(&[FailureState::Resolved]) };
        loop {
            let mut update = self.begin_update().await?;
            let records = self.store.list_delivery_records(&filter, PAGE_LIMIT.count).await?;
            let expired = records.iter().filter(|record| record.status.resolved_at.is_some_and(|at| at <= cutoff));
            update.writes.extend(expired.map(|record| DeliveryWrite::Delete(record.outbox_id)));
            if update.commit().await? {
                let Some(last) = records.last() else { return Ok(()) };
                filter.after = Some(last.id);
            }
        }
    }
}
