//! The conformance suites, and the behaviour that is specific to the SQLite store.

mod conformance;
mod delivery_store;
mod event_log;
mod fixture;
mod group_commit;
mod isolation;
mod joined;
mod locking;
mod opening;
mod replacement;
mod repositories;
mod schema;
mod transaction;
