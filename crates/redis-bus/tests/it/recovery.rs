//! Replicas that die, and data that disappears.

use crate::fixture::*;
use sendoff_core::EventBus;
use sendoff_test_support::Redis;
use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

/// The warnings of every test in this process.
#[derive(Default)]
struct Log(Mutex<Vec<u8>>);

impl io::Write for &Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn count_loss_warnings(redis: &Fixture) -> usize {
    static LOG: OnceLock<Arc<Log>> = OnceLock::new();
    let log = LOG.get_or_init(|| {
        let log = Arc::default();
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(Arc::clone(&log)).init();
        log
    });
    let text = String::from_utf8_lossy(&log.0.lock().unwrap()).into_owned();
    text.lines().filter(|line| line.contains(&redis.stream) && line.contains("may have been lost")).count()
}

fn list_consumers(redis: &Fixture) -> Vec<HashMap<String, redis::Value>> {
    redis.run_command("XINFO CONSUMERS $ billing")
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn lost_stream_is_recreated_and_reported_under_a_running_consumer() {
    let mut server = Redis::start();
    let redis = Fixture::with_server(&server.url(), "").await;
    let billing = redis.subscribe("billing").await;
    redis.publish(2).await;
    let stale = receive_messages(&*billing, 1).await;
    assert_eq!(count_loss_warnings(&redis), 0);

    let delete = async {
        tokio::time::sleep(SHORT_WAIT).await;
        redis.run_command::<()>("DEL $");
        redis.publish(2).await
    };
    receive_messages(&*billing, 1).await;
    let (received, sent) = tokio::join!(receive_messages(&*billing, 2), delete);
    assert!(received.iter().map(|message| &message.event).eq(&sent));
    acknowledge(&*billing, &stale).await;
    assert_eq!(count_loss_warnings(&redis), 1);

    server.restart();
    assert_and_acknowledge(&*billing, &redis.publish(2).await).await;
    assert_becomes_idle(&*billing).await;
    assert_eq!(count_loss_warnings(&redis), 2);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn dead_replicas_entries_are_all_reclaimed_ahead_of_new_ones() {
    let redis = Fixture::new("reclaim_after=2s").await;
    let events = redis.publish(2600).await;
    let crashing = [redis.subscribe_unordered("billing").await, redis.subscribe_unordered("billing").await];
    for round in 0..10 {
        receive_messages(&*crashing[round % 2], 250).await;
    }
    drop(crashing);
    wait_until("both to count as dead", async || {
        let is_idle = |consumer: &HashMap<_, _>| matches!(consumer["idle"], redis::Value::Int(2000..));
        redis.run_command::<Vec<String>>("KEYS $:alive:*").is_empty() && list_consumers(&redis).iter().all(is_idle)
    })
    .await;

    let successor = redis.subscribe_unordered("billing").await;
    let messages = assert_and_acknowledge(&*successor, &events).await;
    assert!(messages.iter().enumerate().all(|(index, message)| message.crashes == u32::from(index < 2500)));
    assert_becomes_idle(&*successor).await;
    assert_eq!(list_consumers(&redis).len(), 1, "the dead ones' names should be gone");
    successor.close().await.unwrap();
    assert!(list_consumers(&redis).is_empty());
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn restarted_replica_receives_pending_entries_before_new_ones() {
    let redis = Fixture::new("reclaim_after=2s").await;
    let events = redis.publish(1600).await;
    receive_messages(&*redis.subscribe_unordered("billing").await, 1500).await;
    assert_and_acknowledge(&*redis.subscribe_unordered("billing").await, &events).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn order_survives_a_second_crash_halfway_through_the_takeover() {
    let redis = Fixture::new("reclaim_after=2s").await;
    let events = redis.publish(10).await;
    for in_flight in [10, 3] {
        receive_messages(&*redis.subscribe("billing").await, in_flight).await;
    }
    assert_and_acknowledge(&*redis.subscribe("billing").await, &events).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn order_survives_a_restart_of_redis_during_the_takeover() {
    let mut server = Redis::start_with(&["--appendonly", "yes", "--appendfsync", "always"]);
    let redis = Fixture::with_server(&server.url(), "reclaim_after=3s").await;
    let events = redis.publish(4).await;
    receive_messages(&*redis.subscribe("billing").await, 2).await;
    let successor = redis.subscribe("billing").await;
    assert!(successor.receive(limit_count(1), Duration::from_secs(1)).await.unwrap().is_empty());
    server.restart();
    assert_and_acknowledge(&*successor, &events).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn page_of_deleted_entries_does_not_reorder_delivery() {
    let redis = Fixture::new("").await;
    let events = redis.publish(3).await;
    let first = redis.subscribe("billing").await;
    let received = receive_messages(&*first, 2).await;
    first.close().await.unwrap();
    redis.run_command::<()>(&format!("XDEL $ {}", received[0].id));
    assert_and_acknowledge(&*redis.subscribe("billing").await, &events[1..2]).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn new_replica_starts_beside_one_that_only_sends_heartbeats() {
    let redis = Fixture::new("reclaim_after=3s").await;
    let events = redis.publish(2).await;
    let busy = redis.subscribe_unordered("billing").await;
    receive_messages(&*busy, 1).await;
    assert_and_acknowledge(&*redis.subscribe_unordered("billing").await, &events[1..]).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn new_replica_starts_beside_a_foreign_consumer_that_keeps_reading() {
    let redis = Fixture::new("reclaim_after=1h").await;
    let events = redis.publish(2).await;
    redis.run_command::<()>("XGROUP CREATE $ billing 0");
    redis.run_command::<()>("XREADGROUP GROUP billing python COUNT 1 STREAMS $ >");
    let replica = redis.subscribe_unordered("billing").await;
    assert!(replica.receive(limit_count(1), SHORT_WAIT).await.unwrap().is_empty());
    redis.run_command::<()>("XREADGROUP GROUP billing python STREAMS $ 0");
    assert_and_acknowledge(&*replica, &events[1..]).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn live_replica_keeps_its_message_however_long_it_takes() {
    let redis = Fixture::new("reclaim_after=2s").await;
    let (slow, other) = (redis.subscribe("billing").await, redis.subscribe("billing").await);
    redis.publish(1).await;
    let in_flight = receive_messages(&*slow, 1).await;
    assert!(other.receive(limit_count(1), Duration::from_secs(7)).await.unwrap().is_empty());
    acknowledge(&*slow, &in_flight).await;
    assert_becomes_idle(&*other).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn reclaim_is_delayed_after_an_outage() {
    let redis = Fixture::new("reclaim_after=2s").await;
    let (crashed, returning) = (redis.subscribe("billing").await, redis.subscribe("billing").await);
    let events = redis.publish(1).await;
    receive_messages(&*crashed, 1).await;
    drop(crashed);
    // Blocking this thread stops the heartbeat, as an outage would.
    while !redis.run_command::<Vec<String>>("KEYS $:alive:*").is_empty() {
        std::thread::sleep(SHORT_WAIT);
    }
    let resumed_at = std::time::Instant::now();
    assert_and_acknowledge(&*returning, &events).await;
    assert!(resumed_at.elapsed() >= Duration::from_millis(1990));
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn deleted_pending_entry_does_not_block_delivery() {
    let redis = Fixture::new("").await;
    let events = redis.publish(3).await;
    let first = redis.subscribe("billing").await;
    let received = receive_messages(&*first, 3).await;
    first.close().await.unwrap();
    redis.run_command::<()>(&format!("XDEL $ {}", received[0].id));
    let second = redis.subscribe("billing").await;
    assert_and_acknowledge(&*second, &events[1..]).await;
    assert_becomes_idle(&*second).await;
    assert!(redis.bus.list_dead_letters(None, 1).await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn durable_server_keeps_entries_and_progress_through_a_kill() {
    let mut server = Redis::start_with(&["--appendonly", "yes", "--appendfsync", "always"]);
    let redis = Fixture::with_server(&server.url(), "").await;
    let first = redis.subscribe("billing").await;
    let events = redis.publish(6).await;
    assert_and_acknowledge(&*first, &events[..2]).await;
    receive_messages(&*first, 2).await;
    server.restart();
    first.close().await.unwrap();
    assert_and_acknowledge(&*redis.subscribe("billing").await, &events[2..]).await;
}
