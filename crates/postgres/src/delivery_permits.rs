//! Limits how many of a pool's connections transactional handlers hold.

use sqlx::PgPool;
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};
use tokio::sync::Semaphore;

/// By the address of a pool's options, which all its clones share, so that stores on one pool share one limit.
static PERMITS_BY_POOL: Mutex<BTreeMap<usize, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());

/// Keep a clone of `pool` for as long as the result, or another pool could get its address.
pub(crate) fn get_or_create_permits(pool: &PgPool) -> Arc<Semaphore> {
    let mut permits_by_pool = PERMITS_BY_POOL.lock().unwrap_or_else(PoisonError::into_inner);
    permits_by_pool.retain(|_, permits| permits.strong_count() > 0);
    let entry = permits_by_pool.entry(std::ptr::from_ref(pool.options()).addr()).or_default();
    entry.upgrade().unwrap_or_else(|| {
        // Each handler may take a second connection for a query of its own, and one more is left for the application.
        let permit_count = (pool.options().get_max_connections().saturating_sub(1) / 2).max(1);
        let permits = Arc::new(Semaphore::new(permit_count as usize));
        *entry = Arc::downgrade(&permits);
        permits
    })
}
