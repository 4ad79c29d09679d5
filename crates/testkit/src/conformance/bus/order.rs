//! The order of a key between replicas. The rules do not assume which replica gets a key, or an order between keys.

use super::support::*;
use sendoff_core::{Envelope, EventBus, Message, Subscription};
use std::collections::{HashMap, VecDeque};

const KEY_COUNT: usize = 8;
const EVENTS_PER_KEY: usize = 4;

/// The unacknowledged events of each key, oldest first.
struct ExpectedEvents(HashMap<String, VecDeque<Envelope>>);

impl ExpectedEvents {
    async fn publish(bus: &dyn EventBus) -> Self {
        let mut events_by_key: HashMap<_, VecDeque<_>> = HashMap::new();
        let mut events = Vec::new();
        for index in 0..KEY_COUNT * EVENTS_PER_KEY {
            let key = format!("key-{}", index % KEY_COUNT);
            let event = Envelope::builder("order.created", &index).key(&key).build().unwrap();
            events_by_key.entry(key).or_default().push_back(event.clone());
            events.push(event);
        }
        bus.publish(&events).await.unwrap();
        Self(events_by_key)
    }

    /// Checks that each of `messages` is the oldest unacknowledged one of its key, and acknowledges it.
    async fn acknowledge(&mut self, replica: &dyn Subscription, messages: &[Message]) {
        for Message { event, .. } in messages {
            let expected = self.0.get_mut(event.key().unwrap()).unwrap().pop_front();
            assert_eq!(Some(event), expected.as_ref(), "a message overtook an unacknowledged one of its key");
        }
        replica.acknowledge(&collect_ids(messages)).await.unwrap();
    }

    /// Gives each replica one call to `receive`, with a limit that splits every key's backlog.
    async fn poll_replicas(&mut self, replicas: &[Box<dyn Subscription>]) {
        let mut batches = Vec::new();
        for replica in replicas {
            batches.push(replica.receive(limit_count(KEY_COUNT), SHORT_WAIT).await.unwrap());
        }
        // In reverse, so that a key fails the check if two replicas hold it.
        for (replica, messages) in replicas.iter().zip(batches).rev() {
            self.acknowledge(&**replica, &messages).await;
        }
    }

    async fn receive_rest(mut self, replicas: &[Box<dyn Subscription>]) {
        run_with_timeout("the remaining messages", async {
            while self.0.values().any(|events| !events.is_empty()) {
                self.poll_replicas(replicas).await;
                tokio::task::yield_now().await;
            }
        })
        .await;
    }
}

/// A replica that holds the first messages of some keys, and two others that joined after it took them.
async fn start_replicas(bus: &dyn EventBus) -> (ExpectedEvents, Holder, Vec<Box<dyn Subscription>>) {
    let replica = subscribe(bus, "billing").await;
    let mut expected = ExpectedEvents::publish(bus).await;
    let messages = receive_messages(&*replica, KEY_COUNT + 1).await;
    let others = vec![subscribe(bus, "billing").await, subscribe(bus, "billing").await];
    expected.poll_replicas(&others).await;
    (expected, Holder { replica, messages }, others)
}

struct Holder {
    replica: Box<dyn Subscription>,
    messages: Vec<Message>,
}

/// A key can move to another replica only once its messages are acknowledged.
pub(super) async fn key_is_held_by_one_replica_at_a_time(bus: &dyn EventBus) {
    let (mut expected, holder, mut replicas) = start_replicas(bus).await;
    expected.acknowledge(&*holder.replica, &holder.messages).await;
    replicas.push(holder.replica);
    expected.receive_rest(&replicas).await;
}

/// The released messages of a key go to one replica at a time, ahead of its unread ones.
pub(super) async fn key_order_survives_a_close(bus: &dyn EventBus) {
    let (expected, holder, others) = start_replicas(bus).await;
    holder.replica.close().await.unwrap();
    expected.receive_rest(&others).await;
}

/// Also while the bus has not yet noticed the crash.
pub(super) async fn key_order_survives_a_crash(bus: &dyn EventBus) {
    let (expected, holder, others) = start_replicas(bus).await;
    drop(holder);
    expected.receive_rest(&others).await;
}

/// As in a rolling deploy: a key waits for the replica that handles its next event's type, and other keys do not.
pub(super) async fn key_waits_behind_a_type_that_only_another_replica_handles(bus: &dyn EventBus) {
    let old = subscribe_to_types(bus, "billing", &["order.created"]).await;
    subscribe_to_types(bus, "billing", &["order.*"]).await.close().await.unwrap();
    let publish = async |event_type, key| {
        let events = [Envelope::builder(event_type, &()).key(key).build().unwrap()];
        bus.publish(&events).await.unwrap();
        events
    };
    let [paid] = publish("order.paid", "a").await;
    let [first] = publish("order.created", "a").await;
    assert_and_acknowledge(&*old, &publish("order.created", "b").await).await;
    let [sent] = publish("order.sent", "a").await;
    let [second] = publish("order.created", "a").await;
    assert_and_acknowledge(&*old, &publish("order.created", "b").await).await;

    // It handles the first of the two new types only.
    let newer = subscribe_to_types(bus, "billing", &["order.created", "order.paid"]).await;
    assert_and_acknowledge(&*newer, &[paid, first]).await;
    assert!(newer.receive(limit_count(10), SHORT_WAIT).await.unwrap().is_empty());
    newer.close().await.unwrap();
    let [third] = publish("order.created", "a").await;
    assert!(old.receive(limit_count(10), SHORT_WAIT).await.unwrap().is_empty());

    let newest = subscribe_to_types(bus, "billing", &["order.*"]).await;
    assert_and_acknowledge(&*newest, &[sent]).await;
    newest.close().await.unwrap();
    assert_and_acknowledge(&*old, &[second, third]).await;
    assert_and_acknowledge(&*old, &publish("order.created", "a").await).await;
}
