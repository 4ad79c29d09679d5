//! How the replicas of one subscriber share its events.

use super::support::*;
use sendoff_core::EventBus;
use std::{pin::pin, time::Duration};

/// Each event goes to one replica, and stays there until it is acknowledged.
pub(super) async fn unordered_replicas_share_the_events(bus: &dyn EventBus) {
    let [first, second] = subscribe_unordered_pair(bus, "billing").await;
    let events = publish_events(bus, 6).await;
    let in_flight = assert_receives(&*first, &events[..2]).await;
    assert_and_acknowledge(&*second, &events[2..4]).await;
    assert_and_acknowledge(&*first, &events[4..]).await;
    assert!(second.receive(limit_count(10), SHORT_WAIT).await.unwrap().is_empty());
    assert_eq!(collect_crash_counts(&in_flight), [0, 0]);
}

/// Unread events count, and so do those at another replica.
pub(super) async fn idle_means_nothing_unread_or_unacknowledged(bus: &dyn EventBus) {
    let (first, second) = (subscribe(bus, "billing").await, subscribe(bus, "billing").await);
    assert!(second.is_idle().await.unwrap());
    publish_events(bus, 1).await;
    assert!(!second.is_idle().await.unwrap());
    let in_flight = receive_messages(&*first, 1).await;
    assert!(!second.is_idle().await.unwrap());
    first.acknowledge(&collect_ids(&in_flight)).await.unwrap();
    assert!(second.is_idle().await.unwrap());
}

/// An empty list and an unknown id change nothing either.
pub(super) async fn acknowledge_is_idempotent(bus: &dyn EventBus) {
    let replica = subscribe(bus, "billing").await;
    let events = publish_events(bus, 2).await;
    let first = collect_ids(&receive_messages(&*replica, 1).await);
    for ids in [&first[..], &first, &[], &["unknown".to_owned()]] {
        replica.acknowledge(ids).await.unwrap();
    }
    replica.close().await.unwrap();
    assert_and_acknowledge(&*subscribe(bus, "billing").await, &events[1..]).await;
}

/// They come in their order, ahead of newer events, and count no crash.
pub(super) async fn close_releases_messages_immediately(bus: &dyn EventBus) {
    let (first, second) = (subscribe(bus, "billing").await, subscribe(bus, "billing").await);
    let events = publish_events(bus, 1300).await;
    assert_and_acknowledge(&*first, &events[..1]).await;
    receive_messages(&*first, 1100).await;
    first.close().await.unwrap();
    first.close().await.unwrap();
    assert_eq!(collect_crash_counts(&assert_receives(&*second, &events[1..]).await), [0; 1299]);
}

/// Neither a call that was waiting nor a later one may take messages that would never be released.
pub(super) async fn closed_replica_receives_nothing(bus: &dyn EventBus) {
    let (closed, other) = (subscribe(bus, "billing").await, subscribe(bus, "billing").await);
    let closing = async {
        tokio::time::sleep(SHORT_WAIT).await;
        closed.close().await.unwrap();
    };
    let both = async { tokio::join!(closed.receive(limit_count(10), LONG_WAIT), closing).0 };
    assert!(run_with_timeout("`close` to end a waiting `receive`", both).await.unwrap().is_empty());
    let events = publish_events(bus, 3).await;
    assert!(
        run_with_timeout("`receive` after `close`", closed.receive(limit_count(10), LONG_WAIT))
            .await
            .unwrap()
            .is_empty()
    );
    assert_eq!(collect_crash_counts(&assert_receives(&*other, &events).await), [0; 3]);
}

/// A subscription that is dropped without `close` has crashed. Each crash is counted, and a later close keeps the count.
pub(super) async fn dropped_replica_loses_its_messages_to_another(bus: &dyn EventBus) {
    let mut replica = subscribe(bus, "billing").await;
    let events = publish_events(bus, 3).await;
    for crash_count in 0..2 {
        assert_eq!(collect_crash_counts(&assert_receives(&*replica, &events).await), [crash_count; 3]);
        replica = subscribe(bus, "billing").await;
    }
    assert_receives(&*replica, &events).await;
    replica.close().await.unwrap();
    assert_eq!(collect_crash_counts(&assert_receives(&*subscribe(bus, "billing").await, &events).await), [2; 3]);
}

/// Wherever the call is dropped, each event still arrives once, in order, with no crash counted.
pub(super) async fn dropped_receive_loses_nothing(bus: &dyn EventBus) {
    let replica = subscribe(bus, "billing").await;
    for poll_count in 1..12 {
        let events = publish_events(bus, 2).await;
        let mut messages = Vec::new();
        {
            let mut call = pin!(replica.receive(limit_count(2), SHORT_WAIT));
            for _ in 0..poll_count {
                tokio::time::sleep(Duration::from_millis(1)).await;
                if let Some(received) = futures_util::FutureExt::now_or_never(&mut call) {
                    messages = received.unwrap();
                    break;
                }
            }
        }
        messages.extend(receive_messages(&*replica, 2 - messages.len()).await);
        assert!(messages.iter().map(|message| &message.event).eq(&events));
        assert_eq!(collect_crash_counts(&messages), [0, 0]);
    }
}

/// As in a rolling deploy: the old replica neither gets nor discards a type that only the new one handles.
pub(super) async fn narrower_replica_leaves_other_types_to_the_wider(bus: &dyn EventBus) {
    let old = subscribe_to_types(bus, "billing", &["order.created"]).await;
    subscribe_to_types(bus, "billing", &["order.*"]).await.close().await.unwrap();
    let restarted = subscribe_to_types(bus, "billing", &["order.created"]).await;
    let events = ["order.paid", "order.created", "order.sent", "order.paid", "order.created"]
        .map(|event_type| build_event(event_type, 0));
    bus.publish(&events).await.unwrap();
    assert_and_acknowledge(&*old, &events[1..2]).await;
    assert_and_acknowledge(&*restarted, &events[4..]).await;
    assert!(old.receive(limit_count(10), SHORT_WAIT).await.unwrap().is_empty());
    assert!(!old.is_idle().await.unwrap());

    let new = subscribe_to_types(bus, "billing", &["order.*"]).await;
    let rest = assert_receives(&*new, &[0, 2, 3].map(|index| events[index].clone())).await;
    assert_eq!(collect_crash_counts(&rest), [0; 3]);
}
