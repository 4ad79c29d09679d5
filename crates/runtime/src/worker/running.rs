//! A worker's tasks, and the order in which they start and stop.

use super::{
    Worker,
    idle::wait_until_bus_drained,
    maintenance::{Maintenance, spawn_gauge_job},
    relay::LossMonitor,
    startup::Startup,
};
use crate::{
    Error, Sendoff,
    admin::{GaugeSource, Retention},
    cluster::{leave_cluster, send_heartbeats},
    source::{
        bus::RunningBusSubscriber,
        log::{LogContext, LogSubscriber, follow_commit_requests, follow_head, run_subscriber},
    },
    subscriber::RunningHook,
    supervisor::Supervisor,
};
use sendoff_core::SubscriberId;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{task::JoinSet, time::timeout};

/// How long the relay's data loss check may delay the start, and the stop.
const FIRST_LOSS_CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const LAST_LOSS_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// A started worker. Dropping it is like a crash: nothing is lost, but others wait for its leases to expire.
#[must_use = "dropping it ends the worker"]
pub struct RunningWorker {
    sendoff: Sendoff,
    grace: Duration,
    pub(super) log: Option<Arc<LogContext>>,
    pub(super) log_subscribers: Vec<Arc<LogSubscriber>>,
    pub(super) bus_subscribers: Vec<Arc<RunningBusSubscriber>>,
    loss_monitor: Option<Arc<LossMonitor>>,
    dead_letter_hook: Option<RunningHook>,
    supervisor: Supervisor,
    tasks: WorkerTasks,
}

/// In the order in which they stop.
#[derive(Default)]
struct WorkerTasks {
    maintenance: JoinSet<()>,
    log_subscribers: JoinSet<()>,
    /// The heartbeat, and the followers of the log's head and of commit requests.
    services: JoinSet<()>,
    bus_subscribers: JoinSet<()>,
}

impl RunningWorker {
    /// Registers the subscribers. No task runs until [`start_delivery`](Self::start_delivery).
    pub(super) async fn register(worker: &Worker) -> Result<Self, Error> {
        let startup = Startup::new(worker)?;
        let (log_subscribers, loss_monitor) = startup.register_subscribers().await?;
        let running = Self {
            sendoff: worker.sendoff.clone(),
            grace: worker.grace,
            log: startup.build_log_context(&log_subscribers),
            log_subscribers,
            // Before the relay starts, or its first events could find no subscriber.
            bus_subscribers: startup.subscribe_to_bus().await?,
            loss_monitor: loss_monitor.map(Arc::new),
            dead_letter_hook: startup.dead_letter_hook,
            supervisor: Supervisor::default(),
            tasks: WorkerTasks::default(),
        };
        // Before any pass, in this process or another, can delete what this worker is configured to keep.
        if let Some((maintenance, retention)) =
            running.get_maintenance().zip(worker.retention.filter(Retention::has_configured_period))
        {
            maintenance.save_retention(&retention).await?;
        }
        if let Some(maintenance) = running.get_maintenance() {
            maintenance.save_declarations().await?;
        }
        // Before retention can delete the events that the relay has to resend.
        if let Some(monitor) = &running.loss_monitor {
            let _ = timeout(FIRST_LOSS_CHECK_TIMEOUT, monitor.check_server()).await;
        }
        Ok(running)
    }

    pub(super) fn get_maintenance(&self) -> Option<Maintenance> {
        Some(Maintenance::new(&self.sendoff, self.log.as_ref()?, &self.log_subscribers))
    }

    /// Starts retention, the backfills and the gauges, each on its timer.
    pub(super) fn start_maintenance(&mut self, retention: Option<Retention>) {
        if let Some(maintenance) = self.get_maintenance() {
            maintenance.spawn_jobs(retention, &self.supervisor, &mut self.tasks.maintenance);
        }
        if self.sendoff.bus().is_ok() {
            spawn_gauge_job(self.sendoff.clone(), GaugeSource::Bus, &self.supervisor, &mut self.tasks.maintenance);
        }
    }

