//! Jobs that one worker at a time runs on a timer: retention, backfills and the search index. Also the gauges.

use crate::{
    Error, Sendoff,
    admin::{GaugeSource, Retention, SEGMENT_SIZE, get_indexed_position, update_index},
    cluster::Membership,
    source::log::{LogContext, LogSubscriber},
    subscriber::{Backfill, BackfillFn, run_user_code},
    supervisor::Supervisor,
    telemetry::register_backfill_counters,
};
use sendoff_core::{
    ConsumerKind, MAX_DELAY, Position, StoreError, SubscriberId, error_chain,
    retention::{declare_kept_events, release_kept_events, renew_declarations},
};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

const GAUGE_INTERVAL: Duration = Duration::from_secs(15);
const DECLARATION_INTERVAL: Duration = Duration::from_secs(10);
/// Lets a starting worker deliver first.
const START_DELAY: Duration = Duration::from_secs(2);
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// The longest time between two tries for a job that another worker has leased.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(60);
/// The search index is checked when the log has another segment, and at this interval for pruned ones.
const INDEX_INTERVAL: Duration = Duration::from_secs(600);
/// Indexing runs for a quarter of the time, or for 2.5% of it in a burst of events.
const INDEX_IDLE_RATIO: u32 = 3;
const INDEX_IDLE_RATIO_IN_BURST: u32 = 39;
/// Keeping up with fewer events a second takes less than those 2.5%.
const MIN_BURST_RATE: f64 = 5000.0;

#[derive(Clone)]
pub(super) struct Maintenance {
    heads: watch::Receiver<Position>,
    sendoff: Sendoff,
    membership: Arc<Membership>,
    subscribers: Vec<Arc<LogSubscriber>>,
}

#[derive(Clone)]
struct BackfillJob {
    name: String,
    interval: Duration,
    run: Arc<BackfillFn>,
}

impl Maintenance {
    pub fn new(sendoff: &Sendoff, log: &LogContext, subscribers: &[Arc<LogSubscriber>]) -> Self {
        Self {
            heads: log.head.subscribe(),
            sendoff: sendoff.clone(),
            membership: log.membership.clone(),
            subscribers: subscribers.to_vec(),
        }
    }

    pub fn spawn_jobs(self, retention: Option<Retention>, supervisor: &Supervisor, tasks: &mut JoinSet<()>) {
        for job in self.list_backfills() {
            register_backfill_counters(&job.name);
            supervisor.spawn(tasks, job.name.clone(), (self.clone(), job), |(maintenance, job)| async move {
                loop {
                    maintenance.run_and_sleep(&job.name, job.interval, job.run_backfill()).await;
                }
            });
        }
        if !self.list_keeping_ids().is_empty() {
            supervisor.spawn(tasks, "the renewal of `keep_events`", self.clone(), |maintenance| async move {
                loop {
                    sleep(DECLARATION_INTERVAL).await;
                    let _ = maintenance.renew_declarations().await;
                }
            });
        }
        if let Some(retention) = retention {
            supervisor.spawn(tasks, "retention", self.clone(), move |maintenance| maintenance.run_retention(retention));
        }
        supervisor.spawn(tasks, "the search index", self.clone(), Self::run_indexing);
        spawn_gauge_job(self.sendoff, GaugeSource::Store, supervisor, tasks);
    }

    async fn run_indexing(mut self) {
        let (store, mut indexed_position) = (self.membership.store.clone(), 0);
        loop {
            let has_new_segment =
                async { drop(self.heads.wait_for(|&head| head >= indexed_position + SEGMENT_SIZE).await) };
            let _ = timeout(INDEX_INTERVAL, has_new_segment).await;
            sleep(START_DELAY).await;
            let read_head = || (*self.heads.borrow(), Instant::now());
            let mut last_reading = read_head();
            let get_idle_ratio = move || {
                let (previous_head, read_at) = std::mem::replace(&mut last_reading, read_head());
                let rate = last_reading.0.saturating_sub(previous_head) as f64 / read_at.elapsed().as_secs_f64();
                if rate > MIN_BURST_RATE { INDEX_IDLE_RATIO_IN_BURST } else { INDEX_IDLE_RATIO }
            };
            let update = async {
                if let Err(error) = update_index(&*store, get_idle_ratio).await {
                    tracing::debug!(%error, "updating the search index failed; searches scan what it lacks");
                }
            };
            self.run_if_due("search-index", MIN_INTERVAL, update).await;
            indexed_position = get_indexed_position(&*store).await.unwrap_or(indexed_position);
        }
    }

    async fn run_retention(self, retention: Retention) {
        sleep(START_DELAY.min(retention.every)).await;
        loop {
            // A restore can have undone the last save. A failure here is an outage, which the heartbeat reports.
            let _ = self.save_retention(&retention).await;
            let _ = self.renew_declarations().await;
            let pass = async {
                if let Err(error) = retention.run_pass(&*self.membership.store).await {
                    tracing::warn!(error = error_chain(&error), "retention failed, and runs again later");
                }
            };
            self.run_and_sleep("retention", retention.every, pass).await;
        }
    }

