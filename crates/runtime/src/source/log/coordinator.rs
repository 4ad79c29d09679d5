//! The task that runs one durable subscriber: it commits progress, reconciles leases and fetches rows.
//!
//! It does the three in turn, so a fetch never races a commit that it must see.

use super::{
    LogContext, LogSubscriber,
    committer::Committer,
    context::{Session, StepError},
    lane_leases::LaneLeases,
    reader::{read_log, register_reader},
    row_fetcher::RowFetcher,
    state::{LogConfig, LogSource},
};
use crate::{
    cluster::MembershipSnapshot,
    engine::{DispatchPolicy, Pipeline, WindowSize},
    supervisor::wait_for_panic,
};
use sendoff_core::{Consumer, StoreError};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

const MAX_WINDOW: WindowSize = WindowSize { count: 8192, bytes: 16 << 20 };
const MAX_UNSTORED_IN_RECOVERY: usize = 32;
const MAX_QUEUE_COUNT: usize = 500_000;
const ERROR_DELAY: Duration = Duration::from_millis(250);
/// How often conditions are checked that wake no task: a retiring lane's last job, and the end of a crash recovery.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How long a stop waits for a store that does not answer. The leases then expire by themselves.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs one session after another, until the worker stops or an operator removes the subscriber.
pub(crate) async fn run_subscriber(log: Arc<LogContext>, subscriber: Arc<LogSubscriber>) {
    let id = &subscriber.context.id;
    while let Some(snapshot) = log.stop.run_until_cancelled(log.membership.wait_for_new_snapshot()).await {
        if let Some(consumer) = snapshot.find_consumer(id) {
            let mut coordinator = Coordinator::start(&log, &subscriber, &snapshot, consumer);
            if coordinator.run_session().await == SessionEnd::Stopped {
                return;
            }
        } else {
            let renewal = subscriber.registered.renew_registration(&*log.store);
            match log.stop.run_until_cancelled(renewal).await {
                None => return,
                Some(Ok(true)) => {}
                Some(Ok(false)) => {
                    subscriber.presence.mark_removed();
                    log.membership.request_snapshot();
                    return tracing::warn!(subscriber = %id, "the subscriber was removed; a restart registers it again");
                }
                Some(Err(error)) => {
                    log.store_outage.record_error(&error);
                    sleep(ERROR_DELAY).await;
                }
            }
        }
    }
}

#[derive(PartialEq, Eq)]
enum SessionEnd {
    Stopped,
    /// Memory is discarded, and the next session starts from the stored checkpoint.
    Discarded,
}

struct Coordinator {
    session: Session,
    /// The reader and the executors.
    tasks: JoinSet<()>,
    committer: Committer,
    leases: LaneLeases,
    fetcher: RowFetcher,
}

impl Coordinator {
    fn start(
        log: &Arc<LogContext>,
        subscriber: &Arc<LogSubscriber>,
        snapshot: &MembershipSnapshot,
        consumer: &Consumer,
    ) -> Self {
        let (context, cache) = (&subscriber.context, log.head.get_cache());
        let policy = DispatchPolicy::from(&context.config);
        let config = LogConfig {
            subscriber: context.id.clone(),
            worker_id: context.worker_id,
            policy: policy.clone(),
            lane_count: consumer.lanes.len(),
            handled_types: context.types.clone(),
            history: cache.history.clone(),
            idle_waiter_count: log.idle_waiter_count.clone(),
            max_window: MAX_WINDOW,
            max_queue_count: MAX_QUEUE_COUNT,
            max_unstored_in_recovery: MAX_UNSTORED_IN_RECOVERY,
        };
        let mut tasks = JoinSet::new();
        let pipeline =
            Pipeline::start(context.clone(), LogSource::new(config, consumer.types.clone()), policy, &mut tasks);
        subscriber.set_pipeline(&pipeline);
        let session = Session { log: log.clone(), subscriber: subscriber.clone(), pipeline, cache };
        tasks.spawn(read_log(session.clone(), register_reader(&session, consumer)));
        Self {
            session,
            tasks,
            committer: Committer::new(),
            leases: LaneLeases::new(snapshot),
            fetcher: RowFetcher::default(),
        }
    }

