//! Redis users with restricted ACLs.

use crate::fixture::*;
use sendoff_core::{BusCheckpoint, BusError, BusOrder, Envelope, EventBus, RemoteBus, Uuid};
use sendoff_redis_bus::RedisBus;
use sendoff_test_support::Redis;
use std::assert_matches;

/// A bus on the stream of `admin`, for a user with the ACL `rules`.
async fn connect_with_rules(server: &Redis, admin: &Fixture, rules: &str) -> RedisBus {
    admin.run_command::<()>(&format!("ACL SETUSER limited reset on >hunter2 ~$* {rules}"));
    let url = server.url().replace("//", "//limited:hunter2@");
    RedisBus::connect(&format!("{url}?stream={}&max_len=3", admin.stream)).await.unwrap()
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn user_without_multi_or_exec_publishes_each_event_once() {
    let server = Redis::start();
    for rules in ["+@stream +@scripting", "+@stream +@scripting +multi", "+@stream +@scripting +exec"] {
        let admin = Fixture::with_server(&server.url(), "").await;
        let (bus, billing) = (connect_with_rules(&server, &admin, rules).await, admin.subscribe("billing").await);
        // The second batch trims the stream.
        for batch in [build_events(3), build_events(3)] {
            bus.publish(&batch).await.unwrap();
            assert_eq!(admin.get_stream_length(), 3, "{rules}");
            assert_and_acknowledge(&*billing, &batch).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn revoking_multi_from_a_connected_user_duplicates_nothing() {
    let server = Redis::start();
    let admin = Fixture::with_server(&server.url(), "").await;
    let bus = connect_with_rules(&server, &admin, "+@all").await;
    bus.publish(&build_events(1)).await.unwrap();
    admin.run_command::<()>("ACL SETUSER limited -multi");
    bus.publish(&build_events(2)).await.unwrap();
    assert_eq!(admin.get_stream_length(), 3);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn user_without_multi_publishes_nothing_at_maxmemory() {
    let server = Redis::start();
    let admin = Fixture::with_server(&server.url(), "").await;
    let bus = connect_with_rules(&server, &admin, "+@stream +@scripting").await;
    admin.run_command::<()>("CONFIG SET maxmemory 1");
    assert_matches!(bus.publish(&build_events(3)).await, Err(BusError::Unavailable(_)));
    assert_eq!(admin.get_stream_length(), 0);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn denied_command_leaves_no_copy_of_a_dead_letter() {
    let server = Redis::start();
    let admin = Fixture::with_server(&server.url(), "").await;
    let bus = connect_with_rules(&server, &admin, "+@all -xack -xdel").await;
    let billing = try_subscribe(&bus, "billing", "*", BusOrder::PerKey).await.unwrap();
    admin.publish(1).await;
    let message = receive_messages(&*billing, 1).await.remove(0);
    assert_matches!(billing.dead_letter(&message, 1, "no").await, Err(BusError::Misconfigured(_)));
    assert_eq!(admin.run_command::<usize>("XLEN $:dead"), 0);

    admin.run_command::<()>("ACL SETUSER limited +xack");
    billing.dead_letter(&message, 1, "no").await.unwrap();
    let dead_letter = bus.list_dead_letters(None, 1).await.unwrap().remove(0);
    assert_matches!(bus.replay(&[dead_letter.id]).await, Err(BusError::Misconfigured(_)));
    assert_eq!(admin.run_command::<usize>("XLEN $:replay:billing"), 0);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn rules_in_the_error_match_the_manual_and_allow_every_operation() {
    let server = Redis::start();
    let admin = Fixture::with_server(&server.url(), "").await;
    let error =
        connect_with_rules(&server, &admin, "+xlen").await.publish(&build_events(1)).await.unwrap_err().to_string();
    let rules = error.split('`').find(|part| part.starts_with('+')).expect(&error);
    let manual = std::fs::read_to_string("../../docs/redis.md").unwrap();
    assert!(manual.contains(rules), "docs/redis.md lacks {rules}");

    let bus = connect_with_rules(&server, &admin, rules).await;
    let name = "billing".parse().unwrap();
    let subscribe = async |pattern| try_subscribe(&bus, "billing", pattern, BusOrder::PerKey).await;
    let (narrow, wide) = (subscribe("order.*").await.unwrap(), subscribe("*").await.unwrap());
    let batch = ["user.left", "order.paid", "order.sent"]
        .map(|event_type| Envelope::builder(event_type, &()).key(event_type).build().unwrap());
    bus.publish(&batch).await.unwrap();
    let messages = receive_messages(&*narrow, 2).await;
    save_states(&*narrow, &messages).await;
    narrow.dead_letter(&messages[0], 1, "no").await.unwrap();
    narrow.close().await.unwrap();
    assert_and_acknowledge(&*wide, &[batch[0].clone(), batch[2].clone()]).await;
    let dead_letter = bus.list_dead_letters(None, 1).await.unwrap().remove(0);
    assert_eq!(bus.replay(&[dead_letter.id]).await.unwrap(), 1);
    assert_and_acknowledge(&*wide, &batch[1..2]).await;
    assert_becomes_idle(&*wide).await;
    bus.publish(&batch).await.unwrap();
    assert!(bus.has_marker(&bus.create_marker().await.unwrap()).await.unwrap());
    assert_eq!(bus.list_recent_event_ids().await.unwrap().len(), 3);
    let (checkpoint_id, checkpoint) = (Uuid::new_v4(), BusCheckpoint { sequence: 1, position: 6 });
    bus.write_checkpoint(checkpoint_id, checkpoint).await.unwrap();
    assert_eq!(bus.read_checkpoint(checkpoint_id).await.unwrap(), Some(checkpoint));
    assert_eq!(bus.list_subscribers().await.unwrap()[0].lag_events, 3);
    assert!(bus.unsubscribe(&name).await.unwrap());
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn denied_select_is_a_permission_error() {
    let server = Redis::start();
    Fixture::with_server(&server.url(), "").await.run_command::<()>("ACL SETUSER limited on >hunter2 ~* +@all -select");
    let url = format!("{}/1", server.url().replace("//", "//limited:hunter2@"));
    assert_matches!(RedisBus::connect(&url).await, Err(BusError::Misconfigured(text)) if text.contains("+select"));
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn lost_write_is_counted_with_or_without_multi() {
    let server = Redis::start();
    for rules in ["+@all", "+@stream +@scripting"] {
        let admin = Fixture::with_server(&server.url(), "").await;
        let bus = connect_with_rules(&server, &admin, rules).await;
        for expected_count in [0, 1] {
            bus.publish(&build_events(1)).await.unwrap();
            if expected_count == 1 {
                admin.run_command::<()>("DEL $");
            }
            admin.run_command::<()>("CLIENT KILL USER limited");
            bus.publish(&[]).await.unwrap();
            assert_eq!(bus.count_lost_writes().await.unwrap(), expected_count, "{rules}");
        }
    }
}
