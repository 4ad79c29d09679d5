//! Takes jobs from the dispatcher and calls the handler. A subscriber has `concurrency` executors.

use super::{Dispatch, Job, Pipeline, Source, SubscriberContext, deduplication::skip_duplicates, transactional};
use crate::{
    HandlerResult,
    publish::Scope,
    subscriber::{ErrorKind, Handler, run_user_code},
    telemetry::{AttemptRecorder, create_handler_span, record_batch_errors, record_handler_errors},
};
use sendoff_core::{Envelope, OrderingKey};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{task::coop, time::timeout};
use tracing::Instrument;

/// A crash suspect that hangs must not keep the suspects of every other subscriber waiting.
const MAX_ISOLATION_TIME: Duration = Duration::from_secs(5);

pub(super) struct Executor<S: Source> {
    pub pipeline: Arc<Pipeline<S>>,
    pub index: usize,
    /// The current job's events.
    pub events: Vec<Envelope>,
    /// Their ordering keys, for a transactional or deduplicating handler.
    pub keys: Vec<Option<OrderingKey>>,
    /// The number of this attempt at the first event.
    pub attempt: u32,
    results: Vec<HandlerResult>,
    recorder: AttemptRecorder,
}

pub(super) async fn run_jobs<S: Source>(pipeline: Arc<Pipeline<S>>, index: usize) {
    let context = &pipeline.context;
    let mut executor = Executor {
        pipeline: pipeline.clone(),
        index,
        events: Vec::new(),
        keys: Vec::new(),
        attempt: 1,
        results: Vec::new(),
        recorder: AttemptRecorder::new(&context.sendoff, &context.id, context.route),
    };
    let mut now = Instant::now();
    let mut last_job_duration = None;
    loop {
        match executor.exchange_job(last_job_duration.take(), now) {
            Dispatch::Job(job) => {
                if job.is_suspect {
                    Box::pin(executor.run_isolated(job)).await;
                    now = Instant::now();
                } else {
                    let started_at = now;
                    now = executor.run_job(job, started_at).await;
                    last_job_duration = Some(now - started_at);
                }
                // Yielding takes time, which the lease check must see and the next job's duration must not include.
                if !coop::has_budget_remaining() {
                    tokio::task::yield_now().await;
                    now = Instant::now();
                }
                coop::consume_budget().await;
            }
            Dispatch::Wait(until) => {
                let wakeup = pipeline.executor_wakeup.notified();
                match until {
                    Some(until) => drop(tokio::time::timeout_at(until.into(), wakeup).await),
                    None => wakeup.await,
                }
                now = Instant::now();
            }
        }
    }
}

impl<S: Source> Executor<S> {
    /// Finishes the last job if it has a duration, and takes the next. One lock covers both, because locking is most
    /// of what a fast handler costs.
    #[inline]
    fn exchange_job(&mut self, last_job_duration: Option<Duration>, now: Instant) -> Dispatch {
        let (dispatch, needs_more_executors) = self.pipeline.with_state(|state| {
            let dispatcher = &mut state.dispatcher;
            if let Some(duration) = last_job_duration {
                dispatcher.finish_job(self.index, &self.results, now);
                state.sizer.record_job(duration);
            }
            let dispatch = dispatcher.take_job(self.index, state.sizer.job_size, now);
            let job = &dispatcher.window.jobs[self.index];
            self.attempt = job.first().map_or(0, |item| item.count_attempts()).saturating_add(1);
            self.events.clear();
            self.events.extend(job.iter().map(|item| item.get_event().clone()));
            if dispatcher.policy.is_transactional || dispatcher.policy.deduplicates {
                self.keys.clear();
                self.keys.extend(job.iter().map(|item| item.key));
            }
            (dispatch, state.sizer.needs_more_executors())
        });
        if needs_more_executors && matches!(dispatch, Dispatch::Job(Job { has_more_items: true, .. })) {
            self.pipeline.executor_wakeup.notify_one();
        }
        dispatch
    }

