//! What the search index costs publishers that keep every core busy.

use super::{contender::Ours, operations::timed};
use anyhow::{Context, Result, ensure};
use sendoff::{Start, Subscriber, admin::Retention};
use sendoff_bench_harness::{Figures, Job, figures, publish};
use std::{sync::Arc, time::Instant};

const SEGMENT_SIZE: u64 = 65_536;

/// The share of the publishing time in which the worker was indexing. Rates vary too much to show a few percent.
pub async fn measure_indexing_share(ours: &Arc<Ours>, job: &Job) -> Result<Figures> {
    let subscriber = Subscriber::new("reader", Start::Beginning, async |_| Ok(()));
    let worker = ours.sendoff.worker().subscribe(subscriber).start().await?;
    let started_at = Instant::now();
    publish(ours, job, false).await?;
    let publishing_ms = started_at.elapsed().as_secs_f64() * 1e3;
    worker.stop().await;
    let indexed_count = count_segments(ours).await?;
    let (_, indexing_ms) = timed(ours.sendoff.admin().maintain(&Retention::default())).await?;
    let remaining_count = count_segments(ours).await? - indexed_count;
    ensure!(remaining_count > 0, "the worker left no segment, so the time for one is unknown");
    let segment_ms = indexing_ms / remaining_count as f64;
    // The worker was inside one more segment.
    let indexing_percent = 100.0 * segment_ms * (indexed_count + 1) as f64 / publishing_ms;
    Ok(figures([
        ("indexing_percent", indexing_percent),
        ("events_per_s", job.events as f64 * 1e3 / publishing_ms),
        ("indexed_per_s", SEGMENT_SIZE as f64 * 1e3 / segment_ms),
    ]))
}

async fn count_segments(ours: &Ours) -> Result<u64> {
    let Some(state) = ours.sendoff.store()?.get_setting("search_index").await? else { return Ok(0) };
    serde_json::from_str::<serde_json::Value>(&state)?["segments"]["end"].as_u64().context("the index has no segments")
}
