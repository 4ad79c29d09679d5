use super::{Route, metrics::register_subscriber_counters};
use crate::{
    Sendoff,
    subscriber::{ErrorKind, HandlerError},
};
use metrics::{Counter, Histogram};
use sendoff_core::{Envelope, OffsetDateTime};
use std::time::{Duration, Instant};

/// Latency needs the wall clock, which costs too much to read for every event.
const LATENCY_SAMPLE_INTERVAL: Duration = Duration::from_millis(1);

/// Counts, times and records one executor's attempts.
pub(crate) struct AttemptRecorder {
    sendoff: Sendoff,
    subscriber: String,
    route: Route,
    handled: Counter,
    failed: Counter,
    deferred: Counter,
    duration: Histogram,
    latency: Histogram,
    next_sample_at: Instant,
}

impl AttemptRecorder {
    pub fn new(sendoff: &Sendoff, subscriber: &str, route: Route) -> Self {
        let labels = [("subscriber", subscriber.to_owned()), ("route", route.as_str().to_owned())];
        let [handled, failed, deferred] = register_subscriber_counters(subscriber, route);
        Self {
            sendoff: sendoff.clone(),
            subscriber: subscriber.to_owned(),
            route,
            handled,
            failed,
            deferred,
            duration: metrics::histogram!("sendoff_handler_seconds", &labels),
            latency: metrics::histogram!("sendoff_delivery_seconds", &labels),
            next_sample_at: Instant::now(),
        }
    }

    pub fn record_attempt(&mut self, event: &Envelope, error: Option<&HandlerError>, duration: Duration, now: Instant) {
        let (counter, outcome) = match error.map(|error| error.kind) {
            None => (&self.handled, "handled"),
            Some(ErrorKind::Retry | ErrorKind::Permanent | ErrorKind::Crashed) => (&self.failed, "failed"),
            Some(
                ErrorKind::Later(_)
                | ErrorKind::PauseTenant(_)
                | ErrorKind::TooNew
                | ErrorKind::Unavailable
                | ErrorKind::Undiagnosed,
            ) => (&self.deferred, "deferred"),
            Some(ErrorKind::Untried { .. }) => return,
        };
        counter.increment(1);
        if let Some(error) = error {
            // The dead letter or the retry has the error. A warning for each would flood the log in an outage.
            tracing::debug!(subscriber = self.subscriber, event_id = %event.event_id(), %error, outcome, "an attempt did not succeed");
        }
        self.duration.record(duration);
        if error.is_none() && now >= self.next_sample_at {
            self.next_sample_at = now + LATENCY_SAMPLE_INTERVAL;
            let since = event.deliver_at().unwrap_or_else(|| event.timestamp());
            self.latency.record((OffsetDateTime::now_utc() - since).as_seconds_f64().max(0.0));
        }
        if let Some(trail) = &self.sendoff.0.trail {
            let event = (event.event_id(), event.event_type());
            trail.record_event(
                event,
                Some(&self.subscriber),
                self.route,
                outcome,
                duration,
                error.map(|error| &*error.text),
            );
        }
    }
}
