//! The log. An entry's rowid is both its outbox id and its position.

pub(crate) mod entry;
mod fingerprints;
mod insert;

pub(crate) use insert::stage_events;

use crate::{
    SqliteStore, clock,
    delivery_store::FilterClause,
    delivery_store::{build_type_condition, copy_referenced_bodies},
    error::Result,
    sql::{ConnectionExt, RowExt, clamp_to_i64},
};
use async_trait::async_trait;
use entry::{BODY_COLUMNS, Budget};
use rusqlite::{Connection, Row, params_from_iter};
use sendoff_core::{
    Anchor, Bounds, Entry, EntryFilter, ErasableEntry, EraseTarget, EventFilter, EventLog, Header, Limit, Lookup,
    OutboxId, Page, Position, Scan, ScannedPage, SearchTerms, StoreError, Tombstone, TypeFilter, from_unix_micros,
    hash_key,
};
use std::{collections::BTreeSet, time::Duration};
use time::OffsetDateTime;

/// What [`entry::read_entry`] needs beside the body.
const ENTRY_COLUMNS: &str = "id, id, stored_at, event_id, event_type";
/// The index of `key` in those and the [`BODY_COLUMNS`].
const KEY_INDEX: usize = 8;
const HEADER_COLUMNS: &str = "id, stored_at, event_id, event_type, key, deliver_at";

#[async_trait]
impl EventLog for SqliteStore {
    async fn get_bounds(&self) -> Result<Bounds, StoreError> {
        self.readers.read(get_bounds).await
    }

    async fn read_entries(&self, after: Position, anchor: Anchor, limit: Limit) -> Result<Page, StoreError> {
        Ok(self.scan_entries(&Scan { after, anchor, limit, filter: &EntryFilter::all() }).await?.page)
    }