    pub(super) fn start_delivery(&mut self) {
        let Self { supervisor, tasks, .. } = self;
        for subscriber in &self.bus_subscribers {
            let name = format!("the bus subscriber {}", subscriber.context.id);
            supervisor.spawn(&mut tasks.bus_subscribers, name, subscriber.clone(), RunningBusSubscriber::run);
        }
        if let Some(monitor) = &self.loss_monitor {
            supervisor.spawn(
                &mut tasks.maintenance,
                "the data loss check",
                monitor.clone(),
                LossMonitor::check_periodically,
            );
        }
        let Some(log) = self.log.as_ref().filter(|_| !self.log_subscribers.is_empty()) else { return };
        for subscriber in &self.log_subscribers {
            let name = format!("the subscriber {}", subscriber.context.id);
            let start_task = |(log, subscriber)| run_subscriber(log, subscriber);
            supervisor.spawn(&mut tasks.log_subscribers, name, (log.clone(), subscriber.clone()), start_task);
        }
        supervisor.spawn(&mut tasks.services, "the follower of the log", log.clone(), follow_head);
        supervisor.spawn(&mut tasks.services, "the follower of commit requests", log.clone(), follow_commit_requests);
        supervisor.spawn(&mut tasks.services, "the heartbeat", log.membership.clone(), send_heartbeats);
    }

    /// Why the worker cannot deliver just now; `None` if it can. For a readiness probe.
    pub fn problem(&self) -> Option<String> {
        let store_error = || self.log.as_ref()?.store_outage.get_error();
        let handler_error = || self.log_subscribers.iter().find_map(|subscriber| subscriber.context.get_problem());
        let bus_error = || self.bus_subscribers.iter().find_map(|subscriber| subscriber.get_problem());
        self.supervisor.get_problem().or_else(store_error).or_else(handler_error).or_else(bus_error)
    }

    /// Stops a bus subscriber and makes the bus forget it, for every replica. False if the bus did not know it.
    pub async fn unsubscribe(&mut self, id: &str) -> Result<bool, Error> {
        let id = SubscriberId::new(id)?;
        let subscribers: Vec<_> =
            self.bus_subscribers.extract_if(.., |subscriber| subscriber.context.id == id).collect();
        self.stop_bus_subscribers(&subscribers, self.has_in_process_bus()).await;
        for subscriber in subscribers {
            subscriber.wait_until_stopped().await;
        }
        Ok(self.sendoff.bus()?.unsubscribe(&id).await?)
    }

    fn has_in_process_bus(&self) -> bool {
        self.sendoff.bus().is_ok_and(|bus| bus.is_in_process())
    }

    /// Gives `subscribers` the grace period: to finish their running handlers, and first to empty the bus if `drains`.
    async fn stop_bus_subscribers(&self, subscribers: &[Arc<RunningBusSubscriber>], drains: bool) {
        let deadline = Instant::now() + self.grace;
        if drains {
            wait_until_bus_drained(subscribers, deadline).await;
        }
        for subscriber in subscribers {
            subscriber.request_stop(deadline);
        }
    }

    /// Lets running handlers finish within the grace period, stores progress, and hands the work to other workers.
    pub async fn stop(self) {
        // An in-process bus loses what it holds when the process ends.
        let drains_bus = self.has_in_process_bus();
        self.stop_tasks(drains_bus).await;
    }

    /// If `drains_bus`, the bus subscribers go on until they have handled the relay's last event.
    pub(super) async fn stop_tasks(mut self, drains_bus: bool) {
        self.tasks.maintenance.shutdown().await;
        if let Some(log) = &self.log {
            log.stop.cancel();
            log.membership.request_snapshot();
        }
        if !drains_bus {
            self.stop_bus_subscribers(&self.bus_subscribers, false).await;
        }
        while self.tasks.log_subscribers.join_next().await.is_some() {}
        if let Some(log) = self.log.as_ref().filter(|_| !self.log_subscribers.is_empty()) {
            leave_cluster(&log.membership, &mut self.tasks.services).await;
        }
        if let Some(monitor) = &self.loss_monitor {
            let _ = timeout(LAST_LOSS_CHECK_TIMEOUT, monitor.check_server()).await;
        }
        self.stop_bus_subscribers(&self.bus_subscribers, drains_bus).await;
        while self.tasks.bus_subscribers.join_next().await.is_some() {}
        if let Some(hook) = self.dead_letter_hook {
            hook.stop_task(self.grace).await;
        }
        self.sendoff.flush_trail().await;
    }
}
