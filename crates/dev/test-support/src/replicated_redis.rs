use crate::{
    Redis,
    server::{POLL, TIMEOUT},
};
use std::{thread::sleep, time::Instant};

const SLOT_COUNT: usize = 16384;
const CLUSTER_PRIMARY_COUNT: usize = 3;
/// By default a primary waits five seconds for more replicas before it sends its data.
const NO_SYNC_DELAY: [&str; 2] = ["--repl-diskless-sync-delay", "0"];

/// Redis servers whose first primary has a replica, which takes over only after [`kill_primary`](Self::kill_primary).
pub struct ReplicatedRedis {
    /// On a cluster, each serves an equal range of the slots, in order.
    pub primaries: Vec<Redis>,
    /// The replica of the first primary.
    pub replica: Redis,
    /// `None` on a cluster.
    pub sentinel: Option<Redis>,
}

impl ReplicatedRedis {
    /// Starts a Redis Cluster of three primaries.
    pub fn start_cluster() -> Self {
        let failover = ["--cluster-replica-no-failover", "yes", "--cluster-replica-validity-factor", "0"];
        let args = [&NO_SYNC_DELAY[..], &failover, &["--cluster-node-timeout", "3000"]].concat();
        let primaries: Vec<_> = (0..CLUSTER_PRIMARY_COUNT).map(|_| Redis::start_cluster_node(&args)).collect();
        let servers = Self { primaries, replica: Redis::start_cluster_node(&args), sentinel: None };
        for (index, primary) in servers.primaries.iter().enumerate() {
            let slots = (0..SLOT_COUNT).filter(|slot| slot * CLUSTER_PRIMARY_COUNT / SLOT_COUNT == index);
            let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
            primary.run_command(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
            primary.run_command(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for (index, node) in servers.list_data_servers().enumerate() {
            for other in servers.list_data_servers().take(index) {
                node.run_command(&format!("CLUSTER MEET 127.0.0.1 {}", other.port()));
            }
        }
        let primary_id = servers.primaries[0].get_cluster_id();
        wait_for_reply(&servers.replica, "CLUSTER NODES", &primary_id);
        servers.replica.run_command(&format!("CLUSTER REPLICATE {primary_id}"));
        servers.wait_for_replication();
        // `CLUSTER SLOTS` leaves a replica out until it has replicated a write.
        servers.primaries[0].run_command("FLUSHALL");
        for node in servers.list_data_servers() {
            wait_for_reply(node, "CLUSTER INFO", "cluster_state:ok");
            wait_for_reply(node, "CLUSTER SLOTS", &format!(":{}\r\n", servers.replica.port()));
        }
        servers
    }

    /// Starts a primary that one sentinel monitors under the name `main`.
    pub fn start_sentinel() -> Self {
        let primary = Redis::start_with(&NO_SYNC_DELAY);
        let port = primary.port().to_string();
        let replica = Redis::start_with(&["--replicaof", "127.0.0.1", &port]);
        let mut servers = Self { primaries: vec![primary], replica, sentinel: None };
        // Otherwise the sentinel would learn of the replica only ten seconds later.
        servers.wait_for_replication();
        let sentinel = servers.primaries[0].start_sentinel();
        wait_for_reply(&sentinel, "SENTINEL REPLICAS main", "master-link-status\r\n$2\r\nok");
        servers.sentinel = Some(sentinel);
        servers
    }

    /// The URL of a bus. On a cluster it has only the address of the first primary.
    pub fn url(&self) -> String {
        match &self.sentinel {
            Some(sentinel) => format!("{}?sentinel=main", sentinel.url()),
            None => format!("{}?cluster=true", self.primaries[0].url()),
        }
    }

    /// The primaries, then the replica.
    pub fn list_data_servers(&self) -> impl Iterator<Item = &Redis> {
        self.primaries.iter().chain([&self.replica])
    }

    /// Waits until the replica has every write so far.
    pub fn wait_for_replication(&self) {
        wait_for_reply(&self.replica, "INFO replication", "master_link_status:up");
        let expected_offset = read_replication_offset(&self.primaries[0]);
        wait_until("the replica's offset", || read_replication_offset(&self.replica) >= expected_offset);
    }

    /// Keeps every later write from the replica, so that a failover loses it.
    pub fn stop_replication(&self) {
        self.wait_for_replication();
        self.primaries[0].run_command("ACL SETUSER default -psync -sync");
        self.primaries[0].run_command("CLIENT KILL TYPE replica");
    }

    /// Ends the first primary with SIGKILL. The servers then detect that, and promote the replica.
    pub fn kill_primary(&mut self) {
        self.primaries[0].kill();
        match &self.sentinel {
            Some(sentinel) => sentinel.run_command("SENTINEL SET main down-after-milliseconds 3000"),
            None => self.replica.run_command("CONFIG SET cluster-replica-no-failover no"),
        };
    }
}

impl Redis {
    /// The id of a cluster's node.
    pub fn get_cluster_id(&self) -> String {
        self.run_command("CLUSTER MYID").lines().last().expect("an id").to_owned()
    }
}

fn read_replication_offset(server: &Redis) -> u64 {
    let info = server.run_command("INFO replication");
    let offset = info.lines().find_map(|line| line.strip_prefix("master_repl_offset:")?.parse().ok());
    offset.expect("a replication offset")
}

fn wait_for_reply(server: &Redis, command: &str, expected_text: &str) {
    wait_until(&format!("{expected_text:?} in {command}"), || server.run_command(command).contains(expected_text));
}

fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting for {description}");
        sleep(4 * POLL);
    }
}
