//! Finds the events in the log that a consumer has yet to read.
//!
//! The log has no index on the event type, so the search scans it, one chunk in each store call. A chunk's summary is
//! cached: the log never changes within one history, so a later search reads only the chunks that are new to it.

use crate::{
    Bounds, Consumer, Error, Header, History, OffsetDateTime, Position, Store, TypeFilter, hash_key, select_lane,
};
use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

// `measure_backlog` in the PostgreSQL schema uses the same four limits.
/// Chunks end at multiples of this many positions.
const CHUNK_SIZE: u64 = 10_000;
/// The most uncached positions that one search scans for the oldest due event.
const MAX_SEARCH_POSITIONS: u64 = 2_000_000;
/// Once that event is found, counting stops at either of these.
const MAX_COUNT_POSITIONS: u64 = 100_000;
const MAX_COUNT_EVENTS: u64 = 20_000;
/// The cache is cleared at this size, which is a few megabytes.
const MAX_CACHED_CHUNKS: usize = 20_000;

/// A consumer's unread events.
#[derive(Default)]
pub(super) struct Backlog {
    pub due_count: u64,
    pub delayed_count: u64,
    /// Up to this many more may be due.
    pub uncounted: u64,
    /// The earliest due time, which may be in the future.
    pub earliest_due_at: Option<OffsetDateTime>,
    /// The search reached [`MAX_SEARCH_POSITIONS`], so an uncounted event may be due before `earliest_due_at`.
    pub is_search_incomplete: bool,
}

/// A consumer's unread events in one chunk.
#[derive(Clone, Copy, Default)]
struct ChunkSummary {
    due_count: u64,
    delayed_count: u64,
    earliest_due_at: Option<OffsetDateTime>,
    latest_stored_at: Option<OffsetDateTime>,
    /// The two counts hold until this time. The other fields do not depend on the time.
    next_due_at: Option<OffsetDateTime>,
}

impl ChunkSummary {
    fn add_header(&mut self, header: &Header, now: OffsetDateTime) {
        let due_at = header.get_due_at();
        if header.deliver_at.is_some_and(|deliver_at| deliver_at > now) {
            self.delayed_count += 1;
            self.next_due_at = get_earliest(self.next_due_at, Some(due_at));
        } else {
            self.due_count += 1;
        }
        self.earliest_due_at = get_earliest(self.earliest_due_at, Some(due_at));
        self.latest_stored_at = self.latest_stored_at.max(Some(header.stored_at));
    }
}

/// Everything that a [`ChunkSummary`] depends on, apart from the time and the history.
#[derive(PartialEq, Eq, Hash)]
struct ChunkKey {
    patterns: Vec<String>,
    after: Position,
    through: Position,
    /// Of the positions in the chunk that each lane has finished.
    progress_hash: u64,
}

impl ChunkKey {
    fn new(consumer: &Consumer, types: &TypeFilter, after: Position, through: Position) -> Self {
        let mut hasher = DefaultHasher::new();
        for lane in &consumer.lanes {
            for range in lane.finished.ranges() {
                let overlap = range.start.max(after + 1)..range.end.min(through + 1);
                if !overlap.is_empty() {
                    (consumer.lanes.len(), lane.lane, overlap).hash(&mut hasher);
                }
            }
        }
        Self { patterns: types.patterns().to_vec(), after, through, progress_hash: hasher.finish() }
    }
}

/// The chunks of one history.
#[derive(Default)]
struct ChunkCache {
    history: History,
    summaries: Mutex<HashMap<ChunkKey, ChunkSummary>>,
}

impl ChunkCache {
    fn lock_summaries(&self) -> MutexGuard<'_, HashMap<ChunkKey, ChunkSummary>> {
        self.summaries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What the searches on one store have read.
#[derive(Default)]
pub(crate) struct BacklogCache(Mutex<Arc<ChunkCache>>);

impl BacklogCache {
    fn lock_chunks(&self) -> MutexGuard<'_, Arc<ChunkCache>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the bounds of the log and the time, and discards the cache if a restore has changed the log.
    pub(super) async fn start_search<'a>(&self, store: &'a dyn Store) -> Result<BacklogSearch<'a>, Error> {
        let mut bounds = store.get_bounds().await?;
        loop {
            let cache = self.lock_chunks().clone();
            cache.history.detect_change(store).await?;
            if !cache.history.has_changed() {
                // Lower only after a restore. The anchor must cover every chunk that is cached.
                bounds.head = bounds.head.min(cache.history.get_anchor().position).max(bounds.pruned);
                return Ok(BacklogSearch { store, cache, bounds, now: store.get_time().await? });
            }
            *self.lock_chunks() = Arc::default();
        }
    }
}

