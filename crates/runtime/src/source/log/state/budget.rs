//! Bounds the window. Each way into it has its own budget, so that one kind of item cannot keep out another.

use crate::engine::WindowSize;
use sendoff_core::Envelope;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Budget {
    /// Events from pages of the log.
    Log,
    /// Retries and replays.
    Due,
    /// Held rows of key queues.
    Queued,
    Delayed,
}

impl Budget {
    pub const ROWS: [Self; 3] = [Self::Due, Self::Queued, Self::Delayed];
}

pub(super) struct Budgets {
    used: [WindowSize; 4],
    /// That of [`Budget::Log`]. Each of the others is half of it.
    max_log_size: WindowSize,
}

impl Budgets {
    pub fn new(max_log_size: WindowSize) -> Self {
        Self { used: Default::default(), max_log_size }
    }

    #[inline]
    pub fn get_used(&self, budget: Budget) -> WindowSize {
        self.used[budget as usize]
    }

    #[inline]
    pub fn get_used_mut(&mut self, budget: Budget) -> &mut WindowSize {
        &mut self.used[budget as usize]
    }

    /// The last page or fetch may exceed it.
    #[inline]
    pub fn get_max(&self, budget: Budget) -> WindowSize {
        let WindowSize { count, bytes } = self.max_log_size;
        if budget == Budget::Log { self.max_log_size } else { WindowSize { count: count / 2, bytes: bytes / 2 } }
    }

    #[inline]
    pub fn has_capacity(&self, budget: Budget) -> bool {
        let (used, max) = (self.get_used(budget), self.get_max(budget));
        used.count < max.count && used.bytes < max.bytes
    }

    pub fn is_half_used(&self, budget: Budget) -> bool {
        let (used, max) = (self.get_used(budget), self.get_max(budget));
        used.count >= max.count / 2 || used.bytes >= max.bytes / 2
    }

    #[inline]
    pub fn count_items(&self) -> usize {
        self.used.iter().map(|used| used.count).sum()
    }

    /// The size of `event` as a number of items, which is above 1 for an event that is large.
    #[inline]
    pub fn weigh_event(&self, event: &Envelope) -> usize {
        (event.size() / (self.max_log_size.bytes / self.max_log_size.count)).max(1)
    }
}
