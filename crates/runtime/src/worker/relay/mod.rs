//! The relay to the handle's bus. It sends as [`Subscriber::relay`] does, and also selects its own id.
//!
//! Workers that share a relay divide its events, so they must all feed the same subscribers. A worker selects its
//! relay when it starts, and a [`Guard`] checks before each batch that the selection still holds.

mod bus_sink;
mod in_process;
mod loss;
mod registry;
mod remote;

pub(super) use loss::LossMonitor;

use crate::{
    BusSubscriber, Error, HandlerError, HandlerResult, RetryPolicy, Sendoff, Subscriber,
    source::log::SubscriberRegistration,
    subscriber::{SinkSender, run_with_send_timeout},
};
use bus_sink::BusSink;
use in_process::InProcessGuard;
use registry::Registry;
use remote::RemoteGuard;
use sendoff_core::{BusIdentity, ConsumerKind, Envelope, EventBus, Start, Store, WorkerId};
use std::sync::{Arc, atomic::Ordering::SeqCst};

const ID_PREFIX: &str = "relay:";
/// Without it, two services that start together could select one relay, and two replicas could each create their own.
const SELECTION_LOCK_NAME: &str = "relay-selection";

/// A worker's relay before its id is selected.
pub(crate) struct RelayConfig<'a> {
    store: Arc<dyn Store>,
    bus: Arc<dyn EventBus>,
    retry: RetryPolicy,
    bus_subscribers: &'a [BusSubscriber],
}

enum Guard {
    Unchecked,
    InProcess(InProcessGuard),
    Remote(Arc<RemoteGuard>),
}

struct Relay {
    registry: Registry,
    bus: Arc<dyn EventBus>,
    sender: SinkSender,
    guard: Guard,
}

impl<'a> RelayConfig<'a> {
    /// `None` if the worker does not relay.
    pub fn new(sendoff: &Sendoff, retry: Option<RetryPolicy>, bus_subscribers: &'a [BusSubscriber]) -> Option<Self> {
        let config =
            Self { store: sendoff.0.store.clone()?, bus: sendoff.0.bus.clone()?, retry: retry?, bus_subscribers };
        // Without a bus subscriber, a relay to an in-process bus would only take events from replicas that have some.
        (!config.bus.is_in_process() || !bus_subscribers.is_empty()).then_some(config)
    }

    /// Selects the relay that feeds the bus, or registers a new one. A relay to a remote bus has a monitor.
    pub async fn register_relay(self, worker_id: WorkerId) -> Result<(Subscriber, Option<LossMonitor>), Error> {
        let registry = Registry::new(self.store.clone());
        let selection = async {
            let (relay_id, guard) = self.select_relay(&registry, worker_id).await?;
            let monitor = match &guard {
                Guard::Remote(guard) => {
                    Some(LossMonitor::new(registry.clone(), self.bus.clone(), guard.clone(), worker_id))
                }
                _ => None,
            };
            let sender = SinkSender::new(Arc::new(BusSink(self.bus.clone())));
            let relay = Relay { registry: registry.clone(), bus: self.bus.clone(), sender, guard };
            let subscriber = self.build_subscriber(relay_id, relay);
            // Before the lock is released, because the next worker ignores the records of an unregistered relay.
            let (bounds, now) = (self.store.get_bounds().await?, self.store.get_time().await?);
            SubscriberRegistration::register_subscriber(&*self.store, &subscriber, bounds, now).await?;
            Ok((subscriber, monitor))
        };
        registry.run_with_lock(SELECTION_LOCK_NAME, worker_id, selection).await
    }

    async fn select_relay(&self, registry: &Registry, worker_id: WorkerId) -> Result<(String, Guard), Error> {
        let default_id = format!("{ID_PREFIX}{}", self.bus.name());
        match self.bus.get_identity() {
            BusIdentity::Name => Ok((default_id, Guard::Unchecked)),
            BusIdentity::InProcess { instance_id, is_named } => {
                let subscribers = self.bus_subscribers.iter().map(|subscriber| subscriber.id().to_owned()).collect();
                let request = in_process::Request { worker_id, instance_id, is_named, default_id, subscribers };
                let guard = InProcessGuard::select_relay(registry, request).await?;
                Ok((guard.get_relay_id().to_owned(), Guard::InProcess(guard)))
            }
            BusIdentity::Remote(bus) => {
                let guard = RemoteGuard::select_relay(registry, bus, default_id).await?;
                Ok((guard.relay_id.clone(), Guard::Remote(Arc::new(guard))))
            }
        }
    }

    fn build_subscriber(&self, relay_id: String, relay: Relay) -> Subscriber {
        let is_in_process = self.bus.is_in_process();
        let starts_now =
            is_in_process && self.bus_subscribers.iter().all(|subscriber| subscriber.config.start == Start::Now);
        let start = if starts_now { Start::Now } else { Start::Beginning };
        // While a server works on one batch, the relay prepares a second, of other keys.
        let concurrency = if is_in_process { 1 } else { 2 };
        let relay = Arc::new(relay);
        let handler = move |events| {
            let relay = relay.clone();
            async move { run_with_send_timeout(relay.send_batch(events)).await }
        };
        let subscriber = Subscriber::batch(relay_id, start, handler).whole_keys().concurrency(concurrency);
        Subscriber { kind: ConsumerKind::Relay, ..subscriber.retry(self.retry) }
    }
}

impl Relay {
    async fn send_batch(&self, events: Vec<Envelope>) -> Result<Vec<HandlerResult>, HandlerError> {
        match (&self.guard, self.bus.get_identity()) {
            (Guard::InProcess(guard), _) => {
                if let Some(deferral) = guard.find_deferral(&self.registry).await.map_err(HandlerError::unavailable)? {
                    return Ok(vec![Err(deferral); events.len()]);
                }
            }
            (Guard::Remote(guard), BusIdentity::Remote(bus)) => {
                guard.verify_server(&self.registry, bus).await.map_err(HandlerError::unavailable)?;
            }
            _ => {}
        }
        let outcome = self.sender.send_batch(&events).await;
        if let Guard::Remote(guard) = &self.guard {
            guard.batch_count.fetch_add(1, SeqCst);
        }
        outcome
    }
}
