//! Asks the server whether a subject has a stream, when none has acknowledged an event.

use crate::denials::Denials;
use async_nats::jetstream::{
    self, Context, ErrorCode,
    context::{GetStreamByNameErrorKind, RequestError, RequestErrorKind},
};
use sendoff_core::error_chain;
use std::error::Error;

pub(crate) const LOOKUP_SUBJECT: &str = "$JS.API.STREAM.NAMES";

pub(crate) enum StreamLookup {
    Found(String),
    /// The server lists only the streams of the user's account and domain, so one may still exist elsewhere.
    NotFound,
    /// The account has no JetStream, or cannot reach it.
    Disabled,
    Denied,
    Failed(String),
}

pub(crate) async fn find_stream(context: &Context, denials: &Denials, subject: &str) -> StreamLookup {
    match denials.run_unless_denied(LOOKUP_SUBJECT, context.stream_by_subject(subject)).await {
        None => StreamLookup::Denied,
        Some(Ok(stream)) => StreamLookup::Found(stream),
        Some(Err(error)) if matches!(error.kind(), GetStreamByNameErrorKind::NotFound) => StreamLookup::NotFound,
        Some(Err(error)) if is_jetstream_disabled(&error) => StreamLookup::Disabled,
        Some(Err(error)) => StreamLookup::Failed(error_chain(&error)),
    }
}

fn is_jetstream_disabled(error: &(dyn Error + 'static)) -> bool {
    let code = error.downcast_ref().map(jetstream::Error::error_code);
    code == Some(ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT)
        || error.downcast_ref().map(RequestError::kind) == Some(RequestErrorKind::NoResponders)
        || error.source().is_some_and(is_jetstream_disabled)
}
