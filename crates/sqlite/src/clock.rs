//! The store's clock, in microseconds. Processes that share a file share a machine, and so its clock.

use crate::sql::clamp_to_i64;
use sendoff_core::to_unix_micros;
use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::Duration,
};
use time::OffsetDateTime;

thread_local! {
    /// The clock of the store that this thread is working for. Queries get only a connection, which may be the
    /// application's, so they cannot reach their store.
    static CURRENT_CLOCK: RefCell<Option<Clock>> = const { RefCell::new(None) };
}

/// The system's time plus an offset, which only tests set.
#[derive(Clone, Default)]
pub(crate) struct Clock {
    offset_micros: Arc<AtomicI64>,
}

impl Clock {
    pub(crate) fn set_offset(&self, offset: Duration) {
        self.offset_micros.store(clamp_to_i64(offset.as_micros()), Relaxed);
    }

    pub(crate) fn read_time(&self) -> i64 {
        to_unix_micros(OffsetDateTime::now_utc()).saturating_add(self.offset_micros.load(Relaxed))
    }

    /// Runs `work`, in which [`now`] reads this clock.
    pub(crate) fn run_in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer_clock = CURRENT_CLOCK.replace(Some(self.clone()));
        let output = work();
        CURRENT_CLOCK.set(outer_clock);
        output
    }
}

/// The clock of the store that this thread is working for.
pub(crate) fn get_current() -> Clock {
    CURRENT_CLOCK.with_borrow(|clock| clock.clone().unwrap_or_default())
}

pub(crate) fn now() -> i64 {
    get_current().read_time()
}

pub(crate) fn add_duration(time: i64, duration: Duration) -> i64 {
    time.saturating_add(clamp_to_i64(duration.as_micros()))
}

/// The time that lies `age` before now.
pub(crate) fn get_cutoff(age: Duration) -> i64 {
    now().saturating_sub(clamp_to_i64(age.as_micros()))
}

/// Zero if `time` has passed.
pub(crate) fn get_remaining(time: i64, now: i64) -> Duration {
    Duration::from_micros(time.saturating_sub(now).try_into().unwrap_or(0))
}
