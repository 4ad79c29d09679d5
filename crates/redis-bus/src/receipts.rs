//! Detects the loss of entries that Redis acknowledged to this process.
//!
//! A crash or failover ends the connection and loses a suffix of the writes, so it is enough to look up the last entry
//! of each closed connection.

use crate::{
    connection::Connection,
    entry::{Entry, parse_entry_id},
};
use redis::RedisResult;
use std::collections::BTreeMap;
use tokio::sync::Mutex;

/// Bounds the memory of a process that only publishes, and so never verifies.
const MAX_RECEIPTS: usize = 64;

#[derive(Default)]
pub(crate) struct Receipts {
    /// The id of the last acknowledged entry, by connection generation.
    entry_ids: Mutex<BTreeMap<u64, (u64, u64)>>,
    /// Locked during a verification.
    loss_count: Mutex<u64>,
}

impl Receipts {
    pub(crate) async fn record_entry(&self, generation: u64, entry_id: &str) {
        let Some(entry_id) = parse_entry_id(entry_id) else { return };
        let mut entry_ids = self.entry_ids.lock().await;
        // Concurrent batches can return in either order.
        let last_id = entry_ids.entry(generation).or_default();
        *last_id = entry_id.max(*last_id);
        if entry_ids.len() > MAX_RECEIPTS {
            entry_ids.pop_first();
        }
    }

    /// Verifies the receipts of closed connections, and returns how many have ever failed.
    pub(crate) async fn count_losses(&self, connection: &Connection, stream: &str) -> RedisResult<u64> {
        let mut loss_count = self.loss_count.lock().await;
        let current_generation = connection.get_generation().await;
        let mut receipts = self.entry_ids.lock().await.clone();
        receipts.retain(|&generation, _| generation < current_generation);
        for (generation, (time, sequence)) in receipts {
            let entry_id = format!("{time}-{sequence}");
            let (entries,): (Vec<Entry>,) =
                connection.query(redis::pipe().xrange(stream, &entry_id, &entry_id)).await?;
            self.entry_ids.lock().await.remove(&generation);
            *loss_count += u64::from(entries.is_empty());
        }
        Ok(*loss_count)
    }
}