    async fn scan_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        let (Scan { after, anchor, limit, .. }, filter) = (*scan, scan.filter.clone());
        self.readers
            .read(move |connection| scan_page(connection, &Scan { after, anchor, limit, filter: &filter }))
            .await
    }

    /// An event has its position from its commit on.
    async fn poll_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        self.scan_entries(scan).await
    }

    async fn find_entries(&self, lookup: Lookup<'_>) -> Result<Vec<Entry>, StoreError> {
        match lookup {
            Lookup::Ids(ids) => {
                let ids = ids.to_vec();
                self.readers.read(move |connection| find_by_ids(connection, ids)).await
            }
            Lookup::Event(id) => {
                self.readers
                    .read(move |connection| find_by_ids(connection, fingerprints::find_outbox_ids(connection, id)?))
                    .await
            }
        }
    }

    async fn delete_entries(&self, through: Position, age: Duration, limit: usize) -> Result<u64, StoreError> {
        self.writer.write(move |connection, _| delete_entries(connection, through, age, limit)).await
    }

    async fn read_headers(&self, after: Position, limit: usize) -> Result<Vec<Header>, StoreError> {
        let sql = format!("SELECT {HEADER_COLUMNS} FROM sendoff_outbox WHERE id > ? ORDER BY id LIMIT ?");
        let values = [clamp_to_i64(after), clamp_to_i64(limit)];
        self.readers.read(move |connection| connection.query_all(&sql, values, read_header)).await
    }

    async fn find_headers(
        &self,
        after: Position,
        through: Position,
        types: &TypeFilter,
    ) -> Result<Vec<Header>, StoreError> {
        let (condition, mut values) = build_type_condition(types);
        values.extend([clamp_to_i64(after).into(), clamp_to_i64(through).into()]);
        let sql =
            format!("SELECT {HEADER_COLUMNS} FROM sendoff_outbox WHERE {condition} AND id > ? AND id <= ? ORDER BY id");
        self.readers.read(move |connection| connection.query_all(&sql, params_from_iter(values), read_header)).await
    }

    async fn find_erasable(
        &self,
        after: Position,
        through: Position,
        target: &EraseTarget,
    ) -> Result<Vec<ErasableEntry>, StoreError> {
        let (column, value): (_, rusqlite::types::Value) = match target.clone() {
            EraseTarget::EventId(event_id) => ("event_id", event_id.as_bytes().to_vec().into()),
            EraseTarget::Key(key) => ("key", key.into()),
            EraseTarget::Tenant(tenant_id) => ("tenant_id", tenant_id.into()),
        };
        let sql = format!(
            "SELECT {HEADER_COLUMNS}, metadata IS ? FROM sendoff_outbox NOT INDEXED
             WHERE id > ? AND id <= ? AND {column} = ? ORDER BY id"
        );
        let values = (Tombstone::Erased.get_metadata(), clamp_to_i64(after), clamp_to_i64(through), value);
        let read_row =
            |row: &Row| Ok(ErasableEntry { id: row.get(0)?, is_erased: row.get(6)?, header: read_header(row)? });
        self.readers.read(move |connection| connection.query_all(&sql, values, read_row)).await
    }

    async fn find_matching_ids(
        &self,
        after: Position,
        through: Position,
        filter: &EventFilter,
    ) -> Result<Vec<OutboxId>, StoreError> {
        let (types, mut values) = build_type_condition(filter.types.as_ref().unwrap_or(&TypeFilter::all()));
        values.extend([clamp_to_i64(after).into(), clamp_to_i64(through).into()]);
        let sql = format!("SELECT id FROM sendoff_outbox NOT INDEXED WHERE {types} AND id > ? AND id <= ?");
        let mut clause = FilterClause { sql, values };
        clause.add_condition("key = ?", filter.key.clone());
        clause.add_condition("tenant_id = ?", filter.tenant_id.clone());
        clause.add_condition("instr(metadata, ?)", filter.metadata_contains.clone());
        let (sql, values) = (clause.sql + " ORDER BY id", clause.values);
        self.readers
            .read(move |connection| connection.query_all(&sql, params_from_iter(values), |row| Ok(row.get(0)?)))
            .await
    }

    async fn list_search_terms(&self, after: Position, through: Position) -> Result<Vec<SearchTerms>, StoreError> {
        let sql = "SELECT id, key, metadata FROM sendoff_outbox NOT INDEXED
                   WHERE id > ? AND id <= ? AND (key IS NOT NULL OR metadata IS NOT NULL)";
        let values = [clamp_to_i64(after), clamp_to_i64(through)];
        let read_row = |row: &Row| {
            Ok(SearchTerms::new(row.get_u64(0)?, row.get_ref(1)?.as_str().ok(), row.get_ref(2)?.as_str().ok()))
        };
        self.readers.read(move |connection| connection.query_all(sql, values, read_row)).await
    }
}

pub(crate) fn get_head(connection: &Connection) -> Result<Position> {
    let sql = "SELECT seq FROM sqlite_sequence WHERE name = 'sendoff_outbox'";
    Ok(connection.query_first(sql, [], |row| row.get_u64(0))?.unwrap_or(0))
}

pub(crate) fn get_bounds(connection: &Connection) -> Result<Bounds> {
    let sql = "SELECT id - 1 FROM sendoff_outbox ORDER BY id LIMIT 1";
    let pruned = connection.query_first(sql, [], |row| row.get_u64(0))?;
    let head = get_head(connection)?;
    Ok(Bounds { pruned: pruned.unwrap_or(head), head })
}

/// The anchor of the last entry at or below `position`.
fn find_anchor(connection: &Connection, position: Position) -> Result<Option<Anchor>> {
    let sql = "SELECT id, stored_at, event_id FROM sendoff_outbox WHERE id <= ? ORDER BY id DESC LIMIT 1";
    connection.query_first(sql, [clamp_to_i64(position)], |row| {
        // A last row that cannot be read must not fail the reads of earlier ones.
        let stored_at = row.get_time(1).unwrap_or(OffsetDateTime::UNIX_EPOCH);
        Ok(Anchor::from_entry_fields(row.get_u64(0)?, stored_at, row.get_uuid(2).unwrap_or_default()))
    })
}

