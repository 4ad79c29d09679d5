//! Seals what this process has published without a notification, and notifies other processes of the new head.
//!
//! `NOTIFY` holds a lock on the whole cluster through its commit. So a transaction notifies only at a low commit rate,
//! and only if `sendoff.notify_on_commit` lets it. This task follows all the others.

use crate::{
    commit_rate::{CommitRate, MIN_THROTTLE_DELAY},
    database::Database,
};
use sendoff_core::Notification;
use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout_at},
};

/// Under load, each transaction since the last seal delays the next seal by this much, up to the limit.
const DELAY_PER_TRANSACTION: Duration = Duration::from_micros(500);
const MAX_THROTTLE_DELAY: Duration = Duration::from_millis(30);
/// How long to poll for the commit of a transaction that the application began.
const POLL_DURATION: Duration = Duration::from_secs(3);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The state that publishers share with the [task](Self::run).
#[derive(Default)]
pub(crate) struct Notifier {
    commit_rate: Mutex<CommitRate>,
    /// This store has a `LISTEN` connection.
    is_listening: AtomicBool,
    committed_count: AtomicU32,
    staged_count: AtomicU32,
    is_closing: AtomicBool,
    wakeup: Notify,
}

impl Notifier {
    /// Counts a transaction that is about to stage events. False if the commit rate is too high for it to notify.
    pub fn admit_notification(&self) -> bool {
        let (now, mut commit_rate) = (Instant::now(), self.lock_commit_rate());
        commit_rate.record_transaction(now);
        !commit_rate.is_high(now)
    }

    fn lock_commit_rate(&self) -> MutexGuard<'_, CommitRate> {
        self.commit_rate.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_listening(&self) -> bool {
        self.is_listening.load(SeqCst)
    }

    pub fn set_listening(&self, is_listening: bool) {
        self.is_listening.store(is_listening, SeqCst);
    }

    pub fn record_commit(&self) {
        self.committed_count.fetch_add(1, SeqCst);
        self.wakeup.notify_one();
    }

    /// Events were staged in a transaction that the application will commit.
    pub fn record_staging(&self) {
        self.staged_count.fetch_add(1, SeqCst);
        self.wakeup.notify_one();
    }

    /// Ends the task, after a last seal if one is pending.
    pub fn close(&self) {
        self.is_closing.store(true, SeqCst);
        self.wakeup.notify_one();
    }

    pub async fn run(self: Arc<Self>, database: Arc<Database>) {
        let mut schedule = PollSchedule::new(Instant::now());
        let mut notified_head = 0;
        loop {
            match schedule.next_poll_at {
                Some(deadline) => drop(timeout_at(deadline, self.wakeup.notified()).await),
                None => self.wakeup.notified().await,
            }
            let is_closing = self.is_closing.load(SeqCst);
            let committed_count = self.committed_count.swap(0, SeqCst);
            let staged_count = self.staged_count.swap(0, SeqCst);
            let now = Instant::now();
            let is_throttled = self.lock_commit_rate().is_high(now);
            let is_due = committed_count > 0 || schedule.is_due(now) || (is_throttled && staged_count > 0);
            if is_due {
                schedule.record_poll(now);
            }
            if staged_count > 0 {
                schedule.record_staging(now);
            }
            if is_due || (is_closing && schedule.next_poll_at.is_some()) {
                match database.seal(Some(notified_head)).await {
                    Ok((bounds, has_sealed)) => {
                        // Another process may have sealed the events without sending a notification.
                        if !has_sealed && bounds.head != notified_head {
                            database.notify_locally(Notification::Head(bounds.head));
                        }
                        notified_head = bounds.head;
                    }
                    Err(error) => tracing::debug!(%error, "sealing failed; readers will find new events by polling"),
                }
            }
            if is_closing {
                return;
            }
            if is_throttled {
                let delay = DELAY_PER_TRANSACTION * committed_count.saturating_add(staged_count);
                sleep(delay.clamp(MIN_THROTTLE_DELAY, MAX_THROTTLE_DELAY)).await;
            }
        }
    }
}

/// When to poll for the commit of a transaction that the application began.
struct PollSchedule {
    last_staged_at: Instant,
    next_poll_at: Option<Instant>,
}

impl PollSchedule {
    fn new(now: Instant) -> Self {
        Self { last_staged_at: now, next_poll_at: None }
    }

    fn is_due(&self, now: Instant) -> bool {
        self.next_poll_at.is_some_and(|poll_at| poll_at <= now)
    }

    /// Backs off, and stops [`POLL_DURATION`] after the last staging.
    fn record_poll(&mut self, now: Instant) {
        let elapsed = now - self.last_staged_at;
        let continues = self.next_poll_at.is_some() && elapsed < POLL_DURATION;
        self.next_poll_at = continues.then(|| now + (elapsed / 2).max(MIN_POLL_INTERVAL));
    }

    fn record_staging(&mut self, now: Instant) {
        self.last_staged_at = now;
        let first_poll_at = now + MIN_POLL_INTERVAL;
        self.next_poll_at = Some(self.next_poll_at.map_or(first_poll_at, |poll_at| poll_at.min(first_poll_at)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_for_an_external_commit_backs_off_and_stops() {
        let start = Instant::now();
        let mut schedule = PollSchedule::new(start);
        schedule.record_staging(start);
        assert!(!schedule.is_due(start));
        let mut polls = Vec::new();
        while let Some(poll_at) = schedule.next_poll_at {
            assert!(schedule.is_due(poll_at));
            schedule.record_poll(poll_at);
            polls.push(poll_at - start);
        }
        assert_eq!(polls[0], MIN_POLL_INTERVAL);
        assert!(polls.len() < 30 && polls[polls.len() - 1] >= POLL_DURATION, "{polls:?}");
    }

    #[test]
    fn further_staging_does_not_postpone_a_poll() {
        let start = Instant::now();
        let mut schedule = PollSchedule::new(start);
        schedule.record_staging(start);
        schedule.record_staging(start + MIN_POLL_INTERVAL / 2);
        assert_eq!(schedule.next_poll_at, Some(start + MIN_POLL_INTERVAL));
    }
}
