//! Reading rows by due time.

use super::read::RowLoader;
use crate::{clock, error::Result, sql::ConnectionExt};
use rusqlite::Connection;
use sendoff_core::{DueQuery, DueRows, FailureId, FailureState, OutboxId, from_unix_micros, to_unix_micros};
use std::collections::{BTreeSet, HashSet};

/// The order of the fields is the order of the result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    due_at: i64,
    position: i64,
    id: FailureId,
}

pub(super) fn list_due(connection: &Connection, query: &DueQuery<'_>) -> Result<DueRows> {
    let now = clock::now();
    let cutoff = query.due_by.map_or(now, |due_by| to_unix_micros(due_by).min(now));
    let mut loader = RowLoader::new(connection, query.limit)?;
    let mut next_due_at = None;
    for candidate in list_candidates(connection, query, cutoff)? {
        if candidate.due_at > cutoff || !loader.try_load(candidate.id)? {
            next_due_at = Some(from_unix_micros(candidate.due_at));
            break;
        }
    }
    Ok(DueRows { rows: loader.rows, next_due_at, now: from_unix_micros(now) })
}

/// The earliest rows: those that the result can hold, and at least one more for `next_due_at`, if there is one.
fn list_candidates(connection: &Connection, query: &DueQuery<'_>, cutoff: i64) -> Result<BTreeSet<Candidate>> {
    let mut select = connection.prepare_cached(
        "SELECT due_at, position, id, outbox_id FROM sendoff_deliveries INDEXED BY sendoff_deliveries_schedule
         WHERE subscriber = ? AND lane = ? AND (state = 'delayed') = ? AND due_at IS NOT NULL
         ORDER BY due_at, position",
    )?;
    let excluded: HashSet<OutboxId> = query.excluded.iter().copied().collect();
    let max_count = query.limit.count.saturating_add(1);
    let mut candidates = BTreeSet::new();
    for lane in query.lanes {
        let mut rows = select.query((query.subscriber.as_str(), lane, query.is_delayed))?;
        while let Some(row) = rows.next()? {
            if excluded.contains(&row.get(3)?) {
                continue;
            }
            let candidate = Candidate { due_at: row.get(0)?, position: row.get(1)?, id: row.get(2)? };
            candidates.insert(candidate);
            let evicted = if candidates.len() > max_count { candidates.pop_last() } else { None };
            if candidate.due_at > cutoff || evicted == Some(candidate) {
                break;
            }
        }
    }
    Ok(candidates)
}

/// The earliest `due_at` of the subscriber's `Delayed` rows if `is_delayed`, and otherwise of its other rows.
pub(crate) fn find_next_due_at(connection: &Connection, subscriber: &str, is_delayed: bool) -> Result<Option<i64>> {
    let sql = "SELECT due_at FROM sendoff_deliveries INDEXED BY sendoff_deliveries_next
               WHERE subscriber = ? AND state = ? AND due_at IS NOT NULL ORDER BY due_at LIMIT 1";
    let mut due_times = Vec::new();
    for state in FailureState::ALL.into_iter().filter(|state| (*state == FailureState::Delayed) == is_delayed) {
        due_times.extend(connection.query_value::<i64>(sql, (subscriber, state.as_str()))?);
    }
    Ok(due_times.into_iter().min())
}
