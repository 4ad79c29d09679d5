//! The three repositories, for hand-written loops and tools. They behave alike on every adapter.
//!
//! [`Outbox`], [`DeadLetters`] and [`Checkpoints`] each implement one of the traits and dereference to it, so its
//! methods need no import.

mod outbox;

pub use outbox::Outbox;
pub use sendoff_core::repositories::{
    Checkpoint, CheckpointRepository, DLQRepository, DrainLoop, EntryStatus, FailureStats, Marked, OutboxEntry,
    OutboxRepository, OutboxStats, Saved, SendError,
};

use crate::{Error, Sendoff};
use sendoff_core::{
    Store,
    repositories::provider::{CheckpointProvider, DLQProvider, StoreProvider},
};
use std::ops::Deref;

/// A handle's [`DLQRepository`]: the dead letters of every subscriber, relay, drain and hand-written loop.
#[derive(Clone)]
pub struct DeadLetters {
    sendoff: Sendoff,
}

impl DeadLetters {
    pub(crate) fn new(sendoff: Sendoff) -> Self {
        Self { sendoff }
    }
}

impl DLQProvider for DeadLetters {}

/// A handle's [`CheckpointRepository`]: every consumer's progress.
#[derive(Clone)]
pub struct Checkpoints {
    sendoff: Sendoff,
}

impl Checkpoints {
    pub(crate) fn new(sendoff: Sendoff) -> Self {
        Self { sendoff }
    }
}

impl CheckpointProvider for Checkpoints {}

macro_rules! expose_repository {
    ($type:ty, $repository:path) => {
        impl StoreProvider for $type {
            fn get_store(&self) -> Result<&dyn Store, Error> {
                Ok(&**self.sendoff.store()?)
            }
        }

        impl Deref for $type {
            type Target = dyn $repository;

            fn deref(&self) -> &Self::Target {
                self
            }
        }
    };
}

expose_repository!(Outbox, OutboxRepository);
expose_repository!(DeadLetters, DLQRepository);
expose_repository!(Checkpoints, CheckpointRepository);
