//! The keys that each release wrote.
//!
//! `format-1.tsv` is the AOF rewrite of a server that 0.1.0 used, one command a line, without the expired heartbeat and
//! the counters that Redis 6.2 lacks. The subscriber `billing` acknowledged payload 3, crashed with 4, left 5 for a
//! replica with wider types, and never read 6. Payload 2 is replayed; the first entry and a malformed one are dead.
//!
//! `format-2.tsv` is the same of 0.2.0, with two partitions. `billing` left payload 1 for a replica with wider types, and
//! 2 behind it, and failed once on each of 3, 4 and 5.

use crate::fixture::*;
use sendoff_core::{BusCheckpoint, Envelope, EventBus, RemoteBus, from_unix_micros};

async fn load_format_1() -> Fixture {
    load_fixture("reclaim_after=100ms", include_str!("../fixtures/format-1.tsv")).await
}

async fn load_fixture(parameters: &str, commands: &str) -> Fixture {
    let redis = Fixture::new(parameters).await;
    for line in commands.lines() {
        let line = line.replace("sendoff:events", &redis.stream);
        let (command, arguments) = line.split_once('\t').unwrap();
        redis.run_command_with::<()>(command, &arguments.split('\t').map(str::as_bytes).collect::<Vec<_>>());
    }
    redis
}

fn build_first_event() -> Envelope {
    let builder = Envelope::builder_raw("order.placed", r#"{"n":1,"big":9007199254740993}"#)
        .event_id("131276d0-0fd1-44d4-94bf-322a76dbd10e".parse().unwrap())
        .source("shop")
        .timestamp(from_unix_micros(1_799_409_268_310_912))
        .schema_version(2)
        .aggregate("order", "7")
        .tenant_id("acme")
        .deliver_at(from_unix_micros(1_577_836_800_000_000))
        .request_id("r-1");
    builder.build().unwrap()
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn group_resumes_with_its_replayed_pending_waiting_and_unread_entries() {
    let redis = load_format_1().await;
    let billing = redis.subscribe_to_types("billing", "order.*").await;
    let messages = receive_messages(&*billing, 4).await;
    let mut deliveries: Vec<_> = messages.iter().map(|message| (message.event.payload(), message.crashes)).collect();
    // The replay stream has no order relative to the main stream.
    deliveries.sort_by_key(|&(payload, _)| payload != "2");
    assert_eq!(deliveries, [("2", 0), ("4", 1), ("5", 0), ("6", 0)]);
    acknowledge(&*billing, &messages).await;
    assert_and_acknowledge(&*billing, &redis.publish(1).await).await;
    assert_becomes_idle(&*billing).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn new_group_reads_every_entry() {
    let redis = load_format_1().await;
    let messages = receive_messages(&*redis.subscribe("mail").await, 6).await;
    assert_eq!(messages[0].event, build_first_event());
    let payloads: Vec<_> = messages[1..].iter().map(|message| message.event.payload()).collect();
    assert_eq!(payloads, ["2", "3", "4", "5", "6"]);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn dead_letters_are_listed_replayed_and_resolved() {
    let redis = load_format_1().await;
    let [malformed, failed] = &redis.bus.list_dead_letters(None, 10).await.unwrap()[..] else { panic!("expected two") };
    assert_eq!((&malformed.event, &malformed.fields[1]), (&None, &("colour".to_owned(), "red".to_owned())));
    assert_eq!((&*failed.subscriber, failed.attempts, &*failed.error), ("billing", 1, "exit status 1: card declined"));
    assert_eq!(failed.event, Some(build_first_event()));

    let ids = [malformed.id.clone(), failed.id.clone()];
    assert_eq!(redis.bus.replay(&ids).await.unwrap(), 1);
    assert_eq!(redis.bus.resolve(&ids).await.unwrap(), 1);
    let messages = receive_messages(&*redis.subscribe_to_types("billing", "order.*").await, 5).await;
    assert!(messages.iter().any(|message| message.event == build_first_event()));
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn partitions_resume_with_their_states_deferred_keys_and_checkpoint() {
    let redis = load_fixture("partitions=2", include_str!("../fixtures/format-2.tsv")).await;
    let checkpoint = redis.bus.read_checkpoint("361f7a4a-eb39-45fc-8c4e-594b27eb1ab4".parse().unwrap()).await.unwrap();
    assert_eq!(checkpoint, Some(BusCheckpoint { sequence: 1, position: 5 }));
    redis.bus.publish(&[Envelope::builder("order.placed", &6).key("k1").build().unwrap()]).await.unwrap();

    let narrow = redis.subscribe_to_types("billing", "order.placed").await;
    let mut messages = receive_messages(&*narrow, 3).await;
    messages.sort_by(|a, b| a.event.payload().cmp(b.event.payload()));
    assert_eq!(Vec::from_iter(messages.iter().map(|message| message.event.payload())), ["3", "4", "5"]);
    assert!(messages.iter().all(|message| message.state.as_ref().unwrap().contains(r#""attempts":1"#)));
    acknowledge(&*narrow, &messages).await;
    assert!(narrow.receive(limit_count(10), std::time::Duration::ZERO).await.unwrap().is_empty());
    narrow.close().await.unwrap();

    let messages = receive_messages(&*redis.subscribe_to_types("billing", "order.*").await, 3).await;
    assert_eq!(Vec::from_iter(messages.iter().map(|message| message.event.payload())), ["1", "2", "6"]);
}