pub(crate) fn has_anchor(connection: &Connection, anchor: Anchor) -> Result<bool> {
    Ok(find_anchor(connection, anchor.position)? == Some(anchor) || anchor.position <= get_bounds(connection)?.pruned)
}

fn scan_page(connection: &Connection, scan: &Scan<'_>) -> Result<ScannedPage> {
    let head_anchor = find_anchor(connection, Position::MAX)?;
    if head_anchor != Some(scan.anchor) && !has_anchor(connection, scan.anchor)? {
        return Err(StoreError::HistoryChanged.into());
    }
    let pruned = get_bounds(connection)?.pruned;
    let anchor = head_anchor.unwrap_or(Anchor { position: pruned, history_id: 0 });
    let mut page = Page { entries: Vec::new(), anchor, pruned, now: from_unix_micros(clock::now()) };
    let start = scan.after.max(pruned);
    if start >= anchor.position {
        return Ok(ScannedPage { page, through: scan.after });
    }
    let mut through = start.saturating_add(scan.limit.count as u64).min(anchor.position);
    let (condition, mut values) = build_type_condition(&scan.filter.types);
    values.extend([clamp_to_i64(start).into(), clamp_to_i64(through).into()]);
    let columns = format!("{ENTRY_COLUMNS}, {BODY_COLUMNS}");
    let sql = format!("SELECT {columns} FROM sendoff_outbox WHERE {condition} AND id > ? AND id <= ? ORDER BY id");
    let mut statement = connection.prepare_cached(&sql)?;
    let mut rows = statement.query(params_from_iter(values))?;
    let (lanes, mut budget) = (&scan.filter.lanes, Budget::new(scan.limit));
    while let Some(row) = rows.next()? {
        if !lanes.is_all() && !lanes.matches(hash_key(row.get_optional_text(KEY_INDEX)?, row.get_uuid(3)?)) {
            continue;
        }
        let entry = read_entry(row)?;
        budget.consume(&entry);
        let position = entry.position;
        page.entries.push(entry);
        if !budget.has_capacity() {
            through = position;
            break;
        }
    }
    Ok(ScannedPage { page, through })
}

/// One query for each id: with stale statistics, `id IN (…)` scans the log.
pub(crate) fn find_by_ids(connection: &Connection, ids: Vec<OutboxId>) -> Result<Vec<Entry>> {
    let sql = format!("SELECT {ENTRY_COLUMNS}, {BODY_COLUMNS} FROM sendoff_outbox WHERE id = ?");
    let entries = BTreeSet::from_iter(ids).into_iter().map(|id| connection.query_first(&sql, [id], read_entry));
    entries.filter_map(Result::transpose).collect()
}

fn read_entry(row: &Row) -> Result<Entry> {
    entry::read_entry(row, row, 5)
}

fn read_header(row: &Row) -> Result<Header> {
    Ok(Header {
        position: row.get_u64(0)?,
        stored_at: row.get_time(1)?,
        event_id: row.get_uuid(2)?,
        event_type: row.get(3)?,
        key: row.get(4)?,
        deliver_at: row.get_optional_time(5)?,
    })
}

fn delete_entries(connection: &Connection, through: Position, age: Duration, limit: usize) -> Result<u64> {
    // With no consumer this is 0, and nothing is deleted.
    let min_checkpoint = connection.query_value("SELECT min(position) FROM sendoff_checkpoints", [])?.unwrap_or(0);
    let Bounds { pruned, head } = get_bounds(connection)?;
    let max_id = clamp_to_i64(pruned.saturating_add(limit as u64).min(through).min(head)).min(min_checkpoint);
    let sql = "SELECT id - 1 FROM sendoff_outbox WHERE id <= ? AND stored_at > ? ORDER BY id LIMIT 1";
    let last_id = connection.query_value(sql, [max_id, clock::get_cutoff(age)])?.unwrap_or(max_id);
    copy_referenced_bodies(connection, clamp_to_i64(pruned), last_id)?;
    fingerprints::delete_blocks(connection, last_id)?;
    Ok(connection.execute_cached("DELETE FROM sendoff_outbox WHERE id <= ?", [last_id])? as u64)
}
