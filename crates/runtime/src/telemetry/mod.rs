//! Spans, metrics, the trail, and logging that does not repeat itself during an outage.

mod attempts;
mod conflicts;
mod instrumented_store;
mod metrics;
mod outage;
mod timed_transaction;
mod trace;
mod trail;

pub(crate) use attempts::AttemptRecorder;
pub(crate) use conflicts::ConflictRecorder;
pub(crate) use instrumented_store::{STORE_TIMEOUT, get_stage_timeout, instrument_store, run_with_timeout};
pub(crate) use metrics::{count_dead_letters, register_backfill_counters, register_metrics};
pub(crate) use outage::Outage;
pub(crate) use trace::{
    create_handler_span, create_publish_span, get_trace_context, record_batch_errors, record_handler_errors,
    record_span_error,
};
pub(crate) use trail::{Trail, UncommittedEvents};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Outbox,
    Bus,
}

impl Route {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Outbox => "outbox",
            Self::Bus => "bus",
        }
    }
}
