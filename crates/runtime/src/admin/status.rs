use super::{Admin, ConfiguredLimits, configured_limits::list_limits, format_duration};
use crate::{Error, WaitReason, engine::list_wait_reasons, repositories::Checkpoint};
use sendoff_core::{
    Consumer, ConsumerKind, FailureState, OffsetDateTime, Position, TypeFilter,
    lag::{ConsumerLag, LagReport, measure_age, measure_lag},
};
use serde::Serialize;
use std::time::Duration;

/// The outbox and every consumer, at one moment.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The store's time.
    #[serde(with = "time::serde::rfc3339")]
    pub at: OffsetDateTime,
    /// The log.
    pub outbox: OutboxStatus,
    /// Subscribers, relays and drains, sorted by id.
    pub subscribers: Vec<SubscriberStatus>,
}

/// The log as a whole.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct OutboxStatus {
    /// Events ever published: the last position.
    pub head: Position,
    /// Events still kept.
    pub events: u64,
    /// Kept events that some consumer has not passed; all of them if there is no consumer.
    pub pending: u64,
    /// The age of the first of those.
    pub oldest_pending_seconds: Option<f64>,
    /// The consumers that have not passed it. Retention can drop nothing newer until they do.
    pub retention_waits_for: Vec<String>,
}

/// One consumer.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct SubscriberStatus {
    /// Its name.
    pub id: String,
    /// What it is.
    pub kind: ConsumerKind,
    /// The types that it takes.
    pub types: TypeFilter,
    /// Whether an operator paused it.
    pub paused: bool,
    /// Events of its types that are due and that it has not tried yet, apart from held ones.
    pub pending: u64,
    /// Counting `pending` was cut short, so there may be more.
    pub pending_capped: bool,
    /// Events that failed or were deferred, and will run again.
    pub retrying: u64,
    /// Dead letters.
    pub dead: u64,
    /// Events that wait behind an earlier one of their key.
    pub held: u64,
    /// Keys that a retrying or dead event holds back.
    pub held_keys: u64,
    /// Events whose `deliver_at` has not come.
    pub delayed: u64,
    /// `pending`, `retrying` and `held` together.
    pub lag_events: u64,
    /// The most that `lag_events` can be. It is higher only if `pending_capped` is set.
    pub lag_events_max: u64,
    /// How long the oldest of those has been due; 0 if there are none.
    ///
    /// If `lag_unknown` is set it is infinite, which exceeds every threshold and is `null` in JSON.
    pub lag_seconds: f64,
    /// The search for the oldest pending event reached its limit. The next call on the same handle continues it.
    pub lag_unknown: bool,
    /// The limits and pauses that have held back its events within the last few seconds. Empty if it has no lag.
    pub waiting_for: Vec<WaitReason>,
    /// Its rate and concurrency limits.
    pub limits: ConfiguredLimits,
    /// It has passed everything up to and including this position.
    pub position: Position,
    /// Events handled.
    pub processed: u64,
    /// When it last stored progress.
    #[serde(with = "time::serde::rfc3339")]
    pub updated_at: OffsetDateTime,
    /// The names of its live workers.
    pub workers: Vec<String>,
}

/// What [`Status::problems`] tolerates of each consumer. The default is no dead letters and 5 minutes of lag.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Thresholds {
    /// The maximum number of dead letters.
    pub dead: u64,
    /// The maximum `lag_seconds`.
    pub lag: Duration,
    /// The maximum `lag_events_max`.
    pub lag_events: Option<u64>,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { dead: 0, lag: Duration::from_secs(300), lag_events: None }
    }
}

