//! The repositories' other loops, as the manual writes them. No payload is decoded, so that each takes any payload.

use super::{contender::Ours, per_second};
use anyhow::{Result, ensure};
use sendoff::{
    Envelope, FailureFilter,
    repositories::{DrainLoop, Marked, Saved},
};
use sendoff_bench_harness::{BATCH, Figures, Job, figures, until};
use serde::{Deserialize, Serialize};
use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

const PAGE_SIZE: usize = BATCH as usize;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum RepositoryScenario {
    CheckpointLoop,
    ClaimLoop,
    DeadLetters,
    DrainLoop,
}

impl RepositoryScenario {
    pub async fn run(self, ours: &Ours, job: &Job) -> Result<Figures> {
        let started_at = Instant::now();
        let handled_count = match self {
            Self::CheckpointLoop => save_each_checkpoint(ours).await?,
            Self::ClaimLoop => claim_and_mark_each(ours).await?,
            Self::DeadLetters => return time_dead_letters(ours, job).await,
            Self::DrainLoop => run_drain_loop(ours, job).await?,
        };
        let rate = per_second(job.events, started_at, Instant::now());
        let processed_count = ours.processed().await?;
        ensure!(
            [handled_count, processed_count] == [job.events; 2],
            "of {} events, {handled_count} were handled and {processed_count} recorded",
            job.events
        );
        Ok(figures([("deliveries_per_s", rate)]))
    }
}

async fn run_drain_loop(ours: &Ours, job: &Job) -> Result<u64> {
    let sent_count = AtomicU64::new(0);
    let send = async |_: Envelope| {
        sent_count.fetch_add(1, Relaxed);
        Ok(())
    };
    let shutdown = until(job.events, async || Ok(sent_count.load(Relaxed)));
    DrainLoop::default().run(&ours.sendoff.outbox(), send, shutdown).await?;
    Ok(sent_count.into_inner())
}

async fn claim_and_mark_each(ours: &Ours) -> Result<u64> {
    let (outbox, mut marked_count) = (ours.sendoff.outbox(), 0);
    while let entries @ [_, ..] = &outbox.claim_pending_events(PAGE_SIZE, Duration::from_secs(60)).await?[..] {
        for entry in entries {
            marked_count += u64::from(outbox.mark_published(entry.id).await? == Marked::Done);
        }
    }
    Ok(marked_count)
}

async fn save_each_checkpoint(ours: &Ours) -> Result<u64> {
    let (outbox, checkpoints, mut saved_count) = (ours.sendoff.outbox(), ours.sendoff.checkpoints(), 0);
    loop {
        let entries = outbox.read(checkpoints.get_position("export").await?.unwrap_or(0), PAGE_SIZE).await?;
        if entries.is_empty() {
            return Ok(saved_count);
        }
        for entry in &entries {
            saved_count += u64::from(checkpoints.update_checkpoint("export", entry).await? == Saved::Done);
        }
    }
}

async fn time_dead_letters(ours: &Ours, job: &Job) -> Result<Figures> {
    let (outbox, dlq, started_at) = (ours.sendoff.outbox(), ours.sendoff.dlq(), Instant::now());
    let mut position = 0;
    while let entries @ [.., last] = &outbox.read(position, PAGE_SIZE).await?[..] {
        for entry in entries {
            dlq.add_failed_event("export", entry, "refused").await?;
        }
        position = last.position;
    }
    let added_at = Instant::now();
    let (mut filter, mut ids) = (FailureFilter::default(), Vec::new());
    while let rows @ [.., last] = &dlq.get_failed_events(&filter, PAGE_SIZE).await?[..] {
        ids.extend(rows.iter().map(|row| row.id));
        filter.after = Some(last.id);
    }
    let listed_at = Instant::now();
    ensure!(ids.len() as u64 == job.events, "{} of {} dead letters were listed", ids.len(), job.events);
    for id in ids {
        ensure!(dlq.mark_resolved(id, "bench").await? == Marked::Done, "dead letter {id} was not resolved");
    }
    Ok(figures([
        ("added_per_s", per_second(job.events, started_at, added_at)),
        ("listed_per_s", per_second(job.events, added_at, listed_at)),
        ("resolved_per_s", per_second(job.events, listed_at, Instant::now())),
    ]))
}
