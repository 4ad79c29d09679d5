//! The publisher, worker, relay and admin API of the sendoff transactional outbox: all policy, over the ports of
//! `sendoff-core`. Applications depend on the `sendoff` crate, which re-exports this one.
//!
//! Delivery imports point one way: `worker`, then `source`, then `cluster` and `engine`, then `subscriber`.

pub mod admin;
mod cluster;
mod engine;
mod handle;
mod publish;
pub mod repositories;
mod source;
mod subscriber;
mod supervisor;
mod telemetry;
mod wait;
mod worker;

pub use engine::WaitReason;
pub use futures_util::future::BoxFuture;
pub use handle::{Sendoff, SendoffBuilder};
pub use publish::{
    Destination, Published, Receipt, Routing, UnitOfWork, attempt, request_id, with_request_id,
    with_request_id_blocking,
};
pub use sendoff_core::Error;
pub use subscriber::{
    BatchOutcome, BusSubscriber, DeadLetter, HandlerError, HandlerResult, IntoHandler, Order, Rate, RetryPolicy,
    Subscriber, WithState, best_effort, with_state,
};
pub use wait::WaitError;
pub use worker::{RunningWorker, Worker};
