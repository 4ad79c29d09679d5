use crate::{Envelope, EnvelopeParts};

/// What a cancelled or erased event leaves at its position. No consumer gets it.
///
/// Its payload is `null`, and its metadata is a JSON string, which no publisher can write. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tombstone {
    /// The event was cancelled before its `deliver_at`, which is cleared.
    Cancelled,
    /// The event was erased.
    Erased,
}

impl Tombstone {
    /// The payload of every tombstone.
    pub const PAYLOAD: &str = "null";

    /// The metadata that marks this tombstone.
    pub const fn get_metadata(self) -> &'static str {
        match self {
            Self::Cancelled => r#""cancelled""#,
            Self::Erased => r#""erased""#,
        }
    }

    /// `cancelled` or `erased`.
    pub fn as_str(self) -> &'static str {
        self.get_metadata().trim_matches('"')
    }

    /// `event` as this tombstone.
    pub fn apply_to(self, event: &Envelope) -> Envelope {
        let parts = event.parts();
        let deliver_at = parts.deliver_at.filter(|_| self != Self::Cancelled);
        Envelope::from_parts(EnvelopeParts {
            deliver_at,
            metadata: Some(self.get_metadata()),
            payload: Self::PAYLOAD,
            ..parts
        })
    }

    #[inline]
    pub(crate) fn from_metadata(metadata: &str) -> Option<Self> {
        [Self::Cancelled, Self::Erased].into_iter().find(|tombstone| tombstone.get_metadata() == metadata)
    }
}
