//! If a lookup shows no stream, only the duration tells an outage of a remote stream from a subject that has none.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use tokio::time::Instant;

/// A relay retries a failed event every minute, so after this pause a failure starts a new period.
const MAX_PAUSE: Duration = Duration::from_secs(600);

/// How long a subject that has had the whole timeout is given less.
const MAX_TIMEOUT_AGE: Duration = Duration::from_secs(60);

/// The failures of a subject that no stream acknowledges.
#[derive(Clone, Copy)]
struct Period {
    first_failed_at: Instant,
    last_failed_at: Instant,
    last_timed_out_at: Option<Instant>,
}

type Periods = HashMap<String, Period>;

#[derive(Default)]
pub(crate) struct UnansweredSubjects(Mutex<Periods>);

impl UnansweredSubjects {
    fn lock_periods(&self) -> MutexGuard<'_, Periods> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns how long `subject` has been failing.
    pub fn record_failure(&self, subject: &str, has_timed_out: bool) -> Duration {
        let (mut periods, now) = (self.lock_periods(), Instant::now());
        let is_current = |period: &Period| now - period.last_failed_at < MAX_PAUSE;
        if periods.len() == periods.capacity() {
            periods.retain(|_, period| is_current(period));
        }
        let earlier = periods.get(subject).copied().filter(is_current);
        let first_failed_at = earlier.map_or(now, |period| period.first_failed_at);
        let last_timed_out_at =
            if has_timed_out { Some(now) } else { earlier.and_then(|period| period.last_timed_out_at) };
        periods.insert(subject.to_owned(), Period { first_failed_at, last_failed_at: now, last_timed_out_at });
        now - first_failed_at
    }

    pub fn has_timed_out_recently(&self, subject: &str) -> bool {
        let timed_out_at = self.lock_periods().get(subject).and_then(|period| period.last_timed_out_at);
        timed_out_at.is_some_and(|time| time.elapsed() < MAX_TIMEOUT_AGE)
    }

    /// Ends the period of each of `subjects`. It does not read them if no subject is failing.
    pub fn record_acks(&self, mut subjects: impl Iterator<Item = String>) {
        let mut periods = self.lock_periods();
        while !periods.is_empty()
            && let Some(subject) = subjects.next()
        {
            periods.remove(&subject);
        }
    }
}
