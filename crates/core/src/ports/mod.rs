//! The storage, bus and sink ports. They hold no policy: an adapter stores what it is given.

mod bus;
mod consumer_store;
mod decorator;
mod delivery_store;
mod event_log;
mod lease_store;
mod setting_store;
mod sink;
mod store;
mod trail_store;
mod transaction;

pub use bus::*;
pub use consumer_store::*;
pub use decorator::*;
pub use delivery_store::*;
pub use event_log::*;
pub use lease_store::*;
pub use setting_store::*;
pub use sink::*;
pub use store::*;
pub use trail_store::*;
pub use transaction::*;
