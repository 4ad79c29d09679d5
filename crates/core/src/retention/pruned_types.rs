//! Which types the pruned events had, so that a reset can tell whether any was the consumer's.

use super::state::RetentionState;
use crate::{Header, OffsetDateTime, Position, Store, StoreError, TypeFilter, to_unix_micros};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Bounds the size of the setting. Further types count as unknown.
const MAX_TYPE_COUNT: usize = 1000;

/// It is written before each deletion, so it can also cover entries that are still in the log.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct PrunedTypes {
    /// It covers every position up to and including this one.
    last_position: Position,
    by_type: BTreeMap<String, Extent>,
    /// The events that may have had any type.
    unknown: Option<Extent>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Extent {
    first_position: Position,
    last_position: Position,
    /// In Unix microseconds.
    last_stored_at: i64,
}

impl Extent {
    fn merge(self, other: Option<Self>) -> Self {
        let other = other.unwrap_or(self);
        Self {
            first_position: self.first_position.min(other.first_position),
            last_position: self.last_position.max(other.last_position),
            last_stored_at: self.last_stored_at.max(other.last_stored_at),
        }
    }
}

/// Where the events that a consumer needs begin.
#[derive(Clone, Copy)]
pub(crate) enum LowerBound {
    After(Position),
    StoredSince(OffsetDateTime),
}

impl PrunedTypes {
    /// Covers the positions through `pruned` that were deleted without a record, as version 0.1.0 did.
    pub fn record_unknown_types(&mut self, pruned: Position, now: OffsetDateTime) {
        if self.last_position < pruned {
            let first_position = self.last_position + 1;
            let extent = Extent { first_position, last_position: pruned, last_stored_at: to_unix_micros(now) };
            self.unknown = Some(extent.merge(self.unknown));
            self.last_position = pruned;
        }
    }

    /// `headers` are those of all kept entries through `last_position`.
    pub fn record_headers(&mut self, headers: &[Header], last_position: Position) {
        for &Header { position, stored_at, ref event_type, .. } in headers {
            let last_stored_at = to_unix_micros(stored_at);
            let extent = Extent { first_position: position, last_position: position, last_stored_at };
            if let Some(recorded) = self.by_type.get_mut(event_type) {
                *recorded = extent.merge(Some(*recorded));
            } else if self.by_type.len() < MAX_TYPE_COUNT {
                self.by_type.insert(event_type.clone(), extent);
            } else {
                self.unknown = Some(extent.merge(self.unknown));
            }
        }
        self.last_position = self.last_position.max(last_position);
    }

    pub fn has_types_above(&self, types: &TypeFilter, position: Position) -> bool {
        self.iter_extents(types).any(|extent| extent.last_position > position)
    }

    fn iter_extents(&self, types: &TypeFilter) -> impl Iterator<Item = &Extent> {
        let matching = self.by_type.iter().filter(|(event_type, _)| types.matches(event_type));
        matching.map(|(_, extent)| extent).chain(&self.unknown)
    }
}

/// Whether an event of `types`, from `lower_bound` through `pruned`, was or may have been deleted.
///
/// `pruned` is from the [bounds](crate::Bounds), read before the call.
pub(crate) async fn has_pruned_events(
    store: &dyn Store,
    types: &TypeFilter,
    lower_bound: LowerBound,
    pruned: Position,
) -> Result<bool, StoreError> {
    let mut pruned_types = RetentionState::load(store).await?.0.pruned_types;
    pruned_types.record_unknown_types(pruned, store.get_time().await?);
    let is_needed = |extent: &Extent| match lower_bound {
        LowerBound::After(position) => extent.last_position.min(pruned) > position,
        LowerBound::StoredSince(time) => extent.last_stored_at >= to_unix_micros(time),
    };
    Ok(pruned_types.iter_extents(types).any(|extent| extent.first_position <= pruned && is_needed(extent)))
}
