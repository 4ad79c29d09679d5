//! The lag of a group where Redis does not count it.

use crate::fixture::*;
use sendoff_core::EventBus;

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn unread_entries_are_counted_up_to_a_cap_after_a_deletion() {
    let redis = Fixture::new("").await;
    redis.subscribe("billing").await.close().await.unwrap();
    redis.publish(5).await;
    let deleted_id = redis.run_command::<String>("XADD $ * event_type deleted payload 0");
    redis.run_command::<()>(&format!("XDEL $ {deleted_id}"));
    for (added_count, expected) in [(5, (10, false)), (1100, (1110, true))] {
        redis.publish(added_count).await;
        let billing = redis.bus.list_subscribers().await.unwrap().remove(0);
        assert_eq!((billing.lag_events, billing.lag_capped), expected);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn crashed_replica_stops_counting_and_its_entries_stay_in_the_lag() {
    let redis = Fixture::new("reclaim_after=200ms").await;
    redis.publish(3).await;
    receive_messages(&*redis.subscribe("billing").await, 2).await;
    wait_until("no replica", async || redis.bus.list_subscribers().await.unwrap()[0].replicas == 0).await;
    assert_eq!(redis.bus.list_subscribers().await.unwrap()[0].lag_events, 3);
}
