//! Consumers that an application writes by hand.

use super::{
    contender::{Ours, insert_effect},
    per_second,
};
use anyhow::{Result, ensure};
use sendoff_bench_harness::{BATCH, Event, Figures, Job, Tally, figures};
use std::time::Instant;

/// What a transactional handler replaces. It stores no cursor, which flatters it.
pub async fn commit_per_event(ours: &Ours, job: &Job) -> Result<Figures> {
    let (outbox, start, mut position) = (ours.sendoff.outbox(), Instant::now(), 0);
    while position < job.events {
        let entries = outbox.read(position, BATCH as usize).await?;
        ensure!(!entries.is_empty(), "the log ends at {position} of {}", job.events);
        for entry in entries {
            let mut unit = ours.sendoff.begin().await?;
            insert_effect(&mut unit, entry.event.decode::<Event>()?.id as i64).await?;
            unit.commit().await?;
            position = entry.position;
        }
    }
    let rate = per_second(job.events, start, Instant::now());
    ours.verify_effects(job.events).await?;
    Ok(figures([("deliveries_per_s", rate)]))
}

#[derive(PartialEq)]
pub enum Marking {
    Each,
    Batches,
}

/// Gets pending events and marks them as published, until none is left.
pub async fn mark(ours: &Ours, job: &Job, marking: Marking) -> Result<Figures> {
    let (outbox, tally, start) = (ours.sendoff.outbox(), Tally::new(job.events, 1, None), Instant::now());
    let mut taken = 0;
    loop {
        let entries = outbox.get_pending_events(BATCH as usize).await?;
        if entries.is_empty() {
            break;
        }
        taken += entries.len() as u64;
        ensure!(taken <= job.events, "an entry was still pending after it was marked");
        for entry in &entries {
            tally.record(0, entry.event.decode::<Event>()?.id);
            if marking == Marking::Each {
                let _ = outbox.mark_published(entry.id).await?;
            }
        }
        if marking == Marking::Batches {
            outbox.mark_many_published(&entries.iter().map(|entry| entry.id).collect::<Vec<_>>()).await?;
        }
    }
    tally.verify()?;
    Ok(figures([("deliveries_per_s", per_second(job.events, start, Instant::now()))]))
}
