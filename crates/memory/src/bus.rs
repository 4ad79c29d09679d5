mod dead_letters;
mod queue;
mod replica;

use async_trait::async_trait;
use dead_letters::DeadLetters;
use queue::Queue;
use replica::Replica;
use sendoff_core::{
    BusDeadLetter, BusError, BusIdentity, BusOrder, BusSubscriberStatus, Envelope, EventBus, Start, SubscriberId,
    Subscription, TypeFilter, Uuid,
};
use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};
use tokio::sync::Notify;

const DEFAULT_NAME: &str = "local";

type Predicate = Arc<dyn Fn(&Envelope) -> bool + Send + Sync>;

/// An [`EventBus`] inside this process. Clones are the same bus.
///
/// It keeps no history: a new subscriber starts now whichever [`Start`] it asks for, and an event that matches no
/// subscriber is dropped. A subscriber's queue outlives its subscriptions, but not the process.
///
/// ```
/// use sendoff_core::{BusOrder, Envelope, EventBus, Limit, Start, TypeFilter};
/// use sendoff_memory::MemoryBus;
/// use std::time::Duration;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), sendoff_core::BoxError> {
/// let bus = MemoryBus::new();
/// let mail = bus.subscribe(&"mail".parse()?, &TypeFilter::all(), Start::Now, BusOrder::PerKey).await?;
/// bus.publish(&[Envelope::new("order.created", &7)?]).await?;
/// let messages = mail.receive(Limit { count: 10, bytes: 1 << 20 }, Duration::ZERO).await?;
/// assert_eq!(messages[0].event.payload(), "7");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MemoryBus(Arc<Shared>);

struct Shared {
    explicit_name: Option<String>,
    instance_id: Uuid,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    queues: BTreeMap<SubscriberId, Queue>,
    /// The subscriber of each open subscription, by replica id.
    replicas: BTreeMap<u64, SubscriberId>,
    dead_letters: DeadLetters,
    /// One sequence for the ids of messages, dead letters and replicas.
    last_id: u64,
    is_unavailable: bool,
    refuse: Option<Predicate>,
}

impl State {
    fn allocate_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Moves the dead letter to its subscriber's queue. Returns `None` if either does not exist.
    fn replay_dead_letter(&mut self, id: u64) -> Option<BusDeadLetter> {
        let message_id = self.allocate_id();
        let dead_letter = self.dead_letters.get(id)?;
        let queue = self.queues.get_mut(&dead_letter.subscriber.parse().ok()?)?;
        queue.push(message_id, dead_letter.event.as_ref()?, Instant::now());
        self.dead_letters.remove(id)
    }

    /// Fails if a subscriber to one of `events` is at a limit.
    fn check_capacity(&self, events: &[Envelope]) -> Result<(), BusError> {
        for (name, queue) in &self.queues {
            let (event_count, dead_letter_count) = (queue.len(), self.dead_letters.count_for_subscriber(name));
            let is_full = event_count >= MemoryBus::CAPACITY;
            let is_at_limit = is_full || dead_letter_count >= MemoryBus::DEAD_LETTERS;
            if is_at_limit && events.iter().any(|event| queue.matches(event)) {
                return Err(BusError::Full(if is_full {
                    format!("the subscriber {name:?} has {event_count} unacknowledged events; run or remove it")
                } else {
                    format!("the subscriber {name:?} has {dead_letter_count} dead letters; replay or resolve them")
                }));
            }
        }
        Ok(())
    }
}

impl MemoryBus {
    /// With this many events unacknowledged by one subscriber, a batch that holds more for it finds the bus
    /// [full](BusError::Full).
    pub const CAPACITY: usize = 100_000;
    /// With this many dead letters of one subscriber the bus is full in the same way. None is ever dropped.
    pub const DEAD_LETTERS: usize = 10_000;

    /// A new bus named `local`. The ids of its subscribers select the relay that feeds it from a store.
    pub fn new() -> Self {
        Self::with_name(None)
    }

    /// A new bus that is fed by the relay `relay:NAME`, whatever its subscribers are.
    pub fn named(name: impl Into<String>) -> Self {
        Self::with_name(Some(name.into()))
    }

    fn with_name(explicit_name: Option<String>) -> Self {
        let instance_id = Uuid::new_v4();
        Self(Arc::new(Shared { explicit_name, instance_id, state: Mutex::default(), changed: Notify::new() }))
    }

