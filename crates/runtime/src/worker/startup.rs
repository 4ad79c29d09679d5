//! Checks a worker's subscribers, registers them, and builds what their tasks share.

use super::{
    Worker,
    relay::{LossMonitor, RelayConfig},
};
use crate::{
    Error, Order, Routing, Subscriber,
    admin::{record_limits, require_progress_within_log},
    cluster::Membership,
    engine::SubscriberContext,
    source::{
        bus::RunningBusSubscriber,
        log::{CommitRequests, LogContext, LogHead, LogSubscriber, SubscriberRegistration},
    },
    subscriber::{DeadLetterHook, RunningHook, SubscriberConfig},
    telemetry::{Outage, Route},
};
use futures_util::future::try_join_all;
use sendoff_core::{Bounds, OffsetDateTime, Store, StoreError, SubscriberId, TypeFilter, WorkerId};
use std::{collections::BTreeSet, sync::Arc};
use tokio::sync::{Mutex, Notify, watch};
use tokio_util::sync::CancellationToken;

/// One start of a worker.
pub(super) struct Startup<'a> {
    worker: &'a Worker,
    worker_id: WorkerId,
    isolation_lock: Arc<Mutex<()>>,
    pub dead_letter_hook: Option<RunningHook>,
}

impl<'a> Startup<'a> {
    /// Checks what needs no I/O, so that a worker that is refused has registered nothing.
    pub fn new(worker: &'a Worker) -> Result<Self, Error> {
        validate_configs(worker.subscribers.iter().map(|subscriber| &subscriber.config))?;
        validate_configs(worker.bus_subscribers.iter().map(|subscriber| &subscriber.config))?;
        let mut needing_store = worker.bus_subscribers.iter().filter(|subscriber| subscriber.config.needs_store());
        if let Some(subscriber) = needing_store.next().filter(|_| worker.sendoff.store().is_err()) {
            let id = subscriber.id();
            return Err(Error::Misconfigured(format!(
                "{id:?} deduplicates or has a limit, so the handle needs a store"
            )));
        }
        let dead_letter_hook = worker.dead_letter_hook.clone().map(DeadLetterHook::spawn_task);
        Ok(Self { worker, worker_id: WorkerId::new_v4(), isolation_lock: Arc::default(), dead_letter_hook })
    }

    /// The durable subscribers and the relay, and the relay's monitor.
    pub async fn register_subscribers(&self) -> Result<(Vec<Arc<LogSubscriber>>, Option<LossMonitor>), Error> {
        let Worker { sendoff, subscribers, bus_subscribers, relay_retry, .. } = self.worker;
        let relay = RelayConfig::new(sendoff, *relay_retry, bus_subscribers);
        let bus_needs_store = bus_subscribers.iter().any(|subscriber| subscriber.config.needs_store());
        if subscribers.is_empty() && relay.is_none() && !bus_needs_store {
            return Ok((Vec::new(), None));
        }
        let store = &**sendoff.store()?;
        let needs_tables =
            !subscribers.is_empty() || bus_needs_store || sendoff.0.router.routing != Routing::BestEffort;
        match store.check_health().await {
            // With no tables there is no outbox to relay.
            Err(StoreError::SchemaBehind { found: 0, .. }) if !needs_tables => return Ok((Vec::new(), None)),
            result => result?,
        }
        require_progress_within_log(store).await?;
        let mut subscribers = subscribers.clone();
        let mut loss_monitor = None;
        if let Some(relay) = relay {
            let (subscriber, monitor) = relay.register_relay(self.worker_id).await?;
            subscribers.push(subscriber);
            loss_monitor = monitor;
        }
        let (bounds, now) = (store.get_bounds().await?, store.get_time().await?);
        let registrations =
            subscribers.iter().map(|subscriber| self.register_subscriber(store, subscriber, bounds, now));
        Ok((try_join_all(registrations.collect::<Vec<_>>()).await?, loss_monitor))
    }

