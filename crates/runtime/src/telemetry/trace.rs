//! The spans of a publish and of a handler, with OpenTelemetry's messaging attributes, and the W3C trace context that
//! links them.

use crate::{HandlerError, HandlerResult, subscriber::ErrorKind};
use sendoff_core::Envelope;
use std::collections::HashMap;
use tracing::{
    Span,
    field::{Empty, display},
    level_filters::LevelFilter,
};

const MESSAGING_SYSTEM: &str = "sendoff";

/// The event, if there is only one, and the type that all of `events` have, if there is such a type.
fn describe_events(events: &[Envelope]) -> (Option<&Envelope>, Option<&str>) {
    let first_type = events.first().map(Envelope::event_type);
    let common_type = first_type.filter(|&first| events.iter().all(|event| event.event_type() == first));
    (events.first().filter(|_| events.len() == 1), common_type)
}

pub(crate) fn create_publish_span(events: &[Envelope]) -> Span {
    // With the `log` feature that sqlx turns on, even a span that no one collects has a cost.
    if LevelFilter::current() < LevelFilter::INFO {
        return Span::none();
    }
    let (event, common_type) = describe_events(events);
    tracing::info_span!(
        "sendoff.publish",
        event_type = events.first().map(Envelope::event_type),
        events = events.len(),
        "otel.kind" = "producer",
        "messaging.system" = MESSAGING_SYSTEM,
        "messaging.operation.name" = "publish",
        "messaging.operation.type" = "send",
        "messaging.destination.name" = common_type,
        "messaging.message.id" = event.map(|event| display(event.event_id())),
        "messaging.message.conversation_id" = event.and_then(Envelope::request_id),
        "messaging.batch.message_count" = event.is_none().then_some(events.len() as i64),
        "otel.status_code" = Empty,
        "error.type" = Empty,
    )
}

pub(crate) fn create_handler_span(subscriber: &str, events: &[Envelope], attempt: u32) -> Span {
    if LevelFilter::current() < LevelFilter::INFO {
        return Span::none();
    }
    let (event, common_type) = describe_events(events);
    let (event_id, request_id) = (event.map(|event| display(event.event_id())), event.and_then(Envelope::request_id));
    let span = tracing::info_span!(
        "sendoff.handle",
        subscriber,
        event_type = event.map(Envelope::event_type),
        event_id,
        request_id,
        attempt = event.map(|_| attempt),
        events = event.is_none().then_some(events.len()),
        "otel.kind" = "consumer",
        "messaging.system" = MESSAGING_SYSTEM,
        "messaging.operation.name" = "process",
        "messaging.operation.type" = "process",
        "messaging.destination.name" = common_type,
        "messaging.consumer.group.name" = subscriber,
        "messaging.message.id" = event_id,
        "messaging.message.conversation_id" = request_id,
        "messaging.batch.message_count" = event.is_none().then_some(events.len() as i64),
        "otel.status_code" = Empty,
        "error.type" = Empty,
    );
    #[cfg(feature = "opentelemetry")]
    if !span.is_disabled() {
        link_to_publishers(&span, events);
    }
    span
}

/// `error_type` is one of a few names, and never the error's text.
pub(crate) fn record_span_error(span: &Span, error_type: &str) {
    span.record("otel.status_code", "error").record("error.type", error_type);
}

/// A handler that defers its event has not failed.
#[inline]
pub(crate) fn record_handler_errors<'a>(span: &Span, errors: impl IntoIterator<Item = &'a HandlerError>) {
    let get_error_type = |error: &HandlerError| match error.kind {
        ErrorKind::Retry | ErrorKind::Undiagnosed | ErrorKind::Crashed => Some("retry"),
        ErrorKind::Permanent => Some("permanent"),
        ErrorKind::TooNew => Some("too_new"),
        ErrorKind::Unavailable => Some("unavailable"),
        ErrorKind::Later(_) | ErrorKind::PauseTenant(_) | ErrorKind::Untried { .. } => None,
    };
    if !span.is_disabled()
        && let Some(error_type) = errors.into_iter().find_map(get_error_type)
    {
        record_span_error(span, error_type);
    }
}

/// [`record_handler_errors`] for a batch, which can fail as a whole.
pub(crate) fn record_batch_errors(span: &Span, outcome: &Result<Vec<HandlerResult>, HandlerError>) {
    let event_errors = outcome.iter().flatten().filter_map(|result| result.as_ref().err());
    record_handler_errors(span, outcome.as_ref().err().into_iter().chain(event_errors));
}

/// Links `span` to the context of each event. A span has one parent, so only that of a single event also gets one.
#[cfg(feature = "opentelemetry")]
fn link_to_publishers(span: &Span, events: &[Envelope]) {
    use opentelemetry::{KeyValue, propagation::TextMapPropagator, trace::TraceContextExt};
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    for event in events {
        let carrier: HashMap<String, String> = [Envelope::TRACEPARENT, Envelope::TRACESTATE]
            .into_iter()
            .filter_map(|name| Some((name.to_owned(), event.metadata_value(name)?)))
            .collect();
        let propagator = opentelemetry_sdk::propagation::TraceContextPropagator::new();
        let context = propagator.extract_with_context(&opentelemetry::Context::new(), &carrier);
        let attributes = vec![KeyValue::new("messaging.message.id", event.event_id().to_string())];
        span.add_link_with_attributes(context.span().span_context().clone(), attributes);
        if events.len() == 1 {
            // It fails only where no OpenTelemetry layer is installed, and then there is nothing to link.
            let _ = span.set_parent(context);
        }
    }
}

/// The current span as metadata.
#[cfg(feature = "opentelemetry")]
pub(crate) fn get_trace_context() -> HashMap<String, String> {
    use opentelemetry::propagation::TextMapPropagator;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    let mut carrier = HashMap::new();
    let propagator = opentelemetry_sdk::propagation::TraceContextPropagator::new();
    propagator.inject_context(&Span::current().context(), &mut carrier);
    carrier.retain(|_, value: &mut String| !value.is_empty());
    carrier
}

#[cfg(not(feature = "opentelemetry"))]
pub(crate) fn get_trace_context() -> HashMap<String, String> {
    HashMap::new()
}
