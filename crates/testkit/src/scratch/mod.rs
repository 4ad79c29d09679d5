//! The temporary databases of a [`TestApp`](crate::TestApp) that runs SQL.

#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

use crate::test_database::Clock;
use sendoff_core::{Anchor, Envelope, Limit, MAX_DELAY, OffsetDateTime, Store, StoreError};
use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

/// How far a database's clock is ahead of the system's.
#[derive(Default)]
struct ClockOffset(Arc<Mutex<Duration>>);

impl ClockOffset {
    /// Returns the new offset, which stops at 100 years.
    fn add_duration(&self, duration: Duration) -> Duration {
        let mut offset = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *offset = offset.saturating_add(duration).min(MAX_DELAY);
        *offset
    }

    fn share_clock(&self) -> Clock {
        let offset = self.0.clone();
        Box::new(move || OffsetDateTime::now_utc() + *offset.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Runs `future` on a thread and a runtime of its own, so that a synchronous method can do I/O inside an async test.
fn run_blocking<T: Send>(future: impl Future<Output = T> + Send) -> T {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.expect("cannot start a runtime").block_on(future)
    };
    std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

async fn read_log(store: &dyn Store) -> Result<Vec<Envelope>, StoreError> {
    let head = store.get_bounds().await?.head;
    let (mut events, mut position) = (Vec::new(), 0);
    while position < head {
        let page = store.read_entries(position, Anchor::default(), Limit { count: 1000, bytes: 8 << 20 }).await?;
        position = page.entries.last().map_or(head, |entry| entry.position);
        events.extend(page.entries.into_iter().map(|entry| entry.event));
    }
    Ok(events)
}
