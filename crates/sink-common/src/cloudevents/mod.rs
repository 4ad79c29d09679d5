//! The envelope as a CloudEvent 1.0, and back.
//!
//! A sink sends binary mode: the body is the payload, and a [`Binding`] gives the headers. A consumer rebuilds the
//! envelope with [`Binding::decode_message`]. [`decode_json`] reads structured mode.

mod attributes;
mod binary;
mod structured;

pub use binary::{Binding, CONTENT_TYPE};
pub use structured::decode_json;

/// Why a message is not a CloudEvent that an envelope can hold. It names the attribute, and never repeats the data.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// A required attribute is absent or empty.
    #[error("the CloudEvents attribute `{0}` is missing")]
    Missing(&'static str),
    /// An attribute has the wrong form.
    #[error("the CloudEvents attribute `{name}` must {rule}")]
    Malformed {
        /// The attribute.
        name: String,
        /// What it must be.
        rule: &'static str,
    },
    /// A structured event is not a JSON object.
    #[error("not a JSON object")]
    Json(#[source] serde_json::Error),
    /// A value breaks one of the envelope's limits, or the data is not JSON.
    #[error(transparent)]
    Invalid(#[from] sendoff_core::InvalidInput),
}

impl DecodeError {
    fn from_rule(name: &str, rule: &'static str) -> Self {
        Self::Malformed { name: name.to_owned(), rule }
    }
}
