//! One transaction of a job, from the wait for a connection to the commit or rollback.

use super::{
    JobRun,
    calls::{call_batch, call_each},
    commit::{build_commit, commit_unit, restore_initial_versions, write_progress},
};
use crate::{
    Error, HandlerError, HandlerResult, UnitOfWork,
    engine::Source,
    publish::FollowUps,
    subscriber::{ErrorKind, TransactionalHandler},
};
use sendoff_core::{CheckpointCommit, CommitOutcome, TransactionKind};
use std::{
    pin::pin,
    time::{Duration, Instant},
};
use tokio::{sync::SemaphorePermit, time::timeout};

/// Each time that a transaction has lasted this long, another executor is woken.
const SLOW_TRANSACTION_TIME: Duration = Duration::from_millis(200);
const ROLLBACK_TIMEOUT: Duration = Duration::from_secs(2);
/// A longer wait for the shared commit's lock is taken to mean that another process had it.
const UNCONTENDED_LOCK_TIME: Duration = Duration::from_millis(30);
/// The events of a handler that takes one at a time run alone after they have waited this long for that lock.
const SHARED_LOCK_TIMEOUT: Duration = Duration::from_millis(1500);

pub(super) enum Outcome {
    /// The effects of this many events, from the first on, are committed. The others did not run.
    Committed(usize),
    /// Nothing is committed. Each event has a result, and at least one is a failure.
    Failed(Vec<HandlerResult>),
    /// Like `Failed`. The database is healthy, but had ended the connection.
    Disconnected(Vec<HandlerResult>),
    /// Another transaction made this one fail. `index` is the event whose call met the conflict, if that is known.
    Conflicted { error: HandlerError, index: Option<usize> },
    /// The fence refused the commit, because of a change of the subscriber that the coordinator has yet to see.
    Refused,
}

