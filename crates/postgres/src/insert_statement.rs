//! The statements that insert events, and the value of each parameter. It names no driver.

use crate::{
    driver::Parameter,
    values::{Timestamp, map_to_nullable, map_to_vec},
};
use sendoff_core::{Envelope, EnvelopeParts, hash_key, idempotency::has_idempotency_key};
use std::sync::LazyLock;
use uuid::Uuid;

/// A statement takes events until it holds this many bytes, which bounds the memory on both ends.
const MAX_STATEMENT_BYTES: usize = 4 << 20;
/// What an event takes beyond its text.
const EVENT_OVERHEAD_BYTES: usize = 100;

/// Stands for the id of a first event that the transaction's snapshot does not show.
pub(crate) const HIDDEN_EVENT_ID: Uuid = Uuid::max();

/// A column's type, with the function that reads its value from an event.
#[derive(Clone, Copy)]
enum Column {
    Uuid(fn(&EnvelopeParts<'_>) -> Uuid),
    Integer(fn(&EnvelopeParts<'_>) -> i32),
    BigInteger(fn(&EnvelopeParts<'_>) -> i64),
    /// A `timestamptz`, in Unix microseconds.
    Timestamp(fn(&EnvelopeParts<'_>) -> Option<i64>),
    Text(for<'a> fn(&EnvelopeParts<'a>) -> Option<&'a str>),
}

/// The columns that hold an envelope, and then the hash by which reads filter lanes. In the order of the parameters.
const EVENT_COLUMNS: [(&str, Column); 13] = [
    ("event_id", Column::Uuid(|event| event.event_id)),
    ("event_type", Column::Text(|event| Some(event.event_type))),
    ("source", Column::Text(|event| Some(event.source))),
    ("published_at", Column::Timestamp(|event| Some(event.timestamp))),
    ("schema_version", Column::Integer(|event| event.schema_version.cast_signed())),
    ("key", Column::Text(|event| event.key)),
    ("aggregate_type", Column::Text(|event| event.aggregate_type)),
    ("aggregate_id", Column::Text(|event| event.aggregate_id)),
    ("tenant_id", Column::Text(|event| event.tenant_id)),
    ("deliver_at", Column::Timestamp(|event| event.deliver_at)),
    ("metadata", Column::Text(|event| event.metadata)),
    ("payload", Column::Text(|event| Some(event.payload))),
    ("key_hash", Column::BigInteger(|event| hash_key(event.key, event.event_id).cast_signed())),
];

/// Takes a value for each of [`EVENT_COLUMNS`], and then the payload of the commit's notification, or null for none.
///
/// Its value is a JSON array: whether the commit will notify, the outbox ids, and the ids of first events.
const INSERT_ONE: &str =
    "select sendoff.insert_event($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14) as value";

/// [`INSERT_ONE`] with an array for each column.
static INSERT_MANY: LazyLock<String> = LazyLock::new(|| {
    let (columns, notify) = (join_column_names(), build_notify_sql());
    let rows = select_event_arrays();
    format!(
        "with added as (insert into sendoff.event ({columns}) {rows} returning id)
         select json_build_array({notify}, array_agg(id), null)::text as value from added"
    )
});

/// [`INSERT_MANY`], which then takes the idempotency keys. One statement, so that no key is recorded without its event.
static INSERT_IDEMPOTENT: LazyLock<String> = LazyLock::new(|| {
    let (columns, notify) = (join_column_names(), build_notify_sql());
    let (rows, keys) = (select_event_arrays(), EVENT_COLUMNS.len() + 2);
    format!(
        "with claim as materialized (
           select sendoff.claim_idempotency_keys(${keys}::text[], $1, '{HIDDEN_EVENT_ID}') as first_event_ids),
         added as (
           insert into sendoff.event ({columns})
           select {columns} from ({rows}, unnest(first_event_ids) as first_event_id from claim) new
           where first_event_id is null returning id)
         select json_build_array({notify}, array_agg(id), (table claim))::text as value from added"
    )
});

/// The statement that inserts `events`, with its parameters.
pub(crate) fn build_insert<'a>(
    events: &'a [Envelope],
    notification_payload: Option<&'a str>,
) -> (&'static str, Vec<Parameter<'a>>) {
    let is_idempotent = has_idempotency_key(events);
    let (template, mut parameters) = match events {
        _ if is_idempotent => (INSERT_IDEMPOTENT.as_str(), build_arrays(&EVENT_COLUMNS, events)),
        [event] => (INSERT_ONE, build_values(event)),
        _ => (INSERT_MANY.as_str(), build_arrays(&EVENT_COLUMNS, events)),
    };
    parameters.push(Parameter::Text(notification_payload));
    parameters.extend(is_idempotent.then(|| Parameter::TextArray(map_to_vec(events, Envelope::idempotency_key))));
    (template, parameters)
}

fn build_values(event: &Envelope) -> Vec<Parameter<'_>> {
    let event = event.parts();
    map_to_vec(&EVENT_COLUMNS, |&(_, column)| match column {
        Column::Uuid(get) => Parameter::Uuid(Some(get(&event))),
        Column::Integer(get) => Parameter::Integer(get(&event)),
        Column::BigInteger(get) => Parameter::BigInteger(get(&event)),
        Column::Timestamp(get) => Parameter::Timestamp(get(&event).map(Timestamp)),
        Column::Text(get) => Parameter::Text(get(&event)),
    })
}

/// An array for each of [`EVENT_COLUMNS`] but `key_hash`.
pub(crate) fn build_envelope_arrays<'a>(events: impl IntoIterator<Item = &'a Envelope>) -> Vec<Parameter<'a>> {
    let [envelope_columns @ .., _key_hash] = &EVENT_COLUMNS;
    build_arrays(envelope_columns, events)
}

fn build_arrays<'a>(columns: &[(&str, Column)], events: impl IntoIterator<Item = &'a Envelope>) -> Vec<Parameter<'a>> {
    let events = map_to_vec(events, Envelope::parts);
    map_to_vec(columns, |&(_, column)| match column {
        Column::Uuid(get) => Parameter::UuidArray(map_to_vec(&events, get)),
        Column::Integer(get) => Parameter::IntegerArray(map_to_vec(&events, get)),
        Column::BigInteger(get) => Parameter::BigIntegerArray(map_to_vec(&events, get)),
        Column::Timestamp(get) => {
            Parameter::TimestampArray(map_to_nullable(&events, |event| get(event).map(Timestamp)))
        }
        Column::Text(get) => Parameter::TextArray(map_to_nullable(&events, get)),
    })
}

/// In the select list `unnest` streams; after `from` it would first copy each array.
fn select_event_arrays() -> String {
    let items = (1..).zip(EVENT_COLUMNS).map(|(number, (name, column))| match column {
        Column::Timestamp(_) => format!("unnest(${number}::timestamptz[]) as {name}"),
        Column::Text(_) => format!("unnest(${number}::text[]) as {name}"),
        _ => format!("unnest(${number}) as {name}"),
    });
    format!("select {}", Vec::from_iter(items).join(", "))
}

fn join_column_names() -> String {
    EVENT_COLUMNS.map(|(name, _)| name).join(", ")
}

fn build_notify_sql() -> String {
    format!("sendoff.notify_on_commit(${}) is true", EVENT_COLUMNS.len() + 1)
}

/// How many of `events` the next statement takes.
pub(crate) fn count_statement_events(events: &[Envelope]) -> usize {
    let mut bytes = 0;
    let fills_statement = |event: &Envelope| {
        bytes += event.size() + EVENT_OVERHEAD_BYTES;
        bytes >= MAX_STATEMENT_BYTES
    };
    events.iter().position(fills_statement).map_or(events.len(), |last| last + 1)
}
