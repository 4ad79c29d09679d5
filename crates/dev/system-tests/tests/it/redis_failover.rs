//! A relay and two replicas of a subscriber, through a failover that loses acknowledged entries.

use crate::{
    bus_replicas::{keep_first_occurrences, wait_for_distinct},
    support::*,
};
use sendoff_test_support::ReplicatedRedis;

async fn check_failover(mut servers: ReplicatedRedis, url_parameters: &str) -> Result<()> {
    let (db, live, late) = (Db::memory(), Probe::default(), Probe::default());
    let url = format!("{}&{url_parameters}", servers.url());
    let open_bus = async || anyhow::Ok(Sendoff::builder().bus(sendoff::open_bus(&url).await?).build()?);
    db.open_migrated().await?;
    let sendoff = db.builder().await?.bus(sendoff::open_bus(&url).await?).build()?;
    let relay = sendoff.worker().relay_retry(fast_retries(1)).start().await?;
    let mut replicas = Vec::new();
    for _ in 0..2 {
        replicas.push(open_bus().await?.worker().listen(live.bus_subscriber("live")).start().await?);
    }
    // Opened now, because a cluster's only address in the URL is that of the primary that fails.
    let late_handle = open_bus().await?;
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    wait_for_distinct(&live, 200).await?;

    servers.stop_replication();
    publish(&sendoff, build_numbered_events("plain", 200..400)).await?;
    wait_for_distinct(&live, 400).await?;
    relay.idle().await;
    assert!(servers.replica.run_command("INFO replication").contains("master_link_status:down"));
    servers.kill_primary();
    publish(&sendoff, build_numbered_events("plain", 400..600)).await?;
    wait_for_distinct(&live, 600).await?;
    assert_once_in_order(&keep_first_occurrences(live.labels()), 600);

    // It reads only what the servers have after the failover.
    let late_worker = late_handle.worker().listen(late.bus_subscriber("late"));
    let mut late_replica = None;
    wait_until("the late subscriber starts", async || {
        late_replica = late_worker.clone().start().await.ok();
        Ok(late_replica.is_some())
    })
    .await?;
    wait_for_distinct(&late, 600).await?;
    relay.idle().await;
    relay.stop().await;
    sendoff.worker().run_until_idle().await?;
    late_replica.expect("it has started").idle().await;
    let mut last_occurrences = keep_first_occurrences(late.labels().into_iter().rev());
    last_occurrences.reverse();
    assert_once_in_order(&last_occurrences, 600);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    assert_eq!(sendoff.admin().status().await?.subscribers.len(), 1);
    Ok(())
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn cluster_failover_loses_no_event() {
    run_scenario(check_failover(ReplicatedRedis::start_cluster(), "partitions=6"));
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn sentinel_failover_loses_no_event() {
    run_scenario(check_failover(ReplicatedRedis::start_sentinel(), ""));
}
