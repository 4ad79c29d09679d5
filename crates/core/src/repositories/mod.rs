//! The repository traits, for hand-written loops and tools.
//!
//! Every [`Store`](crate::Store) implements [`OutboxRepository`], [`DLQRepository`] and [`CheckpointRepository`]
//! through one implementation over the storage ports. Any other type may implement them too: a mock, a decorator, or an
//! application's own table.

mod checkpoints;
mod dlq;
mod drain_loop;
mod outbox;
pub mod provider;
mod store;

pub use checkpoints::{Checkpoint, CheckpointRepository, Saved};
pub use dlq::{DLQRepository, FailureStats};
pub use drain_loop::{DrainLoop, SendError};
pub use outbox::{EntryStatus, OutboxEntry, OutboxRepository, OutboxStats};
pub use provider::NamedOutbox;
pub use store::LoopState;
pub(crate) use store::skip_entries_with_rows;

/// The result of a request to change one entry, whose status is an `S`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Marked<S> {
    /// It was changed.
    Done,
    /// There is no entry with that id.
    Unknown,
    /// Its status, which this is, forbids the change.
    Forbidden(S),
}
