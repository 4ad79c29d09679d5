//! The in-memory store and in-process bus of the sendoff transactional outbox.

mod bus;
mod store;

pub use bus::MemoryBus;
pub use store::{MemoryStore, MemoryTransaction};
