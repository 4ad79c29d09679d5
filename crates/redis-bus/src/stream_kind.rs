use crate::entry::is_entry_id;

/// As in `group.lua`.
const REPLAY_ID_PREFIX: &str = "replay:";

/// The two streams that a subscriber reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StreamKind {
    /// Its own replayed dead letters.
    Replays,
    /// The stream that every subscriber shares.
    Events,
}

impl StreamKind {
    /// In the order of delivery.
    pub(crate) const ALL: [Self; 2] = [Self::Replays, Self::Events];

    pub(crate) fn format_message_id(self, entry_id: &str) -> String {
        match self {
            Self::Replays => format!("{REPLAY_ID_PREFIX}{entry_id}"),
            Self::Events => entry_id.to_owned(),
        }
    }

    /// The entry id in `message_id`, if that is a well-formed id of a message from this stream.
    pub(crate) fn parse_message_id(self, message_id: &str) -> Option<&str> {
        let entry_id = match self {
            Self::Replays => message_id.strip_prefix(REPLAY_ID_PREFIX)?,
            Self::Events => message_id,
        };
        is_entry_id(entry_id).then_some(entry_id)
    }
}
