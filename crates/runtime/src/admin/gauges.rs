//! The status, through the `metrics` facade.

use super::{Admin, BusSubscriberStatus, Status, SubscriberStatus};
use crate::{Error, telemetry::register_metrics};
use metrics::{describe_gauge, gauge};
use sendoff_core::error_chain;
use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use tokio::time::{sleep, timeout};

/// The gauges are unknown once a refresh has taken this long.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);

struct Gauge<T> {
    name: &'static str,
    description: &'static str,
    get_value: fn(&T) -> f64,
}

const OUTBOX_GAUGES: [Gauge<Status>; 2] = [
    Gauge { name: "sendoff_outbox_events", description: "Events still kept", get_value: |it| it.outbox.events as f64 },
    Gauge {
        name: "sendoff_outbox_oldest_pending_seconds",
        description: "The age of the first event that some consumer has not passed",
        get_value: |it| it.outbox.oldest_pending_seconds.unwrap_or(0.0),
    },
];

const SUBSCRIBER_GAUGES: [Gauge<SubscriberStatus>; 7] = [
    Gauge {
        name: "sendoff_lag_events",
        description: "Pending, retrying and held events; an upper bound while sendoff_lag_capped is 1",
        get_value: |it| it.lag_events_max as f64,
    },
    Gauge {
        name: "sendoff_lag_capped",
        description: "1 if counting the pending events was cut short",
        get_value: |it| f64::from(it.pending_capped),
    },
    Gauge {
        name: "sendoff_lag_seconds",
        description: "How long the oldest unhandled event has been due; +Inf if unknown",
        get_value: |it| it.lag_seconds,
    },
    Gauge { name: "sendoff_retrying", description: "Events that will run again", get_value: |it| it.retrying as f64 },
    Gauge { name: "sendoff_dead_letters", description: "Unresolved dead letters", get_value: |it| it.dead as f64 },
    Gauge {
        name: "sendoff_held_keys",
        description: "Keys that a retrying or dead event holds back",
        get_value: |it| it.held_keys as f64,
    },
    Gauge { name: "sendoff_workers", description: "Live workers", get_value: |it| it.workers.len() as f64 },
];

const BUS_GAUGES: [Gauge<BusSubscriberStatus>; 4] = [
    Gauge {
        name: "sendoff_bus_lag_events",
        description: "Unread and unacknowledged messages; an upper bound while sendoff_bus_lag_capped is 1",
        get_value: |it| it.lag_events as f64,
    },
    Gauge {
        name: "sendoff_bus_lag_capped",
        description: "1 if counting the unread messages was cut short",
        get_value: |it| f64::from(it.lag_capped),
    },
    Gauge {
        name: "sendoff_bus_lag_seconds",
        description: "How long the oldest unhandled message has been on the bus; +Inf if unknown",
        get_value: |it| it.lag_seconds,
    },
    Gauge { name: "sendoff_bus_replicas", description: "Live replicas", get_value: |it| it.replicas as f64 },
];

/// What a set of gauges measures. The sets are refreshed apart, so that an outage of one leaves the other known.
#[derive(Clone, Copy)]
pub(crate) enum GaugeSource {
    Store,
    Bus,
}

/// A gauge's name, and its subscriber if it has one.
type Series = (&'static str, Option<String>);
type Measurements = BTreeMap<Series, f64>;

/// The series that were last set. Those that were never set stay absent, which an alert on `absent` detects.
#[derive(Default)]
pub(super) struct GaugeState(Mutex<Vec<Series>>);

/// Why the gauges have no measured value.
#[derive(Clone, Copy)]
enum UnknownCause {
    /// Ages become +Inf, so that an alert on lag fires.
    RefreshFailed,
    /// Everything becomes NaN, which `max` ignores beside the value of another process.
    WorkerStopped,
}

fn record_gauges<T>(measurements: &mut Measurements, gauges: &[Gauge<T>], subscriber: Option<&String>, status: &T) {
    for Gauge { name, description, get_value } in gauges {
        describe_gauge!(*name, *description);
        measurements.insert((name, subscriber.cloned()), get_value(status));
    }
}

fn set_series((name, subscriber): &Series, value: f64) {
    match subscriber {
        Some(id) => gauge!(*name, "subscriber" => id.clone()).set(value),
        None => gauge!(*name).set(value),
    }
}

/// The gauges of one source. If it is dropped with an `unknown_cause` it makes them unknown, which also covers a
/// cancelled future.
struct GaugeWriter<'a> {
    state: &'a GaugeState,
    status_up_name: &'static str,
    unknown_cause: Option<UnknownCause>,
}

