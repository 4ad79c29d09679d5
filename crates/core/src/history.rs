//! Detects that a restore or a failover has replaced events that this process has read.

use crate::{Anchor, Limit, Page, Position, Scan, ScannedPage, Store, StoreError};
use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering::Relaxed},
};

/// One history of the log. All pages that were read through it are from the same history, and its anchor covers them.
///
/// Once the store has another history, every read fails with [`StoreError::HistoryChanged`], and the store refuses
/// every commit that presents the anchor. Discard it then, with all that was read through it.
#[derive(Default)]
pub struct History {
    anchor: Mutex<Anchor>,
    has_changed: AtomicBool,
}

impl History {
    /// The anchor to present with a commit.
    pub fn get_anchor(&self) -> Anchor {
        *self.lock_anchor()
    }

    /// Whether a read has found another history in the store.
    pub fn has_changed(&self) -> bool {
        self.has_changed.load(Relaxed)
    }

    /// [`read_entries`](crate::EventLog::read_entries) with this history's anchor, which it then extends to the page.
    pub async fn read_page(&self, store: &dyn Store, after: Position, limit: Limit) -> Result<Page, StoreError> {
        self.run_read(store, |anchor| store.read_entries(after, anchor, limit), |page| page.anchor).await
    }

    /// Runs `scan` with this history's anchor, which it then extends to the page.
    pub async fn scan_page<F>(
        &self,
        store: &dyn Store,
        scan: impl FnOnce(Anchor) -> F,
    ) -> Result<ScannedPage, StoreError>
    where
        F: Future<Output = Result<ScannedPage, StoreError>>,
    {
        self.run_read(store, scan, |scanned| scanned.page.anchor).await
    }

    async fn run_read<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        store: &dyn Store,
        read: impl FnOnce(Anchor) -> F,
        get_anchor: impl FnOnce(&T) -> Anchor,
    ) -> Result<T, StoreError> {
        let read = async {
            let presented = self.get_anchor();
            let page = read(presented).await?;
            self.adopt_anchor(store, presented, get_anchor(&page)).await?;
            Ok(page)
        };
        let result = if self.has_changed() { Err(StoreError::HistoryChanged) } else { read.await };
        if let Err(StoreError::HistoryChanged) = result {
            self.has_changed.store(true, Relaxed);
        }
        result
    }

    /// Checks that the store still has this history, and extends the anchor to the head.
    pub async fn renew_anchor(&self, store: &dyn Store) -> Result<(), StoreError> {
        self.read_page(store, Position::MAX, Limit { count: 1, bytes: 1 }).await.map(drop)
    }

    /// [`renew_anchor`](Self::renew_anchor), for a caller that asks [`has_changed`](Self::has_changed) afterwards.
    pub async fn detect_change(&self, store: &dyn Store) -> Result<(), StoreError> {
        match self.renew_anchor(store).await {
            Err(StoreError::HistoryChanged) => Ok(()),
            result => result,
        }
    }

    /// Raises the anchor to `received`, which the store gave in answer to `verified`.
    async fn adopt_anchor(&self, store: &dyn Store, mut verified: Anchor, received: Anchor) -> Result<(), StoreError> {
        loop {
            let current = {
                let mut anchor = self.lock_anchor();
                if *anchor == verified || *anchor == received {
                    *anchor = std::cmp::max_by_key(received, *anchor, |anchor| anchor.position);
                    return Ok(());
                }
                *anchor
            };
            // A concurrent read has moved the anchor, and a restore may have come between the two reads. Only the
            // higher anchor will be presented again, so the lower one is checked now.
            if current.position >= received.position {
                return store.scan_entries(&Scan::without_entries(received)).await.map(drop);
            }
            store.scan_entries(&Scan::without_entries(current)).await?;
            verified = current;
        }
    }

    fn lock_anchor(&self) -> MutexGuard<'_, Anchor> {
        self.anchor.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
