//! The dead letters that a bus keeps, under the same filters as the store's.

use super::Admin;
use crate::Error;
use sendoff_core::{BusDeadLetter, FailureFilter, OffsetDateTime, TypeFilter, lag::measure_age};

const PAGE_SIZE: usize = 500;
const MAX_SEARCHED_PAGES: usize = 10;

/// A part of the answer to [`Admin::search_bus_dead_letters`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct BusDeadLetterPage {
    /// Oldest first.
    pub dead_letters: Vec<BusDeadLetter>,
    /// The `after` that continues the search; `None` if no more match.
    pub next_after: Option<String>,
}

impl Admin {
    /// Up to `limit` of the bus's dead letters after the one with the id `after`, oldest first.
    ///
    /// Of `filter`, the conditions on the subscriber, the event, the error text and the age apply.
    pub async fn bus_dead_letters(
        &self,
        filter: &FailureFilter,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<BusDeadLetter>, Error> {
        Ok(self.scan_bus_dead_letters(filter, after, limit, usize::MAX).await?.dead_letters)
    }

    /// Like [`bus_dead_letters`](Self::bus_dead_letters), but it reads at most 5,000, whether or not they match.
    pub async fn search_bus_dead_letters(
        &self,
        filter: &FailureFilter,
        after: Option<&str>,
        limit: usize,
    ) -> Result<BusDeadLetterPage, Error> {
        // One more shows whether the search continues.
        let mut page = self.scan_bus_dead_letters(filter, after, limit.saturating_add(1), MAX_SEARCHED_PAGES).await?;
        if page.dead_letters.len() > limit {
            page.dead_letters.pop();
            page.next_after = page.dead_letters.last().map(|last| last.id.clone());
        }
        Ok(page)
    }

    /// `next_after` is the end of the last page that was read.
    async fn scan_bus_dead_letters(
        &self,
        filter: &FailureFilter,
        after: Option<&str>,
        limit: usize,
        max_page_count: usize,
    ) -> Result<BusDeadLetterPage, Error> {
        let (bus, now) = (self.0.bus()?, OffsetDateTime::now_utc());
        let (mut next_after, mut dead_letters) = (after.map(str::to_owned), Vec::new());
        for _ in 0..max_page_count {
            let page = bus.list_dead_letters(next_after.as_deref(), PAGE_SIZE).await?;
            next_after = page.last().map(|last| last.id.clone());
            dead_letters.extend(page.into_iter().filter(|dead_letter| matches_filter(dead_letter, filter, now)));
            if dead_letters.len() >= limit || next_after.is_none() {
                break;
            }
        }
        dead_letters.truncate(limit);
        Ok(BusDeadLetterPage { dead_letters, next_after })
    }

    /// Gives these dead letters back to their own subscribers, and returns how many it could. One that is malformed, or
    /// whose subscriber is gone, stays.
    pub async fn replay_bus_dead_letters(&self, ids: &[String]) -> Result<u64, Error> {
        Ok(self.0.bus()?.replay(ids).await?)
    }

    /// Deletes these dead letters without delivering them, and returns how many there were.
    pub async fn resolve_bus_dead_letters(&self, ids: &[String]) -> Result<u64, Error> {
        Ok(self.0.bus()?.resolve(ids).await?)
    }
}

fn matches_filter(dead_letter: &BusDeadLetter, filter: &FailureFilter, now: OffsetDateTime) -> bool {
    // A malformed entry has no event, and so fails every condition on one.
    let FailureFilter { event_id, types, key, tenant_id, metadata_contains, .. } = filter;
    let accepts_any_event = event_id.is_none()
        && types.as_ref().is_none_or(TypeFilter::is_all)
        && [key, tenant_id, metadata_contains] == [&None; 3];
    filter.subscriber.as_ref().is_none_or(|id| id.as_str() == dead_letter.subscriber)
        && dead_letter.event.as_ref().map_or(accepts_any_event, |event| filter.matches_event(event))
        && filter.matches_failure(Some(&dead_letter.error), Some(measure_age(now, dead_letter.failed_at)))
}