    async fn register_subscriber(
        &self,
        store: &dyn Store,
        subscriber: &Subscriber,
        bounds: Bounds,
        now: OffsetDateTime,
    ) -> Result<Arc<LogSubscriber>, Error> {
        let (registered, stored) = SubscriberRegistration::register_subscriber(store, subscriber, bounds, now).await?;
        let context = self.build_subscriber_context(&subscriber.config, Route::Outbox)?;
        let SubscriberContext { id, types, .. } = &context;
        if subscriber.config.order == Order::Sequential && stored.lanes.len() > 1 {
            let problem = format!("{id} was registered with several lanes, so it cannot be sequential; use a new id");
            return Err(Error::Misconfigured(problem));
        }
        if !types.covers(&stored.types) {
            tracing::warn!(
                subscriber = %id,
                "registered for [{}] but handles only [{types}]; the other events wait for a program that handles them, \
                 unless you narrow the types with `sendoff subscriber types`",
                stored.types,
            );
        }
        record_limits(store, id, &subscriber.config.limits).await?;
        Ok(Arc::new(LogSubscriber::new(subscriber, context, registered)))
    }

    pub async fn subscribe_to_bus(&self) -> Result<Vec<Arc<RunningBusSubscriber>>, Error> {
        let mut running = Vec::new();
        for subscriber in &self.worker.bus_subscribers {
            let context = self.build_subscriber_context(&subscriber.config, Route::Bus)?;
            running.push(Arc::new(RunningBusSubscriber::subscribe(context, subscriber.logs_metadata_values).await?));
        }
        Ok(running)
    }

    fn build_subscriber_context(&self, config: &SubscriberConfig, route: Route) -> Result<SubscriberContext, Error> {
        Ok(SubscriberContext {
            id: SubscriberId::new(&config.id)?,
            types: TypeFilter::new(&config.types)?,
            config: config.clone(),
            route,
            sendoff: self.worker.sendoff.clone(),
            worker_id: self.worker_id,
            lease: self.worker.lease,
            // Any other bus subscriber must work while the store is down, or has no tables.
            shared_store: self
                .worker
                .sendoff
                .0
                .store
                .clone()
                .filter(|_| route == Route::Outbox || config.needs_store()),
            limit_outage: Outage::new(format!("sharing the limits of {}", config.id)),
            handler_outage: Outage::new(format!("the handler of {}", config.id)),
            isolation_lock: self.isolation_lock.clone(),
            dead_letter_queue: self.dead_letter_hook.as_ref().map(|hook| hook.queue.clone()),
        })
    }

    /// `None` if the worker has no store, or uses none of its tables.
    pub fn build_log_context(&self, subscribers: &[Arc<LogSubscriber>]) -> Option<Arc<LogContext>> {
        let shared = &self.worker.sendoff.0;
        let uses_tables = !subscribers.is_empty() || shared.router.routing != Routing::BestEffort;
        let store = shared.store.clone().filter(|_| uses_tables)?;
        let (store_outage, stop) = (Arc::new(Outage::new("a store call of the worker")), CancellationToken::new());
        let membership = Membership {
            store: store.clone(),
            worker_id: self.worker_id,
            worker_name: shared.name.clone(),
            lease: self.worker.lease,
            subscribers: subscribers.iter().map(|subscriber| subscriber.presence.clone()).collect(),
            store_outage: store_outage.clone(),
            stop: stop.clone(),
            snapshots: watch::Sender::new(None),
            snapshot_request: Notify::new(),
            heartbeat_lock: Mutex::new(()),
        };
        Some(Arc::new(LogContext {
            store,
            membership: Arc::new(membership),
            head: LogHead::default(),
            store_outage,
            stop,
            grace: self.worker.grace,
            idle_waiter_count: Arc::default(),
            commit_requests: CommitRequests::default(),
            commit_count: watch::Sender::new(0),
        }))
    }
}

fn validate_configs<'a>(configs: impl Iterator<Item = &'a SubscriberConfig>) -> Result<(), Error> {
    let mut ids = BTreeSet::new();
    for config in configs {
        config.validate()?;
        let id = &config.id;
        if !ids.insert(id) {
            return Err(Error::Misconfigured(format!("two subscribers of this worker are named {id:?}")));
        }
    }
    Ok(())
}
