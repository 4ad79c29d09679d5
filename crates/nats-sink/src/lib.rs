//! The NATS JetStream sink of the sendoff transactional outbox. Applications depend on the `sendoff` crate, with its
//! `nats` feature.

mod ack_inbox;
mod batch;
mod denials;
mod settings;
mod sink;
mod stream_lookup;
mod unanswered_subjects;

pub use sink::NatsSink;
