//! The one state machine of a delivery. Workers, hand-written loops and operators all change rows through it.

use crate::{DeliveryStatus, FailureState};
use std::time::Duration;
use time::OffsetDateTime;

/// Something that happens to a delivery. Its texts must be valid for every store: no NUL, and of bounded length.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transition<'a> {
    /// It waits for its turn in its key queue.
    Hold,
    /// It waits for its event's `deliver_at`, which this is.
    Delay(OffsetDateTime),
    /// It runs again later, and its key queue waits.
    Retry {
        /// The time until it is due.
        delay: Duration,
        /// The error of this attempt, if it had one.
        error: Option<&'a str>,
        /// Whether `attempts` rises.
        spends_attempt: bool,
    },
    /// It becomes a dead letter.
    DeadLetter {
        /// The error of this attempt.
        error: &'a str,
        /// Whether `attempts` rises.
        spends_attempt: bool,
        /// Whether it leaves its key queue, so that later events of the key run.
        releases_key: bool,
    },
    /// An attempt that may crash the process is about to start. The status is that after such a crash.
    StartIsolatedAttempt {
        /// The time until it is due again.
        delay: Duration,
    },
    /// An isolated attempt was cancelled. Apply it to the status from before that attempt.
    CancelIsolatedAttempt,
    /// The lane's owner has delivered it, and keeps the row as a record.
    Complete {
        /// The value for `resolved_by`.
        by: &'a str,
        /// Whether `attempts` rises.
        spends_attempt: bool,
    },
    /// An operator replays a dead letter. It keeps its slot, and gets a new budget of attempts.
    Replay,
    /// An operator resolves a dead letter. One that is in a key queue becomes due, so that the lane's owner finds it.
    Resolve {
        /// The operator's name.
        by: &'a str,
    },
    /// The lane's owner takes a resolved row out of its key queue.
    ReleaseKey,
    /// The event of a retrying or delayed row was erased. The row becomes due, so that the lane's owner deletes it.
    Erase,
}

impl DeliveryStatus {
    /// The `resolved_by` of a dead letter that was replayed and then handled.
    pub const RESOLVED_BY_REPLAY: &str = "replay";
    /// The `resolved_by` of a row that a drain marked as published.
    pub const RESOLVED_BY_DRAIN: &str = "published";
    /// The values of `resolved_by` that stand for a delivery. Any other is an operator's name.
    pub const RESOLVED_BY_DELIVERY: [&str; 2] = [Self::RESOLVED_BY_REPLAY, Self::RESOLVED_BY_DRAIN];

    /// The error of a delivery whose last attempt crashed the process.
    pub const CRASH_ERROR: &str = "the process died while it handled this event";

    /// The status after `transition`. `now` is the store's time.
    #[must_use]
    pub fn apply(mut self, transition: Transition<'_>, now: OffsetDateTime) -> Self {
        match transition {
            Transition::Hold => self.enter_state(FailureState::Held, None),
            Transition::Delay(deliver_at) => self.enter_state(FailureState::Delayed, Some(deliver_at)),
            Transition::Retry { delay, error, spends_attempt } => {
                self.enter_state(FailureState::Retrying, Some(add_saturating(now, delay)));
                self.end_attempt(spends_attempt);
                if let Some(error) = error {
                    self.record_error(error, now);
                }
            }
            Transition::DeadLetter { error, spends_attempt, releases_key } => {
                self.enter_state(FailureState::Dead, None);
                self.end_attempt(spends_attempt);
                self.record_error(error, now);
                self.queue_slot = self.queue_slot.filter(|_| !releases_key);
            }
            Transition::StartIsolatedAttempt { delay } => {
                self.enter_state(FailureState::Retrying, Some(add_saturating(now, delay)));
                self.attempts = self.attempts.saturating_add(1);
                self.crashes = self.crashes.saturating_add(1);
                self.record_error(Self::CRASH_ERROR, now);
            }
            Transition::CancelIsolatedAttempt => self.enter_state(FailureState::Retrying, Some(now)),
            Transition::Complete { by, spends_attempt } => {
                self.end_attempt(spends_attempt);
                self.queue_slot = None;
                self.mark_resolved(by, now);
            }
            Transition::Replay => {
                self.enter_state(FailureState::Retrying, Some(now));
                (self.attempts, self.crashes) = (0, 0);
                self.replays = self.replays.saturating_add(1);
            }
            // Only a hand-written loop resolves a replayed row, and it does so when it has handled the event.
            Transition::Resolve { .. } if self.state == FailureState::Retrying && self.replays > 0 => {
                self.mark_resolved(Self::RESOLVED_BY_REPLAY, now);
            }
            Transition::Resolve { by } => self.mark_resolved(by, now),
            Transition::ReleaseKey => (self.queue_slot, self.due_at) = (None, None),
            Transition::Erase => (self.due_at, self.error) = (Some(now), None),
        }
        self
    }

    /// The status after a subscriber's handler succeeds: `None` deletes the row. A replayed dead letter stays on record.
    pub fn apply_success(self, now: OffsetDateTime) -> Option<Self> {
        (self.replays > 0)
            .then(|| self.apply(Transition::Complete { by: Self::RESOLVED_BY_REPLAY, spends_attempt: true }, now))
    }

    fn enter_state(&mut self, state: FailureState, due_at: Option<OffsetDateTime>) {
        (self.state, self.due_at) = (state, due_at);
        (self.resolved_at, self.resolved_by) = (None, None);
    }

    fn mark_resolved(&mut self, by: &str, now: OffsetDateTime) {
        self.enter_state(FailureState::Resolved, self.queue_slot.map(|_| now));
        (self.resolved_at, self.resolved_by) = (Some(now), Some(by.to_owned()));
    }

    fn end_attempt(&mut self, spends_attempt: bool) {
        self.attempts = self.attempts.saturating_add(spends_attempt.into());
        self.crashes = 0;
    }

    fn record_error(&mut self, error: &str, now: OffsetDateTime) {
        self.error = Some(error.to_owned());
        self.first_failed_at.get_or_insert(now);
        self.last_failed_at = Some(now);
    }
}

/// Rounds down to a microsecond, so that a status reads back from a store as it was written.
fn add_saturating(now: OffsetDateTime, delay: Duration) -> OffsetDateTime {
    let delay_micros = i64::try_from(delay.as_micros()).unwrap_or(i64::MAX);
    crate::from_unix_micros(crate::to_unix_micros(now).saturating_add(delay_micros))
}
