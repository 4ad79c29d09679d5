//! The task that runs one bus subscriber: it writes outcomes, resumes retries that are due, and stops the others.

use super::{
    RunningBusSubscriber, outcome_writer::OutcomeWriter, receiver::receive_messages, state::BusSource,
    subscriber::STOP_TIMEOUT,
};
use crate::{
    engine::{DispatchPolicy, Pipeline},
    supervisor::wait_for_panic,
};
use futures_util::future::join;
use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout, timeout_at},
};

/// Due times are checked at least this often, because the clock can jump.
const MAX_RETRY_SLEEP: Duration = Duration::from_millis(250);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(2);

pub(super) async fn run_session(subscriber: &Arc<RunningBusSubscriber>) {
    let context = &subscriber.context;
    let policy = DispatchPolicy::from(&context.config);
    let mut tasks = JoinSet::new();
    let source = BusSource::new(policy.clone(), context.sendoff.0.clock.clone());
    let pipeline = Pipeline::start(context.clone(), source, policy, &mut tasks);
    subscriber.set_pipeline(&pipeline);
    let receiver = tasks.spawn(receive_messages(subscriber.clone(), pipeline.clone()));

    let subscription = subscriber.get_subscription();
    let writer = OutcomeWriter { subscriber, pipeline: &pipeline, subscription: &*subscription };
    // True once no more outcomes can come. Each change also tells the writes that there may be new ones.
    let is_final = watch::Sender::new(false);
    let mut writes = pin!(write_outcomes(&writer, &is_final));
    let handlers_finished = async {
        let mut stop_deadlines = subscriber.stop_deadline.subscribe();
        let deadline = stop_deadlines.wait_for(Option::is_some).await.ok().and_then(|deadline| *deadline);
        receiver.abort();
        pipeline.stop_dispatch();
        let _ = timeout_at(deadline.unwrap_or_else(Instant::now).into(), wait_for_jobs(&pipeline)).await;
    };
    let panic = tokio::select! {
        biased;
        panic = wait_for_panic(&mut tasks) => Some(panic),
        () = handlers_finished => None,
        () = resume_retries(&pipeline, &is_final) => None,
        () = &mut writes => None,
    };
    pipeline.cancel_tasks(&mut tasks).await;
    if panic.is_none() {
        pipeline.with_dispatcher(|dispatcher| dispatcher.cancel_jobs(Instant::now()));
    }
    is_final.send_replace(true);
    let is_written = timeout(STOP_TIMEOUT, writes).await.is_ok();
    if let Some(panic) = panic {
        std::panic::resume_unwind(panic);
    }
    let is_closed = matches!(timeout(STOP_TIMEOUT, subscription.close()).await, Ok(Ok(())));
    if !is_written || !is_closed {
        tracing::warn!(subscriber = %context.id, "stopped without telling the bus every outcome; some events may be repeated");
    }
}

async fn wait_for_jobs(pipeline: &Pipeline<BusSource>) {
    while pipeline.count_jobs() > 0 {
        sleep(STOP_POLL_INTERVAL).await;
    }
}

/// Never returns. It also passes each wakeup of the coordinator on to the writes.
async fn resume_retries(pipeline: &Pipeline<BusSource>, is_final: &watch::Sender<bool>) {
    loop {
        let (has_resumed, delay) = pipeline.with_dispatcher(|dispatcher| {
            (dispatcher.source.resume_due_retries(&mut dispatcher.window), dispatcher.source.get_retry_delay())
        });
        if has_resumed {
            pipeline.executor_wakeup.notify_one();
        }
        is_final.send_modify(|_| ());
        let wakeup = pipeline.coordinator_wakeup.notified();
        match delay {
            Some(delay) => drop(timeout(delay.min(MAX_RETRY_SLEEP), wakeup).await),
            None => wakeup.await,
        }
    }
}

/// Returns when `is_final` is true and everything is written. A dead letter that fails delays no acknowledgement.
async fn write_outcomes(writer: &OutcomeWriter<'_>, is_final: &watch::Sender<bool>) {
    let batches = async {
        let mut signals = is_final.subscribe();
        while let Some(batch) = wait_for_work(writer.pipeline, &mut signals, BusSource::take_batch).await {
            writer.write_batch(batch).await;
        }
    };
    let dead_letters = async {
        let mut signals = is_final.subscribe();
        while let Some(letter) = wait_for_work(writer.pipeline, &mut signals, |source| source.peek_dead_letter()).await
        {
            writer.write_dead_letter(letter).await;
        }
    };
    join(batches, dead_letters).await;
}

/// `None` if there is no work and no more can come.
async fn wait_for_work<T>(
    pipeline: &Pipeline<BusSource>,
    signals: &mut watch::Receiver<bool>,
    take_work: impl Fn(&mut BusSource) -> Option<T>,
) -> Option<T> {
    loop {
        tokio::task::coop::consume_budget().await;
        let is_final = *signals.borrow_and_update();
        let work = pipeline.with_dispatcher(|dispatcher| take_work(&mut dispatcher.source));
        if work.is_some() || is_final || signals.changed().await.is_err() {
            return work;
        }
    }
}
