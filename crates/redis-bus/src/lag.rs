//! Adds up each subscriber's lag over the partitions.

use crate::{partition::Partition, scripts::MEASURE_LAG};
use futures_util::future::try_join_all;
use redis::RedisResult;
use sendoff_core::BusSubscriberStatus;
use std::collections::BTreeMap;

pub(crate) async fn measure_subscribers(partitions: &[Partition]) -> RedisResult<Vec<BusSubscriberStatus>> {
    let mut totals: BTreeMap<String, BusSubscriberStatus> = BTreeMap::new();
    for share in try_join_all(partitions.iter().map(measure_partition)).await?.into_iter().flatten() {
        let total = totals.entry(share.id.clone()).or_default();
        total.id = share.id;
        total.lag_events += share.lag_events;
        total.lag_capped |= share.lag_capped;
        total.lag_seconds = total.lag_seconds.max(share.lag_seconds);
        // Each replica joins every partition.
        total.replicas = total.replicas.max(share.replicas);
    }
    Ok(totals.into_values().collect())
}

async fn measure_partition(Partition { keys, connection, .. }: &Partition) -> RedisResult<Vec<BusSubscriberStatus>> {
    let mut script = MEASURE_LAG.key(&keys.stream);
    script.arg(keys.format_replays_key("")).arg(keys.format_heartbeat_prefix());
    let rows: Vec<(Vec<u8>, u64, bool, u64, u64)> = connection.run_script(&script).await?;
    let statuses = rows.into_iter().map(|(name, lag_events, lag_capped, age_millis, replicas)| BusSubscriberStatus {
        id: String::from_utf8_lossy_owned(name),
        lag_events,
        lag_capped,
        lag_seconds: age_millis as f64 / 1000.0,
        replicas,
    });
    Ok(statuses.collect())
}
