use crate::Sendoff;
use sendoff_core::{ConsumerKind, Envelope, TypeFilter};
use std::sync::{PoisonError, RwLock};

/// How published events travel.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Routing {
    /// Everything goes through the outbox, because a publisher cannot know what other processes subscribe to.
    ///
    /// A handle with no store has no outbox, and publishes straight to the bus until it is given one.
    #[default]
    Outbox,
    /// Through the outbox if a durable consumer takes the type, here or in the store, or if that cannot be found out.
    /// Otherwise straight to the bus, which costs a query each time.
    BySubscriber,
    /// Straight to the bus, even with a store, which then needs no tables. A crash or an outage of the bus loses events.
    ///
    /// An event still goes through the outbox if it is delayed, has an idempotency key or is in a driver's transaction.
    BestEffort,
}

pub(crate) struct Router {
    pub routing: Routing,
    /// Only a "yes" is remembered: a stale one costs a row, where a stale "no" would cost a subscriber its event.
    durable: RwLock<Option<TypeFilter>>,
}

impl Router {
    pub fn new(routing: Routing) -> Self {
        Self { routing, durable: RwLock::default() }
    }

    pub fn add_durable(&self, types: &TypeFilter) {
        let mut durable = self.durable.write().unwrap_or_else(PoisonError::into_inner);
        if !durable.as_ref().is_some_and(|known| known.covers(types)) {
            *durable = Some(durable.as_ref().map_or_else(|| types.clone(), |known| known.union(types)));
        }
    }

    fn needs_outbox(&self, event: &Envelope) -> bool {
        let durable = || self.durable.read().unwrap_or_else(PoisonError::into_inner);
        needs_store(event)
            || self.routing == Routing::BySubscriber
                && durable().as_ref().is_some_and(|types| types.matches(event.event_type()))
    }
}

fn needs_store(event: &Envelope) -> bool {
    event.deliver_at().is_some() || event.idempotency_key().is_some()
}

impl Sendoff {
    /// Splits `events` into those for the outbox and those for the bus.
    pub(super) async fn route_events(&self, events: Vec<Envelope>) -> (Vec<Envelope>, Vec<Envelope>) {
        let router = &self.0.router;
        if router.routing == Routing::Outbox || self.0.bus.is_none() {
            return (events, Vec::new());
        }
        let Some(store) = &self.0.store else {
            return events.into_iter().partition(needs_store);
        };
        if router.routing == Routing::BySubscriber && !events.iter().all(|event| router.needs_outbox(event)) {
            let Ok(consumers) = store.list_consumers(None).await else {
                return (events, Vec::new());
            };
            for consumer in consumers.iter().filter(|consumer| consumer.kind != ConsumerKind::Relay) {
                router.add_durable(&consumer.types);
            }
        }
        events.into_iter().partition(|event| router.needs_outbox(event))
    }
}
