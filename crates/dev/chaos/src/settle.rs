//! Waits until sendoff itself says that everything is delivered. The checker then tests that claim.

use crate::run::{Run, WAIT_TIMEOUT};
use sendoff::{FailureFilter, StoreError};
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A status is several reads, and an event can move from one to another between them.
const IDLE_POLL_COUNT: u32 = 3;

pub async fn settle(run: &mut Run, url: &str) -> anyhow::Result<()> {
    let sendoff = sendoff::connect(url).await?;
    let (began, mut quiet, mut replayed) = (Instant::now(), 0, 0);
    let (mut handled, mut moved_at) = (0, began);
    while quiet < IDLE_POLL_COUNT {
        tokio::time::sleep(POLL_INTERVAL).await;
        run.tick().await?;
        // An event that happened to run alone during three crashes is a dead letter, which is not a loss.
        match sendoff.dlq().replay(&FailureFilter::default()).await {
            Err(sendoff::Error::Store(StoreError::Busy(_))) => {}
            count => replayed += count?,
        }
        let mut behind = sendoff.admin().status().await?.subscribers;
        let processed = behind.iter().map(|subscriber| subscriber.processed).sum();
        if processed > handled {
            (handled, moved_at) = (processed, Instant::now());
        }
        behind.retain(|subscriber| subscriber.lag_events + subscriber.dead > 0);
        quiet = if behind.is_empty() { quiet + 1 } else { 0 };
        if quiet == 0 && moved_at.elapsed() > WAIT_TIMEOUT {
            behind.iter().for_each(|subscriber| run.violations.add("stuck", format!("{subscriber:?}")));
            break;
        }
    }
    println!("  seconds to settle: {:.1}", began.elapsed().as_secs_f64());
    println!("  dead letters replayed: {replayed}");
    sendoff.close().await;
    Ok(())
}
