//! Conversions between envelopes and the values that applications publish and handle.

use crate::{Envelope, EnvelopeBuilder, InvalidInput, Payload, PayloadError};
use serde::Serialize;

/// What can be published: an [`Envelope`], its builder, a [`Payload`], or a derived enum of payloads.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be published",
    label = "expected an `Envelope` or a payload",
    note = "pass a value whose type derives `Payload` and `Serialize`, or `Envelope::new(\"event.type\", &value)?`"
)]
pub trait IntoEnvelope {
    /// Builds the event, and checks its [`limits`](crate::limits).
    fn into_envelope(self) -> Result<Envelope, InvalidInput>;
}

impl IntoEnvelope for Envelope {
    #[inline]
    fn into_envelope(self) -> Result<Envelope, InvalidInput> {
        Ok(self)
    }
}

impl IntoEnvelope for EnvelopeBuilder<'_> {
    fn into_envelope(self) -> Result<Envelope, InvalidInput> {
        self.build()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Payload + Serialize> IntoEnvelope for T {
    fn into_envelope(self) -> Result<Envelope, InvalidInput> {
        Envelope::of(&self).build()
    }
}

/// What a handler can take: an [`Envelope`], a [`Payload`], or a derived enum of payloads.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be parsed from an event",
    note = "add `#[derive(Payload, Deserialize)]` and `#[payload(event_type = \"...\")]` to it"
)]
pub trait FromEnvelope: Sized + Send + 'static {
    /// The type patterns that a handler of this type subscribes to.
    const EVENT_TYPES: &'static [&'static str];

    /// Parses `event`, and [upgrades](Payload::upgrades) its payload if that is old.
    fn from_envelope(event: &Envelope) -> Result<Self, PayloadError>;
}

impl FromEnvelope for Envelope {
    const EVENT_TYPES: &'static [&'static str] = &["*"];

    #[inline]
    fn from_envelope(event: &Envelope) -> Result<Self, PayloadError> {
        Ok(event.clone())
    }
}

#[diagnostic::do_not_recommend]
impl<T: Payload> FromEnvelope for T {
    const EVENT_TYPES: &'static [&'static str] = &[T::EVENT_TYPE];

    fn from_envelope(event: &Envelope) -> Result<Self, PayloadError> {
        crate::payload::parse(event)
    }
}

/// What the expansion of `#[derive(Payload)]` refers to.
#[doc(hidden)]
pub mod __derive {
    pub use serde::Serialize;

    pub const fn are_distinct(mut names: &[&str]) -> bool {
        while let [name, later_names @ ..] = names {
            let mut index = 0;
            while index < later_names.len() {
                if are_equal(name.as_bytes(), later_names[index].as_bytes()) {
                    return false;
                }
                index += 1;
            }
            names = later_names;
        }
        true
    }

    /// `==` on slices is not available in a `const fn`.
    const fn are_equal(left: &[u8], right: &[u8]) -> bool {
        let mut index = 0;
        while index < left.len() && index < right.len() && left[index] == right[index] {
            index += 1;
        }
        index == left.len() && index == right.len()
    }
}
