//! The SQL schema of the sendoff transactional outbox, embedded.
//!
//! Script `n` (counted from 1) takes a database from format `n - 1` to format `n`, and records that it did.

/// The PostgreSQL scripts, oldest first, written for the schema `sendoff`.
pub const POSTGRES: &[&str] =
    &[include_str!("../postgres/0001_initial.sql"), include_str!("../postgres/0002_release_0_2.sql")];

/// The SQLite scripts, oldest first. Applying all of them again changes nothing.
pub const SQLITE: &[&str] =
    &[include_str!("../sqlite/0001_initial.sql"), include_str!("../sqlite/0002_release_0_2.sql")];
