//! What a visitor may see and change.

/// Ordered from the least to the most restricted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    ReadWrite,
    ReadOnly,
    /// Read-only, with no payload, metadata or error text.
    Redacted,
}

impl Access {
    pub fn can_change(self) -> bool {
        self == Self::ReadWrite
    }

    pub fn can_read_payloads(self) -> bool {
        self != Self::Redacted
    }
}
