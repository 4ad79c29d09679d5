//! The fenced write of progress and delivery rows.

use super::{find_consumer, generate_token};
use crate::{
    clock, delivery_store,
    error::Result,
    event_log,
    sql::{ConnectionExt, RowExt, clamp_to_i64, encode_progress},
    writer::PendingNotifications,
};
use rusqlite::{Connection, params};
use sendoff_core::{CheckpointCommit, CommitOutcome, LaneCommit, Progress};

/// The new values that depend on a lane's stored ones.
struct MergedLane {
    finished: Progress,
    version: u64,
}

/// The caller holds the write lock, so nothing changes between the checks and the writes.
pub(crate) fn commit_checkpoint(
    connection: &Connection,
    pending: &mut PendingNotifications,
    commit: &CheckpointCommit,
) -> Result<CommitOutcome> {
    if !event_log::has_anchor(connection, commit.anchor)? {
        return Ok(CommitOutcome::LeaseLost);
    }
    let merged_lanes = commit.lanes.iter().map(|lane| merge_leased_lane(connection, commit, lane));
    let Some(merged_lanes) = merged_lanes.collect::<Result<Option<Vec<_>>>>()? else {
        return Ok(CommitOutcome::LeaseLost);
    };
    if let Some(types) = &commit.types {
        match find_consumer(connection, &commit.subscriber)? {
            None => return Ok(CommitOutcome::LeaseLost),
            Some(consumer) if consumer.types != *types => return Ok(CommitOutcome::TypesChanged),
            Some(_) => {}
        }
    }
    for (lane, merged) in commit.lanes.iter().zip(&merged_lanes) {
        write_lane(connection, &commit.subscriber, lane, merged)?;
        pending.has_control_change |= lane.releases_lane;
    }
    delivery_store::apply_writes(connection, &commit.subscriber, &commit.writes)?;
    Ok(CommitOutcome::Committed { versions: merged_lanes.iter().map(|lane| lane.version).collect() })
}

pub(crate) fn is_paused(connection: &Connection, consumer: &str) -> Result<bool> {
    Ok(connection.query_value("SELECT paused FROM sendoff_consumers WHERE id = ?", [consumer])?.unwrap_or(false))
}

/// `None` if the lane has another owner or token, or a version below `min_version`.
fn merge_leased_lane(
    connection: &Connection,
    commit: &CheckpointCommit,
    lane: &LaneCommit,
) -> Result<Option<MergedLane>> {
    let sql = "SELECT finished, version FROM sendoff_checkpoints
               WHERE subscriber = ? AND lane = ? AND owner = ? AND token = ? AND version >= ?";
    let min_version = clamp_to_i64(lane.min_version);
    let fence = (commit.subscriber.as_str(), lane.lane, commit.worker.as_bytes(), lane.token, min_version);
    connection.query_first(sql, fence, |row| {
        let mut finished = row.get_progress(0)?;
        finished.merge(&lane.finished);
        Ok(MergedLane { finished, version: row.get_u64(1)? + 1 })
    })
}

fn write_lane(connection: &Connection, subscriber: &str, lane: &LaneCommit, merged: &MergedLane) -> Result<()> {
    let last_event = lane.last_event.as_ref();
    connection.execute_cached(
        "UPDATE sendoff_checkpoints
         SET finished = ?, position = ?, processed = max(processed, ?), last_position = coalesce(?, last_position),
             last_event_id = coalesce(?, last_event_id), last_event_type = coalesce(?, last_event_type),
             memo = coalesce(?, memo), crashes = iif(?, 0, crashes), version = ?, updated_at = ?
         WHERE subscriber = ? AND lane = ?",
        params![
            encode_progress(&merged.finished),
            clamp_to_i64(merged.finished.position()),
            clamp_to_i64(lane.processed),
            last_event.map(|event| clamp_to_i64(event.position)),
            last_event.map(|event| event.event_id.as_bytes()),
            last_event.map(|event| &event.event_type),
            lane.consumer_state,
            lane.clears_crashes,
            clamp_to_i64(merged.version),
            clock::now(),
            subscriber,
            lane.lane,
        ],
    )?;
    if lane.releases_lane {
        let sql = "UPDATE sendoff_checkpoints SET owner = NULL, token = ? WHERE subscriber = ? AND lane = ?";
        connection.execute_cached(sql, (generate_token(connection)?, subscriber, lane.lane))?;
    }
    Ok(())
}