    /// Fills `results`, and returns the time afterwards.
    #[inline]
    async fn run_job(&mut self, job: Job, started_at: Instant) -> Instant {
        let pipeline = &*self.pipeline;
        let context = &*pipeline.context;
        let probed_at = context.handler_outage.is_active().then(Instant::now);
        self.results.clear();
        match &context.config.handler {
            Handler::Transactional(handler) => {
                self.results = Box::pin(transactional::run_job(self, handler, job)).await;
            }
            _ if context.config.deduplicates => {
                let call = async |events: Vec<Envelope>| {
                    let mut results = Vec::new();
                    call_handler(pipeline, job, &events, self.attempt, &mut results).await;
                    results
                };
                self.results = Box::pin(skip_duplicates(context, &self.events, &self.keys, call)).await;
            }
            _ => call_handler(pipeline, job, &self.events, self.attempt, &mut self.results).await,
        }
        let now = Instant::now();
        let event_count = self.events.len() as u32;
        let time_per_event = if event_count == 1 { now - started_at } else { (now - started_at) / event_count };
        for (event, result) in self.events.iter().zip(&self.results) {
            self.recorder.record_attempt(event, result.as_ref().err(), time_per_event, now);
        }
        update_outage(&self.pipeline.context, &self.results, probed_at);
        now
    }

    /// Runs a job that may crash the process: alone, with its attempt stored before and its outcome stored after.
    async fn run_isolated(&mut self, job: Job) {
        let (pipeline, index) = (self.pipeline.clone(), self.index);
        let isolation = pipeline.context.isolation_lock.lock().await;
        let mut work = std::pin::pin!(async {
            pipeline.with_dispatcher(|dispatcher| dispatcher.record_isolated_attempt(index, Instant::now()));
            pipeline.wait_until_stored().await;
            let now = self.run_job(job, Instant::now()).await;
            pipeline.with_dispatcher(|dispatcher| dispatcher.finish_job(index, &self.results, now));
            pipeline.wait_until_stored().await;
        });
        if timeout(MAX_ISOLATION_TIME, &mut work).await.is_err() {
            drop(isolation);
            work.await;
        }
    }
}

/// `probed_at` is when the job started, if the handler was unavailable then.
#[inline]
fn update_outage(context: &SubscriberContext, results: &[HandlerResult], probed_at: Option<Instant>) {
    let mut errors = results.iter().filter_map(|result| result.as_ref().err());
    let was_tried = |result: &HandlerResult| !result.as_ref().is_err_and(|error| error.kind.is_untried());
    // A best-effort subscriber does not wait for anything, and so is always ready.
    if let Some(error) = errors.find(|error| error.kind == ErrorKind::Unavailable && context.config.retry.is_some()) {
        context.handler_outage.record_failure(error.to_string());
    } else if let Some(probed_at) = probed_at.filter(|_| results.iter().any(was_tried)) {
        context.handler_outage.record_recovery(probed_at);
    }
}

/// Calls a handler that has no transaction.
#[inline]
async fn call_handler<S: Source>(
    pipeline: &Pipeline<S>,
    job: Job,
    events: &[Envelope],
    attempt: u32,
    results: &mut Vec<HandlerResult>,
) {
    let config = &pipeline.context.config;
    let scope = Scope::for_handler(events, attempt, None);
    let span = create_handler_span(&config.id, events, attempt);
    let on_pending = || {
        if job.has_more_items {
            pipeline.executor_wakeup.notify_one();
        }
    };
    match &config.handler {
        Handler::Each(handler) => {
            let work = scope.run(async { handler(events[0].clone()).await }).instrument(span.clone());
            let result = run_user_code(work, config.timeout, on_pending).await;
            record_handler_errors(&span, result.as_ref().err());
            results.push(result);
        }
        Handler::Batch(handler) => {
            let work = scope.run(async { handler(events.to_vec()).await }).instrument(span.clone());
            let outcome = Box::pin(run_user_code(work, config.timeout, on_pending)).await;
            record_batch_errors(&span, &outcome);
            *results = outcome.unwrap_or_else(|error| error.repeat_for(events.len()));
        }
        Handler::Transactional(_) => unreachable!("`run_job` passes these to `transactional::run_job`"),
    }
}
