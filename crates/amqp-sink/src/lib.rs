//! The AMQP 0-9-1 (RabbitMQ) sink of the sendoff transactional outbox. Applications depend on the `sendoff` crate, with
//! its `amqp` feature.

mod settings;
mod sink;

pub use sink::AmqpSink;
