//! Helpers for the bus rules.

use sendoff_core::{
    BusDeadLetter, BusOrder, Envelope, EventBus, Limit, Message, Start, SubscriberId, Subscription, TypeFilter,
};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

/// How long a rule waits for an expected outcome.
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);
/// Longer than [`TIMEOUT`]: a rule fails if a call waits this long.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(3600);
pub(super) const SHORT_WAIT: Duration = Duration::from_millis(50);

/// A limit on the message count alone.
pub(super) fn limit_count(count: usize) -> Limit {
    Limit { count, bytes: usize::MAX }
}

pub(super) fn parse_subscriber_id(name: &str) -> SubscriberId {
    SubscriberId::new(name).unwrap()
}

pub(super) fn build_event(event_type: &str, index: usize) -> Envelope {
    Envelope::new(event_type, &index).unwrap()
}

/// Publishes `count` new events in one batch.
pub(super) async fn publish_events(bus: &dyn EventBus, count: usize) -> Vec<Envelope> {
    let events: Vec<_> = (0..count).map(|index| build_event("order.created", index)).collect();
    bus.publish(&events).await.unwrap();
    events
}

pub(super) async fn subscribe(bus: &dyn EventBus, subscriber: &str) -> Box<dyn Subscription> {
    subscribe_to_types(bus, subscriber, &["*"]).await
}

pub(super) async fn subscribe_to_types(bus: &dyn EventBus, subscriber: &str, types: &[&str]) -> Box<dyn Subscription> {
    let types = TypeFilter::new(types).unwrap();
    bus.subscribe(&parse_subscriber_id(subscriber), &types, Start::Now, BusOrder::PerKey).await.unwrap()
}

/// Two replicas that can hold messages at the same time.
pub(super) async fn subscribe_unordered_pair(bus: &dyn EventBus, subscriber: &str) -> [Box<dyn Subscription>; 2] {
    let (name, types) = (parse_subscriber_id(subscriber), TypeFilter::all());
    let subscribe = async || bus.subscribe(&name, &types, Start::Now, BusOrder::Unordered).await.unwrap();
    [subscribe().await, subscribe().await]
}

pub(super) async fn run_with_timeout<T>(description: &str, future: impl Future<Output = T>) -> T {
    timeout(TIMEOUT, future).await.unwrap_or_else(|_| panic!("timed out waiting for {description}"))
}

/// Receives the next `count` messages.
pub(super) async fn receive_messages(replica: &dyn Subscription, count: usize) -> Vec<Message> {
    let (mut messages, start) = (Vec::new(), Instant::now());
    while messages.len() < count {
        assert!(start.elapsed() < TIMEOUT, "only {} of {count} messages arrived", messages.len());
        messages.extend(
            run_with_timeout("`receive`", replica.receive(limit_count(count - messages.len()), SHORT_WAIT))
                .await
                .unwrap(),
        );
        assert!(messages.len() <= count, "`receive` returned more than its limit");
        tokio::task::yield_now().await;
    }
    messages
}

/// Checks that exactly `expected` arrives next, and returns the messages unacknowledged.
pub(super) async fn assert_receives(replica: &dyn Subscription, expected: &[Envelope]) -> Vec<Message> {
    let messages = receive_messages(replica, expected.len()).await;
    assert_eq!(messages.iter().map(|message| message.event.clone()).collect::<Vec<_>>(), expected);
    messages
}

/// Checks that exactly `expected` arrives next, and acknowledges it.
pub(super) async fn assert_and_acknowledge(replica: &dyn Subscription, expected: &[Envelope]) {
    replica.acknowledge(&collect_ids(&assert_receives(replica, expected).await)).await.unwrap();
}

/// Checks that the subscriber becomes idle without another message.
pub(super) async fn assert_becomes_idle(replica: &dyn Subscription) {
    run_with_timeout("the subscriber to be idle", async {
        loop {
            let messages = replica.receive(limit_count(10), SHORT_WAIT).await.unwrap();
            assert!(messages.is_empty(), "expected no message, but received: {messages:?}");
            if replica.is_idle().await.unwrap() {
                return;
            }
            sleep(SHORT_WAIT).await;
        }
    })
    .await;
}

pub(super) fn collect_ids(messages: &[Message]) -> Vec<String> {
    messages.iter().map(|message| message.id.clone()).collect()
}

/// Publishes `count` events, dead-letters them at `replica`, and returns them with the ids of every dead letter.
pub(super) async fn create_dead_letters(
    bus: &dyn EventBus,
    replica: &dyn Subscription,
    count: usize,
) -> (Vec<Envelope>, Vec<String>) {
    let events = publish_events(bus, count).await;
    for message in assert_receives(replica, &events).await {
        replica.dead_letter(&message, 3, "card declined").await.unwrap();
    }
    (events, list_all_dead_letters(bus).await.into_iter().map(|dead_letter| dead_letter.id).collect())
}

pub(super) async fn list_all_dead_letters(bus: &dyn EventBus) -> Vec<BusDeadLetter> {
    bus.list_dead_letters(None, usize::MAX).await.unwrap()
}

pub(super) fn collect_crash_counts(messages: &[Message]) -> Vec<u32> {
    messages.iter().map(|message| message.crashes).collect()
}
