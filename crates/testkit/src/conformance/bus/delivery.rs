//! Which subscriber receives which events.

use super::support::*;
use futures_util::future::join_all;
use sendoff_core::{BusIdentity, BusOrder, Envelope, EventBus, Start, SubscriberId, TypeFilter, from_unix_micros};

/// The name is the same on every call, and fit to name a relay.
pub(super) async fn name_is_stable(bus: &dyn EventBus) {
    assert_eq!(bus.name(), bus.name());
    SubscriberId::new(&bus.name()).unwrap();
}

/// An in-process bus keeps its instance id. A remote bus finds its own markers and newest events, and no other marker.
pub(super) async fn identity_is_consistent(bus: &dyn EventBus) {
    match bus.get_identity() {
        BusIdentity::Name => {}
        BusIdentity::InProcess { instance_id: expected_id, .. } => {
            assert!(bus.is_in_process());
            assert!(
                matches!(bus.get_identity(), BusIdentity::InProcess { instance_id, .. } if instance_id == expected_id)
            );
        }
        BusIdentity::Remote(remote) => {
            assert!(
                remote.matches_ignoring_address(&remote.get_location()) && !remote.matches_ignoring_address("local")
            );
            let markers = [remote.create_marker().await.unwrap(), remote.create_marker().await.unwrap()];
            assert_ne!(markers[0], markers[1]);
            for marker in markers {
                assert!(remote.has_marker(&marker).await.unwrap());
                assert!(!remote.has_marker(&format!("{marker}x")).await.unwrap());
            }
            assert!(!remote.has_marker("").await.unwrap());
            let event_id = publish_events(bus, 1).await[0].event_id();
            assert!(remote.list_recent_event_ids().await.unwrap().contains(&event_id));
        }
    }
}

/// Within a batch and between batches; an empty batch is no error.
pub(super) async fn events_arrive_in_order(bus: &dyn EventBus) {
    let replica = subscribe(bus, "billing").await;
    let batches = [publish_events(bus, 2500).await, publish_events(bus, 0).await, publish_events(bus, 1).await];
    assert_and_acknowledge(&*replica, &batches.concat()).await;
    assert_becomes_idle(&*replica).await;
}

/// Batches that are published at once all arrive, each in its own order.
pub(super) async fn concurrent_publishers_lose_nothing(bus: &dyn EventBus) {
    let replica = subscribe(bus, "billing").await;
    let batches = join_all((0..8).map(|_| publish_events(bus, 50))).await;
    let messages = receive_messages(&*replica, 400).await;
    for batch in batches {
        assert!(messages.iter().map(|message| &message.event).filter(|event| batch.contains(event)).eq(&batch));
    }
}

/// Every field arrives as it was sent, big numbers, key order and escapes included.
pub(super) async fn envelopes_arrive_unchanged(bus: &dyn EventBus) {
    let replica = subscribe(bus, "billing").await;
    let events = build_edge_case_events();
    bus.publish(&events).await.unwrap();
    assert_and_acknowledge(&*replica, &events).await;
}

