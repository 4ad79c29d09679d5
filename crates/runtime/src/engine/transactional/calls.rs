//! Calls a transactional handler in an open unit of work.

use crate::{
    HandlerError, HandlerResult, UnitOfWork,
    engine::{Source, executor::Executor},
    publish::Scope,
    subscriber::{TransactionalBatchFn, TransactionalEachFn, run_user_code},
    telemetry::{create_handler_span, record_batch_errors, record_handler_errors},
};
use sendoff_core::Envelope;
use std::time::{Duration, Instant};
use tracing::Instrument;

/// An event that keeps the effects of others uncommitted for this long runs again alone.
const SHARED_TIMEOUT: Duration = Duration::from_secs(1);
/// A shared commit takes no further event after this long. So it has ended, or given way, before a transaction that waits
/// for one of its row locks looks for a deadlock.
const MAX_SHARED_TIME: Duration = Duration::from_millis(100);

/// Calls `handler` for one event after another, up to the first failure or [`MAX_SHARED_TIME`]. Returns their results.
pub(super) async fn call_each<S: Source>(
    executor: &Executor<S>,
    handler: &TransactionalEachFn,
    unit: &mut UnitOfWork,
    events: &[Envelope],
) -> Vec<HandlerResult> {
    let config = &executor.pipeline.context.config;
    let call_timeout = if events.len() > 1 { config.timeout.min(SHARED_TIMEOUT) } else { config.timeout };
    let started_at = Instant::now();
    let mut results = Vec::new();
    for event in events {
        let single = std::slice::from_ref(event);
        let scope = Scope::for_handler(single, executor.attempt, unit.follow_ups.clone());
        let work = scope.run(async {
            if record_if_new(executor, unit, event).await? {
                handler(unit, event.clone()).await?;
            }
            Ok(unit.publish_follow_ups().await?)
        });
        let span = create_handler_span(&config.id, single, executor.attempt);
        let result = run_user_code(work.instrument(span.clone()), call_timeout, || ()).await;
        record_handler_errors(&span, result.as_ref().err());
        results.push(result);
        if results.last().is_some_and(Result::is_err) || started_at.elapsed() >= MAX_SHARED_TIME {
            break;
        }
    }
    results
}

pub(super) async fn call_batch<S: Source>(
    executor: &Executor<S>,
    handler: &TransactionalBatchFn,
    unit: &mut UnitOfWork,
    events: &[Envelope],
) -> Result<Vec<HandlerResult>, HandlerError> {
    let config = &executor.pipeline.context.config;
    let scope = Scope::for_handler(events, executor.attempt, unit.follow_ups.clone());
    let work = scope.run(async {
        let mut new_indexes = Vec::new();
        for (index, event) in events.iter().enumerate() {
            if record_if_new(executor, unit, event).await? {
                new_indexes.push(index);
            }
        }
        let mut results = vec![Ok(()); events.len()];
        if !new_indexes.is_empty() {
            let new_events = new_indexes.iter().map(|&index| events[index].clone()).collect();
            for (index, result) in new_indexes.into_iter().zip(handler(unit, new_events).await?) {
                results[index] = result;
            }
        }
        if results.iter().all(Result::is_ok) {
            unit.publish_follow_ups().await?;
        }
        Ok(results)
    });
    let span = create_handler_span(&config.id, events, executor.attempt);
    let outcome = run_user_code(work.instrument(span.clone()), config.timeout, || ()).await;
    record_batch_errors(&span, &outcome);
    outcome
}

/// False if the subscriber deduplicates and its inbox has `event`.
async fn record_if_new<S: Source>(
    executor: &Executor<S>,
    unit: &mut UnitOfWork,
    event: &Envelope,
) -> Result<bool, HandlerError> {
    let context = &executor.pipeline.context;
    if !context.config.deduplicates {
        return Ok(true);
    }
    Ok(unit.get_transaction()?.record_in_inbox(&context.id, event.event_id()).await?)
}
