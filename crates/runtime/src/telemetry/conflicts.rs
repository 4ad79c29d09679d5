//! Counts the conflicts of a subscriber's transactions, and logs each kind at most once a minute.

use crate::HandlerError;
use metrics::{Counter, counter};
use sendoff_core::{Conflict, Envelope};
use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct ConflictRecorder {
    subscriber: String,
    series: Mutex<[Series; Conflict::ALL.len()]>,
}

struct Series {
    kind: Conflict,
    counter: Counter,
    unlogged_count: u64,
    logged_at: Option<Instant>,
}

impl ConflictRecorder {
    /// Registers the counters at 0.
    pub fn new(subscriber: &str) -> Self {
        let series = Conflict::ALL.map(|kind| {
            let labels = [("subscriber", subscriber.to_owned()), ("kind", kind.as_str().to_owned())];
            let counter = counter!("sendoff_transaction_conflicts_total", &labels);
            counter.increment(0);
            Series { kind, counter, unlogged_count: 0, logged_at: None }
        });
        Self { subscriber: subscriber.to_owned(), series: Mutex::new(series) }
    }

    pub fn record_conflict(&self, kind: Conflict, event: &Envelope, error: &HandlerError) {
        let mut all_series = self.series.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(series) = all_series.iter_mut().find(|series| series.kind == kind) else { return };
        series.counter.increment(1);
        series.unlogged_count += 1;
        if series.logged_at.is_some_and(|logged_at| logged_at.elapsed() < LOG_INTERVAL) {
            return;
        }
        series.logged_at = Some(Instant::now());
        let count = std::mem::take(&mut series.unlogged_count);
        tracing::warn!(
            subscriber = self.subscriber,
            kind = kind.as_str(),
            count,
            event_id = %event.event_id(),
            error = ?error.text,
            "a handler's transaction conflicted with another; retrying without spending an attempt",
        );
    }
}
