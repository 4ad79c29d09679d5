//! The cap on the stream.

use crate::fixture::*;
use sendoff_core::{BusError, Envelope, EventBus};
use sendoff_test_support::Redis;
use std::assert_matches;

async fn assert_full(redis: &Fixture) -> String {
    let before = redis.get_stream_length();
    let Err(BusError::Full(reason)) = redis.bus.publish(&build_events(1)).await else {
        panic!("the bus should be full")
    };
    assert_eq!(redis.get_stream_length(), before);
    reason
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn stream_with_no_group_is_never_trimmed() {
    let redis = Fixture::new("max_len=10").await;
    let events = redis.publish(25).await;
    assert!(assert_full(&redis).await.contains("no subscriber"));
    assert_and_acknowledge(&*redis.subscribe("billing").await, &events).await;
    redis.publish(1).await;
    assert_eq!(redis.get_stream_length(), 10);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn stopped_group_keeps_its_unread_and_pending_entries() {
    let redis = Fixture::new("max_len=500").await;
    let (running, stopped) = (redis.subscribe("running").await, redis.subscribe("stopped").await);
    let first = redis.publish(500).await;
    assert_and_acknowledge(&*running, &first).await;
    assert!(assert_full(&redis).await.contains("\"stopped\""));

    // Entry 333 stays pending while later ones are acknowledged.
    let received = receive_messages(&*stopped, 400).await;
    acknowledge(&*stopped, &received[..333]).await;
    acknowledge(&*stopped, &received[334..]).await;
    stopped.close().await.unwrap();
    let second = redis.publish(333).await;
    assert_and_acknowledge(&*running, &second).await;
    assert_eq!(redis.get_stream_length(), 500);
    assert!(assert_full(&redis).await.contains("\"stopped\""));

    assert_and_acknowledge(&*redis.subscribe("stopped").await, &[&first[333..334], &first[400..], &second].concat())
        .await;
    redis.publish(1).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn removing_the_stopped_group_frees_the_stream() {
    let redis = Fixture::new("max_len=3").await;
    let running = redis.subscribe("running").await;
    redis.subscribe("stopped").await.close().await.unwrap();
    assert_and_acknowledge(&*running, &redis.publish(3).await).await;
    assert_full(&redis).await;
    redis.bus.unsubscribe(&"stopped".parse().unwrap()).await.unwrap();
    assert_and_acknowledge(&*running, &redis.publish(3).await).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn history_up_to_the_cap_is_kept_for_new_groups() {
    let redis = Fixture::new("max_len=300").await;
    let billing = redis.subscribe("billing").await;
    let old = redis.publish(300).await;
    assert_and_acknowledge(&*billing, &old).await;
    // Once with every entry acknowledged, and once with some unread.
    let new = [redis.publish(7).await, redis.publish(150).await].concat();
    assert_and_acknowledge(&*redis.subscribe("late").await, &[&old[157..], &new].concat()).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn server_out_of_memory_takes_whole_batches_and_can_be_drained() {
    let server = Redis::start_with(&["--maxmemory", "6mb"]);
    let redis = Fixture::with_server(&server.url(), "").await;
    let batch = || (0..10).map(|_| Envelope::new("a", &"x".repeat(10_000)).unwrap()).collect::<Vec<_>>();
    let mut sent = Vec::new();
    let billing = redis.subscribe("billing").await;
    let error = loop {
        let events = batch();
        match redis.bus.publish(&events).await {
            Ok(()) => sent.extend(events),
            Err(error) => break error,
        }
        assert!(sent.len() < 1000, "the server should be full by now");
    };
    assert_matches!(error, BusError::Unavailable(_));
    assert_eq!(redis.get_stream_length(), sent.len());

    redis.run_command::<()>("CONFIG SET maxmemory 4mb");
    redis.subscribe("mail").await;
    assert!(redis.bus.unsubscribe(&"mail".parse().unwrap()).await.unwrap());
    billing.close().await.unwrap();
    let restarted = redis.subscribe("billing").await;
    let messages = receive_messages(&*restarted, 1).await;
    save_states(&*restarted, &messages).await;
    restarted.dead_letter(&messages[0], 1, "no").await.unwrap();
    assert_and_acknowledge(&*restarted, &sent[1..]).await;
    redis.bus.publish(&batch()).await.unwrap();
    assert_eq!(redis.get_stream_length(), 10);
}
