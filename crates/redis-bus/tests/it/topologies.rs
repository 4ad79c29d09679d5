//! Redis Cluster and Sentinel. The system tests fail each over under a relay.

use crate::fixture::*;
use sendoff_core::{BusCheckpoint, BusError, BusOrder, EventBus, RemoteBus, Subscription, Uuid, error_chain};
use sendoff_redis_bus::RedisBus;
use sendoff_test_support::{Redis, ReplicatedRedis};
use std::assert_matches;

/// Creates the user that the manual describes, with `added_rule`, and returns its URL.
fn create_user(servers: &ReplicatedRedis, added_rule: &str) -> String {
    let manual = std::fs::read_to_string("../../docs/redis.md").unwrap();
    assert!(manual.contains(added_rule), "docs/redis.md lacks {added_rule}");
    let command = manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    for server in servers.list_data_servers() {
        server.run_command(&format!("{command} {added_rule}"));
    }
    servers.url().replace("//", "//sendoff:PASSWORD@")
}

async fn assert_misconfigured(url: &str, fix: &str) {
    assert_matches!(RedisBus::connect(url).await, Err(BusError::Misconfigured(text)) if text.contains(fix), "{url}");
}

/// Uses every key of every partition.
async fn assert_every_operation_works(bus: &RedisBus) {
    let (billing, events) = (subscribe(bus).await, build_keyed_events(30));
    bus.publish(&events).await.unwrap();
    let messages = assert_receives_all(&*billing, &events).await;
    save_states(&*billing, &messages).await;
    for message in &messages {
        billing.dead_letter(message, 1, "no").await.unwrap();
    }
    let ids: Vec<_> = bus.list_dead_letters(None, 100).await.unwrap().into_iter().map(|letter| letter.id).collect();
    assert_eq!(bus.replay(&ids).await.unwrap(), 30);
    assert_eq!(bus.list_subscribers().await.unwrap()[0].lag_events, 30);
    acknowledge(&*billing, &assert_receives_all(&*billing, &events).await).await;
    assert_becomes_idle(&*billing).await;
    billing.close().await.unwrap();
    assert!(bus.has_marker(&bus.create_marker().await.unwrap()).await.unwrap());
    let (id, checkpoint) = (Uuid::new_v4(), BusCheckpoint { sequence: 1, position: 30 });
    bus.write_checkpoint(id, checkpoint).await.unwrap();
    assert_eq!(bus.read_checkpoint(id).await.unwrap(), Some(checkpoint));
}

async fn subscribe(bus: &RedisBus) -> Box<dyn Subscription> {
    try_subscribe(bus, "billing", "*", BusOrder::PerKey).await.unwrap()
}

/// Retries during an outage, as the relay does.
async fn assert_delivers(bus: &RedisBus, replica: &dyn Subscription) {
    let events = build_keyed_events(30);
    wait_until("a publish", async || match bus.publish(&events).await {
        Err(BusError::Unavailable(_)) => false,
        outcome => outcome.map(|()| true).unwrap(),
    })
    .await;
    acknowledge(replica, &assert_receives_all(replica, &events).await).await;
}

fn list_keys(server: &Redis, pattern: &str) -> Vec<String> {
    let reply = server.run_command(&format!("KEYS {pattern}"));
    reply.lines().filter(|line| line.starts_with("sendoff:")).map(str::to_owned).collect()
}