/// The work that counting has cost.
#[derive(Default)]
struct CountCost {
    position_count: u64,
    event_count: u64,
}

impl CountCost {
    fn add_chunk(&mut self, position_count: u64, summary: &ChunkSummary) {
        self.position_count += position_count;
        self.event_count += summary.due_count + summary.delayed_count;
    }

    fn is_at_limit(&self) -> bool {
        self.position_count >= MAX_COUNT_POSITIONS || self.event_count >= MAX_COUNT_EVENTS
    }
}

/// The log at one moment.
pub(super) struct BacklogSearch<'a> {
    store: &'a dyn Store,
    cache: Arc<ChunkCache>,
    pub bounds: Bounds,
    pub now: OffsetDateTime,
}

impl BacklogSearch<'_> {
    /// The events of `types` that `consumer` has not finished.
    pub async fn measure_backlog(&self, consumer: &Consumer, types: &TypeFilter) -> Result<Backlog, Error> {
        let head = self.bounds.head;
        let mut backlog = Backlog::default();
        let (mut count_cost, mut recount_cost) = (CountCost::default(), CountCost::default());
        let (mut scanned_count, mut has_found_oldest) = (0, false);
        let mut after = skip_finished(consumer, self.bounds.pruned);
        while after < head && !count_cost.is_at_limit() {
            let through = head.min((after + 1).next_multiple_of(CHUNK_SIZE));
            let key = ChunkKey::new(consumer, types, after, through);
            let cached = self.cache.lock_summaries().get(&key).copied();
            let summary = match cached {
                Some(summary) if summary.next_due_at.is_none_or(|due_at| due_at > self.now) => summary,
                Some(summary) if recount_cost.is_at_limit() => {
                    backlog.uncounted += summary.delayed_count;
                    summary
                }
                Some(_) => {
                    let summary = self.scan_chunk(consumer, types, key).await?;
                    recount_cost.add_chunk(through - after, &summary);
                    summary
                }
                None if scanned_count >= MAX_SEARCH_POSITIONS && !has_found_oldest => {
                    backlog.is_search_incomplete = true;
                    break;
                }
                None => {
                    scanned_count += through - after;
                    self.scan_chunk(consumer, types, key).await?
                }
            };
            backlog.due_count += summary.due_count;
            backlog.delayed_count += summary.delayed_count;
            backlog.earliest_due_at = get_earliest(backlog.earliest_due_at, summary.earliest_due_at);
            // Later chunks were stored later, and no event is due before it is stored.
            has_found_oldest |= backlog.earliest_due_at.is_some_and(|due_at| Some(due_at) <= summary.latest_stored_at);
            if has_found_oldest {
                count_cost.add_chunk(through - after, &summary);
            }
            after = skip_finished(consumer, through);
        }

        let mut remaining_count = head.saturating_sub(after);
        if types.is_all() && has_found_oldest {
            // Every position above the highest finished one is unread. A delayed event among them counts as due.
            let highest = consumer.lanes.iter().map(|lane| lane.finished.highest()).fold(after, Position::max);
            backlog.due_count += head.saturating_sub(highest);
            remaining_count -= head.saturating_sub(highest);
        }
        backlog.uncounted += remaining_count;
        Ok(backlog)
    }

    async fn scan_chunk(&self, consumer: &Consumer, types: &TypeFilter, key: ChunkKey) -> Result<ChunkSummary, Error> {
        let headers = self.store.find_headers(key.after, key.through, types).await?;
        let mut summary = ChunkSummary::default();
        for header in headers.iter().filter(|header| !is_finished(consumer, header)) {
            summary.add_header(header, self.now);
        }
        let mut summaries = self.cache.lock_summaries();
        if summaries.len() >= MAX_CACHED_CHUNKS {
            summaries.clear();
        }
        summaries.insert(key, summary);
        Ok(summary)
    }
}

/// The end of the run of positions above `after` that every lane has finished.
fn skip_finished(consumer: &Consumer, after: Position) -> Position {
    consumer.lanes.iter().map(|lane| lane.finished.finished_after(after)).min().unwrap_or(after)
}

/// Whether the checkpoint of the lane that `header` belongs to covers it.
pub fn is_finished(consumer: &Consumer, header: &Header) -> bool {
    let lane = select_lane(hash_key(header.key.as_deref(), header.event_id), consumer.lanes.len());
    consumer.lanes.get(usize::from(lane)).is_some_and(|lane| lane.finished.contains(header.position))
}

pub(super) fn get_earliest(a: Option<OffsetDateTime>, b: Option<OffsetDateTime>) -> Option<OffsetDateTime> {
    a.into_iter().chain(b).min()
}
