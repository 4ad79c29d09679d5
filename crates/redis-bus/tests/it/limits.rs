//! The bytes that one call transfers, and that Redis buffers for it.

use crate::fixture::*;
use sendoff_core::{EventBus, Limit, RemoteBus, Subscription};
use sendoff_test_support::Redis;
use std::time::Duration;

const PAYLOAD_BYTES: usize = 500_000;
const LARGE_ENTRY_COUNT: usize = 60;
const LIMIT: Limit = Limit { count: 512, bytes: 2 * PAYLOAD_BYTES };
/// The limit, the entry that exceeds it, and the entry that ends a blocking read.
const MAX_TRANSFERRED_BYTES: usize = LIMIT.bytes + 2 * PAYLOAD_BYTES;

/// Appends as a client in another language would, so that the reader cannot rely on the publisher for sizes.
fn append_large_entries(redis: &Fixture) {
    let payload = format!("\"{}\"", "x".repeat(PAYLOAD_BYTES));
    for _ in 0..LARGE_ENTRY_COUNT {
        redis.run_command_with::<()>("XADD $ * event_type order.created payload", &[payload.as_bytes()]);
    }
}

fn assert_peak_memory_is_bounded(redis: &Fixture) {
    let transient_bytes = redis.read_server_metric("used_memory_peak") - redis.read_server_metric("used_memory");
    assert!(transient_bytes < 16 * PAYLOAD_BYTES, "Redis buffered {transient_bytes} bytes");
}

/// Receives `expected_count` messages, and checks the bytes that Redis sends for each call.
async fn assert_bounded_transfers(redis: &Fixture, replica: &dyn Subscription, expected_count: usize) {
    let mut message_count = 0;
    wait_until("messages", async || {
        let bytes_before = redis.read_server_metric("total_net_output_bytes");
        message_count += replica.receive(LIMIT, Duration::from_secs(60)).await.unwrap().len();
        let transferred_bytes = redis.read_server_metric("total_net_output_bytes") - bytes_before;
        assert!(transferred_bytes < MAX_TRANSFERRED_BYTES, "one call transferred {transferred_bytes} bytes");
        message_count == expected_count
    })
    .await;
    assert_peak_memory_is_bounded(redis);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn large_entries_after_small_ones_are_read_and_reclaimed_within_the_limit() {
    let server = Redis::start();
    let redis = Fixture::with_server(&server.url(), "reclaim_after=1s").await;
    redis.publish(602).await;
    append_large_entries(&redis);
    // The first replica reads new entries. The second reclaims them after its crash.
    for _ in 0..2 {
        assert_bounded_transfers(&redis, &*redis.subscribe("billing").await, 602 + LARGE_ENTRY_COUNT).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn burst_of_large_entries_ends_a_blocking_read_within_the_limit() {
    let server = Redis::start();
    let redis = Fixture::with_server(&server.url(), "").await;
    let billing = redis.subscribe("billing").await;
    assert_and_acknowledge(&*billing, &redis.publish(1).await).await;
    let append = async {
        wait_until("a blocking read", async || redis.read_server_metric("blocked_clients") == 1).await;
        append_large_entries(&redis);
    };
    tokio::join!(assert_bounded_transfers(&redis, &*billing, LARGE_ENTRY_COUNT), append);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn unlimited_receive_does_not_read_the_whole_stream() {
    let redis = Fixture::new("").await;
    append_large_entries(&redis);
    let messages = redis.subscribe("billing").await.receive(limit_count(usize::MAX), SHORT_WAIT).await.unwrap();
    assert!((1..LARGE_ENTRY_COUNT).contains(&messages.len()), "{} messages", messages.len());
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn listing_recent_event_ids_buffers_one_entry_at_a_time() {
    let server = Redis::start();
    let redis = Fixture::with_server(&server.url(), "").await;
    append_large_entries(&redis);
    let event_id = redis.publish(1).await[0].event_id();
    assert_eq!(redis.bus.list_recent_event_ids().await.unwrap(), [event_id]);
    assert_peak_memory_is_bounded(&redis);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn small_entries_fill_the_count_limit_in_few_requests() {
    let server = Redis::start();
    let redis = Fixture::with_server(&server.url(), "reclaim_after=1h").await;
    let billing = redis.subscribe("billing").await;
    assert_becomes_idle(&*billing).await;
    redis.bus.publish(&build_events(600)).await.unwrap();
    let reads_before = redis.read_server_metric("total_reads_processed");
    assert_eq!(billing.receive(LIMIT, SHORT_WAIT).await.unwrap().len(), LIMIT.count);
    // Includes the socket reads for `INFO` and its connection.
    let read_count = redis.read_server_metric("total_reads_processed") - reads_before;
    assert!(read_count < 12, "Redis read its sockets {read_count} times");
}
