//! The forms of a handler, and how user code is called.

use super::{HandlerError, HandlerResult};
use crate::{BoxFuture, UnitOfWork};
use futures_util::{FutureExt, TryFutureExt, future::poll_immediate};
use sendoff_core::{Envelope, FromEnvelope};
use std::{panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration};

type BatchResult = Result<Vec<HandlerResult>, HandlerError>;
type EachFn = dyn Fn(Envelope) -> BoxFuture<'static, HandlerResult> + Send + Sync;
type BatchFn = dyn Fn(Vec<Envelope>) -> BoxFuture<'static, BatchResult> + Send + Sync;
pub(crate) type TransactionalEachFn =
    dyn for<'u> Fn(&'u mut UnitOfWork, Envelope) -> BoxFuture<'u, HandlerResult> + Send + Sync;
pub(crate) type TransactionalBatchFn =
    dyn for<'u> Fn(&'u mut UnitOfWork, Vec<Envelope>) -> BoxFuture<'u, BatchResult> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Handler {
    Each(Arc<EachFn>),
    Batch(Arc<BatchFn>),
    Transactional(TransactionalHandler),
}

#[derive(Clone)]
pub(crate) enum TransactionalHandler {
    Each(Arc<TransactionalEachFn>),
    Batch(Arc<TransactionalBatchFn>),
}

impl Handler {
    pub(super) fn from_each<F, Fut>(handler: F) -> Self
    where
        F: Fn(Envelope) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        Self::Each(Arc::new(move |event| Box::pin(handler(event))))
    }

    pub(super) fn from_typed<T, F, Fut>(handler: F) -> Self
    where
        T: FromEnvelope,
        F: Fn(T, Envelope) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        Self::from_each(move |event: Envelope| {
            let call = event.parse_payload().map(|payload| handler(payload, event));
            async move { call?.await }
        })
    }

    pub(super) fn from_batch<F, Fut, O>(handler: F) -> Self
    where
        F: Fn(Vec<Envelope>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, HandlerError>> + Send + 'static,
        O: BatchOutcome,
    {
        Self::Batch(Arc::new(move |events| {
            let event_count = events.len();
            Box::pin(handler(events).map_ok(move |outcome| collect_results(outcome, event_count)))
        }))
    }

    pub fn is_transactional(&self) -> bool {
        matches!(self, Self::Transactional(_))
    }
}

/// What a batch handler returns in `Ok`: `()` if every event was handled, or one result for each event, in order.
pub trait BatchOutcome: Send + 'static {
    /// The results of a batch of `event_count` events.
    fn into_results(self, event_count: usize) -> Vec<HandlerResult>;
}

impl BatchOutcome for () {
    fn into_results(self, event_count: usize) -> Vec<HandlerResult> {
        vec![Ok(()); event_count]
    }
}

impl BatchOutcome for Vec<HandlerResult> {
    fn into_results(self, event_count: usize) -> Vec<HandlerResult> {
        if self.len() == event_count {
            return self;
        }
        HandlerError::retry(format!("the handler gave {} results for {event_count} events", self.len()))
            .repeat_for(event_count)
    }
}

/// Exactly `event_count` results, whatever an application's own [`BatchOutcome`] returns.
pub(super) fn collect_results(outcome: impl BatchOutcome, event_count: usize) -> Vec<HandlerResult> {
    outcome.into_results(event_count).into_results(event_count)
}

/// Turns a panic or a timeout of `work` into a failure. Calls `on_pending` if `work` does not finish at once.
pub(crate) async fn run_user_code<T>(
    work: impl Future<Output = Result<T, HandlerError>>,
    timeout: Duration,
    on_pending: impl FnOnce(),
) -> Result<T, HandlerError> {
    let mut work = pin!(AssertUnwindSafe(work).catch_unwind());
    // A timer costs more than a fast handler does, so there is none until the handler has to wait.
    let outcome = match poll_immediate(&mut work).await {
        Some(outcome) => outcome,
        None => {
            on_pending();
            let create_error = |_| HandlerError::retry(format!("timed out after {timeout:?}"));
            tokio::time::timeout(timeout, work).await.map_err(create_error)?
        }
    };
    outcome.unwrap_or_else(|panic| Err(HandlerError::retry(crate::supervisor::describe_panic(&*panic))))
}

#[test]
fn outcome_with_too_few_results_completes_no_event() {
    struct NoResults;

    impl BatchOutcome for NoResults {
        fn into_results(self, _: usize) -> Vec<HandlerResult> {
            Vec::new()
        }
    }

    let results = collect_results(NoResults, 3);
    assert_eq!(results.iter().filter(|result| result.is_err()).count(), 3);
}
