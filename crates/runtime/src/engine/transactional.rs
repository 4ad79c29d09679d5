//! Runs a job in a transaction that also carries its progress.
//!
//! A transaction with several events is a *shared commit*. It has no savepoints, which would double the round trips. When
//! one event fails, everything is rolled back, the events before it run again, and it runs later in a transaction of its
//! own. A shared commit takes row locks in the order of its events, so a subscriber runs only one at a time, and that one
//! has a short lock timeout.

mod calls;
mod commit;
mod transaction;

use super::{Job, Source, batch_sizer::RunningJob, executor::Executor};
use crate::{
    HandlerError, HandlerResult,
    subscriber::{ErrorKind, TransactionalHandler},
    telemetry::ConflictRecorder,
};
use std::{
    collections::HashSet,
    time::{Duration, Instant},
};
use tokio::{sync::Mutex, time::sleep};
use transaction::Outcome;

/// Gives the coordinator time to see a pause or a change of the subscriber's types before the events run again.
const REFUSAL_DELAY: Duration = Duration::from_millis(50);
/// How often an event that conflicts alone runs again within its job, before it is deferred.
const MAX_CONFLICT_RETRIES: u32 = 4;
/// The delay before the first of those. It doubles each time.
const CONFLICT_RETRY_DELAY: Duration = Duration::from_millis(2);
const MIN_DEFERRAL: Duration = Duration::from_millis(100);
const MAX_DEFERRAL: Duration = Duration::from_secs(60);

/// What the executors of a transactional subscriber share.
pub(super) struct TransactionContext {
    conflicts: ConflictRecorder,
    /// Lets one executor at a time wait for a delivery permit, so that subscribers take turns whatever their concurrency.
    permit_queue: Mutex<()>,
}

impl TransactionContext {
    pub fn new(subscriber: &str) -> Self {
        Self { conflicts: ConflictRecorder::new(subscriber), permit_queue: Mutex::new(()) }
    }
}

struct JobRun<'a, S: Source> {
    executor: &'a Executor<S>,
    handler: &'a TransactionalHandler,
    context: &'a TransactionContext,
    job: RunningJob,
}

pub(super) async fn run_job<S: Source>(
    executor: &Executor<S>,
    handler: &TransactionalHandler,
    _: Job,
) -> Vec<HandlerResult> {
    let (pipeline, event_count) = (&executor.pipeline, executor.events.len());
    let context = pipeline.transactions.as_ref().expect("the pipeline of a transactional handler has the context");
    let Some(job) = pipeline.with_state(|state| state.sizer.start_transactional_job(event_count)) else {
        return HandlerError::UNTRIED.repeat_for(event_count);
    };
    let results = JobRun { executor, handler, context, job }.run_until_committed().await;
    pipeline.with_state(|state| state.sizer.finish_transactional_job(job, Instant::now()));
    results
}

impl<S: Source> JobRun<'_, S> {
    /// Repeats the transaction without the events that failed, until it commits or none is left.
    async fn run_until_committed(&self) -> Vec<HandlerResult> {
        let mut results = vec![Err(HandlerError::UNTRIED); self.executor.events.len()];
        let mut indexes: Vec<usize> = (0..results.len()).collect();
        let mut has_reconnected = false;
        let mut retry_count = 0;
        while !indexes.is_empty() {
            match self.run_transaction(&indexes).await {
                Outcome::Committed(event_count) => {
                    for &index in &indexes[..event_count] {
                        results[index] = Ok(());
                    }
                    break;
                }
                // Only once, because the handler itself may be what ends the connection.
                Outcome::Disconnected(_) if !has_reconnected => has_reconnected = true,
                Outcome::Failed(failures) | Outcome::Disconnected(failures) => {
                    indexes = self.store_failures(&indexes, failures, &mut results);
                    // Each event that runs again needs another slot of the rate, which the dispatcher gives.
                    if self.executor.pipeline.context.config.limits.has_rate() {
                        break;
                    }
                }
                Outcome::Conflicted { index, .. } if indexes.len() > 1 => {
                    indexes.truncate(index.unwrap_or(indexes.len() / 2).max(1));
                }
                Outcome::Conflicted { .. } if retry_count < MAX_CONFLICT_RETRIES => {
                    // Differs between executors, so that two that conflicted do not start together again.
                    let jitter = 1.0 + (self.executor.index % 16) as f64 / 16.0;
                    sleep(CONFLICT_RETRY_DELAY.mul_f64(jitter) * 2u32.pow(retry_count)).await;
                    retry_count += 1;
                }
                Outcome::Conflicted { error, .. } => {
                    let index = indexes[0];
                    results[index] = Err(HandlerError { kind: ErrorKind::Later(self.get_deferral(index)), ..error });
                    break;
                }
                Outcome::Refused => {
                    sleep(REFUSAL_DELAY).await;
                    break;
                }
            }
        }
        results
    }

    /// Copies the errors in `failures` to `results`. Returns those of `indexes` that succeeded and can run again now.
    fn store_failures(
        &self,
        indexes: &[usize],
        failures: Vec<HandlerResult>,
        results: &mut [HandlerResult],
    ) -> Vec<usize> {
        let mut failed_keys = HashSet::new();
        let mut rolled_back_indexes = Vec::new();
        for (&index, result) in indexes.iter().zip(failures) {
            let key = self.executor.keys[index];
            if key.is_some_and(|key| failed_keys.contains(&key)) {
                continue;
            }
            if result.is_ok() {
                rolled_back_indexes.push(index);
            } else {
                failed_keys.extend(key);
                results[index] = result;
            }
        }
        rolled_back_indexes
    }

    /// Half of the time for which the job's event at `index` has been failing. No attempt count can drive this backoff.
    fn get_deferral(&self, index: usize) -> Duration {
        let failing_for = self.executor.pipeline.with_dispatcher(|dispatcher| {
            let first_failed_at = dispatcher.window.jobs[self.executor.index][index].status.as_ref()?.first_failed_at?;
            Duration::try_from(dispatcher.source.get_time(Instant::now()) - first_failed_at).ok()
        });
        (failing_for.unwrap_or_default() / 2).clamp(MIN_DEFERRAL, MAX_DEFERRAL)
    }
}
