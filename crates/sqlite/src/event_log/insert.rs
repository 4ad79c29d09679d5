//! Appends events to the log, through any driver.

use super::{
    entry::{BODY_COLUMNS, BODY_PARAMETERS, list_body_values},
    fingerprints,
};
use crate::{
    clock::Clock,
    driver::{Driver, Value, query_json},
};
use sendoff_core::{Envelope, OutboxId, StagedEvent, StoreError, idempotency::has_idempotency_key};
use std::{collections::HashMap, sync::LazyLock};
use uuid::Uuid;

/// Each statement opens the table, and reads and writes `sqlite_sequence`, which costs more than a small row.
const ROWS_PER_STATEMENT: usize = 32;

static INSERT_ONE: LazyLock<String> = LazyLock::new(|| build_insert_sql(1));
static INSERT_MANY: LazyLock<String> = LazyLock::new(|| build_insert_sql(ROWS_PER_STATEMENT));

const FIND_FIRST_EVENT: &str =
    "SELECT json_quote((SELECT hex(event_id) FROM sendoff_idempotency_keys WHERE key = ?)) AS value";
const RECORD_KEY: &str = "INSERT INTO sendoff_idempotency_keys (key, event_id, recorded_at) VALUES (?, ?, ?)";

fn build_insert_sql(row_count: usize) -> String {
    let rows = vec![format!("(?, ?, ?, {BODY_PARAMETERS})"); row_count].join(", ");
    format!("INSERT INTO sendoff_outbox (stored_at, event_id, event_type, {BODY_COLUMNS}) VALUES {rows}")
}

/// Appends those of `events` that are no duplicates. The caller holds the write lock.
pub(crate) async fn stage_events(
    driver: &mut impl Driver,
    clock: &Clock,
    events: &[Envelope],
) -> Result<Vec<StagedEvent>, StoreError> {
    let now = clock.read_time();
    if !has_idempotency_key(events) {
        return Ok(insert_events(driver, events, now).await?.into_iter().map(StagedEvent::Stored).collect());
    }
    let (mut first_event_ids, mut new_events, mut new_keys) = (Vec::new(), Vec::new(), HashMap::<&str, Uuid>::new());
    for event in events {
        let mut first_event_id = None;
        if let Some(key) = event.idempotency_key() {
            first_event_id = match new_keys.get(key) {
                Some(&event_id) => Some(event_id),
                None => query_json(driver, FIND_FIRST_EVENT, &[key.into()]).await?,
            };
            new_keys.extend(first_event_id.is_none().then_some((key, event.event_id())));
        }
        new_events.extend(first_event_id.is_none().then(|| event.clone()));
        first_event_ids.push(first_event_id);
    }
    let outbox_ids = insert_events(driver, &new_events, now).await?;
    // After the events, so that a call which is cancelled leaves no key without its event.
    for (key, event_id) in new_keys {
        driver.execute(RECORD_KEY, &[key.into(), event_id.into(), now.into()]).await?;
    }
    Ok(StagedEvent::merge_ids(first_event_ids, outbox_ids))
}

async fn insert_events(
    driver: &mut impl Driver,
    mut events: &[Envelope],
    stored_at: i64,
) -> Result<Vec<OutboxId>, StoreError> {
    let (mut ids, mut values) = (Vec::with_capacity(events.len()), Vec::new());
    while !events.is_empty() {
        let (sql, row_count) =
            if events.len() >= ROWS_PER_STATEMENT { (&INSERT_MANY, ROWS_PER_STATEMENT) } else { (&INSERT_ONE, 1) };
        let (chunk, remaining) = events.split_at(row_count);
        values.clear();
        for event in chunk {
            values.extend([Value::from(stored_at), event.event_id().into(), event.event_type().into()]);
            values.extend(list_body_values(event));
        }
        let last_id = driver.insert_rows(sql, &values).await?;
        ids.extend(last_id + 1 - row_count as OutboxId..=last_id);
        events = remaining;
    }
    if let (Some(&first), Some(&last)) = (ids.first(), ids.last()) {
        fingerprints::write_completed_blocks(driver, first, last).await?;
    }
    Ok(ids)
}
