//! The counters and histograms. Each counter is registered at 0, because `rate` cannot see the increment that creates
//! a series.

use super::Route;
use metrics::{Counter, counter, describe_counter, describe_gauge, describe_histogram};

/// Describes the metrics, and registers the counters that have no subscriber. It is safe to repeat.
pub(crate) fn register_metrics() {
    describe_counter!("sendoff_published_total", "Events given to publish, by route and outcome");
    describe_counter!("sendoff_attempts_total", "Attempts to handle an event, by outcome");
    describe_counter!("sendoff_dead_lettered_total", "Events that became dead letters");
    describe_counter!(
        "sendoff_transaction_conflicts_total",
        "Transactions of handlers that a conflict rolled back, by kind"
    );
    describe_counter!("sendoff_backfills_total", "Runs of a backfill, by outcome");
    describe_counter!("sendoff_pruned_total", "Events that retention deleted");
    describe_counter!("sendoff_trail_dropped_total", "Trail records that were lost");
    describe_histogram!("sendoff_delivery_seconds", "From an event's timestamp or deliver_at until it is handled");
    describe_histogram!("sendoff_handler_seconds", "The duration of an attempt");
    describe_histogram!("sendoff_store_seconds", "The duration of a store call");
    describe_gauge!("sendoff_slowed_down", "1 while this process slows a tenant's retries, because nearly all fail");

    let (outbox, bus) = (Route::Outbox.as_str(), Route::Bus.as_str());
    let series = [
        (outbox, "published"),
        (outbox, "staged"),
        (outbox, "duplicate"),
        (outbox, "failed"),
        (bus, "published"),
        (bus, "failed"),
    ];
    for (route, outcome) in series {
        counter!("sendoff_published_total", "route" => route, "outcome" => outcome).increment(0);
    }
    counter!("sendoff_pruned_total").increment(0);
    counter!("sendoff_trail_dropped_total").increment(0);
}

/// Registers a subscriber's counters, and returns those of its handled, failed and deferred attempts.
pub(super) fn register_subscriber_counters(subscriber: &str, route: Route) -> [Counter; 3] {
    count_dead_letters(subscriber, 0);
    ["handled", "failed", "deferred"].map(|outcome| {
        let (subscriber, route) = (subscriber.to_owned(), route.as_str());
        let counter =
            counter!("sendoff_attempts_total", "subscriber" => subscriber, "route" => route, "outcome" => outcome);
        counter.increment(0);
        counter
    })
}

pub(crate) fn count_dead_letters(subscriber: &str, event_count: usize) {
    // Not `sendoff_dead_letters_total`, whose family would be that of the gauge `sendoff_dead_letters`.
    counter!("sendoff_dead_lettered_total", "subscriber" => subscriber.to_owned()).increment(event_count as u64);
}

pub(crate) fn register_backfill_counters(name: &str) {
    for outcome in ["done", "failed"] {
        counter!("sendoff_backfills_total", "name" => name.to_owned(), "outcome" => outcome).increment(0);
    }
}
