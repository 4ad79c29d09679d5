use sendoff_core::*;
use std::{collections::BTreeMap, time::Duration};

/// A time that has passed on every store's clock.
pub const PAST: OffsetDateTime = OffsetDateTime::UNIX_EPOCH;

pub fn parse_id(name: &str) -> SubscriberId {
    SubscriberId::new(name).expect("a valid subscriber id")
}

pub fn parse_types(patterns: &[&str]) -> TypeFilter {
    TypeFilter::new(patterns).expect("valid patterns")
}

pub fn create_event(event_type: &str) -> Envelope {
    Envelope::new(event_type, &()).expect("a valid event")
}

pub fn create_events(count: usize) -> Vec<Envelope> {
    (0..count).map(|_| create_event("order.placed")).collect()
}

/// Events of 10,000 incompressible bytes, since a store may count the bytes that it keeps.
pub fn create_large_events(count: usize) -> Vec<Envelope> {
    let create_payload = || Vec::from_iter(std::iter::repeat_with(Uuid::new_v4).take(256));
    (0..count).map(|_| Envelope::new("order.placed", &create_payload()).expect("a valid event")).collect()
}

pub fn build_registration(name: &str, lanes: Lane, start: Position) -> Registration {
    Registration { id: parse_id(name), kind: ConsumerKind::Subscriber, types: TypeFilter::all(), lanes, start }
}

pub fn build_heartbeat(worker: WorkerId, subscribers: &[&str], ttl: Duration) -> Heartbeat {
    let subscribers = subscribers.iter().map(|name| parse_id(name)).collect();
    Heartbeat { worker, name: "worker".into(), subscribers, outdated: Vec::new(), declined_lanes: BTreeMap::new(), ttl }
}

/// A reset that deletes rows in every state.
pub fn build_reset(position: Position) -> ConsumerUpdate {
    ConsumerUpdate::Reset { position, deleted_states: FailureState::ALL.to_vec() }
}

/// Replaces the types of a [`build_registration`] with `patterns`.
pub fn build_set_types(patterns: &[&str]) -> ConsumerUpdate {
    ConsumerUpdate::SetTypes { expected: TypeFilter::all(), types: parse_types(patterns) }
}

/// One update of each kind, in an order in which each applies to a [`build_registration`].
pub fn build_every_update() -> [ConsumerUpdate; 6] {
    use ConsumerUpdate::{Remove, SetPaused, SetToken};
    [SetPaused(true), SetPaused(false), build_set_types(&["a"]), build_reset(0), SetToken(7), Remove]
}

/// In lane 0 and in no key queue, with no attempts and no error.
pub fn build_status(state: FailureState, due_at: impl Into<Option<OffsetDateTime>>) -> DeliveryStatus {
    let status = DeliveryStatus { state, due_at: due_at.into(), ..DeliveryStatus::new(0) };
    match state {
        FailureState::Resolved => {
            DeliveryStatus { resolved_at: Some(PAST), resolved_by: Some("operator".into()), ..status }
        }
        _ => status,
    }
}

/// A [`build_status`] in a key queue. Only a `Retrying` or `Resolved` one is due.
pub fn build_queued_status(state: FailureState, key: OrderingKey, sequence_number: i64) -> DeliveryStatus {
    let due_at = matches!(state, FailureState::Retrying | FailureState::Resolved).then_some(PAST);
    DeliveryStatus { queue_slot: Some(QueueSlot { key, sequence_number }), ..build_status(state, due_at) }
}

/// A dead letter after one attempt.
pub fn build_dead_status(error: &str) -> DeliveryStatus {
    DeliveryStatus::new(0).apply(Transition::DeadLetter { error, spends_attempt: true, releases_key: false }, PAST)
}

pub fn build_upsert(entry: &Entry, status: DeliveryStatus) -> DeliveryWrite {
    DeliveryWrite::Upsert(entry.clone(), status)
}

pub fn build_dead_upsert(entry: &Entry) -> DeliveryWrite {
    build_upsert(entry, build_dead_status("failed"))
}

pub fn build_insert(subscriber: &str, entry: &Entry, status: DeliveryStatus) -> ConditionalWrite {
    ConditionalWrite::Insert { subscriber: parse_id(subscriber), entry: entry.clone(), status }
}

pub fn build_conditional_update(row: &Failure, status: DeliveryStatus) -> ConditionalWrite {
    ConditionalWrite::Update { expected: row.clone().into_parts().0, status }
}
