//! The span of one call that publishes.

use super::context::attach_trace_context;
use crate::{
    Error,
    telemetry::{create_publish_span, record_span_error},
};
use sendoff_core::Envelope;
use tracing::{Instrument, Span, instrument::Instrumented};

pub(super) struct PublishSpan(Span);

impl PublishSpan {
    /// An event that was published outside any span gets the trace context of this one.
    pub fn start(events: Vec<Envelope>) -> (Self, Vec<Envelope>) {
        let span = create_publish_span(&events);
        let has_context = cfg!(feature = "opentelemetry") && !span.is_disabled();
        let events = if has_context { span.in_scope(|| attach_trace_context(events)) } else { events };
        (Self(span), events)
    }

    pub fn instrument<F: Future>(&self, work: F) -> Instrumented<F> {
        work.instrument(self.0.clone())
    }

    pub fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.in_scope(work)
    }

    pub fn record_error(&self, error: &Error) {
        let error_type = match error {
            Error::Store(_) => "store",
            Error::Bus(_) => "bus",
            _ => "_OTHER",
        };
        record_span_error(&self.0, error_type);
    }

    pub fn finish<T>(self, result: Result<T, Error>) -> Result<T, Error> {
        result.inspect_err(|error| self.record_error(error))
    }
}
