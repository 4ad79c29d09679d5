//! Binary mode: attributes in headers, and the data in the body.

use super::{
    DecodeError,
    attributes::{ATTRIBUTE_COUNT, AttributeBuffers, Attributes, encode_attributes, with_attribute_names},
};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};
use sendoff_core::{Envelope, limits};
use std::borrow::Cow;

/// The media type of every payload.
pub const CONTENT_TYPE: &str = "application/json";

/// With everything outside ASCII, what the HTTP and NATS bindings percent-encode.
const NOT_IN_HEADER: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

macro_rules! prefix_names {
    ($prefix:literal: $($name:literal)*) => { [$(concat!($prefix, $name)),*] };
}

/// How one protocol carries attributes in its headers.
pub struct Binding {
    header_names: [&'static str; ATTRIBUTE_COUNT],
    accepted_prefixes: &'static [&'static str],
    content_type_header: Option<&'static str>,
    is_percent_encoded: bool,
}

impl Binding {
    /// `ce-` headers, percent-encoded.
    pub const HTTP: Self = Self {
        header_names: with_attribute_names!(prefix_names, "ce-"),
        accepted_prefixes: &["ce-"],
        content_type_header: Some("content-type"),
        is_percent_encoded: true,
    };
    /// As HTTP, with the content type in `ce-datacontenttype`.
    pub const NATS: Self = Self { content_type_header: Some("ce-datacontenttype"), ..Self::HTTP };
    /// `ce_` headers, in UTF-8.
    pub const KAFKA: Self = Self {
        header_names: with_attribute_names!(prefix_names, "ce_"),
        accepted_prefixes: &["ce_"],
        content_type_header: Some("content-type"),
        is_percent_encoded: false,
    };
    /// `cloudEvents_` headers, in UTF-8. The sender puts [`CONTENT_TYPE`] in the message's property.
    pub const AMQP: Self = Self {
        header_names: with_attribute_names!(prefix_names, "cloudEvents_"),
        accepted_prefixes: &["cloudevents_", "cloudevents:"],
        content_type_header: None,
        is_percent_encoded: false,
    };

    /// Calls `visit` with the name and the value of each header for `event`. The body is its payload.
    pub fn visit_headers(&self, event: &Envelope, mut visit: impl FnMut(&'static str, &str)) {
        let mut buffers = AttributeBuffers::default();
        for (name, value) in self.header_names.into_iter().zip(&encode_attributes(event, &mut buffers)) {
            match value {
                Some(value) if self.is_percent_encoded => {
                    visit(name, &Cow::from(utf8_percent_encode(value, NOT_IN_HEADER)))
                }
                Some(value) => visit(name, value),
                None => {}
            }
        }
        if let Some(name) = self.content_type_header {
            visit(name, CONTENT_TYPE);
        }
    }

    /// Those headers as a list.
    pub fn encode_headers(&self, event: &Envelope) -> Vec<(&'static str, String)> {
        let mut headers = Vec::with_capacity(ATTRIBUTE_COUNT + 1);
        self.visit_headers(event, |name, value| headers.push((name, value.to_owned())));
        headers
    }

    /// Rebuilds the envelope from a message's headers and body. Headers without the binding's prefix are ignored.
    ///
    /// The body must be JSON, or empty for `null`. Another producer's event is mapped as in
    /// [`decode_json`](super::decode_json).
    pub fn decode_message(
        &self,
        headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
        body: &[u8],
    ) -> Result<Envelope, DecodeError> {
        let mut attributes = Attributes::default();
        for (name, value) in headers {
            let name = name.as_ref().to_ascii_lowercase();
            if let Some(name) = self.accepted_prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)) {
                let value =
                    self.decode_value(value.as_ref()).ok_or_else(|| DecodeError::from_rule(name, "be UTF-8"))?;
                attributes.0.insert(name.to_owned(), value.into());
            }
        }
        let data = str::from_utf8(body).map_err(|_| DecodeError::from_rule("data", "be JSON in UTF-8"))?;
        attributes.into_envelope(if data.is_empty() { "null" } else { data }, limits::MAX_PAYLOAD_BYTES)
    }

    fn decode_value(&self, value: &[u8]) -> Option<String> {
        let bytes = if self.is_percent_encoded { percent_decode(&unquote(value)).collect() } else { value.to_vec() };
        String::from_utf8(bytes).ok()
    }
}

/// Undoes HTTP's quoted string, which older producers use in place of percent-encoding.
fn unquote(value: &[u8]) -> Cow<'_, [u8]> {
    let [b'"', quoted @ .., b'"'] = value else { return value.into() };
    let mut bytes = quoted.iter().copied();
    std::iter::from_fn(|| bytes.next().and_then(|byte| if byte == b'\\' { bytes.next() } else { Some(byte) })).collect()
}
