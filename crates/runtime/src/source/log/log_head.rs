//! One view of the log for all of a worker's subscribers: where it ends, and the pages that were recently read.

use super::{LogContext, log_cache::LogCache};
use sendoff_core::{Notification, Position, StoreError};
use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};
use tokio::{
    sync::{
        broadcast::error::{RecvError, TryRecvError},
        watch,
    },
    time::{Instant, sleep_until, timeout_at},
};

/// The time until the next poll, by what happened last. It doubles with each poll that finds nothing.
const POLL_AFTER_STAGING: Duration = Duration::from_millis(1);
const POLL_AFTER_EVENTS: Duration = Duration::from_millis(4);
/// For a transaction that committed without a notification of its own. A poll delays the next notification, so at a
/// steady rate of commits there should be none.
const POLL_AFTER_COMMIT: Duration = Duration::from_millis(10);
const POLL_AFTER_NOTIFICATION: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// After a burst, notifications prompt polls at most this often, so that publishers keep their throughput.
const MIN_NOTIFIED_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_BURST_SIZE: u32 = 10;

#[derive(Default)]
pub(crate) struct LogHead {
    /// It only prompts reads, so a value from before a restore does no harm.
    position: watch::Sender<Position>,
    cache: Mutex<Arc<LogCache>>,
}

impl LogHead {
    pub fn subscribe(&self) -> watch::Receiver<Position> {
        self.position.subscribe()
    }

    /// The cache of the current history.
    pub(super) fn get_cache(&self) -> Arc<LogCache> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if cache.history.has_changed() {
            tracing::warn!("the database crashed, or was restored or replaced; continuing from its stored checkpoints");
            *cache = Arc::default();
        }
        cache.clone()
    }

    /// Returns whether the head rose.
    pub fn raise_position(&self, head: Position) -> bool {
        self.position.send_if_modified(|known| std::mem::replace(known, head.max(*known)) < head)
    }

    /// `head` may be lower than the known one, as after a failover. Returns whether it differs.
    fn replace_position(&self, head: Position) -> bool {
        self.position.send_if_modified(|known| std::mem::replace(known, head) != head)
    }
}

/// When to poll the log.
struct PollSchedule {
    poll_at: Instant,
    interval: Duration,
    /// The next poll is for a [`Notification::Committed`].
    is_notified: bool,
    /// A token bucket for those polls: the next one may start from this time on.
    next_token_at: Instant,
}

impl PollSchedule {
    fn new(now: Instant) -> Self {
        Self { poll_at: now, interval: POLL_AFTER_NOTIFICATION, is_notified: false, next_token_at: now }
    }

    fn record_head(&mut self, now: Instant) {
        if !self.is_notified {
            self.interval = POLL_AFTER_NOTIFICATION;
            self.poll_at = now + self.interval;
        }
    }

    fn record_commit(&mut self) {
        self.is_notified = true;
        self.poll_at = self.poll_at.min(self.next_token_at);
    }

    fn record_staging(&mut self, now: Instant) {
        self.interval = POLL_AFTER_STAGING;
        self.poll_at = self.poll_at.min(now + self.interval);
    }

    fn record_poll(&mut self, now: Instant, has_moved: bool) {
        self.interval = if std::mem::take(&mut self.is_notified) {
            let burst_started_at = now.checked_sub(MIN_NOTIFIED_POLL_INTERVAL * MAX_BURST_SIZE).unwrap_or(now);
            self.next_token_at = self.next_token_at.max(burst_started_at) + MIN_NOTIFIED_POLL_INTERVAL;
            POLL_AFTER_COMMIT
        } else if has_moved {
            self.interval.min(POLL_AFTER_EVENTS)
        } else {
            (self.interval * 2).min(MAX_POLL_INTERVAL)
        };
        self.poll_at = now + self.interval;
    }
}

/// Keeps the head current, from notifications and by polling.
pub(crate) async fn follow_head(log: Arc<LogContext>) {
    let mut notifications = log.store.subscribe_notifications();
    let mut schedule = PollSchedule::new(Instant::now());
    loop {
        // One poll serves every notification that came before it.
        for _ in 0..notifications.len() {
            match notifications.try_recv() {
                Ok(notification) => apply_notification(&log, &mut schedule, Some(notification)),
                Err(TryRecvError::Lagged(_)) => apply_notification(&log, &mut schedule, None),
                Err(TryRecvError::Empty | TryRecvError::Closed) => break,
            }
        }
        if schedule.poll_at <= Instant::now() {
            let has_moved = poll_head(&log).await;
            schedule.record_poll(Instant::now(), has_moved);
            continue;
        }
        match timeout_at(schedule.poll_at, notifications.recv()).await {
            Ok(Err(RecvError::Closed)) => sleep_until(schedule.poll_at).await,
            Ok(received) => apply_notification(&log, &mut schedule, received.ok()),
            Err(_) => {}
        }
    }
}

/// `None` stands for notifications that were dropped.
fn apply_notification(log: &LogContext, schedule: &mut PollSchedule, notification: Option<Notification>) {
    match notification {
        Some(Notification::Head(head)) => {
            if log.head.raise_position(head) {
                schedule.record_head(Instant::now());
            }
        }
        Some(Notification::Committed) => schedule.record_commit(),
        Some(Notification::Staged) => schedule.record_staging(Instant::now()),
        Some(Notification::Control) => {
            log.membership.request_snapshot();
            log.commit_requests.record_notification();
        }
        None => {
            log.membership.request_snapshot();
            schedule.record_commit();
        }
    }
}

/// Returns whether the head has moved.
async fn poll_head(log: &LogContext) -> bool {
    let (cache, known_head) = (log.head.get_cache(), *log.head.position.borrow());
    cache.evict_pages();
    match cache.poll_log(&*log.store, known_head).await {
        Err(StoreError::HistoryChanged) => {
            log.membership.wake_coordinators();
            true
        }
        result => log.store_outage.record_result(result).is_some_and(|head| log.head.replace_position(head)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commit_prompts_a_poll_at_once_and_then_ever_fewer() {
        let start = Instant::now();
        let mut schedule = PollSchedule::new(start);
        schedule.record_poll(start, false);
        schedule.record_commit();
        // A head may be lower than the position of that commit.
        schedule.record_head(start);
        let mut poll_millis = Vec::new();
        for _ in 0..8 {
            poll_millis.push((schedule.poll_at - start).as_millis());
            schedule.record_poll(schedule.poll_at, poll_millis.len() == 1);
        }
        assert_eq!(poll_millis, [0, 10, 30, 70, 150, 310, 560, 810]);
    }

    #[test]
    fn flood_of_notifications_is_throttled() {
        let start = Instant::now();
        let mut schedule = PollSchedule::new(start);
        let mut poll_count = 0;
        for now in (0..10_000).map(|index| start + Duration::from_micros(100) * index) {
            schedule.record_commit();
            if schedule.poll_at <= now {
                poll_count += 1;
                schedule.record_poll(now, true);
            }
        }
        assert!((490..=510).contains(&poll_count), "{poll_count} polls");
    }
}
