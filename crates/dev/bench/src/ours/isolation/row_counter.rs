//! Counts the delivery rows that are written, including those that are deleted again.

use crate::ours::contender::Ours;
use anyhow::Result;
use sendoff::{
    Sendoff, StoreError,
    ports::{CheckpointCommit, CommitOutcome, Decorated, DeliveryWrite, Store, StoreDecorator},
};
use sendoff_bench_harness::{Contender, Figures, Job, drain};
use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

struct RowCounter {
    inner: Arc<dyn Store>,
    row_count: Arc<AtomicU64>,
}

impl StoreDecorator for RowCounter {
    fn get_inner(&self) -> &dyn Store {
        &*self.inner
    }

    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        let upserts = commit.writes.iter().filter(|write| matches!(write, DeliveryWrite::Upsert(..)));
        self.row_count.fetch_add(upserts.count() as u64, Relaxed);
        self.inner.commit_checkpoint(commit).await
    }
}

pub async fn drain_counting_rows(job: &Job) -> Result<Figures> {
    let mut ours = Ours::connect(job).await?;
    let row_count = Arc::<AtomicU64>::default();
    let counter = RowCounter { inner: ours.sendoff.store()?.clone(), row_count: row_count.clone() };
    ours.sendoff = Sendoff::new(Decorated(counter));
    let mut figures = drain(&ours, job).await?;
    figures.insert("rows_written".to_owned(), row_count.load(Relaxed) as f64);
    Ok(figures)
}
