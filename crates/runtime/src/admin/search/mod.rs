//! Finds events by key, request id, tenant, type and time.

mod index;

pub(crate) use index::{SEGMENT_SIZE, get_indexed_position, update_index};

use super::{Admin, Publication, event::describe_publications};
use crate::Error;
use index::{BLOCK_SIZE, Term, find_blocks};
use sendoff_core::{
    Bounds, Entry, Envelope, EventFilter, FailureFilter, Limit, Lookup, OffsetDateTime, Position, Store, StoreError,
    TypeFilter, limits,
};
use serde::Serialize;
use std::collections::BTreeMap;

const MAX_LIMIT: usize = 1000;
/// A search without a key or a request id is cut short after this many positions.
const MAX_SCANNED_COUNT: Position = 131_072;
const MAX_RANGE_SIZE: Position = 32_768;
const ROW_PAGE: Limit = Limit { count: 1000, bytes: 8 << 20 };

/// Which events to find. An event must meet every condition given.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EventQuery {
    /// With this ordering key.
    pub key: Option<String>,
    /// With this request id.
    pub request_id: Option<String>,
    /// With this tenant id.
    pub tenant_id: Option<String>,
    /// Of these types.
    pub types: Option<TypeFilter>,
    /// From the first event that was stored at or after this time.
    pub since: Option<OffsetDateTime>,
    /// Before the first event that was stored at or after this time. An event whose transaction was open then can come
    /// after that one, so it is in the range that starts with this `since`.
    pub until: Option<OffsetDateTime>,
    /// Below this position: the [`next_before`](EventPage::next_before) of the previous page.
    pub before: Option<Position>,
    /// The most events in a page: 50 by default, and from 1 to 1,000.
    pub limit: usize,
}

impl Default for EventQuery {
    fn default() -> Self {
        Self {
            key: None,
            request_id: None,
            tenant_id: None,
            types: None,
            since: None,
            until: None,
            before: None,
            limit: 50,
        }
    }
}

/// A part of the answer to an [`EventQuery`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct EventPage {
    /// Newest first.
    pub events: Vec<FoundEvent>,
    /// The [`before`](EventQuery::before) that continues the search; `None` if no more can match.
    pub next_before: Option<Position>,
    /// The search stopped at `next_before`, without knowing whether more events match.
    pub is_cut_short: bool,
}

/// An event in an [`EventPage`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct FoundEvent {
    /// Its entry, and its state at each consumer.
    #[serde(flatten)]
    pub publication: Publication,
    /// The envelope.
    pub event: Envelope,
}

impl Admin {
    /// The newest events that match, with their state at each consumer.
    ///
    /// A search by key or request id is complete: it uses an index, and also finds a pruned event that a delivery row
    /// has kept. Any other scans the log, and may be [cut short](EventPage::is_cut_short).
    pub async fn search_events(&self, query: &EventQuery) -> Result<EventPage, Error> {
        let store = &**self.0.store()?;
        let mut search = Search::start(store, query).await?;
        let is_cut_short = search.run().await?;
        let Search { mut entries, cursor, .. } = search;
        let has_more = entries.len() > query.limit;
        entries.truncate(query.limit);
        let next_before =
            if has_more { entries.last().map(|entry| entry.position) } else { is_cut_short.then_some(cursor + 1) };
        let publications = describe_publications(store, &entries).await?;
        let events = entries
            .into_iter()
            .zip(publications)
            .map(|(entry, publication)| FoundEvent { publication, event: entry.event });
        Ok(EventPage { events: events.collect(), next_before, is_cut_short })
    }
}

impl EventQuery {
    fn validate(&self) -> Result<(), Error> {
        if !(1..=MAX_LIMIT).contains(&self.limit) {
            return Err(Error::Misconfigured(format!("`limit` is {}; it must be from 1 to {MAX_LIMIT}", self.limit)));
        }
        let fields = [
            ("key", &self.key, limits::KEY_CHARS),
            ("tenant_id", &self.tenant_id, limits::ID_CHARS),
            ("request_id", &self.request_id, limits::METADATA_BYTES),
        ];
        for (field, value, limit) in fields {
            value.as_deref().map_or(Ok(()), |value| limits::check_text(field, value, limit))?;
        }
        Ok(())
    }

    /// What the store can check. Of the request id, that is its longest part that no JSON encoder escapes.
    fn to_filter(&self) -> EventFilter {
        let needs_no_escape = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        let plain_part =
            self.request_id.as_deref().and_then(|id| id.split(|c| !needs_no_escape(c)).max_by_key(|part| part.len()));
        let Self { key, tenant_id, types, .. } = self.clone();
        EventFilter { key, tenant_id, types, metadata_contains: plain_part.map(str::to_owned) }
    }

    /// Exact, unlike the condition in [`to_filter`](Self::to_filter).
    fn matches_request(&self, entry: &Entry) -> bool {
        self.request_id.is_none() || entry.event.request_id() == self.request_id
    }

