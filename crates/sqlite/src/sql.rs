//! Cached statements, and conversions that differ between the supported versions of rusqlite.

use crate::error::{Result, create_corrupt_error};
use rusqlite::{Connection, Params, Row, types::FromSql};
use sendoff_core::{Progress, SubscriberId, from_unix_micros};
use serde::de::DeserializeOwned;
use time::OffsetDateTime;
use uuid::Uuid;

/// Runs SQL through the connection's statement cache.
pub(crate) trait ConnectionExt {
    /// Returns the number of rows changed.
    fn execute_cached(&self, sql: &str, params: impl Params) -> rusqlite::Result<usize>;

    fn query_first<T>(&self, sql: &str, params: impl Params, map: impl FnOnce(&Row) -> Result<T>) -> Result<Option<T>>;

    fn query_all<T>(&self, sql: &str, params: impl Params, map: impl FnMut(&Row) -> Result<T>) -> Result<Vec<T>>;

    /// The first column of the first row; `None` if it is null or there is no row.
    fn query_value<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        Ok(self.query_first(sql, params, |row| Ok(row.get(0)?))?.flatten())
    }
}

impl ConnectionExt for Connection {
    fn execute_cached(&self, sql: &str, params: impl Params) -> rusqlite::Result<usize> {
        self.prepare_cached(sql)?.execute(params)
    }

    fn query_first<T>(&self, sql: &str, params: impl Params, map: impl FnOnce(&Row) -> Result<T>) -> Result<Option<T>> {
        self.prepare_cached(sql)?.query(params)?.next()?.map(map).transpose()
    }

    fn query_all<T>(&self, sql: &str, params: impl Params, map: impl FnMut(&Row) -> Result<T>) -> Result<Vec<T>> {
        self.prepare_cached(sql)?.query_and_then(params, map)?.collect()
    }
}

/// Reads one column of a row. A value of the wrong type is an error.
pub(crate) trait RowExt {
    fn get_optional_text(&self, index: usize) -> Result<Option<&str>>;
    fn get_text(&self, index: usize) -> Result<&str>;
    fn get_u64(&self, index: usize) -> Result<u64>;
    fn get_optional_uuid(&self, index: usize) -> Result<Option<Uuid>>;
    fn get_uuid(&self, index: usize) -> Result<Uuid>;
    fn get_optional_time(&self, index: usize) -> Result<Option<OffsetDateTime>>;
    fn get_time(&self, index: usize) -> Result<OffsetDateTime>;

    fn get_json<T: DeserializeOwned>(&self, index: usize) -> Result<T> {
        serde_json::from_str(self.get_text(index)?).map_err(create_corrupt_error)
    }

    fn get_subscriber_id(&self, index: usize) -> Result<SubscriberId> {
        self.get_text(index)?.parse().map_err(create_corrupt_error)
    }

    fn get_progress(&self, index: usize) -> Result<Progress> {
        Ok(Progress::from_ranges(self.get_json::<Vec<[u64; 2]>>(index)?.into_iter().map(|[start, end]| start..end)))
    }
}

impl RowExt for Row<'_> {
    fn get_optional_text(&self, index: usize) -> Result<Option<&str>> {
        self.get_ref(index)?.as_str_or_null().map_err(create_corrupt_error)
    }

    fn get_text(&self, index: usize) -> Result<&str> {
        self.get_ref(index)?.as_str().map_err(create_corrupt_error)
    }

    fn get_u64(&self, index: usize) -> Result<u64> {
        self.get::<_, i64>(index)?.try_into().map_err(create_corrupt_error)
    }

    fn get_optional_uuid(&self, index: usize) -> Result<Option<Uuid>> {
        Ok(self.get::<_, Option<[u8; 16]>>(index)?.map(Uuid::from_bytes))
    }

    fn get_uuid(&self, index: usize) -> Result<Uuid> {
        Ok(Uuid::from_bytes(self.get(index)?))
    }

    fn get_optional_time(&self, index: usize) -> Result<Option<OffsetDateTime>> {
        Ok(self.get::<_, Option<i64>>(index)?.map(from_unix_micros))
    }

    fn get_time(&self, index: usize) -> Result<OffsetDateTime> {
        Ok(from_unix_micros(self.get(index)?))
    }
}

/// A count or position as SQLite's integer. Callers pass the largest value of their type to mean "all".
pub(crate) fn clamp_to_i64(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// A JSON array: how a list is stored, or bound for `json_each`.
pub(crate) fn to_json_array(items: impl IntoIterator<Item = impl Into<serde_json::Value>>) -> String {
    items.into_iter().collect::<serde_json::Value>().to_string()
}

pub(crate) fn encode_progress(progress: &Progress) -> String {
    to_json_array(progress.ranges().iter().map(|range| [range.start, range.end]))
}

/// Runs `work` atomically, inside the transaction that `connection` has open, if any.
pub(crate) fn run_in_savepoint<T>(connection: &Connection, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let is_outermost = connection.is_autocommit();
    connection.execute_cached("SAVEPOINT sendoff_atomic", [])?;
    let result = work().and_then(|value| Ok(connection.execute_cached("RELEASE sendoff_atomic", []).map(|_| value)?));
    if result.is_err() && !connection.is_autocommit() {
        let rollback = if is_outermost { "ROLLBACK" } else { "ROLLBACK TO sendoff_atomic; RELEASE sendoff_atomic" };
        connection.execute_batch(rollback)?;
    }
    result
}
