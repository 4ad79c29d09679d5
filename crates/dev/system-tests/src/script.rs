use sendoff_test_harness::{Db, RedisStream};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// What a node does. Its one argument is this, as JSON.
///
/// An event's type tells a handler how to behave: `hang`, `crash`, `slow`, or `flaky`, which fails its first attempt.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Script {
    /// Its job.
    pub role: Role,
    /// The URL of the store, or of the bus for a [`Role::Listen`].
    pub url: String,
    /// Overrides the default lease.
    pub lease: Option<Duration>,
    /// Overrides the default attempts.
    pub attempts: Option<u32>,
}

impl Script {
    /// A node with `role` on the store of `db`.
    pub fn for_store(db: &Db, role: Role) -> Self {
        Self { role, url: db.url.clone(), ..Self::default() }
    }

    /// A node that listens to `stream`.
    pub fn for_bus(stream: &RedisStream) -> Self {
        Self { role: Role::Listen, url: stream.url.clone(), ..Self::default() }
    }
}

/// A node's job. Its subscriber is named `main`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub enum Role {
    /// Prints `handled LABEL` after each event.
    #[default]
    Handle,
    /// The same, on a bus.
    Listen,
    /// The same in a transaction, which records the label and locks the row of `tally`.
    Transact,
    /// Prints `counted N` after every thousand events.
    Count,
    /// Runs 8 writers that each `transact` a label and its event, over and over, and then print `committed LABEL`.
    Write,
    /// Prunes with no retention, over and over.
    Prune,
    /// Migrates once its input is closed.
    Migrate,
}
