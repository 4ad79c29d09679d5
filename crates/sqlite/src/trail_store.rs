use crate::{
    SqliteStore, clock,
    error::Result,
    sql::{ConnectionExt, RowExt, clamp_to_i64},
};
use async_trait::async_trait;
use rusqlite::{Connection, Row, params};
use sendoff_core::{StoreError, TrailCount, TrailRecord, TrailStore};
use std::time::Duration;
use uuid::Uuid;

const COLUMNS: &str = "at, event_id, event_type, subscriber, route, outcome, duration_micros, worker, error";

#[async_trait]
impl TrailStore for SqliteStore {
    async fn append_trail(&self, records: &[TrailRecord]) -> Result<(), StoreError> {
        let records = records.to_vec();
        self.writer.write(move |connection, _| insert_records(connection, &records)).await
    }

    async fn list_trail(&self, event_id: Uuid, limit: usize) -> Result<Vec<TrailRecord>, StoreError> {
        let sql = format!("SELECT {COLUMNS} FROM sendoff_trail WHERE event_id = ? ORDER BY id LIMIT ?");
        let values = (event_id.into_bytes(), clamp_to_i64(limit));
        self.readers.read(move |connection| connection.query_all(&sql, values, read_record)).await
    }

    async fn count_trail(&self, window: Duration, limit: usize) -> Result<Vec<TrailCount>, StoreError> {
        // `total`, because `sum` fails on overflow.
        let sql = "SELECT subscriber, route, outcome, count(*), CAST(total(duration_micros) AS INTEGER),
                          max(duration_micros)
                   FROM (SELECT subscriber, route, outcome, duration_micros FROM sendoff_trail
                         WHERE at > ? ORDER BY at DESC LIMIT ?)
                   GROUP BY 1, 2, 3 ORDER BY 1, 2, 3";
        let values = [clock::get_cutoff(window), clamp_to_i64(limit)];
        self.readers.read(move |connection| connection.query_all(sql, values, read_count)).await
    }
}

fn insert_records(connection: &Connection, records: &[TrailRecord]) -> Result<()> {
    let sql = format!("INSERT INTO sendoff_trail ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)");
    let (mut insert, now) = (connection.prepare_cached(&sql)?, clock::now());
    for TrailRecord { event_id, event_type, subscriber, route, outcome, duration_micros, worker, error, .. } in records
    {
        let (event_id, micros) = (event_id.as_bytes(), clamp_to_i64(*duration_micros));
        insert.execute(params![now, event_id, event_type, subscriber, route, outcome, micros, worker, error])?;
    }
    Ok(())
}

fn read_record(row: &Row) -> Result<TrailRecord> {
    Ok(TrailRecord {
        at: row.get_time(0)?,
        event_id: row.get_uuid(1)?,
        event_type: row.get(2)?,
        subscriber: row.get(3)?,
        route: row.get(4)?,
        outcome: row.get(5)?,
        duration_micros: row.get_u64(6)?,
        worker: row.get(7)?,
        error: row.get(8)?,
    })
}

fn read_count(row: &Row) -> Result<TrailCount> {
    Ok(TrailCount {
        subscriber: row.get(0)?,
        route: row.get(1)?,
        outcome: row.get(2)?,
        count: row.get_u64(3)?,
        total_micros: row.get_u64(4)?,
        max_micros: row.get_u64(5)?,
    })
}
