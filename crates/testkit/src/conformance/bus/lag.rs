//! What a bus reports about its subscribers.

use super::support::*;
use sendoff_core::{BusSubscriberStatus, EventBus};

/// The id, `lag_events` and `replicas` of each subscriber.
async fn assert_subscribers(bus: &dyn EventBus, expected: &[(&str, u64, u64)]) -> Vec<BusSubscriberStatus> {
    let subscribers = bus.list_subscribers().await.unwrap();
    let actual: Vec<_> = subscribers.iter().map(|it| (it.id.as_str(), it.lag_events, it.replicas)).collect();
    assert_eq!(actual, expected);
    assert!(subscribers.iter().all(|it| !it.lag_capped && (it.lag_events > 0 || it.lag_seconds == 0.0)));
    subscribers
}

/// Also of a subscriber that has no replica. The age is that of the oldest message, read or not.
pub(super) async fn lag_counts_unread_and_unacknowledged_messages(bus: &dyn EventBus) {
    assert_subscribers(bus, &[]).await;
    subscribe(bus, "mail").await.close().await.unwrap();
    let billing = subscribe(bus, "billing").await;
    assert_subscribers(bus, &[("billing", 0, 1), ("mail", 0, 0)]).await;

    publish_events(bus, 2).await;
    let messages = receive_messages(&*billing, 2).await;
    let min_age = 2 * SHORT_WAIT;
    tokio::time::sleep(min_age + SHORT_WAIT).await;
    publish_events(bus, 3).await;
    billing.acknowledge(&collect_ids(&messages[..1])).await.unwrap();
    let subscribers = assert_subscribers(bus, &[("billing", 4, 1), ("mail", 5, 0)]).await;
    let expected_ages = min_age.as_secs_f64()..LONG_WAIT.as_secs_f64();
    assert!(subscribers.iter().all(|it| expected_ages.contains(&it.lag_seconds)), "{subscribers:?}");

    billing.acknowledge(&collect_ids(&messages)).await.unwrap();
    billing.acknowledge(&collect_ids(&receive_messages(&*billing, 3).await)).await.unwrap();
    let _second_replica = subscribe(bus, "billing").await;
    bus.unsubscribe(&parse_subscriber_id("mail")).await.unwrap();
    assert_subscribers(bus, &[("billing", 0, 2)]).await;
}

/// A replayed message counts until it is acknowledged.
pub(super) async fn lag_includes_replays_and_no_dead_letters(bus: &dyn EventBus) {
    let billing = subscribe(bus, "billing").await;
    let (events, ids) = create_dead_letters(bus, &*billing, 1).await;
    assert_subscribers(bus, &[("billing", 0, 1)]).await;
    bus.replay(&ids).await.unwrap();
    assert_subscribers(bus, &[("billing", 1, 1)]).await;
    let messages = assert_receives(&*billing, &events).await;
    assert_subscribers(bus, &[("billing", 1, 1)]).await;
    billing.acknowledge(&collect_ids(&messages)).await.unwrap();
    assert_subscribers(bus, &[("billing", 0, 1)]).await;
}
