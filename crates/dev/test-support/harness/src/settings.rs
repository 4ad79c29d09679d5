//! Durations and policies that many tests share.

use sendoff::{RetryPolicy, Routing, admin::Retention};
use std::time::Duration;

/// One second.
pub const SECOND: Duration = Duration::from_secs(1);
/// One hour. As a lease, grace period or timeout, it makes a test time out instead of passing through its expiry.
pub const HOUR: Duration = Duration::from_secs(3600);
/// One day.
pub const DAY: Duration = Duration::from_secs(86_400);
/// Every routing.
pub const ROUTINGS: [Routing; 3] = [Routing::Outbox, Routing::BySubscriber, Routing::BestEffort];

/// A policy of `max_attempts` attempts, at most 5 ms apart.
pub fn fast_retries(max_attempts: u32) -> RetryPolicy {
    let backoff = Duration::from_millis(5);
    RetryPolicy::default().max_attempts(max_attempts).backoff(backoff).max_backoff(backoff)
}

/// A policy that deletes an event as soon as every subscriber has handled it.
pub fn zero_retention() -> Retention {
    Retention { events: Duration::ZERO, every: Duration::from_millis(50), ..Retention::default() }
}
