//! Test helpers and the adapter conformance suite of the sendoff transactional outbox.

mod app;
mod backfills;
pub mod conformance;
mod recording_bus;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod scratch;
mod test_database;

pub use app::TestApp;
pub use backfills::{assert_nets_declared, undeclared_nets};
