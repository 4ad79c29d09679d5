//! Shares the write lock with other connections. SQLite has no wait queue, so a busy writer could starve the others.

use crate::sql::ConnectionExt;
use rusqlite::Connection;
use std::{
    cell::Cell,
    thread::sleep,
    time::{Duration, Instant},
};

/// How often a waiting writer polls the lock. SQLite's own handler backs off to 100 ms, and would miss every yield.
const RETRY_INTERVAL: Duration = Duration::from_micros(500);
/// After holding the lock almost continuously for this long, a writer yields it.
const TIME_SLICE: Duration = Duration::from_millis(100);
/// Long enough for every waiting writer to poll at least once.
const YIELD_DURATION: Duration = Duration::from_micros(1200);

thread_local! {
    /// The busy handler is a plain function, so it cannot capture this.
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
}

fn handle_busy(_attempt_count: i32) -> bool {
    let should_retry = DEADLINE.get().is_some_and(|deadline| Instant::now() < deadline);
    if should_retry {
        sleep(RETRY_INTERVAL);
    }
    should_retry
}

pub(super) struct WriteLock {
    slice_started_at: Instant,
    released_at: Instant,
}

impl WriteLock {
    pub(super) fn new(connection: &mut Connection) -> rusqlite::Result<Self> {
        connection.busy_handler(Some(handle_busy))?;
        Ok(Self { slice_started_at: Instant::now(), released_at: Instant::now() })
    }

    /// Begins a transaction.
    pub(super) fn acquire(&mut self, connection: &Connection, deadline: Instant) -> rusqlite::Result<()> {
        let idle_duration = self.released_at.elapsed();
        if idle_duration >= YIELD_DURATION || self.slice_started_at.elapsed() >= TIME_SLICE {
            sleep(YIELD_DURATION.saturating_sub(idle_duration));
            self.slice_started_at = Instant::now();
        }
        DEADLINE.set(Some(deadline));
        connection.execute_cached("BEGIN IMMEDIATE -- sendoff", []).map(drop)
    }

    pub(super) fn record_release(&mut self) {
        self.released_at = Instant::now();
    }
}
