//! What a [`TestApp`](crate::TestApp) needs of its store beside the ports.

use sendoff_core::{BoxError, Envelope, OffsetDateTime};
use sendoff_memory::MemoryStore;
use std::{any::Any, time::Duration};

pub(crate) type Clock = Box<dyn Fn() -> OffsetDateTime + Send + Sync>;

pub(crate) trait TestDatabase: Any + Send + Sync {
    /// A clock that moves with the store's, for bus subscribers.
    fn share_clock(&self) -> Clock;

    fn advance_clock(&self, duration: Duration) -> Result<(), BoxError>;

    /// The committed events, in the order of the log.
    fn list_events(&self) -> Result<Vec<Envelope>, BoxError>;
}

impl TestDatabase for MemoryStore {
    fn share_clock(&self) -> Clock {
        let store = self.clone();
        Box::new(move || store.read_clock())
    }

    fn advance_clock(&self, duration: Duration) -> Result<(), BoxError> {
        MemoryStore::advance_clock(self, duration);
        Ok(())
    }

    fn list_events(&self) -> Result<Vec<Envelope>, BoxError> {
        Ok(self.events())
    }
}
