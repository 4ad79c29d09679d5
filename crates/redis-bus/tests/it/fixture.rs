use redis::{Commands, FromRedisValue};
use sendoff_core::{BusError, BusOrder, Envelope, EventBus, Limit, Message, Start, Subscription, TypeFilter, Uuid};
use sendoff_redis_bus::RedisBus;
use std::time::Duration;
use tokio::time::{Instant, sleep};

pub const SHORT_WAIT: Duration = Duration::from_millis(50);

/// A bus on a stream of its own, whose keys are deleted with it.
pub struct Fixture {
    pub bus: RedisBus,
    pub stream: String,
    server_url: String,
}

pub async fn create_bus() -> (RedisBus, Fixture) {
    let fixture = Fixture::new("reclaim_after=3s").await;
    (fixture.bus.clone(), fixture)
}

impl Fixture {
    pub async fn new(parameters: &str) -> Self {
        Self::with_server(&sendoff_test_support::redis_url(), parameters).await
    }

    pub async fn with_server(server_url: &str, parameters: &str) -> Self {
        let stream = format!("test:{}", Uuid::new_v4());
        let bus = RedisBus::connect(&format!("{server_url}?stream={stream}&{parameters}")).await.unwrap();
        Self { bus, stream, server_url: server_url.to_owned() }
    }

    fn open_connection(&self) -> redis::RedisResult<redis::Connection> {
        redis::Client::open(&*self.server_url)?.get_connection_with_timeout(Duration::from_secs(10))
    }

    /// Runs a command as another client would. `$` in it stands for the stream.
    pub fn run_command<T: FromRedisValue>(&self, command: &str) -> T {
        self.run_command_with(command, &[])
    }

    pub fn run_command_with<T: FromRedisValue>(&self, command: &str, binary_arguments: &[&[u8]]) -> T {
        let command = command.replace('$', &self.stream);
        let words: Vec<_> = command.split(' ').collect();
        redis::Cmd::new().arg(words).arg(binary_arguments).query(&mut self.open_connection().unwrap()).unwrap()
    }

    /// A numeric field of `INFO`.
    pub fn read_server_metric(&self, name: &str) -> usize {
        self.run_command::<redis::InfoDict>("INFO").get(name).expect(name)
    }

    pub fn get_stream_length(&self) -> usize {
        self.run_command("XLEN $")
    }

    pub async fn subscribe(&self, name: &str) -> Box<dyn Subscription> {
        self.subscribe_to_types(name, "*").await
    }

    pub async fn subscribe_to_types(&self, name: &str, pattern: &str) -> Box<dyn Subscription> {
        try_subscribe(&self.bus, name, pattern, BusOrder::PerKey).await.unwrap()
    }

    pub async fn subscribe_unordered(&self, name: &str) -> Box<dyn Subscription> {
        try_subscribe(&self.bus, name, "*", BusOrder::Unordered).await.unwrap()
    }

    /// Another client of this stream, with other parameters.
    pub async fn connect(&self, parameters: &str) -> Result<RedisBus, BusError> {
        RedisBus::connect(&format!("{}?stream={}&{parameters}", self.server_url, self.stream)).await
    }

    pub async fn publish(&self, count: usize) -> Vec<Envelope> {
        let events = build_events(count);
        self.bus.publish(&events).await.unwrap();
        events
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        // A private server may be gone by now.
        if let Ok(mut connection) = self.open_connection() {
            let keys: Vec<String> = connection.keys(format!("{}*", self.stream)).unwrap_or_default();
            connection.del::<_, ()>(keys).ok();
        }
    }
}

pub async fn try_subscribe(
    bus: &RedisBus,
    name: &str,
    pattern: &str,
    order: BusOrder,
) -> Result<Box<dyn Subscription>, BusError> {
    bus.subscribe(&name.parse().unwrap(), &TypeFilter::new([pattern]).unwrap(), Start::Beginning, order).await
}

/// A limit on the message count alone.
pub fn limit_count(count: usize) -> Limit {
    Limit { count, bytes: usize::MAX }
}

pub async fn save_states(replica: &dyn Subscription, messages: &[Message]) {
    let states: Vec<_> = messages.iter().map(|message| (message.id.clone(), "{}".to_owned())).collect();
    replica.save_states(&states).await.unwrap();
}

pub fn build_events(count: usize) -> Vec<Envelope> {
    (0..count).map(|index| Envelope::new("order.created", &index).unwrap()).collect()
}

/// Each has a key of its own, which is the same in every call.
pub fn build_keyed_events(count: usize) -> Vec<Envelope> {
    let build = |index: usize| Envelope::builder("order.created", &index).key(index.to_string()).build().unwrap();
    (0..count).map(build).collect()
}

/// Checks that `expected` arrives next in any order, and returns the messages unacknowledged.
pub async fn assert_receives_all(replica: &dyn Subscription, expected: &[Envelope]) -> Vec<Message> {
    let messages = receive_messages(replica, expected.len()).await;
    assert!(expected.iter().all(|event| messages.iter().any(|message| &message.event == event)));
    messages
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < Duration::from_secs(60), "timed out waiting for {description}");
        sleep(Duration::from_millis(1)).await;
    }
}

/// Receives the next `count` messages, retrying during an outage.
pub async fn receive_messages(replica: &dyn Subscription, count: usize) -> Vec<Message> {
    let mut messages = Vec::new();
    wait_until("messages", async || {
        match replica.receive(limit_count(count - messages.len()), SHORT_WAIT).await {
            Err(BusError::Unavailable(_)) => {}
            received => messages.extend(received.unwrap()),
        }
        messages.len() == count
    })
    .await;
    messages
}

pub async fn acknowledge(replica: &dyn Subscription, messages: &[Message]) {
    replica.acknowledge(&messages.iter().map(|message| message.id.clone()).collect::<Vec<_>>()).await.unwrap();
}

/// Checks that exactly `expected` arrives next, and acknowledges it.
pub async fn assert_and_acknowledge(replica: &dyn Subscription, expected: &[Envelope]) -> Vec<Message> {
    let messages = receive_messages(replica, expected.len()).await;
    assert_eq!(messages.iter().map(|message| message.event.clone()).collect::<Vec<_>>(), expected);
    acknowledge(replica, &messages).await;
    messages
}

pub async fn assert_becomes_idle(replica: &dyn Subscription) {
    wait_until("the subscriber to be idle", async || {
        assert!(replica.receive(limit_count(10), SHORT_WAIT).await.unwrap().is_empty());
        replica.is_idle().await.unwrap()
    })
    .await;
}
