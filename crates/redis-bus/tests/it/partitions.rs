//! A bus with several streams.

use crate::fixture::*;
use sendoff_core::{BusCheckpoint, BusError, BusOrder, Envelope, EventBus, Message, RemoteBus, Subscription, Uuid};
use sendoff_testkit::conformance::BusRule;
use std::{assert_matches, collections::BTreeSet, time::Duration};

/// The rules that assume no order between keys.
macro_rules! partitioned_rules {
    ($($rule:ident)*) => {$(
        #[test]
        #[ignore = "needs Redis; run `cargo xtask test`"]
        fn $rule() {
            BusRule::named(stringify!($rule)).unwrap().check(async || {
                let redis = Fixture::new("partitions=4&reclaim_after=3s").await;
                (redis.bus.clone(), redis)
            });
        }
    )*};
}

partitioned_rules! {
    identity_is_consistent
    key_is_held_by_one_replica_at_a_time
    key_order_survives_a_close
    key_order_survives_a_crash
    lag_counts_unread_and_unacknowledged_messages
    lag_includes_replays_and_no_dead_letters
    waiting_receive_wakes_for_an_event
}

fn get_stream(redis: &Fixture, index: usize) -> String {
    redis.run_command(&format!("HGET $ {index}"))
}

fn get_partition(message: &Message) -> &str {
    message.id.split_once('@').map_or("0", |(_, index)| index)
}

