//! The rules of the ports, as tests for adapter authors.

mod bus;
mod repositories;
mod rule;
mod sink;
mod store;

pub use bus::{BUS_RULES, BusRule};
pub use repositories::*;
pub use sink::{SINK_RULES, SinkDestination, SinkRule};
pub use store::{Blocking, Driver, JOINED_RULES, JoinedRule, STORE_RULES, StoreRule};
