//! Lets a caller in any process make a subscriber's workers commit their progress without the usual delay.
//!
//! A request is a new random value in the subscriber's setting. A worker reads those settings after each `Control`
//! notification. If its store gets none from other processes, it also polls them while it delays a commit.

use super::LogContext;
use sendoff_core::{Store, StoreError, SubscriberId, Uuid};
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};
use tokio::{sync::Notify, time::sleep};

const SETTING_PREFIX: &str = "commit-request:";
/// How long a worker commits promptly after it has seen a request.
const REQUEST_DURATION: Duration = Duration::from_secs(1);
/// How often a caller repeats its request. A lost notification costs at most this.
pub(crate) const REQUEST_INTERVAL: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) async fn request_commits(store: &dyn Store, subscriber: &SubscriberId) -> Result<(), StoreError> {
    store.put_setting(&format!("{SETTING_PREFIX}{subscriber}"), Some(&Uuid::new_v4().to_string())).await?;
    store.notify_workers().await
}

/// The requests that one worker has seen.
#[derive(Default)]
pub(crate) struct CommitRequests {
    state: Mutex<RequestState>,
    wakeup: Notify,
}

#[derive(Default)]
struct RequestState {
    /// For each subscriber, its setting's value and when that was first read.
    requests: BTreeMap<String, (String, Instant)>,
    /// The time of the latest commit that a subscriber is delaying.
    delayed_until: Option<Instant>,
    /// False if a notification has come since the last read.
    is_current: bool,
}

impl CommitRequests {
    fn lock_state(&self) -> MutexGuard<'_, RequestState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record_notification(&self) {
        self.lock_state().is_current = false;
        self.wakeup.notify_one();
    }

    /// Whether `subscriber` must commit promptly. If not, this watches for a request during the `delay` of its commit.
    pub(super) fn check_request(&self, subscriber: &SubscriberId, delay: Duration) -> bool {
        let (mut state, now) = (self.lock_state(), Instant::now());
        let request = state.requests.get(subscriber.as_str());
        let is_requested = request.is_some_and(|&(_, seen_at)| now < seen_at + REQUEST_DURATION);
        if !is_requested && !delay.is_zero() {
            if !state.is_delaying(now) {
                self.wakeup.notify_one();
            }
            state.delayed_until = state.delayed_until.max(Some(now + delay));
        }
        is_requested
    }
}

impl RequestState {
    fn is_delaying(&self, now: Instant) -> bool {
        self.delayed_until.is_some_and(|until| now < until)
    }

    /// A request matters only to a delayed commit, so an idle worker reads nothing.
    fn start_read(&mut self, needs_polling: bool) -> bool {
        self.is_delaying(Instant::now()) && (!std::mem::replace(&mut self.is_current, true) || needs_polling)
    }

    /// Returns whether `settings` has a new request.
    fn record_settings(&mut self, settings: BTreeMap<String, String>) -> bool {
        let mut has_new_request = false;
        for (name, value) in settings {
            let subscriber = name.strip_prefix(SETTING_PREFIX).unwrap_or(&name);
            if self.requests.get(subscriber).is_none_or(|(known_value, _)| *known_value != value) {
                self.requests.insert(subscriber.to_owned(), (value, Instant::now()));
                has_new_request = true;
            }
        }
        has_new_request
    }
}

pub(crate) async fn follow_commit_requests(log: Arc<LogContext>) {
    let requests = &log.commit_requests;
    let needs_polling = !log.store.has_remote_notifications();
    loop {
        requests.wakeup.notified().await;
        while requests.lock_state().start_read(needs_polling) {
            // The commit meets the same outage, and reports it.
            let settings = log.store.list_settings(SETTING_PREFIX).await.unwrap_or_default();
            if requests.lock_state().record_settings(settings) {
                log.membership.wake_coordinators();
            }
            if needs_polling {
                sleep(POLL_INTERVAL).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELAY: Duration = Duration::from_secs(3600);

    #[test]
    fn settings_are_read_only_while_a_commit_is_delayed() {
        let requests = CommitRequests::default();
        assert!(!requests.lock_state().start_read(true));
        assert!(!requests.check_request(&"main".parse().unwrap(), DELAY));
        assert!(requests.lock_state().start_read(false));
        assert!(!requests.lock_state().start_read(false));
        assert!(requests.lock_state().start_read(true));
        requests.record_notification();
        assert!(requests.lock_state().start_read(false));
    }

    #[test]
    fn request_applies_to_its_own_subscriber_until_it_expires() {
        let (requests, main) = (CommitRequests::default(), "main".parse().unwrap());
        let record = |value: &str| {
            requests.lock_state().record_settings([(format!("{SETTING_PREFIX}main"), value.to_owned())].into())
        };
        let set_seen_at = |seen_at| requests.lock_state().requests.get_mut("main").unwrap().1 = seen_at;
        assert!(record("first"));
        set_seen_at(Instant::now() + DELAY);
        assert!(requests.check_request(&main, DELAY));
        assert!(!requests.check_request(&"other".parse().unwrap(), DELAY));

        set_seen_at(Instant::now() - REQUEST_DURATION);
        assert!(!record("first"));
        assert!(!requests.check_request(&main, DELAY));
        assert!(record("second"));
    }
}