    /// For tests: while `available` is false, every call fails with [`BusError::Unavailable`]. Nothing is lost.
    pub fn set_available(&self, available: bool) {
        self.lock().is_unavailable = !available;
        self.0.changed.notify_waiters();
    }

    /// For tests: [refuses](BusError::Refused) the events that `predicate` matches. It replaces the last predicate.
    pub fn refuse(&self, predicate: impl Fn(&Envelope) -> bool + Send + Sync + 'static) {
        self.lock().refuse = Some(Arc::new(predicate));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_if_available(&self) -> Result<MutexGuard<'_, State>, BusError> {
        let state = Some(self.lock()).filter(|state| !state.is_unavailable);
        state.ok_or_else(|| BusError::Unavailable("`set_available(false)` was called".into()))
    }
}

impl Default for MemoryBus {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryBus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryBus").field("name", &self.name()).finish_non_exhaustive()
    }
}

fn parse_ids(ids: &[String]) -> impl Iterator<Item = u64> {
    ids.iter().filter_map(|id| id.parse().ok())
}

#[async_trait]
impl EventBus for MemoryBus {
    fn name(&self) -> String {
        self.0.explicit_name.as_deref().unwrap_or(DEFAULT_NAME).to_owned()
    }

    fn get_identity(&self) -> BusIdentity<'_> {
        BusIdentity::InProcess { instance_id: self.0.instance_id, is_named: self.0.explicit_name.is_some() }
    }

    fn is_in_process(&self) -> bool {
        true
    }

    async fn publish(&self, events: &[Envelope]) -> Result<(), BusError> {
        // The predicate runs outside the lock, since it may use the bus.
        let refuse = self.lock_if_available()?.refuse.clone();
        let refused = refuse.and_then(|refuse| events.iter().position(|event| refuse(event)));
        let events = &events[..refused.unwrap_or(events.len())];

        let mut state = self.lock_if_available()?;
        state.check_capacity(events)?;
        let now = Instant::now();
        for event in events {
            let id = state.allocate_id();
            for queue in state.queues.values_mut().filter(|queue| queue.matches(event)) {
                queue.push(id, event, now);
            }
        }
        drop(state);
        self.0.changed.notify_waiters();
        refused.map_or(Ok(()), |index| {
            Err(BusError::Refused { index, source: "the `refuse` predicate matched it".into() })
        })
    }

    async fn subscribe(
        &self,
        name: &SubscriberId,
        types: &TypeFilter,
        _: Start,
        order: BusOrder,
    ) -> Result<Box<dyn Subscription>, BusError> {
        let mut state = self.lock_if_available()?;
        state.queues.entry(name.clone()).or_insert_with(|| Queue::new(types)).add_types(types);
        let replica_id = state.allocate_id();
        state.replicas.insert(replica_id, name.clone());
        Ok(Box::new(Replica::new(self, name, types, order, replica_id)))
    }

    async fn list_subscribers(&self) -> Result<Vec<BusSubscriberStatus>, BusError> {
        let state = self.lock_if_available()?;
        let statuses = state.queues.iter().map(|(name, queue)| BusSubscriberStatus {
            id: name.to_string(),
            lag_events: queue.len() as u64,
            lag_capped: false,
            lag_seconds: queue.measure_oldest_age().as_secs_f64(),
            replicas: state.replicas.values().filter(|&subscriber| subscriber == name).count() as u64,
        });
        Ok(statuses.collect())
    }

    async fn unsubscribe(&self, name: &SubscriberId) -> Result<bool, BusError> {
        Ok(self.lock_if_available()?.queues.remove(name).is_some())
    }

    async fn list_dead_letters(&self, after: Option<&str>, limit: usize) -> Result<Vec<BusDeadLetter>, BusError> {
        let malformed = |_| BusError::Misconfigured("the id of an in-process dead letter is a whole number".to_owned());
        let after: u64 = after.map_or(Ok(0), str::parse).map_err(malformed)?;
        Ok(self.lock_if_available()?.dead_letters.list_after(after, limit))
    }

    async fn replay(&self, ids: &[String]) -> Result<u64, BusError> {
        let mut state = self.lock_if_available()?;
        let replayed_count = parse_ids(ids).filter_map(|id| state.replay_dead_letter(id)).count();
        self.0.changed.notify_waiters();
        Ok(replayed_count as u64)
    }

    async fn resolve(&self, ids: &[String]) -> Result<u64, BusError> {
        let mut state = self.lock_if_available()?;
        Ok(parse_ids(ids).filter_map(|id| state.dead_letters.remove(id)).count() as u64)
    }
}