    /// For a pruned entry. In the log the times select positions, so that adjacent ranges miss no late commit.
    fn matches_time(&self, entry: &Entry) -> bool {
        self.since.is_none_or(|since| entry.stored_at >= since)
            && self.until.is_none_or(|until| entry.stored_at < until)
    }
}

/// Goes back through the log until it has one entry more than the limit.
struct Search<'a> {
    store: &'a dyn Store,
    query: &'a EventQuery,
    filter: EventFilter,
    bounds: Bounds,
    /// The highest position that this page may have.
    last_position: Position,
    /// The positions in `floor + 1..=cursor` are left to search.
    floor: Position,
    cursor: Position,
    entries: Vec<Entry>,
}

impl<'a> Search<'a> {
    async fn start(store: &'a dyn Store, query: &'a EventQuery) -> Result<Self, Error> {
        query.validate()?;
        let bounds = store.get_bounds().await?;
        let last_position = query.before.map_or(bounds.head, |before| bounds.head.min(before.saturating_sub(1)));
        let cursor = match query.until {
            Some(until) => last_position.min(store.find_position_before(until).await?),
            None => last_position,
        };
        let floor = match query.since {
            Some(since) => store.find_position_before(since).await?,
            None => bounds.pruned,
        };
        Ok(Self { store, query, filter: query.to_filter(), bounds, last_position, floor, cursor, entries: Vec::new() })
    }

    fn count_missing(&self) -> usize {
        (self.query.limit + 1).saturating_sub(self.entries.len())
    }

    /// Returns whether it was cut short.
    async fn run(&mut self) -> Result<bool, StoreError> {
        let EventQuery { key, request_id, .. } = self.query;
        let Some(term) = request_id.as_deref().map(Term::RequestId).or(key.as_deref().map(Term::Key)) else {
            self.scan_down_to(self.cursor.saturating_sub(MAX_SCANNED_COUNT)).await?;
            return Ok(self.count_missing() > 0 && self.cursor > self.floor);
        };
        let (indexed_position, blocks) = find_blocks(self.store, self.bounds, term).await?;
        self.scan_down_to(indexed_position).await?;
        for adjacent_blocks in blocks.chunk_by(|block, next| block + BLOCK_SIZE == *next).rev() {
            self.cursor = self.cursor.min(adjacent_blocks[adjacent_blocks.len() - 1] + BLOCK_SIZE);
            self.scan_down_to(adjacent_blocks[0]).await?;
        }
        // Retention may have passed the cursor during the search.
        let pruned = self.store.get_bounds().await?.pruned;
        let oldest_found = self.entries.last().map_or(self.last_position, |entry| entry.position - 1);
        self.add_pruned_entries(pruned.min(oldest_found)).await?;
        Ok(false)
    }

    /// Searches in growing ranges, because the matches are often the last events.
    async fn scan_down_to(&mut self, floor: Position) -> Result<(), StoreError> {
        let (floor, mut range_size) = (floor.max(self.floor), BLOCK_SIZE);
        while self.cursor > floor && self.count_missing() > 0 {
            let after = floor.max(self.cursor.saturating_sub(range_size));
            let mut ids = self.store.find_matching_ids(after, self.cursor, &self.filter).await?;
            while !ids.is_empty() && self.count_missing() > 0 {
                let newest_ids = ids.split_off(ids.len().saturating_sub(self.count_missing().max(16)));
                let entries = self.store.find_entries(Lookup::Ids(&newest_ids)).await?;
                self.entries.extend(entries.into_iter().rev().filter(|entry| self.query.matches_request(entry)));
            }
            (self.cursor, range_size) = (after, (range_size * 4).min(MAX_RANGE_SIZE));
        }
        Ok(())
    }

    /// Adds the entries up to `through` that only delivery rows have kept.
    async fn add_pruned_entries(&mut self, through: Position) -> Result<(), StoreError> {
        let EventFilter { key, tenant_id, types, metadata_contains } = self.filter.clone();
        let mut filter = FailureFilter {
            key,
            tenant_id,
            types,
            metadata_contains,
            through: Some(through),
            ..FailureFilter::any_state()
        };
        let mut newest = BTreeMap::new();
        while through > 0 && self.count_missing() > 0 {
            let rows = self.store.list_deliveries(&filter, ROW_PAGE).await?;
            let Some(last) = rows.last() else { break };
            filter.after = Some(last.id);
            let entries = rows.into_iter().map(|row| row.entry);
            for entry in entries.filter(|entry| {
                entry.position > 0 && self.query.matches_request(entry) && self.query.matches_time(entry)
            }) {
                newest.insert(entry.position, entry);
                if newest.len() > self.count_missing() {
                    newest.pop_first();
                }
            }
        }
        self.entries.extend(newest.into_values().rev());
        Ok(())
    }
}
