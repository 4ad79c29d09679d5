//! Finds an event by its id with no index on it: four bytes for each position, in blocks that are written once.

use crate::{
    driver::{Driver, Value, query_json},
    error::Result,
    sql::ConnectionExt,
};
use rusqlite::Connection;
use sendoff_core::{OutboxId, StoreError};
use std::collections::HashMap;
use uuid::Uuid;

/// Positions in a block. It is a part of the stored format, as is [`compute_fingerprint`].
const BLOCK_SIZE: i64 = 8192;

/// Depends on every byte, because callers may choose ids that differ only at one end.
fn compute_fingerprint(event_id: Uuid) -> [u8; 4] {
    let (high, low) = event_id.as_u64_pair();
    let folded = high ^ low;
    (((folded >> 32) ^ folded) as u32).to_le_bytes()
}

/// Writes the blocks that the new entries from `first` to `last` completed.
pub(super) async fn write_completed_blocks(
    driver: &mut impl Driver,
    first: OutboxId,
    last: OutboxId,
) -> Result<(), StoreError> {
    for block_number in (first - 1) / BLOCK_SIZE..last / BLOCK_SIZE {
        let start = block_number * BLOCK_SIZE;
        // An earlier row that cannot be read must not fail this publish.
        let sql = "SELECT json_group_object(id, hex(event_id)) AS value FROM sendoff_outbox
                   WHERE id > ? AND id <= ? AND typeof(event_id) = 'blob' AND length(event_id) = 16";
        let rows: HashMap<OutboxId, Uuid> =
            query_json(driver, sql, &[start.into(), (start + BLOCK_SIZE).into()]).await?;
        let mut block = vec![[0; 4]; BLOCK_SIZE as usize];
        for (id, event_id) in rows {
            block[(id - start - 1) as usize] = compute_fingerprint(event_id);
        }
        let sql = "INSERT OR REPLACE INTO sendoff_fingerprints (start, fingerprints) VALUES (?, ?)";
        driver.execute(sql, &[start.into(), Value::Blob(block.as_flattened())]).await?;
    }
    Ok(())
}

/// The entries that carry this event, in order.
pub(super) fn find_outbox_ids(connection: &Connection, event_id: Uuid) -> Result<Vec<OutboxId>> {
    let mut found = Vec::new();
    let mut scan_range = |after: i64, through: i64| -> Result<()> {
        let sql = "SELECT id FROM sendoff_outbox WHERE id > ? AND id <= ? AND event_id = ? ORDER BY id";
        found
            .extend(connection.query_all(sql, (after, through, event_id.as_bytes()), |row| Ok(row.get::<_, i64>(0)?))?);
        Ok(())
    };
    let (expected, mut covered_through) = (compute_fingerprint(event_id), 0);
    connection.query_all("SELECT start, fingerprints FROM sendoff_fingerprints ORDER BY start", [], |row| {
        let start: i64 = row.get(0)?;
        // A block is missing if plain SQL inserted its last entry.
        scan_range(covered_through, start)?;
        let block = row.get_ref(1)?.as_blob().unwrap_or_default().as_chunks::<4>().0;
        covered_through = start.saturating_add(block.len() as i64);
        if block.contains(&expected) {
            for (before, _) in (start..covered_through).zip(block).filter(|(_, candidate)| **candidate == expected) {
                scan_range(before, before + 1)?;
            }
        }
        Ok(())
    })?;
    scan_range(covered_through, i64::MAX)?;
    Ok(found)
}

/// Deletes the blocks that lie entirely at or below `pruned`.
pub(super) fn delete_blocks(connection: &Connection, pruned: OutboxId) -> Result<()> {
    connection.execute_cached("DELETE FROM sendoff_fingerprints WHERE start <= ?", [pruned - BLOCK_SIZE])?;
    Ok(())
}
