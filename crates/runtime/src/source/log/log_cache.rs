//! The pages that a worker's subscribers have recently read, so that they share their reads of the log.

use super::reader_registry::ReaderRegistry;
use sendoff_core::{Anchor, EntryFilter, History, Limit, Position, Scan, ScannedPage, Store, StoreError};
use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};
use tokio::sync::OnceCell;

const PAGE: Limit = Limit { count: 4096, bytes: 4 << 20 };
const MAX_PAGE_COUNT: usize = 64;
const MAX_BYTES: usize = 24 << 20;
const PAGE_TTL: Duration = Duration::from_secs(2);
/// What an entry takes beside its text.
const ENTRY_BYTES: usize = 160;

/// Pages of one history. A session keeps the cache that it started with, so it never mixes two histories.
#[derive(Default)]
pub(super) struct LogCache {
    pub history: Arc<History>,
    pub readers: ReaderRegistry,
    reads: Mutex<VecDeque<Arc<Read>>>,
    /// No read that started before this is shared.
    cleared_at: Mutex<Option<Instant>>,
}

/// A read that is in progress or done. A caller that needs the same one waits for it instead of making another.
pub(super) struct Read {
    pub after: Position,
    pub filter: EntryFilter,
    /// At or before the request.
    pub started_at: Instant,
    /// With its size in bytes.
    page: OnceCell<(ScannedPage, usize)>,
}

impl Read {
    fn new(after: Position, filter: EntryFilter) -> Arc<Self> {
        Arc::new(Self { after, filter, started_at: Instant::now(), page: OnceCell::new() })
    }

    fn covers(&self, after: Position, filter: &EntryFilter) -> bool {
        let covers_position = match self.page.get() {
            Some((scanned, _)) => (self.after..scanned.through).contains(&after),
            None => self.after == after,
        };
        covers_position && self.filter.covers(filter)
    }

    pub fn has_page(&self) -> bool {
        self.page.initialized()
    }

    fn build_scan(&self, anchor: Anchor) -> Scan<'_> {
        Scan { after: self.after, anchor, limit: PAGE, filter: &self.filter }
    }
}

fn measure_page(scanned: ScannedPage) -> (ScannedPage, usize) {
    let bytes = scanned.page.entries.iter().map(|entry| entry.event.size() + ENTRY_BYTES).sum();
    (scanned, bytes)
}

impl LogCache {
    pub fn evict_pages(&self) {
        drop(self.lock_reads());
    }

    /// Makes later calls see the log as it is now. A page from before may have events that were erased since.
    pub fn clear_pages(&self) {
        *self.cleared_at.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }

    fn lock_reads(&self) -> MutexGuard<'_, VecDeque<Arc<Read>>> {
        let mut reads = self.reads.lock().unwrap_or_else(PoisonError::into_inner);
        let count_bytes =
            |reads: &VecDeque<Arc<Read>>| reads.iter().filter_map(|read| Some(read.page.get()?.1)).sum::<usize>();
        while reads.front().is_some_and(|oldest| oldest.started_at.elapsed() > PAGE_TTL)
            || reads.len() > MAX_PAGE_COUNT
            || count_bytes(&reads) > MAX_BYTES
        {
            reads.pop_front();
        }
        reads
    }

    /// The read whose page holds every kept entry above `after` that matches `filter`, up to its end. It may begin
    /// earlier. A new read starts with the first call of [`fetch_page`](Self::fetch_page).
    pub fn find_or_add_read(&self, after: Position, filter: &EntryFilter) -> Arc<Read> {
        let mut reads = self.lock_reads();
        let cleared_at = *self.cleared_at.lock().unwrap_or_else(PoisonError::into_inner);
        let is_usable = |read: &&Arc<Read>| Some(read.started_at) >= cleared_at && read.covers(after, filter);
        reads.iter().rev().find(is_usable).cloned().unwrap_or_else(|| {
            let read = Read::new(after, self.readers.merge_filters(after, PAGE.count, Some(filter)));
            reads.push_back(read.clone());
            read
        })
    }

    pub async fn fetch_page<'a>(&self, store: &dyn Store, read: &'a Read) -> Result<&'a ScannedPage, StoreError> {
        let scan = async |anchor| store.scan_entries(&read.build_scan(anchor)).await;
        let fetch = async || self.history.scan_page(store, scan).await.map(measure_page);
        Ok(&read.page.get_or_try_init(fetch).await?.0)
    }

    /// Returns the head of the log. If a reader has reached `known_head`, the same call caches its next page.
    pub async fn poll_log(&self, store: &dyn Store, known_head: Position) -> Result<Position, StoreError> {
        let Some(after) = self.readers.find_waiting_position(known_head) else {
            return Ok(store.poll_entries(&Scan::without_entries(Anchor::default())).await?.page.anchor.position);
        };
        let read = Read::new(after, self.readers.merge_filters(after, PAGE.count, None));
        let poll = async |anchor| store.poll_entries(&read.build_scan(anchor)).await;
        let scanned = self.history.scan_page(store, poll).await?;
        let head = scanned.page.anchor.position;
        if scanned.through > after && read.page.set(measure_page(scanned)).is_ok() {
            self.lock_reads().push_back(read);
        }
        Ok(head)
    }
}
