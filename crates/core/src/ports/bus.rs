use crate::{BusError, Envelope, Limit, Position, SubscriberId, TypeFilter, Uuid};
use async_trait::async_trait;
use std::time::Duration;
use time::OffsetDateTime;

/// Carries events to named subscribers. Each name gets every event of its types; the replicas of one name share them.
///
/// A bus runs no handler and decides no retry: the runtime pulls from a [`Subscription`]. Every method is safe to
/// call from many tasks at once, and none waits for a subscriber.
#[async_trait]
pub trait EventBus: Send + Sync + 'static {
    /// Tells this bus from others, the same in every process and with no password. A new relay is named after it.
    fn name(&self) -> String;

    /// How a worker finds the relay that feeds this bus. A bus that wraps another must forward this call.
    fn get_identity(&self) -> BusIdentity<'_> {
        BusIdentity::Name
    }

    /// Whether only this process can subscribe. A relay to such a bus is of use only beside its subscribers.
    fn is_in_process(&self) -> bool;

    /// Sends `events`, in order. What is sent is always a prefix of the batch, or of each partition's share of it.
    ///
    /// An empty batch sends nothing, but fails if the bus cannot be reached. Health checks rely on that.
    async fn publish(&self, events: &[Envelope]) -> Result<(), BusError>;

    /// Joins the subscriber `name`, creating it at `start` if it is new. Fails if the bus cannot keep `order`.
    async fn subscribe(
        &self,
        name: &SubscriberId,
        types: &TypeFilter,
        start: Start,
        order: BusOrder,
    ) -> Result<Box<dyn Subscription>, BusError>;

    /// Every subscriber with its lag, sorted by id. It changes nothing.
    async fn list_subscribers(&self) -> Result<Vec<BusSubscriberStatus>, BusError>;

    /// Forgets the subscriber and what it has not read. False if there was none.
    async fn unsubscribe(&self, name: &SubscriberId) -> Result<bool, BusError>;

    /// The first `limit` dead letters after the one with the id `after`, oldest first.
    async fn list_dead_letters(&self, after: Option<&str>, limit: usize) -> Result<Vec<BusDeadLetter>, BusError>;

    /// Gives these dead letters back to their own subscribers alone, and returns how many it could.
    async fn replay(&self, ids: &[String]) -> Result<u64, BusError>;

    /// Deletes these dead letters, and returns how many there were.
    async fn resolve(&self, ids: &[String]) -> Result<u64, BusError>;
}

/// What identifies a bus, and so the relay that feeds it.
#[derive(Clone, Copy)]
pub enum BusIdentity<'a> {
    /// Its [name](EventBus::name) alone.
    Name,
    /// The subscribers that workers run on it, because each process has its own instance of the bus.
    InProcess {
        /// Random, and shared by clones.
        instance_id: Uuid,
        /// The application chose the name, which then selects the relay whatever the subscribers are.
        is_named: bool,
    },
    /// The data on its server, whose address can change.
    Remote(&'a dyn RemoteBus),
}

/// Lets a relay recognise a bus at a new address, tell apart two servers at one address, and detect data loss.
#[async_trait]
pub trait RemoteBus: Send + Sync {
    /// Whether the application chose the [name](EventBus::name), which then selects the relay.
    fn is_named(&self) -> bool;

    /// The server's address and the path of the bus on it, with no credentials. It is the default name.
    fn get_location(&self) -> String;

    /// Whether `location`, which may be any text, equals this bus's location apart from the server's address.
    fn matches_ignoring_address(&self, location: &str) -> bool;

    /// Stores a globally unique value on the server, as durably as the events, and returns it.
    async fn create_marker(&self) -> Result<String, BusError>;

    /// Whether the server holds `marker`, which may be any text.
    async fn has_marker(&self, marker: &str) -> Result<bool, BusError>;

    /// The ids of a few of the newest events on the bus, acknowledged or not.
    async fn list_recent_event_ids(&self) -> Result<Vec<Uuid>, BusError>;

    /// Replaces the checkpoint `id`. A server that keeps it through a crash also keeps every earlier write.
    async fn write_checkpoint(&self, id: Uuid, checkpoint: BusCheckpoint) -> Result<(), BusError>;

    /// The checkpoint `id`, if the server has it.
    async fn read_checkpoint(&self, id: Uuid) -> Result<Option<BusCheckpoint>, BusError>;

    /// A counter that rises when, after a reconnection, the server lacks the last event that it had acknowledged to
    /// this value or its clones. It covers the reconnections that earlier calls of any method have made.
    async fn count_lost_writes(&self) -> Result<u64, BusError>;
}