impl<S: Source> JobRun<'_, S> {
    /// Runs the events of the executor's job at `indexes`.
    pub(super) async fn run_transaction(&self, indexes: &[usize]) -> Outcome {
        let pipeline = &self.executor.pipeline;
        let initial_commit = build_commit(self.executor, indexes);
        let (unit, _permit) = match self.begin_unit(indexes.len() > 1).await {
            Ok(begun) => begun,
            Err(error) => return Outcome::Failed(error.repeat_for(indexes.len())),
        };
        let mut work = pin!(self.run_unit(unit, indexes, initial_commit));
        loop {
            if let Ok(outcome) = timeout(SLOW_TRANSACTION_TIME, &mut work).await {
                return outcome;
            }
            pipeline.with_state(|state| state.sizer.record_slow_transaction(Instant::now()));
            pipeline.executor_wakeup.notify_one();
        }
    }

    /// Waits for a connection and, if `is_shared`, for the subscriber's other shared commits. No error spends an attempt.
    async fn begin_unit(&self, is_shared: bool) -> Result<(UnitOfWork, Option<SemaphorePermit<'_>>), HandlerError> {
        let pipeline = &self.executor.pipeline;
        let context = &pipeline.context;
        let mut remaining_time = match self.handler {
            TransactionalHandler::Each(_) => SHARED_LOCK_TIMEOUT,
            TransactionalHandler::Batch(_) => context.config.timeout,
        };
        while !remaining_time.is_zero() {
            let permit = self.acquire_permit().await;
            if pipeline.with_dispatcher(|dispatcher| dispatcher.is_stopping) {
                return Err(HandlerError::UNTRIED);
            }
            let kind = TransactionKind::Delivery(context.worker_id);
            let mut unit = UnitOfWork::begin(&context.sendoff, kind).await.map_err(HandlerError::unavailable)?;
            let began_at = Instant::now();
            if !is_shared || self.lock_shared_commit(&mut unit).await.map_err(HandlerError::unavailable)? {
                unit.follow_ups = Some(FollowUps::new(context.sendoff.clone()));
                return Ok((unit, permit));
            }
            unit.rollback().await.map_err(HandlerError::unavailable)?;
            remaining_time = remaining_time.saturating_sub(began_at.elapsed());
        }
        Err(HandlerError::RETRY_ALONE)
    }

    async fn acquire_permit(&self) -> Option<SemaphorePermit<'_>> {
        let permits = self.executor.pipeline.context.sendoff.store().ok()?.get_delivery_permits()?;
        let _turn = self.context.permit_queue.lock().await;
        permits.acquire().await.ok()
    }

    async fn lock_shared_commit(&self, unit: &mut UnitOfWork) -> Result<bool, Error> {
        let (pipeline, started_at) = (&self.executor.pipeline, Instant::now());
        let is_locked = unit.get_transaction()?.lock_shared_commit(&pipeline.context.id).await?;
        if started_at.elapsed() > UNCONTENDED_LOCK_TIME {
            pipeline.with_state(|state| state.sizer.record_other_process());
        }
        Ok(is_locked)
    }

    async fn run_unit(
        &self,
        mut unit: UnitOfWork,
        indexes: &[usize],
        initial_commit: Option<CheckpointCommit>,
    ) -> Outcome {
        let handled_count = match self.call_handler(&mut unit, indexes).await {
            Outcome::Committed(handled_count) => handled_count,
            failure => return self.roll_back(unit, failure).await,
        };
        let mut progress = None;
        if let Some((mut commit, initial)) = build_commit(self.executor, &indexes[..handled_count]).zip(initial_commit)
        {
            restore_initial_versions(&mut commit, &initial);
            match write_progress(&mut unit, &commit).await {
                Ok(CommitOutcome::Committed { versions }) => progress = Some((commit, versions)),
                Ok(refusal) => {
                    if refusal == CommitOutcome::LeaseLost {
                        self.executor.pipeline.invalidate();
                    }
                    return self.roll_back(unit, Outcome::Refused).await;
                }
                Err(error) => return self.roll_back(unit, self.classify_failure(error, indexes)).await,
            }
        }
        match commit_unit(self.executor, unit, progress).await {
            Ok(()) => Outcome::Committed(handled_count),
            Err(error) => self.classify_failure(error, indexes),
        }
    }

    /// The outcome that the transaction has if the store accepts its commit.
    async fn call_handler(&self, unit: &mut UnitOfWork, indexes: &[usize]) -> Outcome {
        let executor = self.executor;
        let events: Vec<_> = indexes.iter().map(|&index| executor.events[index].clone()).collect();
        let handler = match self.handler {
            TransactionalHandler::Each(handler) => handler,
            TransactionalHandler::Batch(handler) => {
                return match call_batch(executor, &**handler, unit, &events).await {
                    Ok(results) => self.classify_batch_results(results, indexes),
                    Err(error) => self.classify_failure(error, indexes),
                };
            }
        };
        let started_at = Instant::now();
        let mut results = call_each(executor, &**handler, unit, &events).await;
        let (call_count, now) = (results.len(), Instant::now());
        let failure = results.pop_if(|result| result.is_err()).and_then(Result::err);
        executor.pipeline.with_state(|state| {
            state.sizer.record_transaction(self.job, call_count, now - started_at, failure.is_some(), now);
        });
        let Some(error) = failure else { return Outcome::Committed(call_count) };
        if self.record_if_conflict(&error, indexes[results.len()]) {
            return Outcome::Conflicted { error, index: Some(results.len()) };
        }
        // An earlier call may have swallowed the error that fails this one, so only a failure alone is the event's.
        let is_own_failure = events.len() == 1 || error.kind == ErrorKind::Unavailable;
        results.push(Err(if is_own_failure { error } else { HandlerError::RETRY_ALONE }));
        results.resize(events.len(), Err(HandlerError::UNTRIED));
        Outcome::Failed(results)
    }

    /// A conflict can abort the transaction, so the other failures of that batch are not their events' own.
    fn classify_batch_results(&self, results: Vec<HandlerResult>, indexes: &[usize]) -> Outcome {
        for (result, &index) in results.iter().zip(indexes) {
            if let Err(error) = result
                && self.record_if_conflict(error, index)
            {
                return Outcome::Conflicted { error: error.clone(), index: None };
            }
        }
        if results.iter().all(Result::is_ok) { Outcome::Committed(results.len()) } else { Outcome::Failed(results) }
    }

    /// For a failure of the whole transaction.
    fn classify_failure(&self, error: HandlerError, indexes: &[usize]) -> Outcome {
        if self.record_if_conflict(&error, indexes[0]) {
            return Outcome::Conflicted { error, index: None };
        }
        Outcome::Failed(error.repeat_for(indexes.len()))
    }

    /// Whether the store finds a conflict among the causes of `error`, which the job's event at `index` met.
    fn record_if_conflict(&self, error: &HandlerError, index: usize) -> bool {
        let (Ok(store), Some(cause)) = (self.executor.pipeline.context.sendoff.store(), &error.cause) else {
            return false;
        };
        let mut causes = std::iter::successors(Some(&**cause as &dyn std::error::Error), |&cause| cause.source());
        let Some(kind) = causes.find_map(|cause| store.classify_conflict(cause)) else { return false };
        self.context.conflicts.record_conflict(kind, &self.executor.events[index], error);
        true
    }

    /// Returns `outcome`, unless the rollback shows that the database caused the failure.
    async fn roll_back(&self, unit: UnitOfWork, outcome: Outcome) -> Outcome {
        let pipeline = &self.executor.pipeline;
        let was_disconnected = matches!(timeout(ROLLBACK_TIMEOUT, unit.rollback()).await, Ok(Err(_)));
        let Outcome::Failed(results) = outcome else { return outcome };
        let spends_attempt =
            results.iter().any(|result| result.as_ref().is_err_and(|error| error.kind.spends_attempt()));
        // If the database is down or takes no writes, the event did not cause the failure.
        if (was_disconnected || spends_attempt)
            && let Ok(store) = pipeline.context.sendoff.store()
            && let Err(error) = store.check_health().await
        {
            return Outcome::Failed(HandlerError::unavailable(error).repeat_for(results.len()));
        }
        if was_disconnected && !pipeline.is_invalid() {
            Outcome::Disconnected(results)
        } else {
            Outcome::Failed(results)
        }
    }
}