/// Everything that `replica` can receive now.
async fn receive_available(replica: &dyn Subscription) -> Vec<Message> {
    let mut messages = Vec::new();
    loop {
        match replica.receive(limit_count(1000), Duration::ZERO).await.unwrap() {
            received if received.is_empty() => return messages,
            received => messages.extend(received),
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn stream_names_and_the_partitions_of_keys_never_change() {
    let redis = Fixture::new("partitions=4").await;
    // The XXH3-64 of "abc" is 0x78af5f94892f3950, and that of "a" 0xe6c632b61e964e1f.
    let build = |key: &str| Envelope::builder("order.created", &0).key(key).build().unwrap();
    redis.bus.publish(&["abc", "a", "abc"].map(build)).await.unwrap();
    let streams = [0, 1, 2, 3].map(|index| get_stream(&redis, index).replace(&redis.stream, "$"));
    assert_eq!(streams, ["$:0-of-4:{3}", "$:1-of-4:{2}", "$:2-of-4:{1}", "$:3-of-4:{0}"]);
    assert_eq!(streams.map(|stream| redis.run_command::<usize>(&format!("XLEN {stream}"))), [2, 0, 0, 1]);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn ordered_replicas_divide_the_partitions_evenly() {
    let redis = Fixture::new("partitions=6").await;
    let mut replicas = Vec::new();
    for expected_share in [6, 3, 2] {
        replicas.push(redis.subscribe("billing").await);
        redis.bus.publish(&build_keyed_events(100)).await.unwrap();
        for replica in &replicas {
            let messages = receive_available(&**replica).await;
            assert_eq!(messages.iter().map(get_partition).collect::<BTreeSet<_>>().len(), expected_share);
            acknowledge(&**replica, &messages).await;
        }
        assert!(replicas[0].is_idle().await.unwrap());
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn replica_stops_reading_a_partition_to_hand_it_over_unless_a_message_fails_there() {
    for is_failing in [false, true] {
        let redis = Fixture::new("partitions=2&reclaim_after=1h").await;
        let first = redis.subscribe("billing").await;
        redis.bus.publish(&build_keyed_events(20)).await.unwrap();
        let held = receive_available(&*first).await;
        if is_failing {
            save_states(&*first, &held).await;
        }
        let second = redis.subscribe("billing").await;
        redis.bus.publish(&build_keyed_events(20)).await.unwrap();
        assert!(receive_available(&*second).await.is_empty());
        let kept = receive_available(&*first).await;
        assert_eq!(kept.iter().map(get_partition).collect::<BTreeSet<_>>().len(), 1 + usize::from(is_failing));
        acknowledge(&*first, &held).await;
        assert_eq!(receive_available(&*second).await.len(), 20 - kept.len());
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn stuck_message_does_not_stop_the_partition_that_it_keeps_from_a_handover() {
    let redis = Fixture::new("partitions=2&reclaim_after=3s").await;
    let stuck = redis.subscribe("billing").await;
    redis.bus.publish(&build_keyed_events(20)).await.unwrap();
    receive_messages(&*stuck, 20).await;
    let (_other, events) = (redis.subscribe("billing").await, build_keyed_events(20));
    redis.bus.publish(&events).await.unwrap();
    assert_receives_all(&*stuck, &events).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn unordered_replica_reads_every_partition_and_a_sequential_one_is_refused() {
    let redis = Fixture::new("partitions=4").await;
    let replicas = [redis.subscribe_unordered("billing").await, redis.subscribe_unordered("billing").await];
    for replica in &replicas {
        let events = build_keyed_events(40);
        redis.bus.publish(&events).await.unwrap();
        assert_receives_all(&**replica, &events).await;
    }
    let error = try_subscribe(&redis.bus, "audit", "*", BusOrder::Sequential).await.err();
    assert_matches!(error, Some(BusError::Misconfigured(text)) if text.contains("sequential"));
    assert!(redis.bus.unsubscribe(&"billing".parse().unwrap()).await.unwrap());
    assert_eq!(redis.bus.list_subscribers().await.unwrap(), []);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn type_that_the_assigned_replica_lacks_goes_to_a_wider_one() {
    let redis = Fixture::new("partitions=2").await;
    let (narrow, wide) = (redis.subscribe_to_types("billing", "user.*").await, redis.subscribe("billing").await);
    let events = build_keyed_events(20);
    redis.bus.publish(&events).await.unwrap();
    assert!(receive_available(&*narrow).await.is_empty());
    assert_receives_all(&*wide, &events).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn client_with_another_partition_count_is_refused_and_writes_nothing() {
    for (stored, other, fix) in [(4, 8, "`partitions=4`"), (4, 1, "`partitions=4`"), (1, 4, "remove `partitions`")] {
        let redis = Fixture::new(&format!("partitions={stored}")).await;
        // Opening a bus stores nothing, so this one is refused only later.
        let early = redis.connect(&format!("partitions={other}")).await.unwrap();
        redis.publish(1).await;
        let marker = redis.bus.create_marker().await.unwrap();
        let keys_before: BTreeSet<String> = redis.run_command("KEYS $*");

        let error = redis.connect(&format!("partitions={other}")).await.unwrap_err();
        assert_matches!(error, BusError::Misconfigured(text) if text.contains(fix));
        for error in [
            early.publish(&build_events(1)).await.err(),
            early.publish(&[]).await.err(),
            try_subscribe(&early, "billing", "*", BusOrder::PerKey).await.err(),
            early.list_subscribers().await.err(),
            early.has_marker(&marker).await.err(),
            early.create_marker().await.err(),
        ] {
            assert_matches!(error, Some(BusError::Misconfigured(text)) if text.contains("partitions"));
        }
        assert_eq!(redis.run_command::<BTreeSet<String>>("KEYS $*"), keys_before);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn running_subscriber_reports_a_bus_that_was_recreated_with_another_count() {
    let redis = Fixture::new("partitions=2").await;
    let billing = redis.subscribe("billing").await;
    redis.run_command::<()>("DEL $");
    redis.connect("partitions=3").await.unwrap().publish(&build_events(1)).await.unwrap();
    let error = billing.receive(limit_count(1), Duration::from_secs(60)).await.unwrap_err();
    assert_matches!(error, BusError::Misconfigured(text) if text.contains("`partitions=3`"));
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn full_partition_rejects_the_whole_batch_and_a_refusal_only_its_rest() {
    let redis = Fixture::new("partitions=4&max_len=50&max_entry_bytes=1000").await;
    let mut events = build_keyed_events(20);
    events[12] = Envelope::new("order.created", &"x".repeat(1000)).unwrap();
    assert_matches!(redis.bus.publish(&events).await, Err(BusError::Refused { index: 12, .. }));
    let billing = redis.subscribe("billing").await;
    assert_receives_all(&*billing, &events[..12]).await;

    redis.bus.publish(&vec![events[0].clone(); 50]).await.unwrap();
    assert_matches!(redis.bus.publish(&build_keyed_events(20)).await, Err(BusError::Full(_)));
    assert_eq!(redis.bus.list_subscribers().await.unwrap()[0].lag_events, 62);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn dead_letters_and_states_of_every_partition_keep_their_own_ids() {
    let redis = Fixture::new("partitions=4").await;
    let (first, events) = (redis.subscribe("billing").await, build_keyed_events(30));
    redis.bus.publish(&events).await.unwrap();
    save_states(&*first, &assert_receives_all(&*first, &events).await).await;
    first.close().await.unwrap();
    let billing = redis.subscribe("billing").await;
    for message in assert_receives_all(&*billing, &events).await {
        assert!(message.state.is_some());
        billing.dead_letter(&message, 1, "no").await.unwrap();
    }
    // Entries of several partitions can have the same id.
    for index in 0..4 {
        let key = format!("{}:dead", get_stream(&redis, index));
        redis.run_command::<()>(&format!("XADD {key} 9999999999999-0 subscriber billing"));
    }

    let mut ids: Vec<String> = Vec::new();
    while let [dead_letter] = &redis.bus.list_dead_letters(ids.last().map(String::as_str), 1).await.unwrap()[..] {
        ids.push(dead_letter.id.clone());
    }
    assert_eq!(ids.len(), 34);
    assert!(redis.bus.list_dead_letters(None, 100).await.unwrap().iter().map(|letter| &letter.id).eq(&ids));
    assert_eq!(redis.bus.resolve(&ids[31..]).await.unwrap(), 3);
    assert_eq!(redis.bus.replay(&ids).await.unwrap(), 30);
    acknowledge(&*billing, &assert_receives_all(&*billing, &events).await).await;
    assert_becomes_idle(&*billing).await;
    assert_eq!(redis.bus.list_dead_letters(None, 100).await.unwrap()[0].id, ids[30]);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn checkpoint_is_the_oldest_that_any_partition_has() {
    let (redis, id) = (Fixture::new("partitions=3").await, Uuid::new_v4());
    redis.publish(1).await;
    let key = format!("{}:relays:{id}", get_stream(&redis, 2));
    redis.bus.write_checkpoint(id, BusCheckpoint { sequence: 2, position: 20 }).await.unwrap();
    redis.run_command::<()>(&format!("XADD {key} MAXLEN 1 * sequence 1 position 10"));
    assert_eq!(redis.bus.read_checkpoint(id).await.unwrap(), Some(BusCheckpoint { sequence: 1, position: 10 }));
    redis.run_command::<()>(&format!("DEL {key}"));
    assert_eq!(redis.bus.read_checkpoint(id).await.unwrap(), None);
}
