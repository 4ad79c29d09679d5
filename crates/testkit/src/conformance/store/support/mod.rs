//! The store under test, and the steps that many rules share.

mod concurrency;
mod fixtures;
mod lease;
mod test_store;

pub use concurrency::*;
pub use fixtures::*;
pub use lease::Lease;
pub use std::time::Duration;
pub use test_store::TestStore;

use sendoff_core::{Entry, Failure, Limit, Position, error_chain};
use std::{error::Error, panic::Location};

/// Longer than any rule runs.
pub const HOUR: Duration = Duration::from_secs(3600);
/// More than any rule stores.
pub const NO_LIMIT: Limit = Limit { count: 10_000, bytes: 1 << 30 };

/// An error that no rule expects, with the source location that received it.
pub struct UnexpectedError(pub String);

impl<E: Error + 'static> From<E> for UnexpectedError {
    #[track_caller]
    fn from(error: E) -> Self {
        Self(format!("{} (at {})", error_chain(&error), Location::caller()))
    }
}

pub type RuleResult<T = ()> = Result<T, UnexpectedError>;

/// False for the error of a provided method, which is how a store leaves out an optional feature.
pub fn check_support<T>(result: Result<T, sendoff_core::StoreError>) -> RuleResult<bool> {
    match result {
        Err(sendoff_core::StoreError::Misconfigured(reason)) if reason.contains("does not implement") => {
            eprintln!("leaving out the rule of an optional method: {reason}");
            Ok(false)
        }
        result => Ok(result.map(|_| true)?),
    }
}

pub fn get_positions(entries: &[Entry]) -> Vec<Position> {
    entries.iter().map(|entry| entry.position).collect()
}

pub fn get_row_positions(rows: &[Failure]) -> Vec<Position> {
    rows.iter().map(|row| row.entry.position).collect()
}

pub fn collect_sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort();
    items
}
