//! The shared harness, and what only this binary uses.

mod intercepted_bus;
mod intercepted_store;
mod node;
mod telemetry;
mod tenants;

pub use anyhow::Result;
pub use intercepted_bus::open_intercepted;
pub use intercepted_store::intercept_store;
pub use node::Node;
pub use sendoff::{
    BusSubscriber, Envelope, Error, FailureFilter, FailureState, HandlerError, OffsetDateTime, Order, Published,
    RetryPolicy, Routing, Sendoff, Start, Subscriber, repositories::Marked,
};
pub use sendoff_system_tests::{Role, Script};
pub use sendoff_test_harness::*;
pub use std::{sync::Arc, time::Duration};
pub use telemetry::{get_attribute, run_with_telemetry};
pub use tenants::*;
pub use tokio::time::sleep;
