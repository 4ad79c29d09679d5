use sendoff_core::{Entry, Limit};

/// The remainder of a [`Limit`].
pub(super) struct Budget(Limit);

impl Budget {
    /// The first entry is admitted whatever its size.
    pub(super) fn new(limit: Limit) -> Self {
        Self(Limit { bytes: limit.bytes.max(1), ..limit })
    }

    /// Charges `entry` to the budget. False if the budget was already exhausted.
    pub(super) fn try_admit(&mut self, entry: &Entry) -> bool {
        let Limit { count, bytes } = self.0;
        self.0 = Limit { count: count.saturating_sub(1), bytes: bytes.saturating_sub(entry.event.size()) };
        count > 0 && bytes > 0
    }
}
