//! The headers of one request: the envelope and the signature.

use bytes::BytesMut;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use sendoff_core::{BoxError, Envelope, OffsetDateTime};
use sendoff_sink_common::cloudevents::Binding;
use standardwebhooks::{HEADER_WEBHOOK_ID, HEADER_WEBHOOK_SIGNATURE, HEADER_WEBHOOK_TIMESTAMP, Webhook};

/// With the ones that the client adds.
const TYPICAL_HEADER_COUNT: usize = 20;
const TYPICAL_VALUE_BYTES: usize = 512;

pub(crate) fn add_headers(headers: &mut HeaderMap, event: &Envelope, signers: &[Webhook]) -> Result<(), BoxError> {
    let (id, timestamp) = (event.event_id().to_string(), OffsetDateTime::now_utc().unix_timestamp());
    let signatures = signers.iter().map(|signer| signer.sign(&id, timestamp, event.payload().as_bytes()));
    let signatures = signatures.collect::<Result<Vec<_>, _>>()?.join(" ");

    // The values share one allocation. Each would otherwise take two, since the client clones them.
    let (mut values, mut first_error) = (BytesMut::with_capacity(TYPICAL_VALUE_BYTES), None);
    headers.reserve(TYPICAL_HEADER_COUNT);
    let mut add_header = |name, value: &str| {
        values.extend_from_slice(value.as_bytes());
        match HeaderValue::from_maybe_shared(values.split().freeze()) {
            Ok(value) => _ = headers.insert(HeaderName::from_static(name), value),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    };
    Binding::HTTP.visit_headers(event, &mut add_header);
    add_header(HEADER_WEBHOOK_ID, &id);
    add_header(HEADER_WEBHOOK_TIMESTAMP, &timestamp.to_string());
    add_header(HEADER_WEBHOOK_SIGNATURE, &signatures);
    first_error.map_or(Ok(()), |error| Err(error.into()))
}
