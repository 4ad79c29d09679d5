//! A [`FailureFilter`] as SQL.

use crate::{
    clock,
    error::Result,
    sql::{ConnectionExt, RowExt, clamp_to_i64, to_json_array},
};
use rusqlite::{Connection, Row, params_from_iter, types::Value};
use sendoff_core::{
    DeliveryStatus, ErrorRecord, ErrorVisitor, FailureCount, FailureFilter, FailureState, Position, SubscriberId,
    TypeFilter,
};

/// Lets a filter by id name an index. With stale statistics, `id IN (…)` alone scans the table.
const OUTBOX_ID_OF_ROWS: &str =
    "outbox_id IN (SELECT (SELECT outbox_id FROM sendoff_deliveries WHERE id = value) FROM json_each(?))";
const MAX_INLINE_PATTERNS: usize = 500;

/// The `columns` of the first `limit` rows that match, by id.
pub(super) fn select_rows<T>(
    connection: &Connection,
    columns: &str,
    filter: &FailureFilter,
    limit: usize,
    read_row: impl FnMut(&Row) -> Result<T>,
) -> Result<Vec<T>> {
    let index = if filter.subscriber.is_some() { "sendoff_deliveries_subscriber" } else { "sendoff_deliveries_state" };
    let FilterClause { sql, mut values } = FilterClause::new(filter, index);
    values.push(clamp_to_i64(limit).into());
    connection.query_all(&format!("SELECT {columns} {sql} ORDER BY id LIMIT ?"), params_from_iter(values), read_row)
}

pub(super) fn count_rows(connection: &Connection, filter: &FailureFilter) -> Result<Vec<FailureCount>> {
    let FilterClause { sql, values } = FilterClause::new(filter, "sendoff_deliveries_subscriber");
    let sql =
        format!("SELECT subscriber, state, count(*), count(line), sum(attempts), min(stored_at) {sql} GROUP BY 2, 1");
    let mut counts = connection.query_all(&sql, params_from_iter(values), |row| {
        Ok(FailureCount {
            subscriber: row.get_subscriber_id(0)?,
            state: FailureState::parse(row.get_text(1)?)?,
            rows: row.get_u64(2)?,
            queued_count: row.get_u64(3)?,
            attempts: row.get_u64(4)?,
            oldest: row.get_time(5)?,
        })
    })?;
    counts.sort_by_key(|count| (count.subscriber.clone(), count.state));
    Ok(counts)
}

pub(super) fn visit_errors(connection: &Connection, filter: &FailureFilter, visitor: &ErrorVisitor) -> Result<()> {
    let FilterClause { sql, values } = FilterClause::new(filter, "sendoff_deliveries_subscriber");
    // A row gets its own body with its first error. A join reads that faster than two subqueries do.
    let sql = format!(
        "SELECT failed.*, key, tenant_id
         FROM (SELECT id, subscriber, error, first_failed_at, last_failed_at {sql} AND error IS NOT NULL) failed
         LEFT JOIN sendoff_delivery_bodies body ON body.id = failed.id"
    );
    connection.query_all(&sql, params_from_iter(values), |row| {
        visitor(ErrorRecord {
            id: row.get(0)?,
            subscriber: row.get_text(1)?,
            error: row.get_text(2)?,
            first_failed_at: row.get_optional_time(3)?,
            last_failed_at: row.get_optional_time(4)?,
            key: row.get_ref(5)?.as_str().ok(),
            tenant_id: row.get_ref(6)?.as_str().ok(),
        });
        Ok(())
    })?;
    Ok(())
}

/// Deletes the subscriber's rows in `states`: those above `after_position`, or all of them.
pub(crate) fn delete_rows(
    connection: &Connection,
    subscriber: &SubscriberId,
    states: Vec<FailureState>,
    after_position: Option<Position>,
) -> Result<()> {
    let filter = FailureFilter { states, subscriber: Some(subscriber.clone()), ..FailureFilter::default() };
    let mut rows = FilterClause::new(&filter, "sendoff_deliveries_subscriber");
    rows.add_condition("position > ?", after_position.map(clamp_to_i64));
    connection.execute_cached(&format!("DELETE {}", rows.sql), params_from_iter(rows.values))?;
    Ok(())
}

