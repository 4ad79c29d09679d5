use super::{Item, Origin, Window};
use crate::HandlerError;
use sendoff_core::{CheckpointCommit, OffsetDateTime, OrderingKey, Transition};
use std::{collections::VecDeque, time::Instant};

/// What the dispatcher does with the first item of [`Window::incoming`].
pub(crate) enum Admission {
    /// It may run as soon as no other item of its key is in the window.
    Run,
    /// Earlier events of its key wait outside the window, so it goes to [`Source::hold_item`].
    Hold,
    /// Neither it nor a later item may start until the source has loaded something.
    Wait,
}

/// Which of a source's two tasks have new work.
#[derive(Clone, Copy)]
pub(crate) struct Wakeups {
    pub reader: bool,
    pub coordinator: bool,
}

/// Where a subscriber's events come from, and where their outcomes go: the log, or a bus.
///
/// This is the part without I/O. It only buffers outcomes, and the source's coordinator stores them in batches.
pub(crate) trait Source: Send + 'static {
    type Origin: Origin;

    /// An event becomes a dead letter when this many of its isolated attempts in a row have crashed the process.
    const MAX_CRASH_COUNT: u32;

    /// The time by the clock that the source's due times refer to.
    fn get_time(&self, now: Instant) -> OffsetDateTime;

    /// The most items that the next job may have.
    fn get_max_job_size(&self, _window: &Window<Self::Origin>, _now: Instant) -> usize {
        usize::MAX
    }

    /// Called once for each job. True if its item is a crash suspect, whatever the item's own status says.
    fn take_isolation_flag(&mut self) -> bool {
        false
    }

    fn check_admission(&self, item: &Item<Self::Origin>) -> Admission;

    /// The error with which `item` fails without a call of the handler, if any.
    fn find_rejection(&self, _item: &Item<Self::Origin>) -> Option<HandlerError> {
        None
    }

    fn complete_item(&mut self, item: Item<Self::Origin>, now: Instant);

    /// Takes an item out of the window after `error`. Its key waits, unless `transition` releases it.
    fn fail_item(&mut self, item: Item<Self::Origin>, error: &HandlerError, transition: Transition<'_>, now: Instant);

    /// Takes an item out of the window, to wait behind the earlier events of its key.
    fn hold_item(&mut self, item: Item<Self::Origin>, now: Instant);

    /// [`hold_item`](Self::hold_item) for all the items that waited in the window for one key, in order.
    fn hold_items(&mut self, items: VecDeque<Item<Self::Origin>>, _window: &mut Window<Self::Origin>, now: Instant) {
        for item in items {
            self.hold_item(item, now);
        }
    }

    /// Stores the status that `transition` gives an item that stays in the window.
    fn record_transition(&mut self, item: &mut Item<Self::Origin>, transition: Transition<'_>, now: Instant);

    /// For an item that a job left without an outcome: returns it if it may run again in this process.
    fn retain_item(&mut self, item: Item<Self::Origin>) -> Option<Item<Self::Origin>> {
        Some(item)
    }

    /// The window has no more items of `key`.
    fn release_key(&mut self, key: OrderingKey, now: Instant);

    /// The number of the batch that carries, or will carry, the newest status.
    fn get_pending_batch_number(&self) -> u64;

    /// Called after each change.
    fn take_wakeups(&mut self, window: &Window<Self::Origin>) -> Wakeups;

    /// What a handler's transaction must commit with the effects of `items`. `None` if progress is not in the store.
    fn build_transaction_commit(&self, _items: &[&Item<Self::Origin>], _now: Instant) -> Option<CheckpointCommit> {
        None
    }

    /// The store has committed `commit`, and gave its lanes `versions`. False if that shows an undone commit.
    fn record_versions(&mut self, _commit: &CheckpointCommit, _versions: &[u64], _now: Instant) -> bool {
        true
    }
}
