//! Every sink, and the relay that feeds them. They share this test binary, because each more costs a link.

#[cfg(feature = "amqp")]
mod amqp;
mod cloudevents;
#[cfg(any(feature = "amqp", feature = "kafka", feature = "nats", feature = "webhook"))]
mod destination;
#[cfg(any(feature = "amqp", feature = "kafka", feature = "webhook"))]
#[allow(dead_code, reason = "each sink uses only a part")]
mod gateway;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
mod relay;
#[cfg(all(feature = "amqp", feature = "kafka", feature = "nats", feature = "webhook"))]
mod urls;
#[cfg(feature = "webhook")]
mod webhook;
