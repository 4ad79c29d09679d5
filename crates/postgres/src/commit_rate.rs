//! Tells a rate of commits at which each can wake the readers from one at which wakeups must be coalesced.

use std::time::Duration;
use tokio::time::Instant;

/// The shortest time between two wakeups while the rate is high.
pub(crate) const MIN_THROTTLE_DELAY: Duration = Duration::from_millis(8);
/// The rate is high once more than `BURST_SIZE` transactions have come at shorter intervals than this.
const MIN_UNTHROTTLED_INTERVAL: Duration = Duration::from_millis(2);
const BURST_SIZE: u32 = 10;

/// A leaky bucket, to which each transaction adds [`MIN_UNTHROTTLED_INTERVAL`].
#[derive(Default)]
pub(crate) struct CommitRate {
    empty_at: Option<Instant>,
}

impl CommitRate {
    pub fn record_transaction(&mut self, now: Instant) {
        let level = self.get_level(now) + MIN_UNTHROTTLED_INTERVAL;
        self.empty_at = Some(now + level.min(MIN_UNTHROTTLED_INTERVAL * BURST_SIZE * 2));
    }

    pub fn is_high(&self, now: Instant) -> bool {
        self.get_level(now) > MIN_UNTHROTTLED_INTERVAL * BURST_SIZE
    }

    fn get_level(&self, now: Instant) -> Duration {
        self.empty_at.map_or_default(|empty_at| empty_at.saturating_duration_since(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_is_high_only_while_commits_come_at_short_intervals() {
        for (interval, expected) in [(Duration::from_millis(5), false), (Duration::from_micros(500), true)] {
            let (mut rate, start) = (CommitRate::default(), Instant::now());
            for index in 1..=100 {
                rate.record_transaction(start + interval * index);
            }
            assert_eq!(rate.is_high(start + interval * 100), expected);
            assert!(!rate.is_high(start + interval * 100 + Duration::from_millis(20)));
        }
    }
}
