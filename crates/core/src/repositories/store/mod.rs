//! The one implementation of the repository traits over the storage ports.

mod checkpoints;
mod dlq;
mod failure_recording;
mod histories;
mod lane_update;
mod outbox;

pub(crate) use outbox::skip_entries_with_rows;

use crate::lag::BacklogCache;

/// What a process caches for the repositories of one store. An adapter keeps one, and shares it between its clones.
#[derive(Default)]
pub struct LoopState {
    lanes: lane_update::LaneCache,
    histories: histories::LoopHistories,
    pub(crate) backlog_cache: BacklogCache,
}