/// A relay's progress, as the server of a [`RemoteBus`] stores it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct BusCheckpoint {
    /// Rises with each write.
    pub sequence: u64,
    /// The relay had nothing left to send up to and including this position.
    pub position: Position,
}

/// Where a new subscriber starts. One that exists carries on where it was.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// With the oldest event that is still kept.
    Beginning,
    /// With the first event committed after it registers.
    Now,
}

/// The order that a bus keeps between the replicas of one subscriber.
///
/// A message of a type that a replica does not take waits for another replica. Later messages wait behind it, as this
/// order requires.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BusOrder {
    /// The replica receives a message only if no other replica holds an unacknowledged one with its key, and after
    /// every earlier one of that key. A bus may meet that by giving one replica all its messages.
    PerKey,
    /// As `PerKey`, as if all messages had one key.
    Sequential,
    /// The replica receives messages whatever the others hold.
    Unordered,
}

impl BusOrder {
    /// Whether any message waits for another.
    pub fn is_ordered(self) -> bool {
        self != Self::Unordered
    }

    /// The value that `event` shares with the messages that it is ordered with. It is never empty.
    pub fn get_order_key(self, event: &Envelope) -> Option<&str> {
        match self {
            Self::PerKey => event.key(),
            Self::Sequential => Some("*"),
            Self::Unordered => None,
        }
    }
}

/// How far one subscriber of a bus is behind. Dead letters do not count.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
pub struct BusSubscriberStatus {
    /// Its name.
    pub id: String,
    /// Its unread and unacknowledged messages. A bus that filters types on delivery counts every type.
    pub lag_events: u64,
    /// Counting was cut short, so `lag_events` is an upper bound.
    pub lag_capped: bool,
    /// How long the oldest of those messages has been on the bus; 0 if there are none.
    pub lag_seconds: f64,
    /// Its live replicas.
    pub replicas: u64,
}

/// One replica's share of a subscriber's events. A call to `receive` that waits delays no other method.
///
/// A message stays with this replica until it is acknowledged or dead-lettered, however long that takes. When the
/// subscription is closed or dropped, or its process dies, the rest go to another replica.
#[async_trait]
pub trait Subscription: Send + Sync + 'static {
    /// Messages in the order of the bus, waiting up to `wait` for the first. One call at a time. `limit` bounds what
    /// the call takes from the bus and holds in memory, not only what it returns.
    ///
    /// It may return none early. Messages that a dropped call had taken are delivered again. What the bus holds that
    /// is not an event becomes a dead letter.
    async fn receive(&self, limit: Limit, wait: Duration) -> Result<Vec<Message>, BusError>;

    /// Marks these messages as handled. Safe to repeat.
    async fn acknowledge(&self, ids: &[String]) -> Result<(), BusError>;

    /// Turns a message into a dead letter and acknowledges it, together. Safe to repeat.
    async fn dead_letter(&self, message: &Message, attempts: u32, error: &str) -> Result<(), BusError>;

    /// Stores a [`state`](Message::state) for each of these message ids, until that message is acknowledged or
    /// dead-lettered. A message that this replica no longer holds is ignored. Safe to repeat.
    async fn save_states(&self, states: &[(String, String)]) -> Result<(), BusError>;

    /// Whether the subscriber has nothing unread, and nothing unacknowledged at any replica.
    async fn is_idle(&self) -> Result<bool, BusError>;

    /// Hands back at once what is not acknowledged. From then on `receive` returns none, without waiting.
    async fn close(&self) -> Result<(), BusError>;
}

/// An event from a bus.
#[derive(Debug, Clone)]
pub struct Message {
    /// The bus's name for this delivery.
    pub id: String,
    /// How many replicas took it before and died without closing.
    pub crashes: u32,
    /// The text that a replica last [saved](Subscription::save_states) for it. A replayed dead letter has none.
    pub state: Option<String>,
    /// The event.
    pub event: Envelope,
}

/// A message that a bus subscriber gave up on.
#[derive(Debug, Clone, serde::Serialize)]
pub struct BusDeadLetter {
    /// The bus's name for it.
    pub id: String,
    /// The subscriber that failed.
    pub subscriber: String,
    /// Attempts spent.
    pub attempts: u32,
    /// The last error.
    pub error: String,
    /// When it became a dead letter.
    #[serde(with = "time::serde::rfc3339")]
    pub failed_at: OffsetDateTime,
    /// The event; `None` if the entry was malformed.
    pub event: Option<Envelope>,
    /// The fields of a malformed entry, as text.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fields: Vec<(String, String)>,
}