    /// Stores the worker's retention under its subscribers. A relay is left out, because several services can share one.
    pub async fn save_retention(&self, retention: &Retention) -> Result<(), Error> {
        let owner_ids = self.list_subscriber_ids(|subscriber| subscriber.kind != ConsumerKind::Relay);
        retention.save(&*self.membership.store, &owner_ids).await
    }

    /// For a starting worker: stores which of its subscribers [keep their events](crate::Subscriber::keep_events).
    pub async fn save_declarations(&self) -> Result<(), StoreError> {
        let Membership { store, worker_id, .. } = &*self.membership;
        let keeping_ids = self.list_keeping_ids();
        if !keeping_ids.is_empty() {
            declare_kept_events(&**store, &keeping_ids, *worker_id).await?;
        }
        let other_ids = self.list_subscriber_ids(|subscriber| !subscriber.keeps_events);
        // A failure only keeps events for longer, so it does not fail the start.
        if !other_ids.is_empty()
            && let Err(error) = release_kept_events(&**store, &other_ids).await
        {
            tracing::warn!(error = error_chain(&error), "an earlier `keep_events` may apply until the next start");
        }
        Ok(())
    }

    async fn renew_declarations(&self) -> Result<(), StoreError> {
        let keeping_ids = self.list_keeping_ids();
        if keeping_ids.is_empty() {
            return Ok(());
        }
        renew_declarations(&*self.membership.store, &keeping_ids, self.membership.worker_id).await
    }

    fn list_keeping_ids(&self) -> Vec<SubscriberId> {
        self.list_subscriber_ids(|subscriber| subscriber.keeps_events)
    }

    /// Leaves out those that an operator has removed.
    fn list_subscriber_ids(&self, is_selected: fn(&LogSubscriber) -> bool) -> Vec<SubscriberId> {
        let registered = self.subscribers.iter().filter(|subscriber| !subscriber.presence.is_removed());
        registered
            .filter(|subscriber| is_selected(subscriber))
            .map(|subscriber| subscriber.context.id.clone())
            .collect()
    }

    pub async fn run_due_backfills(&self) {
        for job in self.list_backfills() {
            self.run_if_due(&job.name, job.interval, job.run_backfill()).await;
        }
    }

    fn list_backfills(&self) -> Vec<BackfillJob> {
        let build_job = |subscriber: &Arc<LogSubscriber>| {
            let Backfill::Periodic { interval, run } = subscriber.backfill.clone() else { return None };
            Some(BackfillJob { name: format!("backfill:{}", subscriber.context.id), interval, run })
        };
        self.subscribers.iter().filter_map(build_job).collect()
    }

    /// Runs `work` unless another worker has the job, then sleeps until it is time to try again.
    async fn run_and_sleep(&self, name: &str, interval: Duration, work: impl Future<Output = ()>) {
        let interval = interval.max(MIN_INTERVAL);
        let has_run = self.run_if_due(name, interval, work).await;
        sleep(if has_run { interval } else { interval.min(MAX_POLL_INTERVAL) }).await;
    }

    /// The job's lease is short and renewed while `work` runs, so that a crash frees it. Afterwards it lasts `interval`.
    async fn run_if_due(&self, name: &str, interval: Duration, work: impl Future<Output = ()>) -> bool {
        let Membership { store, worker_id, lease, .. } = &*self.membership;
        if !matches!(store.acquire_job_lease(name, *worker_id, *lease).await, Ok(true)) {
            return false;
        }
        // Both are polled together: a job that waited for a renewal could hold the lock that the renewal needs.
        tokio::select! {
            () = work => {}
            () = self.renew_until_lost(name) => {
                tracing::warn!(name, "lost the lease of a maintenance job, and cancelled the job");
                return false;
            }
        }
        let _ = store.acquire_job_lease(name, *worker_id, interval).await;
        true
    }

    async fn renew_until_lost(&self, name: &str) {
        let Membership { store, worker_id, lease, .. } = &*self.membership;
        let mut renewed_at = Instant::now();
        loop {
            sleep(*lease / 4).await;
            let requested_at = Instant::now();
            match timeout(*lease / 2, store.acquire_job_lease(name, *worker_id, *lease)).await {
                Ok(Ok(true)) => renewed_at = requested_at,
                Ok(Ok(false)) => return,
                _ if renewed_at.elapsed() >= *lease => return,
                _ => {}
            }
        }
    }
}

pub(super) fn spawn_gauge_job(sendoff: Sendoff, source: GaugeSource, supervisor: &Supervisor, tasks: &mut JoinSet<()>) {
    supervisor.spawn(tasks, "the gauges", sendoff, move |sendoff| async move {
        sleep(START_DELAY).await;
        sendoff.admin().refresh_gauges_every(source, GAUGE_INTERVAL).await;
    });
}

impl BackfillJob {
    async fn run_backfill(&self) {
        let result = run_user_code(async { (self.run)().await }, MAX_DELAY, || ()).await;
        let outcome = if result.is_ok() { "done" } else { "failed" };
        metrics::counter!("sendoff_backfills_total", "name" => self.name.clone(), "outcome" => outcome).increment(1);
        if let Err(error) = result {
            tracing::warn!(name = self.name, %error, "a backfill failed, and runs again after its interval");
        }
    }
}