impl Admin {
    /// The outbox and every consumer.
    ///
    /// It scans up to two million positions for each consumer's oldest pending event. The handle caches the result, so
    /// a later call scans only what is new.
    pub async fn status(&self) -> Result<Status, Error> {
        let store = &**self.0.store()?;
        let consumers = store.list_consumers(None).await?;
        let report = measure_lag(store, &consumers, None).await?;
        let (bounds, at) = (report.bounds, report.now);

        let slowest = consumers.iter().map(Consumer::position).min().unwrap_or(0).clamp(bounds.pruned, bounds.head);
        let first_pending = store.read_headers(slowest, 1).await?.pop();
        let behind = consumers.iter().filter(|consumer| slowest < bounds.head && consumer.position() <= slowest);
        let outbox = OutboxStatus {
            head: bounds.head,
            events: bounds.head - bounds.pruned,
            pending: bounds.head - slowest,
            oldest_pending_seconds: first_pending.map(|header| measure_age(at, header.stored_at).as_secs_f64()),
            retention_waits_for: behind.map(|consumer| consumer.id.to_string()).collect(),
        };
        let mut wait_reasons = list_wait_reasons(store, at).await?;
        let mut limits = list_limits(store).await?;
        let subscribers = consumers.iter().zip(&report.lags).map(|(consumer, lag)| {
            let id = consumer.id.as_str();
            let limits = limits.remove(id).unwrap_or_default();
            describe_consumer(consumer, lag, &report, wait_reasons.remove(id).unwrap_or_default(), limits)
        });
        Ok(Status { at, outbox, subscribers: subscribers.collect() })
    }
}

fn describe_consumer(
    consumer: &Consumer,
    measured: &ConsumerLag,
    report: &LagReport,
    wait_reasons: Vec<WaitReason>,
    limits: ConfiguredLimits,
) -> SubscriberStatus {
    let count_rows = |state| report.count_rows(&consumer.id, state);
    // A resolved row can still be in its queue, but its key only waits for a worker, as any pending event does.
    let count_keys = |state| report.find_row_count(&consumer.id, state).map_or(0, |count| count.queued_count);
    let lag = &measured.lag;
    let checkpoint = Checkpoint::from(consumer);
    SubscriberStatus {
        id: consumer.id.to_string(),
        kind: consumer.kind,
        types: consumer.types.clone(),
        paused: consumer.paused,
        pending: measured.pending_count,
        pending_capped: lag.capped,
        retrying: count_rows(FailureState::Retrying),
        dead: count_rows(FailureState::Dead),
        held: count_rows(FailureState::Held),
        held_keys: count_keys(FailureState::Retrying) + count_keys(FailureState::Dead),
        delayed: measured.delayed_count,
        lag_events: lag.events,
        lag_events_max: measured.max_events,
        lag_seconds: if lag.oldest_unknown { f64::INFINITY } else { lag.oldest.unwrap_or_default().as_secs_f64() },
        lag_unknown: lag.oldest_unknown,
        waiting_for: if lag.events > 0 { wait_reasons } else { Vec::new() },
        limits,
        position: checkpoint.position,
        processed: checkpoint.events_processed,
        updated_at: checkpoint.updated_at,
        workers: consumer.workers.iter().map(|worker| worker.name.clone()).collect(),
    }
}

impl Status {
    /// One sentence for each threshold that a consumer has passed, or may have passed because its lag is unknown.
    pub fn problems(&self, thresholds: &Thresholds) -> Vec<String> {
        let mut problems = Vec::new();
        for subscriber in &self.subscribers {
            let SubscriberStatus { id, dead, lag_seconds, lag_events, lag_events_max, paused, workers, kind, .. } =
                subscriber;
            let reasons: Vec<_> = subscriber.waiting_for.iter().map(WaitReason::to_string).collect();
            let cause = match () {
                () if *paused => " (it is paused)".to_owned(),
                () if workers.is_empty() && !kind.is_hand_written() => " (no worker runs it)".to_owned(),
                () if !reasons.is_empty() => format!(" (waiting for: {})", reasons.join(", ")),
                () => String::new(),
            };
            if *dead > thresholds.dead {
                problems.push(format!("{id} has {dead} dead letter{}", if *dead == 1 { "" } else { "s" }));
            }
            if subscriber.lag_unknown {
                let unsearched_count = lag_events_max - lag_events;
                problems.push(format!("{id} has an unknown lag, with {unsearched_count} events not searched{cause}"));
            } else if *lag_seconds > thresholds.lag.as_secs_f64() {
                problems.push(format!("{id} is {} behind{cause}", format_duration(*lag_seconds)));
            }
            if thresholds.lag_events.is_some_and(|max_events| *lag_events_max > max_events) {
                problems.push(match subscriber.pending_capped {
                    true => format!("{id} is between {lag_events} and {lag_events_max} events behind{cause}"),
                    false => format!("{id} is {lag_events} events behind{cause}"),
                });
            }
        }
        problems
    }
}
