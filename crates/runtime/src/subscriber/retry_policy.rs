use super::ErrorKind;
use sendoff_core::MAX_DELAY;
use std::time::Duration;

/// How long an event waits for code that is new enough to read it.
const UPGRADE_WINDOW: Duration = Duration::from_secs(86_400);

/// How often and how soon a failed event is tried again.
///
/// The delay doubles with each attempt, up to a cap, and each wait is between half and all of it. The default of 25
/// attempts, from 1 s to 10 min apart, retries a transient failure within a second and lasts at least 78 minutes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct RetryPolicy {
    max_attempts: u32,
    first_delay: Duration,
    max_delay: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { max_attempts: 25, first_delay: Duration::from_secs(1), max_delay: Duration::from_secs(600) }
    }
}

impl RetryPolicy {
    /// A relay spends attempts only on a refusal, which is rarely transient.
    pub(crate) fn for_relay() -> Self {
        Self::default().max_attempts(5)
    }

    /// Sets how many attempts an event gets, the first included; at least 1.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts.max(1);
        self
    }

    /// Sets the delay after the first failure.
    pub fn backoff(mut self, first: Duration) -> Self {
        self.first_delay = first.min(MAX_DELAY);
        self
    }

    /// Sets the cap on the delay. A first delay above the cap wins over it.
    pub fn max_backoff(mut self, cap: Duration) -> Self {
        self.max_delay = cap.min(MAX_DELAY);
        self
    }

    /// The delay after `failure_count` failures in a row, with jitter.
    pub(crate) fn get_backoff(&self, failure_count: u32) -> Duration {
        let full_delay = self.first_delay.saturating_mul(2u32.saturating_pow(failure_count.saturating_sub(1)));
        full_delay.min(self.max_delay.max(self.first_delay)).mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub(crate) fn has_attempts_left(&self, attempt_count: u32) -> bool {
        attempt_count < self.max_attempts
    }

    /// The delay before the next attempt; `None` makes the event a dead letter. It had spent `attempt_count` attempts
    /// before this error, and has been failing for `failing_for`.
    pub(crate) fn get_retry_delay(
        &self,
        kind: ErrorKind,
        attempt_count: u32,
        failing_for: Duration,
    ) -> Option<Duration> {
        let spent_count = attempt_count.saturating_add(1);
        let get_delay_by_age = || (failing_for / 4).clamp(Duration::from_secs(1), Duration::from_secs(60));
        match kind {
            ErrorKind::Retry => self.has_attempts_left(spent_count).then(|| self.get_backoff(spent_count)),
            ErrorKind::Permanent | ErrorKind::Crashed => None,
            ErrorKind::Later(delay) | ErrorKind::PauseTenant(delay) => Some(delay),
            ErrorKind::TooNew => (failing_for < UPGRADE_WINDOW).then(get_delay_by_age),
            ErrorKind::Undiagnosed => Some(get_delay_by_age()),
            ErrorKind::Unavailable | ErrorKind::Untried { .. } => Some(Duration::from_secs(1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_retries_within_a_second_and_outlasts_an_hour() {
        let policy = RetryPolicy::default();
        let waits: Vec<_> =
            (0..).map_while(|spent| policy.get_retry_delay(ErrorKind::Retry, spent, Duration::ZERO)).collect();
        assert_eq!(waits.len(), 24);
        let mut shortest_total = Duration::ZERO;
        for (n, wait) in waits.iter().enumerate() {
            let full = Duration::from_secs((1 << n).min(600));
            assert!((full / 2..=full).contains(wait), "wait {n} is {wait:?}");
            shortest_total += full / 2;
        }
        assert!(shortest_total > Duration::from_secs(3600));
    }

    #[test]
    fn huge_settings_do_not_overflow() {
        let policy = RetryPolicy::default().max_attempts(u32::MAX).backoff(Duration::MAX).max_backoff(Duration::MAX);
        assert!(policy.get_retry_delay(ErrorKind::Retry, u32::MAX - 2, Duration::ZERO).unwrap() <= MAX_DELAY);
    }
}
