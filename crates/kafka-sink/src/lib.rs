//! The Kafka sink of the sendoff transactional outbox. Applications depend on the `sendoff` crate, with its `kafka`
//! feature.

mod pending_batch;
mod producer;
mod settings;
mod sink;

pub use sink::KafkaSink;
