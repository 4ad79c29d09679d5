//! A worker stores its progress in batches.

use crate::support::*;
use std::time::Instant;

on!(every store => checkpoint_commits_are_batched_again_after_idle_returns);
async fn checkpoint_commits_are_batched_again_after_idle_returns(db: &Db) -> Result<()> {
    const EVENT_COUNT: usize = 100;
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(probe.main().lanes(1)).start().await?;
    worker.idle().await;

    // Each commit raises the lane's version by one.
    let get_version = async || anyhow::Ok(get_main_consumer(&sendoff).await?.lanes[0].version);
    let (started_at, initial_version) = (Instant::now(), get_version().await?);
    for count in 1..=EVENT_COUNT {
        publish(&sendoff, [build_event("a")]).await?;
        probe.wait_for(count).await?;
    }
    let commit_count = get_version().await? - initial_version;
    // Commits are periodic, so the limit grows on a slow machine.
    let max_commit_count = 5 + started_at.elapsed().as_millis() / 200;
    assert!(u128::from(commit_count) <= max_commit_count, "{commit_count} commits for {EVENT_COUNT} events");
    wait_until_finished(&sendoff).await
}