/// Moves the slot of the stream of partition 2 of 6, and calls `check` while its keys are on both nodes.
async fn migrate_slot(source: &Redis, target: &Redis, check: impl Future<Output = ()>) {
    let stream = list_keys(source, "sendoff:events:2-of-6:*}").remove(0);
    let slot = source.run_command(&format!("CLUSTER KEYSLOT {stream}")).replace(':', "");
    target.run_command(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", source.get_cluster_id()));
    source.run_command(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", target.get_cluster_id()));
    let migrate_key = |key: &str| source.run_command(&format!("MIGRATE 127.0.0.1 {} {key} 0 60000", target.port()));
    migrate_key(&stream);
    check.await;
    for key in list_keys(source, &format!("{stream}:*")) {
        migrate_key(&key);
    }
    for node in [target, source] {
        node.run_command(&format!("CLUSTER SETSLOT {slot} NODE {}", target.get_cluster_id()));
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn cluster_spreads_partitions_and_the_bus_follows_a_moved_slot_and_a_planned_failover() {
    let cluster = ReplicatedRedis::start_cluster();
    let url = create_user(&cluster, "+cluster|slots");
    assert_misconfigured(&url.replace("PASSWORD", "wrong"), "password").await;
    assert_misconfigured(&url.replace('?', "/1?"), "database 0").await;
    // The slot of the key `a` is on the third node.
    assert_misconfigured(&format!("{}?stream=a", cluster.primaries[0].url()), "`cluster=true`").await;
    assert_every_operation_works(&RedisBus::connect(&format!("{url}&stream=sendoff:events1")).await.unwrap()).await;

    let bus = RedisBus::connect(&format!("{url}&partitions=6")).await.unwrap();
    assert_every_operation_works(&bus).await;
    for primary in &cluster.primaries {
        assert_eq!(list_keys(primary, "sendoff:events:?-of-6:*}").len(), 2);
    }

    let billing = subscribe(&bus).await;
    cluster.primaries[1].run_command("CONFIG SET min-replicas-to-write 9");
    assert_matches!(bus.publish(&build_keyed_events(30)).await, Err(BusError::Unavailable(_)));
    cluster.primaries[1].run_command("CONFIG SET min-replicas-to-write 0");
    assert!(billing.is_idle().await.unwrap(), "the nodes that accept writes got events of a failed publish");

    let reports_outage = async {
        assert_matches!(bus.publish(&build_keyed_events(30)).await, Err(BusError::Unavailable(_)));
        assert_matches!(billing.is_idle().await, Err(BusError::Unavailable(_)));
    };
    migrate_slot(&cluster.primaries[1], &cluster.primaries[2], reports_outage).await;
    assert_delivers(&bus, &*billing).await;
    cluster.replica.run_command("CLUSTER FAILOVER");
    wait_until("the old primary is a replica", async || cluster.primaries[0].run_command("ROLE").contains("slave"))
        .await;
    assert_delivers(&bus, &*billing).await;
    assert_eq!(bus.count_lost_writes().await.unwrap(), 0);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn sentinel_is_found_beside_one_that_is_down_and_has_its_own_credentials() {
    let (servers, mut stopped) = (ReplicatedRedis::start_sentinel(), Redis::start());
    stopped.kill();
    let sentinel = servers.sentinel.as_ref().unwrap();
    sentinel.run_command("ACL SETUSER watcher on >hunter2 +role +sentinel|masters");
    let url = create_user(&servers, "+role").replace('?', "/3?") + "&sentinel_user=watcher&sentinel_password=hunter2";
    assert_misconfigured(&url.replace("hunter2", "wrong"), "`sentinel_password`").await;
    assert_misconfigured(&url.replace("PASSWORD", "wrong"), "password").await;
    assert_misconfigured(&sentinel.url(), "`sentinel=NAME`").await;
    assert_misconfigured(&format!("{}?sentinel=main", servers.replica.url()), "not a sentinel").await;
    assert_misconfigured(&format!("{}?cluster=true", servers.replica.url()), "remove `cluster`").await;
    let error = RedisBus::connect(&url.replace("=main", "=typo")).await.unwrap().publish(&[]).await.unwrap_err();
    assert!(error_chain(&error).contains("`sentinel`"), "{error:?}");

    let url = url.replace(&format!(":{}/", sentinel.port()), &format!(":{}/", stopped.port()));
    let bus = RedisBus::connect(&format!("{url}&nodes=127.0.0.1:{}&partitions=2", sentinel.port())).await.unwrap();
    assert_every_operation_works(&bus).await;
    assert!(servers.primaries[0].run_command("INFO keyspace").contains("db3:"));
    assert!(!format!("{bus:?} {}", bus.name()).contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn tls_applies_to_sentinels_and_cluster_nodes() {
    let (primary, node) = (Redis::start_tls(), Redis::start_tls_cluster_node());
    let sentinel = primary.start_sentinel();
    let urls = [format!("{}?sentinel=main", sentinel.url()), format!("{}?cluster=true", node.url())];
    for url in &urls {
        assert_misconfigured(url, "`ca_file`").await;
    }
    let root_cert = Some(std::fs::read(node.certificate()).unwrap());
    let client = redis::Client::build_with_tls(node.url(), redis::TlsCertificates { client_tls: None, root_cert });
    let mut add_slots = redis::cmd("CLUSTER");
    add_slots.arg("ADDSLOTS").arg(Vec::from_iter(0..16384_u16));
    add_slots.exec(&mut client.unwrap().get_connection().unwrap()).unwrap();

    for (url, server) in urls.iter().zip([&primary, &node]) {
        let bus = RedisBus::connect(&format!("{url}&ca_file={}", server.certificate().display())).await.unwrap();
        wait_until("the server is ready", async || bus.publish(&[]).await.is_ok()).await;
        assert_delivers(&bus, &*subscribe(&bus).await).await;
    }
}
