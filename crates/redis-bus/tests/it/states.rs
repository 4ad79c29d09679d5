//! No saved state outlives its message.

use crate::fixture::*;
use sendoff_core::EventBus;
use sendoff_test_support::Redis;

fn count_states(redis: &Fixture) -> usize {
    redis.run_command("HLEN $:states:billing")
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn state_is_deleted_by_acknowledge_dead_letter_and_unsubscribe() {
    let redis = Fixture::new("").await;
    redis.publish(1200).await;
    let first = redis.subscribe("billing").await;
    let messages = receive_messages(&*first, 1200).await;
    save_states(&*first, &messages).await;
    assert_eq!(count_states(&redis), 1200);
    acknowledge(&*first, &messages[..1195]).await;
    save_states(&*first, &messages).await;
    assert_eq!(count_states(&redis), 5);
    first.close().await.unwrap();

    // This replica has saved no state itself, and has not received the last message.
    let second = redis.subscribe("billing").await;
    let redelivered = receive_messages(&*second, 4).await;
    acknowledge(&*second, &[redelivered[0].clone(), messages[1199].clone()]).await;
    assert_eq!(count_states(&redis), 3);
    second.dead_letter(&redelivered[1], 1, "no").await.unwrap();
    assert_eq!(count_states(&redis), 2);

    let dead_letter = redis.bus.list_dead_letters(None, 1).await.unwrap().remove(0);
    redis.bus.replay(&[dead_letter.id]).await.unwrap();
    let replayed = receive_messages(&*second, 1).await;
    save_states(&*second, &replayed).await;
    assert_eq!(count_states(&redis), 3);
    acknowledge(&*second, &replayed).await;
    assert_eq!(count_states(&redis), 2);

    redis.bus.unsubscribe(&"billing".parse().unwrap()).await.unwrap();
    save_states(&*second, &redelivered).await;
    assert_eq!(count_states(&redis), 0);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn state_of_an_entry_that_another_client_acknowledged_or_deleted_is_collected() {
    let redis = Fixture::new("").await;
    let events = redis.publish(40).await;
    let first = redis.subscribe("billing").await;
    let messages = receive_messages(&*first, 40).await;
    save_states(&*first, &messages).await;
    first.close().await.unwrap();
    for (message, command) in messages[1..].iter().zip(["XACK $ billing", "XDEL $"].iter().cycle()) {
        redis.run_command::<()>(&format!("{command} {}", message.id));
    }

    let second = redis.subscribe("billing").await;
    assert_eq!(receive_messages(&*second, 1).await[0].event, events[0]);
    wait_until("one state to remain", async || {
        assert!(second.receive(limit_count(100), SHORT_WAIT).await.unwrap().is_empty());
        count_states(&redis) == 1
    })
    .await;
    assert_eq!(redis.run_command::<Vec<String>>("HKEYS $:states:billing"), [messages[0].id.clone()]);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn acknowledging_messages_without_a_state_runs_only_xack() {
    let server = Redis::start();
    let redis = Fixture::with_server(&server.url(), "reclaim_after=1h").await;
    redis.publish(3).await;
    let billing = redis.subscribe("billing").await;
    let messages = receive_messages(&*billing, 3).await;
    save_states(&*billing, &messages[..1]).await;
    redis.run_command::<()>("CONFIG RESETSTAT");
    acknowledge(&*billing, &messages[1..]).await;
    let statistics: String = redis.run_command("INFO commandstats");
    let is_from_fixture = |line: &&str| line.starts_with("config") || line.starts_with("client");
    let commands = statistics.lines().filter_map(|line| line.strip_prefix("cmdstat_"));
    let commands: Vec<_> = commands.filter(|line| !is_from_fixture(line)).collect();
    assert!(matches!(commands[..], [command] if command.starts_with("xack:calls=1,")), "{commands:?}");
}
