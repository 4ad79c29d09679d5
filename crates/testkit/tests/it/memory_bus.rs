use futures_util::FutureExt;
use sendoff_core::{BusError, BusOrder, Envelope, EventBus, Limit, Start, Subscription, TypeFilter};
use sendoff_memory::MemoryBus;
use std::{assert_matches, time::Duration};

async fn create_bus() -> (MemoryBus, ()) {
    (MemoryBus::new(), ())
}

sendoff_testkit::bus_conformance!(create_bus);

fn limit_count(count: usize) -> Limit {
    Limit { count, bytes: usize::MAX }
}

fn build_event(event_type: &str) -> Envelope {
    Envelope::new(event_type, &()).unwrap()
}

async fn subscribe(bus: &MemoryBus, name: &str, pattern: &str) -> Box<dyn Subscription> {
    bus.subscribe(&name.parse().unwrap(), &TypeFilter::new([pattern]).unwrap(), Start::Beginning, BusOrder::PerKey)
        .await
        .unwrap()
}

async fn receive_event_types(replica: &dyn Subscription) -> Vec<String> {
    let messages = replica.receive(limit_count(usize::MAX), Duration::ZERO).await.unwrap();
    messages.iter().map(|message| message.event.event_type().to_owned()).collect()
}

#[tokio::test]
async fn event_without_a_subscriber_is_dropped() {
    let bus = MemoryBus::new();
    bus.publish(&[build_event("a")]).await.unwrap();
    assert!(subscribe(&bus, "late", "*").await.is_idle().await.unwrap());
}

#[tokio::test]
async fn full_subscriber_is_named_and_blocks_only_batches_for_it() {
    let bus = MemoryBus::new();
    let (stopped, other) = (subscribe(&bus, "stopped", "a").await, subscribe(&bus, "other", "b").await);
    bus.publish(&vec![build_event("a"); MemoryBus::CAPACITY]).await.unwrap();
    let batch = [build_event("b"), build_event("a")];
    assert_matches!(bus.publish(&batch).await, Err(BusError::Full(reason)) if reason.contains("stopped"));
    bus.publish(&batch[..1]).await.unwrap();
    assert_eq!(receive_event_types(&*other).await, ["b"]);

    let first = stopped.receive(limit_count(1), Duration::ZERO).await.unwrap().remove(0);
    stopped.acknowledge(&[first.id]).await.unwrap();
    bus.publish(&batch).await.unwrap();
}

#[tokio::test]
async fn refusal_sends_the_events_before_it_and_no_others() {
    let bus = MemoryBus::new();
    let replica = subscribe(&bus, "all", "*").await;
    bus.refuse(|event| event.event_type() == "b");
    assert_matches!(bus.publish(&["a", "b", "c"].map(build_event)).await, Err(BusError::Refused { index: 1, .. }));
    assert_eq!(receive_event_types(&*replica).await, ["a"]);
}

#[tokio::test]
async fn outage_fails_calls_and_loses_nothing() {
    let bus = MemoryBus::new();
    let replica = subscribe(&bus, "all", "*").await;
    bus.publish(&[build_event("a")]).await.unwrap();
    bus.set_available(false);
    assert_matches!(bus.publish(&[build_event("b")]).await, Err(BusError::Unavailable(_)));
    assert_matches!(replica.receive(limit_count(1), Duration::MAX).await, Err(BusError::Unavailable(_)));
    bus.set_available(true);
    assert_eq!(receive_event_types(&*replica).await, ["a"]);
}

#[tokio::test]
async fn dead_letters_at_the_limit_block_publishing_and_none_is_dropped() {
    let bus = MemoryBus::new();
    let (failing, other) = (subscribe(&bus, "failing", "a").await, subscribe(&bus, "other", "b").await);
    bus.publish(&vec![build_event("a"); MemoryBus::DEAD_LETTERS + 1]).await.unwrap();
    for message in failing.receive(limit_count(usize::MAX), Duration::ZERO).await.unwrap() {
        failing.dead_letter(&message, 1, "no").await.unwrap();
    }
    let dead_letters = bus.list_dead_letters(None, usize::MAX).await.unwrap();
    assert_eq!(dead_letters.len(), MemoryBus::DEAD_LETTERS + 1);
    let expected_reason = r#""failing" has 10001 dead letters"#;
    assert_matches!(bus.publish(&[build_event("a")]).await, Err(BusError::Full(reason)) if reason.contains(expected_reason));
    bus.publish(&[build_event("b")]).await.unwrap();
    assert_eq!(receive_event_types(&*other).await, ["b"]);

    bus.resolve(&[dead_letters[0].id.clone()]).await.unwrap();
    bus.replay(&[dead_letters[1].id.clone()]).await.unwrap();
    bus.publish(&[build_event("a")]).await.unwrap();
}

#[tokio::test]
async fn waiting_replica_wakes_when_the_holder_finishes_its_messages() {
    for is_dead_letter in [false, true] {
        let bus = MemoryBus::new();
        let (holder, waiter) = (subscribe(&bus, "billing", "*").await, subscribe(&bus, "billing", "*").await);
        let events = [0, 1].map(|index| Envelope::new("order.created", &index).unwrap());
        bus.publish(&events).await.unwrap();
        let limit = Limit { count: 1, bytes: usize::MAX };
        let held = holder.receive(limit, Duration::ZERO).await.unwrap().remove(0);
        let mut receive = waiter.receive(limit, Duration::from_secs(3600));
        assert!((&mut receive).now_or_never().is_none());
        match is_dead_letter {
            true => holder.dead_letter(&held, 1, "no").await.unwrap(),
            false => holder.acknowledge(&[held.id]).await.unwrap(),
        }
        assert_eq!(receive.now_or_never().unwrap().unwrap()[0].event, events[1]);
    }
}
