//! Finds the primary of a key in a Redis Cluster.
//!
//! The driver's cluster connection is not used, because it reconnects and repeats requests unseen. A read of new entries
//! must run at most once, and the relay's loss detection has to know when its connection has changed.

use crate::{
    connection::{CONNECT_TIMEOUT, connect_client},
    topology::{Address, change_address},
};
use futures_util::{StreamExt, stream};
use redis::{Client, RedisError, RedisResult, Value, from_redis_value_ref};
use std::{
    io,
    sync::{Mutex, PoisonError},
};

const SLOT_COUNT: usize = 16384;
/// So that a node that does not answer delays no lookup.
const CONCURRENT_LOOKUPS: usize = 3;

pub(crate) struct Cluster {
    /// Has the credentials and TLS settings of every node.
    template: Client,
    seeds: Vec<Address>,
    /// The nodes in the last slot map, so that the cluster is found while the seeds are down.
    known_nodes: Mutex<Vec<Address>>,
}

/// A row of `CLUSTER SLOTS`.
struct SlotRange {
    first_slot: usize,
    last_slot: usize,
    /// The primary, then its replicas.
    nodes: Vec<Address>,
}

impl Cluster {
    pub(crate) fn new(template: Client, seeds: Vec<Address>) -> Self {
        Self { template, seeds, known_nodes: Mutex::default() }
    }

    /// The answer can be stale. That node then redirects, and the caller asks again.
    pub(crate) async fn find_primary(&self, key: &str) -> RedisResult<Client> {
        let (slot, ranges) = (compute_slot(key), self.fetch_slot_map().await?);
        let range = ranges.iter().find(|range| (range.first_slot..=range.last_slot).contains(&slot));
        let primary = range.and_then(|range| range.nodes.first());
        let primary = primary.ok_or_else(|| io::Error::other(format!("no node of the cluster serves slot {slot}")))?;
        change_address(&self.template, primary)
    }

    async fn fetch_slot_map(&self) -> RedisResult<Vec<SlotRange>> {
        let mut candidates = self.known_nodes.lock().unwrap_or_else(PoisonError::into_inner).clone();
        candidates.retain(|node| !self.seeds.contains(node));
        candidates.extend_from_slice(&self.seeds);
        // In a fixed order, a node that is cut off from the others could give its stale map every time.
        fastrand::shuffle(&mut candidates);
        let lookups: Vec<_> = candidates.iter().map(|node| self.query_node(node)).collect();
        let mut replies = stream::iter(lookups).buffer_unordered(CONCURRENT_LOOKUPS);
        let mut reported_error: RedisError = io::Error::other("the cluster has no slots").into();
        while let Some(reply) = replies.next().await {
            match reply {
                Ok(ranges) if ranges.is_empty() => {}
                Ok(ranges) => {
                    let mut nodes: Vec<_> = ranges.iter().flat_map(|range| range.nodes.iter().cloned()).collect();
                    nodes.sort_unstable();
                    nodes.dedup();
                    *self.known_nodes.lock().unwrap_or_else(PoisonError::into_inner) = nodes;
                    return Ok(ranges);
                }
                // One node's refusal of the credentials says more than another's outage.
                Err(error) if reported_error.is_io_error() => reported_error = error,
                Err(_) => {}
            }
        }
        Err(reported_error)
    }

    async fn query_node(&self, node: &Address) -> RedisResult<Vec<SlotRange>> {
        let mut connection = connect_client(&change_address(&self.template, node)?, Some(CONNECT_TIMEOUT)).await?;
        let rows: Vec<Value> = redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await?;
        Ok(rows.iter().filter_map(|row| parse_slot_range(row, &node.0)).collect())
    }
}

/// A node with no host in the reply is on the host that answered.
fn parse_slot_range(row: &Value, answering_host: &str) -> Option<SlotRange> {
    let parse_node = |node: &Value| {
        let [host, port, ..] = node.as_sequence()? else { return None };
        let host = from_redis_value_ref::<Option<String>>(host).ok()?.filter(|host| !host.is_empty());
        Some((host.unwrap_or_else(|| answering_host.to_owned()), from_redis_value_ref(port).ok()?))
    };
    let [first_slot, last_slot, nodes @ ..] = row.as_sequence()? else { return None };
    Some(SlotRange {
        first_slot: from_redis_value_ref(first_slot).ok()?,
        last_slot: from_redis_value_ref(last_slot).ok()?,
        nodes: nodes.iter().map(parse_node).collect::<Option<_>>()?,
    })
}

/// As in the Redis Cluster specification: only a key's hash tag counts, if it has one.
fn compute_slot(key: &str) -> usize {
    let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    let hashed = tag.filter(|tag| !tag.is_empty()).unwrap_or(key);
    usize::from(crc16::State::<crc16::XMODEM>::calculate(hashed.as_bytes())) % SLOT_COUNT
}

/// The smallest number whose slot is in the middle half of the `index`th of `count` equal ranges of slots. Nodes that
/// serve equal ranges then get equal shares of the partitions.
pub(crate) fn select_hash_tag(index: usize, count: usize) -> usize {
    let get_slot = |quarter_count: usize| (4 * index + quarter_count) * SLOT_COUNT / (4 * count);
    let slots = get_slot(1)..get_slot(3);
    (0..usize::MAX).find(|tag| slots.contains(&compute_slot(&tag.to_string()))).expect("every slot has a tag")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::MAX_PARTITIONS;

    #[test]
    fn slots_match_the_specification() {
        assert_eq!(compute_slot("123456789"), 0x31C3);
        assert_eq!(compute_slot("a{123456789}b{c}"), 0x31C3);
        assert_ne!(compute_slot("a{}{123456789}"), 0x31C3);
    }

    #[test]
    fn partitions_are_spread_evenly_over_equal_ranges_of_slots() {
        for node_count in 2..=8 {
            for partition_count in 2..=MAX_PARTITIONS {
                let mut shares = vec![0_usize; node_count];
                for index in 0..partition_count {
                    let slot = compute_slot(&select_hash_tag(index, partition_count).to_string());
                    shares[slot * node_count / SLOT_COUNT] += 1;
                }
                let max_deviation = if partition_count % node_count == 0 { 0 } else { 2 };
                let expected_share = partition_count / node_count;
                assert!(shares.iter().all(|share| share.abs_diff(expected_share) <= max_deviation), "{shares:?}");
            }
        }
    }
}
