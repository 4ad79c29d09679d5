//! The names of a partition's keys and ids. Stored data depends on them, so they can never change.

use crate::{cluster::select_hash_tag, settings::Settings};
use sendoff_core::Uuid;

/// Separates an id within a partition from the partition's index.
const INDEX_SEPARATOR: char = '@';

/// The keys of one partition. On a cluster they all have one hash slot.
pub(crate) struct Keys {
    pub(crate) index: usize,
    pub(crate) stream: String,
    /// The start of every other key.
    prefix: String,
}

impl Keys {
    pub(crate) fn new(settings: &Settings, index: usize) -> Self {
        let (name, partition_count) = (&settings.stream, settings.partition_count);
        if partition_count > 1 {
            // With the count in the name, a stream never holds entries that were partitioned in two ways.
            let stream = format!("{name}:{index}-of-{partition_count}:{{{}}}", select_hash_tag(index, partition_count));
            return Self { index, prefix: stream.clone(), stream };
        }
        let prefix = if settings.topology.is_cluster() { format!("{name}:{{{name}}}") } else { name.clone() };
        Self { index, stream: name.clone(), prefix }
    }

    /// One of the keys beside the stream. For the key of one subscriber or replica, `suffix` ends in its name.
    pub(crate) fn format_key(&self, suffix: &str) -> String {
        format!("{}:{suffix}", self.prefix)
    }

    pub(crate) fn format_dead_letters_key(&self) -> String {
        self.format_key("dead")
    }

    pub(crate) fn format_markers_key(&self) -> String {
        self.format_key("relays")
    }

    pub(crate) fn format_checkpoint_key(&self, id: Uuid) -> String {
        format!("{}:{id}", self.format_markers_key())
    }

    pub(crate) fn format_replays_key(&self, subscriber: &str) -> String {
        self.format_key("replay:") + subscriber
    }

    /// Followed by a replica's consumer name.
    pub(crate) fn format_heartbeat_prefix(&self) -> String {
        self.format_key("alive:")
    }

    /// Makes the id of a message or dead letter of this partition unique on the bus. Those of partition 0 stay as they are.
    pub(crate) fn qualify_id(&self, id: &mut String) {
        if self.index > 0 {
            id.push(INDEX_SEPARATOR);
            id.push_str(&self.index.to_string());
        }
    }

    /// The id within this partition, if `qualified_id` belongs to it.
    pub(crate) fn select_id<'a>(&self, qualified_id: &'a str) -> Option<&'a str> {
        let (id, index) = split_id(qualified_id)?;
        (index == self.index).then_some(id)
    }
}

/// The id within its partition, and the partition's index.
pub(crate) fn split_id(qualified_id: &str) -> Option<(&str, usize)> {
    match qualified_id.split_once(INDEX_SEPARATOR) {
        Some((id, index)) => Some((id, index.parse().ok()?)),
        None => Some((qualified_id, 0)),
    }
}
