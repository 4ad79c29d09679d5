//! The store leaves out the events of other types and lanes.

use crate::support::*;
use futures_util::future::join_all;
use sendoff::{
    StoreError,
    ports::{Decorated, EntryFilter, Scan, ScannedPage, Store, StoreDecorator},
};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Counts the entries that scans return.
struct EntryCounter {
    inner: Arc<dyn Store>,
    entry_count: Arc<AtomicUsize>,
    /// Replaces each scan's filter, as a store that ignores it does.
    filter: Option<EntryFilter>,
}

impl StoreDecorator for EntryCounter {
    fn get_inner(&self) -> &dyn Store {
        &*self.inner
    }

    async fn scan_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        let scanned =
            self.inner.scan_entries(&Scan { filter: self.filter.as_ref().unwrap_or(scan.filter), ..*scan }).await?;
        self.entry_count.fetch_add(scanned.page.entries.len(), SeqCst);
        Ok(scanned)
    }

    /// Leaves the entries to `scan_entries`.
    async fn poll_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        let scanned = self.inner.poll_entries(&Scan::without_entries(scan.anchor)).await?;
        Ok(ScannedPage { through: scan.after, ..scanned })
    }
}

/// Three workers drain 600 events of the subscriber's type among 1,200. Returns how many entries they read.
async fn count_read_entries(db: &Db, filter: Option<EntryFilter>) -> Result<usize> {
    let (sendoff, probe, entry_count) = (db.open_migrated().await?, Probe::default(), Arc::<AtomicUsize>::default());
    let mut workers = Vec::new();
    for _ in 0..3 {
        let inner = db.open().await?.store()?.clone();
        let store = Decorated(EntryCounter { inner, entry_count: entry_count.clone(), filter: filter.clone() });
        workers.push(Sendoff::new(store).worker().subscribe(probe.main().types(["plain"])).lease(HOUR).start().await?);
    }
    wait_until_balanced(&sendoff, 3).await?;
    publish(&sendoff, [build_numbered_events("plain", 0..600), build_numbered_events("other", 0..600)].concat())
        .await?;
    join_all(workers.iter().map(|worker| worker.idle())).await;
    assert_once_in_order(&probe.labels(), 600);
    Ok(entry_count.load(SeqCst))
}

on!(memory, sqlite, postgres, pgbouncer => workers_read_only_their_types_and_lanes);
async fn workers_read_only_their_types_and_lanes(db: &Db) -> Result<()> {
    assert_eq!(count_read_entries(db, None).await?, 600);
    Ok(())
}

on!(memory => store_may_ignore_the_filter);
async fn store_may_ignore_the_filter(db: &Db) -> Result<()> {
    assert_eq!(count_read_entries(db, Some(EntryFilter::all())).await?, 3 * 1200);
    Ok(())
}

on!(postgres => event_with_no_hash_or_an_edited_key_reaches_its_lane);
async fn event_with_no_hash_or_an_edited_key_reaches_its_lane(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, (0..50).map(|index| build_keyed_event("old", &index.to_string()))).await?;
    db.execute("update sendoff.event set key = 'new-' || id").await?;
    db.execute("select sendoff.publish('plain', to_json(n::text), key => 'sql-' || n) from generate_series(1, 50) n")
        .await?;
    let store = sendoff.store()?;
    store.get_bounds().await?;
    for lane in 0..4 {
        let filter = EntryFilter { lanes: sendoff::ports::LaneFilter::new(4, [lane]), ..EntryFilter::all() };
        let limit = sendoff::ports::Limit { count: 100, bytes: usize::MAX };
        let scanned = store.scan_entries(&Scan { after: 0, anchor: <_>::default(), limit, filter: &filter }).await?;
        let matches = scanned.page.entries.into_iter().filter(|entry| filter.matches(&entry.event));
        matches.for_each(|entry| probe.record(entry.event));
    }
    assert_eq!(probe.count(), 100);
    Ok(())
}
