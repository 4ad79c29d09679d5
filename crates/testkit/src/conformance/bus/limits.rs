//! The byte limit of `receive`.

use super::support::*;
use sendoff_core::{Envelope, EventBus, Limit, Message, Subscription};

const LARGE_PAYLOAD_BYTES: usize = 50_000;
const LIMIT: Limit = Limit { count: 512, bytes: 2 * LARGE_PAYLOAD_BYTES };

/// Publishes runs of small and of large events, so that the size of one event does not predict the next.
async fn publish_mixed_sizes(bus: &dyn EventBus) -> Vec<Envelope> {
    let mut events = Vec::new();
    for (event_count, payload_bytes) in [(21, 1), (12, LARGE_PAYLOAD_BYTES), (30, 1), (7, LARGE_PAYLOAD_BYTES)] {
        let payload = "x".repeat(payload_bytes);
        events.extend((0..event_count).map(|_| Envelope::new("order.created", &payload).unwrap()));
    }
    bus.publish(&events).await.unwrap();
    events
}

/// The messages of the first call to `receive` that returns any.
async fn receive_batch(replica: &dyn Subscription, limit: Limit) -> Vec<Message> {
    run_with_timeout("a message", async {
        loop {
            let messages = replica.receive(limit, SHORT_WAIT).await.unwrap();
            if !messages.is_empty() {
                return messages;
            }
            tokio::task::yield_now().await;
        }
    })
    .await
}

/// Alternates between the replicas, which breaks the order if a call claims more messages than it returns.
async fn assert_bounded_batches(replicas: [&dyn Subscription; 2], events: &[Envelope], expected_crashes: u32) {
    let mut expected = events.iter();
    for replica in replicas.into_iter().cycle() {
        let messages = receive_batch(replica, LIMIT).await;
        let bytes_before_last: usize = messages.iter().rev().skip(1).map(|message| message.event.size()).sum();
        assert!(bytes_before_last < LIMIT.bytes, "`receive` added a message after {bytes_before_last} bytes");
        for message in &messages {
            assert!(Some(&message.event) == expected.next(), "message {} is out of order", message.id);
            assert_eq!(message.crashes, expected_crashes);
        }
        if expected.len() == 0 {
            return;
        }
    }
}

/// Messages beyond the limit stay available to other replicas.
pub(super) async fn byte_limit_bounds_new_messages(bus: &dyn EventBus) {
    let [first, second] = subscribe_unordered_pair(bus, "billing").await;
    let events = publish_mixed_sizes(bus).await;
    assert_bounded_batches([&*first, &*second], &events, 0).await;
}

/// After a crash, and after a close.
pub(super) async fn byte_limit_bounds_redelivered_messages(bus: &dyn EventBus) {
    let crashing = subscribe(bus, "billing").await;
    let events = publish_mixed_sizes(bus).await;
    assert_receives(&*crashing, &events).await;
    drop(crashing);
    for _ in 0..2 {
        let [first, second] = subscribe_unordered_pair(bus, "billing").await;
        assert_bounded_batches([&*first, &*second], &events, 1).await;
        first.close().await.unwrap();
        second.close().await.unwrap();
    }
}

/// On the first delivery and on a redelivery.
pub(super) async fn first_message_is_returned_whatever_its_size(bus: &dyn EventBus) {
    subscribe(bus, "billing").await.close().await.unwrap();
    let events = publish_events(bus, 2).await;
    for _ in 0..2 {
        let replica = subscribe(bus, "billing").await;
        for (event, bytes) in events.iter().zip([0, 1]) {
            let [message] = receive_batch(&*replica, Limit { bytes, ..LIMIT }).await.try_into().expect("one message");
            assert_eq!(&message.event, event);
        }
        replica.close().await.unwrap();
    }
}
