//! The lag of the rows that have yet to run.

use super::filter::FilterClause;
use crate::{
    consumer_store::list_consumer_ids,
    error::Result,
    sql::{ConnectionExt, RowExt},
};
use rusqlite::{Connection, params_from_iter};
use sendoff_core::{FailureFilter, FailureState, RowLag, SubscriberId, TypeFilter, from_unix_micros, to_unix_micros};
use std::collections::BTreeMap;
use time::OffsetDateTime;

/// The due time of a row's entry. It reads the row's body or the log, which no index covers.
const ENTRY_DUE_AT: &str = "max(stored_at, coalesce(
    (SELECT deliver_at FROM sendoff_delivery_bodies WHERE id = sendoff_deliveries.id),
    (SELECT deliver_at FROM sendoff_outbox WHERE id = sendoff_deliveries.outbox_id), stored_at))";

pub(super) fn measure_row_lag(
    connection: &Connection,
    types: Option<TypeFilter>,
    now: OffsetDateTime,
) -> Result<BTreeMap<SubscriberId, RowLag>> {
    let mut lags = BTreeMap::new();
    for subscriber in list_consumer_ids(connection)? {
        let filter = FailureFilter { subscriber: Some(subscriber.clone()), types: types.clone(), ..Default::default() };

        let delayed = FailureFilter { states: vec![FailureState::Delayed], ..filter.clone() };
        let mut overdue = FilterClause::new(&delayed, "sendoff_deliveries_next");
        overdue.add_condition("due_at <= ?", Some(to_unix_micros(now)));
        let sql = format!("SELECT count(*) {}", overdue.sql);
        let overdue_count = connection.query_first(&sql, params_from_iter(&overdue.values), |row| row.get_u64(0))?;

        let waiting = FailureFilter { states: vec![FailureState::Retrying, FailureState::Held], ..filter };
        let waiting = FilterClause::new(&waiting, "sendoff_deliveries_subscriber");
        let due_times = [
            find_earliest_due_at(connection, overdue, "due_at")?,
            find_earliest_due_at(connection, waiting, "stored_at")?,
        ];
        if let Some(earliest_due_at) = due_times.into_iter().flatten().min().map(from_unix_micros) {
            lags.insert(subscriber, RowLag { overdue_count: overdue_count.unwrap_or(0), earliest_due_at });
        }
    }
    Ok(lags)
}

/// The lowest [`ENTRY_DUE_AT`] of `rows`. `lower_bound` is an indexed column that never exceeds it and usually equals
/// it, so that one body is usually enough.
fn find_earliest_due_at(connection: &Connection, mut rows: FilterClause, lower_bound: &str) -> Result<Option<i64>> {
    let sql = format!(
        "SELECT {ENTRY_DUE_AT} FROM sendoff_deliveries WHERE id = (SELECT id {} ORDER BY {lower_bound} LIMIT 1)",
        rows.sql
    );
    let Some(due_at) = connection.query_value::<i64>(&sql, params_from_iter(&rows.values))? else { return Ok(None) };
    rows.add_condition(&format!("{lower_bound} < ?"), Some(due_at));
    let sql = format!("SELECT min({ENTRY_DUE_AT}) {}", rows.sql);
    let other_due_at = connection.query_value::<i64>(&sql, params_from_iter(rows.values))?;
    Ok(Some(other_due_at.map_or(due_at, |other| other.min(due_at))))
}