/// A `FROM` and a `WHERE` clause, with their parameters.
pub(crate) struct FilterClause {
    pub(crate) sql: String,
    pub(crate) values: Vec<Value>,
}

impl FilterClause {
    /// Uses `index`, unless the filter has a more selective condition.
    pub(super) fn new(filter: &FailureFilter, index: &str) -> Self {
        let index = match filter {
            FailureFilter { event_id: Some(_), .. } => "sendoff_deliveries_event",
            _ if filter.ids.is_some() || filter.outbox_ids.is_some() => "sendoff_deliveries_entry",
            _ => index,
        };
        let states: Vec<_> = filter.states.iter().map(|state| format!("'{}'", state.as_str())).collect();
        // SQLite finds no plan for a named index and an empty list.
        let states = if states.is_empty() { "NULL".to_owned() } else { states.join(", ") };
        let (types, values) = build_type_condition(filter.types.as_ref().unwrap_or(&TypeFilter::all()));
        let sql = format!("FROM sendoff_deliveries INDEXED BY {index} WHERE state IN ({states}) AND {types}");
        let mut clause = Self { sql, values };
        clause.add_condition(OUTBOX_ID_OF_ROWS, filter.ids.clone().map(to_json_array));
        clause.add_condition("id IN (SELECT value FROM json_each(?))", filter.ids.clone().map(to_json_array));
        clause.add_condition("id > ?", filter.after);
        clause.add_condition("position <= ?", filter.through.map(clamp_to_i64));
        clause.add_condition("subscriber = ?", filter.subscriber.as_ref().map(ToString::to_string));
        let outbox_ids = filter.outbox_ids.clone().map(to_json_array);
        clause.add_condition("outbox_id IN (SELECT value FROM json_each(?))", outbox_ids);
        clause.add_condition("event_id = ?", filter.event_id.map(|id| id.as_bytes().to_vec()));
        clause.add_condition("instr(lower(error), lower(?))", filter.error_contains.clone());
        clause.add_condition("last_failed_at <= ?", filter.older_than.map(clock::get_cutoff));
        clause.add_condition("last_failed_at > ?", filter.newer_than.map(clock::get_cutoff));
        clause.add_condition(&format!("{} = ?", select_body_column("key")), filter.key.clone());
        clause.add_condition(&format!("{} = ?", select_body_column("tenant_id")), filter.tenant_id.clone());
        clause
            .add_condition(&format!("instr({}, ?)", select_body_column("metadata")), filter.metadata_contains.clone());
        let delivered_by = DeliveryStatus::RESOLVED_BY_DELIVERY.join("', '");
        clause.add_condition(&format!("(resolved_by IN ('{delivered_by}')) = ?"), filter.is_delivered);
        clause
    }

    /// Adds a condition with one parameter, if there is a value for it.
    pub(crate) fn add_condition(&mut self, condition: &str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.sql = format!("{} AND {condition}", self.sql);
            self.values.push(value.into());
        }
    }
}

/// A column of a row's own body, or else of its event in the log.
fn select_body_column(column: &str) -> String {
    format!(
        "(SELECT {column} FROM sendoff_delivery_bodies body WHERE body.id = sendoff_deliveries.id
          UNION ALL SELECT {column} FROM sendoff_outbox entry
          WHERE entry.id = outbox_id AND entry.event_id = sendoff_deliveries.event_id)"
    )
}

/// A condition on `event_type` with one parameter for each pattern, and their values.
///
/// Over a million rows it is several times faster than a subquery on a JSON array, but SQLite limits its depth.
pub(crate) fn build_type_condition(types: &TypeFilter) -> (String, Vec<Value>) {
    if types.is_all() {
        return ("1".to_owned(), Vec::new());
    }
    // A pattern's only `*` is its wildcard, but a type may hold the other characters that `GLOB` treats specially.
    let globs = types.patterns().iter().map(|pattern| pattern.replace('[', "[[]").replace('?', "[?]"));
    if globs.len() > MAX_INLINE_PATTERNS {
        let condition = "EXISTS (SELECT 1 FROM json_each(?) WHERE event_type GLOB value)";
        return (condition.to_owned(), vec![to_json_array(globs).into()]);
    }
    (format!("({})", vec!["event_type GLOB ?"; globs.len()].join(" OR ")), globs.map(Value::from).collect())
}
