//! What other languages read and write.

use crate::fixture::*;
use sendoff_core::{BusError, Envelope, EventBus, Uuid, from_unix_micros};
use std::assert_matches;

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn entry_has_the_documented_fields() {
    let redis = Fixture::new("").await;
    let payload = r#"{"z":9007199254740993,"a":0.123456789012345678901234567890}"#;
    let event = Envelope::builder_raw("order.created", payload)
        .event_id(Uuid::nil())
        .timestamp(from_unix_micros(1_500_000))
        .aggregate("order", "7")
        .request_id("r");
    redis.bus.publish(&[event.build().unwrap()]).await.unwrap();
    let expected = format!(
        "event_id {} event_type order.created source app timestamp 1970-01-01T00:00:01.5Z schema_version 1 \
         key order:7 aggregate_type order aggregate_id 7 metadata {{\"request_id\":\"r\"}} payload {payload}",
        Uuid::nil()
    );
    let read_last_entry = |command| redis.run_command::<Vec<(String, Vec<String>)>>(command).pop().unwrap().1.join(" ");
    assert_eq!(read_last_entry("XRANGE $ - +"), expected);

    let billing = redis.subscribe("billing").await;
    billing.dead_letter(&receive_messages(&*billing, 1).await[0], 2, "no").await.unwrap();
    assert_eq!(read_last_entry("XRANGE $:dead - +"), format!("subscriber billing attempts 2 error no {expected}"));
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn foreign_entry_is_the_same_event_on_every_delivery() {
    let redis = Fixture::new("").await;
    redis.run_command::<()>("XADD $ 1000-0 event_type order.created payload [1] colour red");
    redis.run_command::<()>("XADD $ 1000-1 event_type order.created payload [1]");
    let first = redis.subscribe("billing").await;
    let events: Vec<_> = receive_messages(&*first, 2).await.into_iter().map(|message| message.event).collect();
    assert_ne!(events[0].event_id(), events[1].event_id());
    assert_eq!((events[0].payload(), events[0].timestamp()), ("[1]", from_unix_micros(1_000_000)));
    assert_and_acknowledge(&*redis.subscribe("mail").await, &events).await;

    first.close().await.unwrap();
    let second = redis.subscribe("billing").await;
    second.dead_letter(&receive_messages(&*second, 2).await[0], 1, "no").await.unwrap();
    let dead_letter = redis.bus.list_dead_letters(None, 1).await.unwrap().remove(0);
    redis.bus.replay(&[dead_letter.id]).await.unwrap();
    assert_and_acknowledge(&*second, &events[..1]).await;
    assert_eq!(redis.run_command::<usize>("XLEN $:replay:billing"), 0);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn malformed_entries_are_dead_lettered_with_their_fields() {
    let redis = Fixture::new("").await;
    let cases: [(&str, &[u8], &str); 8] = [
        ("subscriber", b"secret", "event_type is missing"),
        ("event_type a colour", b"secret", "payload is missing"),
        ("event_type a payload", b"{secret", "payload is not valid JSON"),
        ("event_type a payload", b"secret\xff", "payload is not UTF-8"),
        ("payload 1 event_type", b"secret..", "event_type must be a dotted name"),
        ("event_type a payload 1 event_id", b"secret", "event_id is not a UUID"),
        ("event_type a payload 1 metadata", b"\"secret\"", "metadata must be a JSON object"),
        ("event_type a payload 1 timestamp", b"secret", "timestamp is not"),
    ];
    for (fields, last, _) in cases {
        redis.run_command_with::<()>(&format!("XADD $ * {fields}"), &[last]);
    }
    redis.run_command_with::<()>("XADD $ *", &vec![&b"x"[..]; 20_000]);
    let billing = redis.subscribe("billing").await;
    assert_and_acknowledge(&*billing, &redis.publish(1).await).await;
    assert_becomes_idle(&*billing).await;

    let dead_letters = redis.bus.list_dead_letters(None, 100).await.unwrap();
    assert_eq!(dead_letters.len(), cases.len() + 1);
    for (dead_letter, (fields, last, reason)) in dead_letters.iter().zip(cases) {
        assert!(dead_letter.error.contains(reason) && !dead_letter.error.contains("secret"), "{}", dead_letter.error);
        let kept: Vec<_> = dead_letter.fields.iter().map(|(name, value)| format!("{name} {value}")).collect();
        assert_eq!(kept.join(" "), format!("{fields} {}", String::from_utf8_lossy(last)));
        assert_eq!((&*dead_letter.subscriber, &dead_letter.event), ("billing", &None));
    }
    let ids: Vec<_> = dead_letters.into_iter().map(|dead_letter| dead_letter.id).collect();
    assert_eq!(redis.bus.replay(&ids).await.unwrap(), 0);
    assert_eq!(redis.bus.resolve(&ids).await.unwrap(), 9);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn oversized_event_is_refused_after_those_before_it() {
    let redis = Fixture::new("max_entry_bytes=100").await;
    let mut batch = build_events(4);
    batch[2] = Envelope::new("order.created", &"x".repeat(100)).unwrap();
    assert_matches!(redis.bus.publish(&batch).await, Err(BusError::Refused { index: 2, .. }));
    assert_eq!(redis.get_stream_length(), 2);
    assert_and_acknowledge(&*redis.subscribe("billing").await, &batch[..2]).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn batch_larger_than_a_transaction_arrives_whole() {
    let redis = Fixture::new("").await;
    let batch: Vec<_> = (0..12).map(|_| Envelope::new("a", &"x".repeat(800_000)).unwrap()).collect();
    redis.bus.publish(&batch).await.unwrap();
    assert_and_acknowledge(&*redis.subscribe("billing").await, &batch).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn unregistered_type_stops_waiting() {
    let redis = Fixture::new("").await;
    redis.subscribe_to_types("billing", "order.*").await.close().await.unwrap();
    let narrow = redis.subscribe_to_types("billing", "order.paid").await;
    redis.publish(3).await;
    assert!(narrow.receive(limit_count(10), SHORT_WAIT).await.unwrap().is_empty());
    assert!(!narrow.is_idle().await.unwrap());
    redis.run_command::<()>("SREM $:types:billing order.*");
    assert_becomes_idle(&*narrow).await;
}