pub(crate) fn build_edge_case_events() -> Vec<Envelope> {
    let payload = "{\"z\": 9007199254740993,\n \"a\": [340282366920938463463374607431768211455, \
                   0.123456789012345678901234567890], \"\\u0000\": \"é\\u0000\\r\\n\"}";
    let full = Envelope::builder_raw("commande.créée", payload)
        .source("shop")
        .schema_version(7)
        .key("k\r\n1")
        .aggregate("order", "7")
        .tenant_id("acme")
        .timestamp(from_unix_micros(1_700_000_000_000_001))
        .deliver_at(from_unix_micros(-1))
        .metadata_value("z", &u128::MAX)
        .request_id("request-1");
    let build_partial_aggregate =
        |field| serde_json::from_str(&format!(r#"{{"event_type":"a","payload":null,"{field}":"7"}}"#)).unwrap();
    let large = Envelope::builder("a", &"x".repeat(2 << 20)).max_payload_bytes(4 << 20);
    vec![
        full.build().unwrap(),
        build_partial_aggregate("aggregate_id"),
        build_partial_aggregate("aggregate_type"),
        large.build().unwrap(),
    ]
}

/// A bus does not deduplicate.
pub(super) async fn event_published_twice_is_two_messages(bus: &dyn EventBus) {
    let replica = subscribe(bus, "billing").await;
    let twice = vec![build_event("order.created", 1); 2];
    bus.publish(&twice).await.unwrap();
    let messages = assert_receives(&*replica, &twice).await;
    replica.acknowledge(&collect_ids(&messages[..1])).await.unwrap();
    assert!(!replica.is_idle().await.unwrap());
}

/// Exact types, prefixes and `*`; one subscriber's acknowledgement takes nothing from another.
pub(super) async fn each_subscriber_gets_every_event_of_its_types(bus: &dyn EventBus) {
    let exact = subscribe_to_types(bus, "exact", &["order.created", "user.left"]).await;
    let prefix = subscribe_to_types(bus, "prefix", &["order.*"]).await;
    let all = subscribe(bus, "all \"é\" *").await;
    let events = ["order.created", "order", "orders.created", "order.line.added", "user.left"]
        .map(|event_type| build_event(event_type, 0));
    bus.publish(&events).await.unwrap();
    for (replica, expected_indexes) in [(exact, &[0, 4][..]), (prefix, &[0, 3]), (all, &[0, 1, 2, 3, 4])] {
        assert_and_acknowledge(
            &*replica,
            &expected_indexes.iter().map(|&index| events[index].clone()).collect::<Vec<_>>(),
        )
        .await;
        assert_becomes_idle(&*replica).await;
    }
}

/// A new subscriber that starts now misses what came before.
pub(super) async fn start_now_skips_earlier_events(bus: &dyn EventBus) {
    let _earlier = subscribe(bus, "earlier").await;
    publish_events(bus, 2).await;
    let replica = subscribe(bus, "billing").await;
    assert_and_acknowledge(&*replica, &publish_events(bus, 1).await).await;
    assert_becomes_idle(&*replica).await;
}

/// With no replica running, events wait; the start counts only the first time.
pub(super) async fn existing_subscriber_resumes_from_its_position(bus: &dyn EventBus) {
    subscribe(bus, "billing").await.close().await.unwrap();
    for start in [Start::Now, Start::Beginning] {
        let events = publish_events(bus, 2).await;
        let replica =
            bus.subscribe(&parse_subscriber_id("billing"), &TypeFilter::all(), start, BusOrder::PerKey).await.unwrap();
        assert_and_acknowledge(&*replica, &events).await;
        replica.close().await.unwrap();
    }
}

/// Its unread events are discarded, a running replica does not recreate it, and other subscribers are unaffected.
pub(super) async fn unsubscribe_deletes_the_subscriber(bus: &dyn EventBus) {
    let (removed, other) = (subscribe(bus, "billing").await, subscribe(bus, "mail").await);
    let events = publish_events(bus, 2).await;
    receive_messages(&*removed, 1).await;
    assert!(bus.unsubscribe(&parse_subscriber_id("billing")).await.unwrap());
    assert_becomes_idle(&*removed).await;
    assert!(!bus.unsubscribe(&parse_subscriber_id("billing")).await.unwrap());
    removed.close().await.unwrap();
    assert_and_acknowledge(&*other, &events).await;

    let again = subscribe(bus, "billing").await;
    assert_and_acknowledge(&*again, &publish_events(bus, 1).await).await;
    assert_becomes_idle(&*again).await;
}

/// With nothing to deliver, `receive` returns no messages; a limit of 0 takes nothing.
pub(super) async fn receive_respects_wait_and_count_limit(bus: &dyn EventBus) {
    let replica = subscribe(bus, "billing").await;
    assert!(run_with_timeout("`receive`", replica.receive(limit_count(1), SHORT_WAIT)).await.unwrap().is_empty());
    let events = publish_events(bus, 3).await;
    assert!(replica.receive(limit_count(0), SHORT_WAIT).await.unwrap().is_empty());
    assert_and_acknowledge(&*replica, &events[..2]).await;
    assert_and_acknowledge(&*replica, &events[2..]).await;
}

/// A publish ends the wait.
pub(super) async fn waiting_receive_wakes_for_an_event(bus: &dyn EventBus) {
    let replica = subscribe(bus, "billing").await;
    let receive = async {
        loop {
            if let Some(message) = replica.receive(limit_count(1), LONG_WAIT).await.unwrap().pop() {
                return message.event;
            }
        }
    };
    let send = async {
        tokio::time::sleep(SHORT_WAIT).await;
        publish_events(bus, 1).await
    };
    let (received, sent) = run_with_timeout("the event", async { tokio::join!(receive, send) }).await;
    assert_eq!(sent, [received]);
}

/// Publishing, acknowledging, dead-lettering and closing all proceed during the wait.
pub(super) async fn waiting_receive_delays_no_other_call(bus: &dyn EventBus) {
    let replica = subscribe_to_types(bus, "billing", &["order.*"]).await;
    let messages = assert_receives(&*replica, &publish_events(bus, 2).await).await;
    let wait = async {
        replica.receive(limit_count(1), LONG_WAIT).await.unwrap();
        std::future::pending().await
    };
    let others = async {
        tokio::time::sleep(SHORT_WAIT).await;
        replica.acknowledge(&collect_ids(&messages[..1])).await.unwrap();
        replica.dead_letter(&messages[1], 1, "no").await.unwrap();
        assert!(replica.is_idle().await.unwrap());
        bus.publish(&[build_event("user.left", 0)]).await.unwrap();
        replica.close().await.unwrap();
    };
    run_with_timeout("the other calls", async {
        tokio::select! { () = wait => {}, () = others => {} }
    })
    .await;
}
