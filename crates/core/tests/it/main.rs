//! The envelope, payloads and the value types that the ports share.

mod envelope;
mod json;
mod limits;
mod payload;
mod progress;
mod transition;
mod type_filter;
