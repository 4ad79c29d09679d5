//! Where the engine's events come from: the store's log for durable subscribers and relays, or a bus.

pub(crate) mod bus;
pub(crate) mod log;
