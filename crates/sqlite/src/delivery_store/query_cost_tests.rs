//! Counts the instructions that SQLite executes for each operation, which exposes a scan.

use super::*;
use crate::{error::Result, event_log, expiry, migration_sql};
use rusqlite::Connection;
use sendoff_core::{DeliveryStatus, DeliveryWrite, Expirable, FailureState, Uuid};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

/// A scan takes several instructions for each row, so it exceeds this many.
const ROW_COUNT: u32 = 20_000;
const LIMIT: Limit = Limit { count: 5, bytes: usize::MAX };

/// Inserts rows of one subscriber, in two lanes. Half are held behind two keys, and half are delayed.
/// Each has a row in the log, the inbox and the trail too.
fn insert_rows(connection: &Connection, first_id: u32, last_id: u32) -> rusqlite::Result<()> {
    connection.execute_batch(&format!(
        "WITH RECURSIVE ids (id) AS (SELECT {first_id} UNION ALL SELECT id + 1 FROM ids WHERE id < {last_id})
         INSERT INTO sendoff_deliveries
             (id, subscriber, outbox_id, position, stored_at, event_id, event_type, lane, state, line, place, due_at)
         SELECT id, 'main', id, id, 0, randomblob(16), 'plain', id % 2, iif(id % 4 < 2, 'held', 'delayed'),
                iif(id % 4 < 2, id % 2, NULL), iif(id % 4 < 2, id, NULL), iif(id % 4 < 2, NULL, id) FROM ids;
         INSERT INTO sendoff_delivery_bodies (id, source, timestamp, schema_version, payload)
         SELECT id, 'app', 0, 1, '0' FROM sendoff_deliveries WHERE id >= {first_id};
         INSERT INTO sendoff_outbox (stored_at, event_id, event_type, source, timestamp, schema_version, payload)
         SELECT 0, event_id, 'plain', 'app', 0, 1, '0' FROM sendoff_deliveries WHERE id >= {first_id};
         INSERT INTO sendoff_inbox SELECT 'main', event_id, 0 FROM sendoff_deliveries WHERE id >= {first_id};
         INSERT INTO sendoff_trail (at, event_id, event_type, route, outcome, duration_micros, worker)
         SELECT 0, event_id, 'plain', 'outbox', 'handled', 0, 'app' FROM sendoff_deliveries WHERE id >= {first_id}"
    ))
}

/// Calls `check` with the name of each operation, after running it.
fn run_operations(connection: &Connection, check: impl Fn(&str)) -> Result<()> {
    let subscriber = &SubscriberId::new("main").unwrap();
    for is_delayed in [false, true] {
        let query = DueQuery { subscriber, lanes: &[0, 1], is_delayed, excluded: &[2], due_by: None, limit: LIMIT };
        due::list_due(connection, &query)?;
        find_next_due_at(connection, subscriber, is_delayed)?;
        check("list_due");
    }
    key_queues::list_key_queues(connection, subscriber, &[0])?;
    check("list_key_queues");
    let cursors = [0, 1].map(|key| QueueSlot { key, sequence_number: (ROW_COUNT / 2).into() });
    let (record, entry) = key_queues::list_queued(connection, subscriber, &cursors, 3, LIMIT)?.remove(0).into_parts();
    check("list_queued");

    let any_row = FailureFilter::any_state();
    for filter in [
        FailureFilter::default(),
        FailureFilter { ids: Some(vec![record.id]), ..any_row.clone() },
        FailureFilter { ids: Some(vec![record.id]), subscriber: Some(subscriber.clone()), ..any_row.clone() },
        FailureFilter { outbox_ids: Some(vec![entry.id]), subscriber: Some(subscriber.clone()), ..any_row.clone() },
        FailureFilter { event_id: Some(Uuid::nil()), ..any_row.clone() },
        FailureFilter { after: Some(record.id), subscriber: Some(subscriber.clone()), ..any_row.clone() },
        FailureFilter { after: Some(record.id), ..any_row },
    ] {
        read::list_deliveries(connection, &filter, LIMIT)?;
        read::list_records(connection, &filter, LIMIT.count)?;
        if filter.after.is_none() {
            filter::count_rows(connection, &filter)?;
        }
        check(&format!("{filter:?}"));
    }

    let status = DeliveryStatus { state: FailureState::Dead, ..record.status.clone() };
    write::apply_conditional_writes(
        connection,
        &[ConditionalWrite::Update { expected: record, status: status.clone() }],
    )?;
    check("write_deliveries_if");
    let (update, delete) = (DeliveryWrite::Update(entry.id, status.clone()), DeliveryWrite::Delete(entry.id));
    apply_writes(connection, subscriber, &[update, delete, DeliveryWrite::Upsert(entry, status)])?;
    check("apply_writes");
    copy_referenced_bodies(connection, 10, 20)?;
    check("copy_referenced_bodies");
    delete_rows(connection, subscriber, vec![FailureState::Dead], Some(0))?;
    check("delete_rows");
    for records in [Expirable::Resolved, Expirable::Inbox, Expirable::Trail] {
        expiry::delete_expired(connection, records, Duration::ZERO, LIMIT.count)?;
        check(&format!("{records:?}"));
    }
    event_log::find_by_ids(connection, vec![1, 2])?;
    check("find_entries");
    Ok(())
}

#[test]
fn no_operation_scans_a_table_whatever_its_statistics() -> Result<()> {
    for analyzed_count in [None, Some(1), Some(10), Some(ROW_COUNT - 1)] {
        let mut connection = Connection::open_in_memory()?;
        connection.execute_batch(&format!("PRAGMA foreign_keys = ON; {}", migration_sql()))?;
        if let Some(row_count) = analyzed_count {
            insert_rows(&connection, 1, row_count)?;
            connection.execute_batch("ANALYZE")?;
        }
        insert_rows(&connection, analyzed_count.unwrap_or(0) + 1, ROW_COUNT)?;
        let instruction_count = Arc::new(AtomicU32::new(0));
        let counter = instruction_count.clone();
        connection.progress_handler(1, Some(move || counter.fetch_add(1, Relaxed) == u32::MAX))?;
        run_operations(&connection, |operation| {
            let count = instruction_count.swap(0, Relaxed);
            assert!(count < ROW_COUNT / 2, "{operation}: {count} instructions; ANALYZE saw {analyzed_count:?} rows");
        })?;
    }
    Ok(())
}
