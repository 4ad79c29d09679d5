//! Fetches and claims the entries that a drain has yet to publish.

use super::{Drain, EntryState, LaneUpdate, NO_LIMIT, PAGE_LIMIT};
use crate::{
    DeliveryWrite, DueQuery, Error, Limit, Position, Progress, StoreError, Transition,
    cancellation::{find_cancelled, list_deliverable_rows},
    repositories::{EntryStatus, OutboxEntry},
};
use std::time::Duration;

impl Drain<'_> {
    pub(super) async fn fetch_pending(&self, limit: usize, hold: Duration) -> Result<Vec<OutboxEntry>, Error> {
        loop {
            match self.try_fetch_pending(limit, hold).await {
                Ok(None) | Err(Error::Store(StoreError::HistoryChanged)) => {}
                Ok(Some(entries)) => return Ok(entries),
                Err(error) => return Err(error),
            }
        }
    }

    /// `None` after a conflict, or if it has only written the rows of delayed entries or deleted those of tombstones.
    async fn try_fetch_pending(&self, limit: usize, hold: Duration) -> Result<Option<Vec<OutboxEntry>>, Error> {
        let mut update = self.begin_update().await?;
        let head = self.store.get_bounds().await?.head;
        // Rows are sorted by due time, so more than `limit` are needed to find the oldest.
        let row_limit = Limit { count: limit.max(PAGE_LIMIT.count), ..NO_LIMIT };
        let query = DueQuery {
            subscriber: &self.name,
            lanes: &[0],
            is_delayed: false,
            excluded: &[],
            due_by: None,
            limit: row_limit,
        };
        let retrying = self.store.list_due(&query).await?;
        let delayed = list_deliverable_rows(self.store, &DueQuery { is_delayed: true, ..query }).await?.due;
        let mut states: Vec<_> = retrying.rows.into_iter().chain(delayed.rows).map(EntryState::from_row).collect();
        if update.lane.finished.position() >= head && !states.is_empty() {
            // No page is read below, and the anchor must cover these rows.
            update.history.renew_anchor(self.store).await?;
        }
        let tombstones = states.extract_if(.., |state| state.entry.event.get_tombstone().is_some());
        update.writes.extend(tombstones.map(|state| DeliveryWrite::Delete(state.entry.id)));
        let unread =
            if update.writes.is_empty() { self.read_pending_from_log(&mut update, head, limit).await? } else { None };
        let Some(unread) = unread else {
            update.commit().await?;
            return Ok(None);
        };
        states.extend(unread);
        states.sort_by_key(|state| state.entry.position);
        states.dedup_by_key(|state| state.entry.id);
        let log_entries = Vec::from_iter(states.iter().filter(|state| state.row.is_none()).map(|state| &state.entry));
        let cancelled_ids = find_cancelled(self.store, log_entries).await?;
        states.retain(|state| !cancelled_ids.contains(&state.entry.id));
        states.truncate(limit);

        if !hold.is_zero() {
            let claim = Transition::Retry { delay: hold, error: None, spends_attempt: false };
            update.writes.extend(states.iter().map(|state| state.build_write(claim, delayed.now)));
            update.lane.finished.merge(&Progress::from_positions(states.iter().map(|state| state.entry.position)));
        }
        update.fetched_positions = states.iter().map(|state| (state.entry.id, state.entry.position)).collect();
        // While the lane is locked, so that no other call can have moved the drain to a later history.
        self.get_histories().record_fetched_ids(&self.name, states.iter().map(|state| state.entry.id));
        Ok(update.commit().await?.then(|| states.into_iter().map(OutboxEntry::from).collect()))
    }

    /// Reads until it has `limit` due entries or reaches `head`, and adds a row to `update` for each delayed entry.
    /// `None` if those rows fill a page first.
    async fn read_pending_from_log(
        &self,
        update: &mut LaneUpdate<'_>,
        head: Position,
        limit: usize,
    ) -> Result<Option<Vec<EntryState>>, Error> {
        let mut states = Vec::new();
        let mut after = update.lane.finished.position();
        while states.len() < limit && after < head {
            if update.writes.len() >= PAGE_LIMIT.count {
                return Ok(None);
            }
            let missing_count = limit - states.len();
            let count = if update.writes.is_empty() { missing_count } else { missing_count.max(PAGE_LIMIT.count) };
            let page = update.history.read_page(self.store, after, Limit { count, ..PAGE_LIMIT }).await?;
            // If the page is empty, the entries up to `head` were pruned, unless a restore has just lowered it.
            let end = head.min(page.anchor.position.max(after));
            let first = page.entries.first().map_or(end + 1, |entry| entry.position);
            let last = page.entries.last().map_or(head, |entry| entry.position);
            // The drain skips the entries that were pruned before it registered.
            let mut skipped_ranges = Vec::from_iter(std::iter::once(after + 1..first));
            for entry in page.entries {
                let state = EntryState::from_log(entry, &update.lane.finished);
                if state.status != EntryStatus::Pending {
                    continue;
                }
                if state.entry.event.get_tombstone().is_some() {
                    skipped_ranges.push(state.entry.position..state.entry.position + 1);
                    continue;
                }
                match state.entry.event.deliver_at().filter(|&deliver_at| deliver_at > page.now) {
                    Some(deliver_at) => {
                        update.writes.push(state.build_write(Transition::Delay(deliver_at), page.now));
                        skipped_ranges.push(state.entry.position..state.entry.position + 1);
                    }
                    None => states.push(state),
                }
            }
            update.lane.finished.merge(&Progress::from_ranges(skipped_ranges));
            after = update.lane.finished.finished_after(last);
        }
        Ok(Some(states))
    }
}