impl GaugeWriter<'_> {
    fn lock_series(&self) -> MutexGuard<'_, Vec<Series>> {
        self.state.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set_measured(&self, measurements: Measurements) {
        let mut last_series = self.lock_series();
        // The facade cannot drop a gauge, and the last lag of a removed subscriber would keep its alert firing.
        for series in last_series.iter().filter(|&series| !measurements.contains_key(series)) {
            set_series(series, 0.0);
        }
        for (series, value) in &measurements {
            set_series(series, *value);
        }
        self.set_status_up(1.0);
        *last_series = measurements.into_keys().collect();
    }

    fn set_unknown(&self, cause: UnknownCause) {
        let last_series = self.lock_series();
        let (status_up, age) = match cause {
            UnknownCause::RefreshFailed => (0.0, f64::INFINITY),
            UnknownCause::WorkerStopped => (f64::NAN, f64::NAN),
        };
        self.set_status_up(status_up);
        for series @ (name, _) in last_series.iter() {
            set_series(series, if name.ends_with("_seconds") { age } else { f64::NAN });
        }
    }

    fn set_status_up(&self, value: f64) {
        describe_gauge!(self.status_up_name, "1 if the last refresh of the gauges succeeded");
        gauge!(self.status_up_name).set(value);
    }
}

impl Drop for GaugeWriter<'_> {
    fn drop(&mut self) {
        if let Some(cause) = self.unknown_cause {
            self.set_unknown(cause);
        }
    }
}

impl Admin {
    /// Reports the status of the store and of the bus through the `metrics` facade, and zeroes the gauges of subscribers
    /// that were removed since the last call. A running worker does so every 15 s.
    ///
    /// If reading either fails, takes over 10 s or is cancelled, its ages become +Inf, its counts NaN, and
    /// `sendoff_status_up` or `sendoff_bus_status_up` 0.
    pub async fn refresh_gauges(&self) -> Result<(), Error> {
        let (store, bus) = tokio::join!(self.refresh_source(GaugeSource::Store), self.refresh_source(GaugeSource::Bus));
        store.and(bus)
    }

    /// Refreshes the gauges of `source` until it is dropped, and then leaves them unknown.
    pub(crate) async fn refresh_gauges_every(&self, source: GaugeSource, interval: Duration) {
        let _writer = self.create_gauge_writer(source, UnknownCause::WorkerStopped);
        loop {
            // The gauges show the failure, and the worker's other calls log an outage.
            if let Err(error) = self.refresh_source(source).await {
                tracing::debug!(error = error_chain(&error), "refreshing the gauges failed");
            }
            sleep(interval).await;
        }
    }

    async fn refresh_source(&self, source: GaugeSource) -> Result<(), Error> {
        register_metrics();
        let Some(mut writer) = self.create_gauge_writer(source, UnknownCause::RefreshFailed) else { return Ok(()) };
        let mut measure = pin!(self.measure_source(source));
        let measurements = match timeout(REFRESH_TIMEOUT, &mut measure).await {
            Ok(measurements) => measurements?,
            Err(_) => {
                writer.set_unknown(UnknownCause::RefreshFailed);
                measure.await?
            }
        };
        writer.set_measured(measurements);
        writer.unknown_cause = None;
        Ok(())
    }

    /// `None` if the handle lacks `source`, which then has no gauges rather than unknown ones.
    fn create_gauge_writer(&self, source: GaugeSource, unknown_cause: UnknownCause) -> Option<GaugeWriter<'_>> {
        let shared = &self.0.0;
        let (state, status_up_name) = match source {
            GaugeSource::Store if shared.store.is_some() => (&shared.admin_state.store_gauges, "sendoff_status_up"),
            GaugeSource::Bus if shared.bus.is_some() => (&shared.admin_state.bus_gauges, "sendoff_bus_status_up"),
            _ => return None,
        };
        Some(GaugeWriter { state, status_up_name, unknown_cause: Some(unknown_cause) })
    }

    async fn measure_source(&self, source: GaugeSource) -> Result<Measurements, Error> {
        let mut measurements = Measurements::new();
        match source {
            GaugeSource::Store => {
                let status = self.status().await?;
                record_gauges(&mut measurements, &OUTBOX_GAUGES, None, &status);
                for subscriber in &status.subscribers {
                    record_gauges(&mut measurements, &SUBSCRIBER_GAUGES, Some(&subscriber.id), subscriber);
                }
            }
            GaugeSource::Bus => {
                for subscriber in &self.bus_status().await?.subscribers {
                    record_gauges(&mut measurements, &BUS_GAUGES, Some(&subscriber.id), subscriber);
                }
            }
        }
        Ok(measurements)
    }
}
