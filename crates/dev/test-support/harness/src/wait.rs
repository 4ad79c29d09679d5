//! Polling for a condition.

use anyhow::{Result, ensure};
use std::time::{Duration, Instant};

/// The limit of each wait. It only ends a hang, so no test may depend on its value.
pub const TIMEOUT: Duration = Duration::from_secs(120);

const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The interval before the next poll, which grows with the time waited. An error after [`TIMEOUT`].
fn get_poll_interval(started_at: Instant, description: &str) -> Result<Duration> {
    let elapsed = started_at.elapsed();
    ensure!(elapsed < TIMEOUT, "timed out after {TIMEOUT:?} waiting for: {description}");
    Ok((elapsed / 2).clamp(Duration::from_millis(1), MAX_POLL_INTERVAL))
}

/// Polls `condition` until it is true. Fails with its first error, or with `description` after [`TIMEOUT`].
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started_at = Instant::now();
    while !condition().await? {
        tokio::time::sleep(get_poll_interval(started_at, description)?).await;
    }
    Ok(())
}

/// [`wait_until`] for a test with no async runtime. Panics after [`TIMEOUT`].
#[track_caller]
pub fn wait_until_blocking(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for_value(description, || condition().then_some(()));
}

/// Blocks until `poll` returns a value. Panics after [`TIMEOUT`].
#[track_caller]
pub fn wait_for_value<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started_at = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        std::thread::sleep(get_poll_interval(started_at, description).unwrap());
    }
}
