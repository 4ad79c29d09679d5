//! The webhook sink of the sendoff transactional outbox: one POST for each event, signed as Standard Webhooks.
//! Applications depend on the `sendoff` crate, with its `webhook` feature.

mod headers;
mod response;
mod sink;

pub use sink::{SECRET_VAR, WebhookSink};
