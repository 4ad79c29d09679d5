//! The tenants that a handler has paused with [`HandlerError::pause_tenant`](crate::HandlerError::pause_tenant).

use crate::engine::TenantId;
use foldhash::HashMap;
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// Beyond this many pauses, those that end first are dropped. Their handlers can pause them again.
const MAX_PAUSE_COUNT: usize = 10_000;

/// The end of each pause by the store's clock, in Unix microseconds.
pub(super) type StoredPauses = BTreeMap<TenantId, i64>;

#[derive(Default)]
pub(in crate::engine) struct TenantPauses {
    ends: HashMap<TenantId, Instant>,
    /// Those of them that the store does not have yet.
    unsaved: HashMap<TenantId, Instant>,
    pub freshness: Freshness,
}

/// Whether [`TenantPauses`] has the pauses that other workers have stored.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::engine) enum Freshness {
    #[default]
    Unread,
    /// The synchronizer is polling them, or there is no store.
    Current,
    /// The synchronizer has stopped polling, because no item has started lately.
    Stale,
}

impl TenantPauses {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// Whether no item may start until the stored pauses have been read.
    ///
    /// Without `has_tenants`, only the first read is awaited, so that most subscribers' latency has no round trip for it.
    #[inline]
    pub fn needs_read(&self, has_tenants: bool) -> bool {
        self.freshness == Freshness::Unread || self.freshness == Freshness::Stale && has_tenants
    }

    /// The error is the time to ask again.
    #[inline]
    pub fn check_tenant(&self, tenant: TenantId, now: Instant) -> Result<(), Instant> {
        self.ends.get(&tenant).filter(|&&end| now < end).map_or(Ok(()), |&end| Err(end))
    }

    pub fn pause_tenant(&mut self, tenant: TenantId, end: Instant) {
        let end = *self.ends.entry(tenant).and_modify(|old_end| *old_end = end.max(*old_end)).or_insert(end);
        self.unsaved.insert(tenant, end);
    }

    pub(super) fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub(super) fn list_unsaved(&self) -> Vec<(TenantId, Instant)> {
        self.unsaved.iter().map(|(&tenant, &end)| (tenant, end)).collect()
    }

    pub(super) fn iterate_paused(&self, now: Instant) -> impl Iterator<Item = TenantId> {
        self.ends.iter().filter(move |&(_, &end)| now < end).map(|(&tenant, _)| tenant)
    }

    /// For a subscriber that has no store.
    pub fn keep_in_memory(&mut self, now: Instant) {
        self.ends.retain(|_, end| now < *end);
        self.unsaved.clear();
        self.freshness = Freshness::Current;
    }

    /// Adopts `stored`, which includes `saved`. The store's time was `store_micros` at or before `now`.
    pub fn adopt_pauses(
        &mut self,
        stored: &StoredPauses,
        saved: &[(TenantId, Instant)],
        store_micros: i64,
        now: Instant,
    ) {
        for (tenant, end) in saved {
            if self.unsaved.get(tenant) == Some(end) {
                self.unsaved.remove(tenant);
            }
        }
        let get_end = |end_micros: i64| now.checked_add(Duration::from_micros(end_micros.abs_diff(store_micros)));
        self.ends = stored.iter().filter_map(|(&tenant, &end_micros)| Some((tenant, get_end(end_micros)?))).collect();
        for (&tenant, &end) in &self.unsaved {
            self.ends.entry(tenant).and_modify(|stored_end| *stored_end = end.max(*stored_end)).or_insert(end);
        }
    }
}

/// Adds `unsaved` to `stored`, and removes what has ended. The store's time was `store_micros` at or after `now`.
pub(super) fn merge_pauses(
    stored: &mut StoredPauses,
    unsaved: &[(TenantId, Instant)],
    store_micros: i64,
    now: Instant,
) {
    for &(tenant, end) in unsaved {
        let end_micros = store_micros.saturating_add_unsigned(end.saturating_duration_since(now).as_micros() as u64);
        stored.entry(tenant).and_modify(|stored_end| *stored_end = end_micros.max(*stored_end)).or_insert(end_micros);
    }
    stored.retain(|_, end_micros| *end_micros > store_micros);
    if stored.len() > MAX_PAUSE_COUNT {
        let mut ends: Vec<_> = stored.iter().map(|(&tenant, &end)| (end, tenant)).collect();
        let first_kept = *ends.select_nth_unstable(stored.len() - MAX_PAUSE_COUNT).1;
        stored.retain(|&tenant, end| (*end, tenant) >= first_kept);
    }
}
