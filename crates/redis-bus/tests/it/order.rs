//! The order between replicas, where it depends on how Redis holds entries.

use crate::fixture::*;
use sendoff_core::{Envelope, EventBus, Limit, Subscription};
use std::time::Duration;

async fn assert_receives_nothing(replica: &dyn Subscription) {
    assert!(replica.receive(limit_count(10), Duration::ZERO).await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn replicas_that_read_at_the_same_instant_never_both_get_entries() {
    let redis = Fixture::new("").await;
    let (first, second) = (redis.subscribe("billing").await, redis.subscribe("billing").await);
    redis.publish(50).await;
    for _ in 0..25 {
        let receive = async |replica: &dyn Subscription| replica.receive(limit_count(1), Duration::ZERO).await.unwrap();
        let (first_messages, second_messages) = tokio::join!(receive(&*first), receive(&*second));
        assert_eq!(first_messages.len() + second_messages.len(), 1);
        acknowledge(&*first, &first_messages).await;
        acknowledge(&*second, &second_messages).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn replica_that_was_presumed_dead_waits_for_the_entries_that_it_lost() {
    let redis = Fixture::new("").await;
    let events = redis.publish(3).await;
    let replica = redis.subscribe("billing").await;
    // The reply to its read was lost, and another consumer has since claimed the first of the entries.
    let consumer = redis.run_command::<Vec<String>>("KEYS $:alive:*").remove(0);
    let consumer = consumer.split_once(":alive:").unwrap().1;
    redis.run_command::<()>(&format!("XREADGROUP GROUP billing {consumer} STREAMS $ >"));
    let first_id = redis.run_command::<(usize, String, String, redis::Value)>("XPENDING $ billing").1;
    redis.run_command::<()>(&format!("XCLAIM $ billing other 0 {first_id}"));
    assert_receives_nothing(&*replica).await;
    redis.run_command::<()>(&format!("XACK $ billing {first_id}"));
    assert_and_acknowledge(&*replica, &events[1..]).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn entries_beyond_the_byte_limit_stay_in_order_between_replicas() {
    let redis = Fixture::new("").await;
    let (first, second) = (redis.subscribe("billing").await, redis.subscribe("billing").await);
    redis.publish(1).await;
    for payload in [format!("\"{}\"", "x".repeat(10_000)), "2".to_owned(), "3".to_owned()] {
        redis.run_command_with::<()>("XADD $ * event_type order.created payload", &[payload.as_bytes()]);
    }
    let held = first.receive(Limit { count: 10, bytes: 5000 }, Duration::ZERO).await.unwrap();
    assert_eq!(held.len(), 2);
    assert_receives_nothing(&*second).await;
    acknowledge(&*first, &held).await;
    let rest = receive_messages(&*second, 2).await;
    assert_eq!([rest[0].event.payload(), rest[1].event.payload()], ["2", "3"]);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn busy_replica_stops_reading_for_one_that_handles_a_deferred_type() {
    let redis = Fixture::new("reclaim_after=1h").await;
    let (old, new) = (redis.subscribe_to_types("billing", "order.*").await, redis.subscribe("billing").await);
    let deferred = [Envelope::new("user.left", &()).unwrap()];
    redis.bus.publish(&deferred).await.unwrap();
    redis.publish(1).await;
    let held = receive_messages(&*old, 1).await;
    // Repeated, because a request for the stream expires.
    wait_until("the old replica stops reading", async || {
        assert_receives_nothing(&*new).await;
        redis.publish(1).await;
        let messages = old.receive(limit_count(10), Duration::ZERO).await.unwrap();
        acknowledge(&*old, &messages).await;
        messages.is_empty()
    })
    .await;
    acknowledge(&*old, &held).await;
    assert_and_acknowledge(&*new, &deferred).await;
}
