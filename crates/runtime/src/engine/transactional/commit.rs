//! Adds a job's progress to its transaction, and commits both.

use crate::{
    Error, HandlerError, HandlerResult, UnitOfWork,
    engine::{Source, executor::Executor},
};
use sendoff_core::{CheckpointCommit, CommitOutcome, StoreError};
use std::time::{Duration, Instant};
use tokio::time::timeout;

const COMMIT_TIMEOUT: Duration = Duration::from_secs(60);

/// The checkpoint commit for the events of the executor's job at `indexes`; `None` if progress is not in the store.
pub(super) fn build_commit<S: Source>(executor: &Executor<S>, indexes: &[usize]) -> Option<CheckpointCommit> {
    executor.pipeline.with_dispatcher(|dispatcher| {
        let items: Vec<_> = indexes.iter().map(|&index| &dispatcher.window.jobs[executor.index][index]).collect();
        dispatcher.source.build_transaction_commit(&items, Instant::now())
    })
}

/// Gives `commit` the anchor and versions of `initial`, which was built before the transaction began. The transaction's
/// snapshot may lack later ones.
pub(super) fn restore_initial_versions(commit: &mut CheckpointCommit, initial: &CheckpointCommit) {
    commit.anchor = initial.anchor;
    for lane in &mut commit.lanes {
        let initial_lane = initial.lanes.iter().find(|initial_lane| initial_lane.lane == lane.lane);
        lane.min_version = initial_lane.unwrap_or(lane).min_version;
    }
}

pub(super) async fn write_progress(
    unit: &mut UnitOfWork,
    commit: &CheckpointCommit,
) -> Result<CommitOutcome, HandlerError> {
    let transaction = unit.get_transaction().map_err(classify_error)?;
    transaction.commit_checkpoint(commit).await.map_err(|error| classify_error(error.into()))
}

/// `progress` is the checkpoint commit that has passed the fence, with the lane versions that it got.
pub(super) async fn commit_unit<S: Source>(
    executor: &Executor<S>,
    mut unit: UnitOfWork,
    progress: Option<(CheckpointCommit, Vec<u64>)>,
) -> HandlerResult {
    let pipeline = &executor.pipeline;
    let deferred_versions = unit.get_transaction().map_err(classify_error)?.get_deferred_versions();
    let is_confirmed = match timeout(COMMIT_TIMEOUT, unit.commit()).await {
        // If the versions show an undone commit, it may be this one.
        Ok(Ok(())) => progress.is_none_or(|(commit, versions)| {
            let versions = deferred_versions.as_ref().map_or(Some(&versions), |deferred| deferred.get());
            versions.is_some_and(|versions| {
                pipeline
                    .with_dispatcher(|dispatcher| dispatcher.source.record_versions(&commit, versions, Instant::now()))
            })
        }),
        Err(_) | Ok(Err(Error::Store(StoreError::Unavailable(_)))) => false,
        Ok(Err(error)) => return Err(classify_error(error)),
    };
    if !is_confirmed {
        // Only the store knows whether the effects exist, so everything in memory is discarded and read again.
        pipeline.invalidate();
        return Err(HandlerError::UNTRIED);
    }
    Ok(())
}

/// The handler causes a refusal that comes after it ran: by a swallowed error, or by a deferred constraint.
fn classify_error(error: Error) -> HandlerError {
    match error {
        Error::Store(StoreError::Busy(_)) => HandlerError::unavailable(error),
        error => HandlerError::retry(error),
    }
}
