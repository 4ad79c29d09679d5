//! A backlog of one key that is held behind a dead letter, and then released.

use super::SUBSCRIBER_ID;
use crate::ours::{contender::Ours, per_second};
use anyhow::{Result, ensure};
use sendoff::{FailureFilter, HandlerError, Start, Subscriber};
use sendoff_bench_harness::{Event, Figures, Job, Tally, figures, settle, until};
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

pub async fn hold_and_release(ours: &Ours, job: &Job) -> Result<Figures> {
    static IS_FIXED: AtomicBool = AtomicBool::new(false);
    let tally = Tally::new(job.events, 1, job.keys).leak();
    let subscriber = Subscriber::new(SUBSCRIBER_ID, Start::Beginning, move |event| async move {
        if !IS_FIXED.load(Relaxed) {
            return Err(HandlerError::permanent("the handler is broken"));
        }
        tally.record(0, event.decode::<Event>()?.id);
        Ok(())
    });
    let (store, started_at) = (ours.sendoff.store()?, Instant::now());
    let _worker = ours.sendoff.worker().subscribe(subscriber).start().await?;
    let get_position = async || {
        let consumers = store.list_consumers(None).await?;
        let lanes = consumers.iter().flat_map(|consumer| &consumer.lanes);
        Ok(lanes.map(|lane| lane.finished.position()).min().unwrap_or(0))
    };
    let held_at = until(job.events, get_position).await?;

    IS_FIXED.store(true, Relaxed);
    let replayed_at = Instant::now();
    let replayed_count = ours.sendoff.dlq().replay(&FailureFilter::default()).await?;
    ensure!(replayed_count == 1, "{replayed_count} dead letters were replayed, and 1 was expected");
    let (_, released_at) = settle(ours, tally).await?;
    Ok(figures([
        ("held_per_s", per_second(job.events, started_at, held_at)),
        ("deliveries_per_s", per_second(job.events, replayed_at, released_at)),
    ]))
}
