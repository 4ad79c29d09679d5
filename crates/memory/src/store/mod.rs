mod budget;
mod clock;
mod consumers;
mod idempotency;
mod inbox;
mod leases;
mod log;
mod ports;
mod row_index;
mod row_queries;
mod rows;
mod state;
mod table;
mod tombstones;
mod trail;
mod transaction;

pub use transaction::MemoryTransaction;

use sendoff_core::{Envelope, Notification, StoreError, repositories::LoopState};
use state::State;
use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

/// A [`Store`](sendoff_core::Store) in this process's memory, with real commit, rollback and savepoints.
///
/// Clones share one state, which is dropped with the last of them. It needs no migration and runs no task.
///
/// ```
/// use sendoff_core::{Envelope, Store, TransactionKind};
/// use sendoff_memory::{MemoryStore, MemoryTransaction};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let store = MemoryStore::new();
/// let mut transaction = store.begin(TransactionKind::Application).await?;
/// transaction.as_adapter::<MemoryTransaction>()?.put("order:7", "placed");
/// transaction.stage(&[Envelope::new("order.placed", &7)?]).await?;
/// assert!(store.events().is_empty());
///
/// transaction.commit().await?;
/// assert_eq!(store.get("order:7").as_deref(), Some("placed"));
/// assert_eq!(store.events()[0].payload(), "7");
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Default)]
pub struct MemoryStore {
    state: Arc<Mutex<State>>,
    loop_state: Arc<LoopState>,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// The committed events that are not pruned, in the order of the log.
    pub fn events(&self) -> Vec<Envelope> {
        self.lock().log.iter_after(0).map(|entry| entry.event.clone()).collect()
    }

    /// The committed value that [`MemoryTransaction::put`] gave `key`.
    pub fn get(&self, key: &str) -> Option<String> {
        self.lock().table.get(key)
    }

    /// The committed values that [`MemoryTransaction::append`] added to `key`, in the order of their commits.
    pub fn list(&self, key: &str) -> Vec<String> {
        self.lock().table.list(key)
    }

    /// How many transactions have committed, those of transactional handlers included.
    pub fn commits(&self) -> u64 {
        self.lock().commit_count
    }

    /// The store's time, even while it is [unavailable](Self::set_available).
    pub fn read_clock(&self) -> time::OffsetDateTime {
        self.lock().clock.now()
    }

    /// Moves the store's clock ahead of real time, and notifies workers, so that they load the rows that became due.
    pub fn advance_clock(&self, duration: Duration) {
        let mut state = self.lock();
        state.clock.advance(duration);
        state.notify(Notification::Control);
    }

    /// While false, every call of a port fails with [`StoreError::Unavailable`]. This type's own methods still answer.
    pub fn set_available(&self, available: bool) {
        self.lock().faults.is_unavailable = !available;
    }

    /// Makes the next `count` commits, whoever makes them, roll back and fail with [`StoreError::Unavailable`].
    pub fn fail_next_commits(&self, count: usize) {
        self.lock().faults.failing_commit_count = count;
    }

    /// Makes the next `count` calls that stage events fail with [`StoreError::Unavailable`], and stage nothing.
    pub fn fail_next_stagings(&self, count: usize) {
        self.lock().faults.failing_staging_count = count;
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the state, unless an outage is injected.
    fn connect(&self) -> Result<MutexGuard<'_, State>, StoreError> {
        let state = self.lock();
        if state.faults.is_unavailable {
            return Err(StoreError::Unavailable("`set_available(false)` is in effect".into()));
        }
        Ok(state)
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bounds = self.lock().log.get_bounds();
        f.debug_struct("MemoryStore").field("log", &bounds).finish_non_exhaustive()
    }
}
