//! Changes the status of pending entries.

use super::{Drain, EntryState, LaneUpdate, PublicationTimes};
use crate::{
    DeliveryWrite, Error, OffsetDateTime, OutboxId, Progress, Transition,
    repositories::{EntryStatus, Marked},
    sanitize_text,
};
use std::time::Duration;

/// The entries that a caller asked to change.
struct Selection {
    /// The pending ones, each once.
    pending: Vec<EntryState>,
    /// For each requested id.
    results: Vec<Marked<EntryStatus>>,
}

impl Drain<'_> {
    pub(super) async fn mark_published(&self, ids: &[OutboxId]) -> Result<Vec<Marked<EntryStatus>>, Error> {
        loop {
            let mut update = self.begin_update().await?;
            let results = if let Some(positions) = self.find_fetched_positions(&update, ids) {
                update.lane.finished.merge(&positions);
                record_publication_time(&mut update, &positions, ids.len(), self.store.estimate_time().await?);
                vec![Marked::Done; ids.len()]
            } else {
                let Selection { pending, results } = self.select_pending(&mut update, ids).await?;
                if !pending.is_empty() {
                    self.record_publication(&mut update, &pending).await?;
                }
                results
            };
            if update.commit().await? {
                return Ok(results);
            }
        }
    }

    /// The positions of `ids`, if it takes no query to know that each is pending and has no row: the last fetch
    /// returned it, and the checkpoint does not cover it. The fence refuses the commit if either is out of date.
    fn find_fetched_positions(&self, update: &LaneUpdate<'_>, ids: &[OutboxId]) -> Option<Progress> {
        let current_ids = self.get_histories().filter_current_ids(&self.name, ids);
        let fetched = current_ids.iter().filter_map(|id| update.fetched_positions.get(id).copied());
        let positions = Progress::from_positions(fetched.filter(|&position| !update.lane.finished.contains(position)));
        (!ids.is_empty() && positions.count() == ids.len() as u64).then_some(positions)
    }

    pub(super) async fn increment_retry(&self, id: OutboxId, error: &str) -> Result<Marked<EntryStatus>, Error> {
        let error = sanitize_text(error);
        self.apply_transition(
            id,
            Transition::Retry { delay: Duration::ZERO, error: Some(&error), spends_attempt: true },
        )
        .await
    }

    pub async fn mark_failed(&self, id: OutboxId, error: &str) -> Result<Marked<EntryStatus>, Error> {
        let error = sanitize_text(error);
        self.apply_transition(id, Transition::DeadLetter { error: &error, spends_attempt: false, releases_key: true })
            .await
    }

    async fn apply_transition(&self, id: OutboxId, transition: Transition<'_>) -> Result<Marked<EntryStatus>, Error> {
        loop {
            let mut update = self.begin_update().await?;
            let Selection { pending, results } = self.select_pending(&mut update, &[id]).await?;
            if let Some(state) = pending.first() {
                update.writes.push(state.build_write(transition, self.store.get_time().await?));
            }
            if update.commit().await? {
                return Ok(results[0]);
            }
        }
    }

    /// Makes the checkpoint of `update` cover every known entry among `ids`.
    async fn select_pending(&self, update: &mut LaneUpdate<'_>, ids: &[OutboxId]) -> Result<Selection, Error> {
        let current_ids = self.get_histories().filter_current_ids(&self.name, ids);
        let mut states = self.find_states(&update.lane.finished, &current_ids).await?;
        // Failed entries too: `add_failed_event` writes the row before the checkpoint covers the entry.
        update.lane.finished.merge(&Progress::from_positions(states.values().map(|state| state.entry.position)));

        let mut results = Vec::with_capacity(ids.len());
        let mut pending = Vec::new();
        for id in ids {
            let Some(state) = states.get_mut(id) else {
                results.push(Marked::Unknown);
                continue;
            };
            if state.status != EntryStatus::Pending {
                results.push(Marked::Forbidden(state.status));
                continue;
            }
            // Only `mark_published` passes several ids, so only it can repeat one.
            state.status = EntryStatus::Published;
            pending.push(state.clone());
            results.push(Marked::Done);
        }
        Ok(Selection { pending, results })
    }

    async fn record_publication(&self, update: &mut LaneUpdate<'_>, states: &[EntryState]) -> Result<(), Error> {
        let has_rows = states.iter().any(|state| state.row.is_some());
        let pruned = if has_rows { self.store.get_bounds().await?.pruned } else { 0 };
        let now = self.store.estimate_time().await?;
        for state in states {
            let Some(row) = &state.row else { continue };
            // The row stays until clean-up if it has an error to show, or is the only copy of the entry.
            let write = if row.error.is_some() || state.entry.position <= pruned {
                state.build_write(
                    Transition::Complete { by: crate::DeliveryStatus::RESOLVED_BY_DRAIN, spends_attempt: false },
                    now,
                )
            } else {
                DeliveryWrite::Delete(state.entry.id)
            };
            update.writes.push(write);
        }
        let positions = Progress::from_positions(states.iter().map(|state| state.entry.position));
        record_publication_time(update, &positions, states.len(), now);
        Ok(())
    }
}

/// `entry_count` includes the entries that are not from the log, and so have no position.
fn record_publication_time(update: &mut LaneUpdate<'_>, positions: &Progress, entry_count: usize, now: OffsetDateTime) {
    let mut times = PublicationTimes::decode(&update.lane);
    times.record(positions, now);
    update.lane.consumer_state = Some(times.encode());
    update.lane.processed += entry_count as u64;
}
