//! The limits of the subscriber `limited`, the journal of its calls, and the check of one against the other.

mod call_journal;
mod check;

pub use call_journal::{CallJournal, RecordKind};
pub use check::check_limits;

pub struct Limit {
    pub starts_per_second: u32,
    pub max_call_count: usize,
}

/// Near the publishers' highest rate, so that a backlog waits for it but settles soon.
pub const SUBSCRIBER_LIMIT: Limit = Limit { starts_per_second: 100, max_call_count: 5 };
pub const TENANT_LIMIT: Limit = Limit { starts_per_second: 40, max_call_count: 2 };
/// The `concurrency` of every subscriber in each worker.
pub const WORKER_CONCURRENCY: usize = 4;