    async fn run_session(&mut self) -> SessionEnd {
        let Session { log, pipeline, .. } = self.session.clone();
        let mut snapshots = log.membership.subscribe();
        let mut stop_deadline = None;
        loop {
            if stop_deadline.is_none() && log.stop.is_cancelled() {
                stop_deadline = Some(Instant::now() + log.grace);
                // Each lane is released as soon as its own handlers have finished.
                pipeline.with_dispatcher(|dispatcher| {
                    dispatcher.is_stopping = true;
                    dispatcher.source.retire_lanes(&dispatcher.source.list_active_lanes(), &mut dispatcher.window);
                });
            }
            if stop_deadline.is_some_and(|deadline| Instant::now() >= deadline || pipeline.count_jobs() == 0) {
                self.release_lanes().await;
                return SessionEnd::Stopped;
            }
            let snapshot = snapshots.borrow_and_update().clone();
            let delay = match self.run_bounded_step(snapshot.as_deref()).await {
                Ok(delay) if stop_deadline.is_some() => delay.min(STOP_POLL_INTERVAL),
                Ok(delay) => delay,
                Err(StepError::Store(error)) => {
                    log.store_outage.record_error(&error);
                    sleep(ERROR_DELAY).await;
                    continue;
                }
                Err(error) => return self.discard_session(error).await,
            };
            if !delay.is_zero() {
                tokio::select! {
                    biased;
                    panic = wait_for_panic(&mut self.tasks) => {
                        pipeline.cancel_tasks(&mut self.tasks).await;
                        std::panic::resume_unwind(panic);
                    }
                    () = pipeline.coordinator_wakeup.notified() => {}
                    _ = snapshots.changed() => {}
                    () = log.stop.cancelled(), if stop_deadline.is_none() => {}
                    () = sleep(delay) => {}
                }
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// [`run_step`](Self::run_step), which a store that does not answer cannot make outlast a stop.
    async fn run_bounded_step(&mut self, snapshot: Option<&MembershipSnapshot>) -> Result<Duration, StepError> {
        let stop = self.session.log.stop.clone();
        let stop_timeout = async {
            stop.cancelled().await;
            sleep(STOP_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            result = self.run_step(snapshot) => result,
            () = stop_timeout => Err(StoreError::Unavailable("no answer while stopping".into()).into()),
        }
    }

    /// Does what is due, and returns the time until more will be.
    async fn run_step(&mut self, snapshot: Option<&MembershipSnapshot>) -> Result<Duration, StepError> {
        let session = &self.session;
        if session.pipeline.is_invalid() || session.cache.history.has_changed() {
            return Err(StepError::Invalidated);
        }
        let is_commit_due = self.committer.get_delay(session).is_some_and(|delay| delay.is_zero());
        if is_commit_due && self.committer.commit_batch(session).await? {
            self.leases.record_release(session);
        }
        if let Some(snapshot) = snapshot.filter(|snapshot| self.leases.is_new_snapshot(snapshot)) {
            let consumer = snapshot.find_consumer(&session.pipeline.context.id).ok_or(StepError::Invalidated)?;
            self.leases.reconcile_lanes(session, snapshot, consumer).await?;
            self.fetcher.record_snapshot(consumer);
        }
        let fetch_delay = self.fetcher.fetch_rows(session).await?;
        let needs_polling = session.pipeline.with_dispatcher(|dispatcher| dispatcher.source.expects_lane_change());
        let delays = [self.committer.get_delay(session), fetch_delay, needs_polling.then_some(POLL_INTERVAL)];
        Ok(delays.into_iter().flatten().min().unwrap_or(Duration::from_secs(3600)))
    }

    async fn discard_session(&mut self, cause: StepError) -> SessionEnd {
        let Session { pipeline, .. } = &self.session;
        let subscriber = &pipeline.context.id;
        if let StepError::TypesChanged = cause {
            tracing::info!(%subscriber, "the subscriber's types changed; reloading the checkpoint after its running handlers");
            self.wait_for_handlers().await;
        } else {
            tracing::info!(%subscriber, "a lease was lost or the database was rewound; reloading the checkpoint");
        }
        pipeline.cancel_tasks(&mut self.tasks).await;
        self.record_handled().await;
        SessionEnd::Discarded
    }

    /// After a rewind, the positions in memory are those of other events.
    async fn record_handled(&self) {
        let Session { pipeline, cache, .. } = &self.session;
        if !cache.history.has_changed()
            && !matches!(timeout(STOP_TIMEOUT, self.committer.record_handled(&self.session)).await, Ok(Ok(())))
        {
            tracing::debug!(subscriber = %pipeline.context.id, "the store did not record the unstored progress");
        }
    }

    /// Waits until no job is running, or until one may no longer run: without its lease, or after a stop's grace period.
    async fn wait_for_handlers(&self) {
        let Session { log, pipeline, .. } = &self.session;
        pipeline.stop_dispatch();
        let snapshots = log.membership.subscribe();
        let has_leases = || {
            let Some(snapshot) = snapshots.borrow().clone() else { return false };
            let Some(consumer) = snapshot.find_consumer(&pipeline.context.id) else { return false };
            let is_stale = !self.leases.is_new_snapshot(&snapshot);
            Instant::now() < snapshot.lease_expires_at
                && (is_stale
                    || pipeline.with_dispatcher(|dispatcher| {
                        dispatcher.source.matches_stored_lanes(&consumer.lanes, snapshot.requested_at)
                    }))
        };
        let jobs_finished = async {
            while pipeline.count_jobs() > 0 && has_leases() {
                sleep(POLL_INTERVAL).await;
            }
        };
        let grace_expired = async {
            log.stop.cancelled().await;
            sleep(log.grace).await;
        };
        tokio::select! {
            // The job of a crash suspect waits for a commit, which will not come.
            _ = timeout(pipeline.context.config.timeout, jobs_finished) => {}
            () = grace_expired => {}
        }
    }

    /// Commits the last progress and frees the lanes, so that another worker can acquire them at once.
    async fn release_lanes(&mut self) {
        let Session { pipeline, .. } = &self.session;
        pipeline.cancel_tasks(&mut self.tasks).await;
        if pipeline.is_invalid() {
            return self.record_handled().await;
        }
        pipeline.with_dispatcher(|dispatcher| dispatcher.cancel_jobs(Instant::now()));
        let last_commits = async {
            if self.committer.has_unconfirmed_batch() {
                self.committer.commit_batch(&self.session).await?;
            }
            self.committer.commit_batch(&self.session).await
        };
        match timeout(STOP_TIMEOUT, last_commits).await {
            Ok(Ok(_)) => return,
            Ok(Err(StepError::Invalidated)) => self.record_handled().await,
            _ => {}
        }
        let subscriber = &pipeline.context.id;
        tracing::warn!(%subscriber, "stopped without committing its last progress; those events will be repeated");
    }
}
