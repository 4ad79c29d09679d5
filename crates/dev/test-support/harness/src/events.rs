//! Event builders. A test identifies an event by its label, which is its payload.

use anyhow::Result;
use sendoff::{Envelope, OffsetDateTime, Sendoff};
use std::ops::Range;

/// An empty list of labels.
pub const NO_LABELS: [&str; 0] = [];

/// The number of keys of [`build_numbered_events`], which is enough to use every lane.
const KEY_COUNT: usize = 97;

/// The payload of `event` up to its first space, without a string's quotes. Padding can follow the space.
pub fn get_label(event: &Envelope) -> String {
    event.payload().trim_matches('"').split(' ').next().unwrap_or_default().to_owned()
}

/// The label of each event.
pub fn get_labels<'a>(events: impl IntoIterator<Item = &'a Envelope>) -> Vec<String> {
    events.into_iter().map(get_label).collect()
}

/// An event of type `plain` with no key.
pub fn build_event(label: &str) -> Envelope {
    build_typed_event("plain", label)
}

/// An event with no key.
pub fn build_typed_event(event_type: &str, label: &str) -> Envelope {
    Envelope::new(event_type, label).unwrap()
}

/// An event with no key, whose label is its type.
pub fn build_event_of_type(event_type: &str) -> Envelope {
    build_typed_event(event_type, event_type)
}

/// An event of type `plain`.
pub fn build_keyed_event(key: &str, label: &str) -> Envelope {
    Envelope::builder("plain", label).key(key).build().unwrap()
}

/// An event of type `plain` that is due at `deliver_at`.
pub fn build_delayed_event(key: &str, label: &str, deliver_at: OffsetDateTime) -> Envelope {
    Envelope::builder("plain", label).key(key).deliver_at(deliver_at).build().unwrap()
}

/// Events whose labels are `numbers`, with keys assigned round-robin.
pub fn build_numbered_events(event_type: &str, numbers: Range<usize>) -> Vec<Envelope> {
    let build = |number| Envelope::builder(event_type, &number).key(format!("{}", number % KEY_COUNT)).build().unwrap();
    numbers.map(build).collect()
}

/// Publishes `events` in one call.
pub async fn publish(sendoff: &Sendoff, events: impl IntoIterator<Item = Envelope>) -> Result<()> {
    Ok(sendoff.publish_many(events).await.into_result()?)
}

/// Asserts that `labels` are those of [`build_numbered_events`] for `0..count`: each once, and each key's in order.
#[track_caller]
pub fn assert_once_in_order(labels: &[String], count: usize) {
    let mut expected_by_key: Vec<usize> = (0..KEY_COUNT).collect();
    for number in labels.iter().map(|label| label.parse::<usize>().unwrap()) {
        assert_eq!(number, expected_by_key[number % KEY_COUNT], "an event was lost, repeated or reordered");
        expected_by_key[number % KEY_COUNT] += KEY_COUNT;
    }
    assert_eq!(labels.len(), count);
}

/// `items` in ascending order.
pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}
