use crate::{Entry, Position, to_unix_micros};
use time::OffsetDateTime;
use uuid::Uuid;

/// Identifies the content of the log up to a position.
///
/// A restore or a failover can give used positions to other events. A reader therefore keeps the anchor of its last
/// [`Page`](crate::Page), and presents it with its next read and with each commit. The store refuses both if its log
/// no longer has that anchor. It accepts any anchor at or below [`pruned`](crate::Bounds::pruned), and so the default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Anchor {
    /// The last position that it covers.
    pub position: Position,
    /// Differs between any two logs that differ at or below `position`.
    pub history_id: i64,
}

impl Anchor {
    /// The anchor of an entry, for a store in which an entry gets its position in the transaction that stores it.
    pub fn from_entry_fields(position: Position, stored_at: OffsetDateTime, event_id: Uuid) -> Self {
        let (high, low) = event_id.as_u64_pair();
        Self { position, history_id: (high ^ low).cast_signed().rotate_left(32) ^ to_unix_micros(stored_at) }
    }
}

impl From<&Entry> for Anchor {
    fn from(entry: &Entry) -> Self {
        Self::from_entry_fields(entry.position, entry.stored_at, entry.event.event_id())
    }
}
