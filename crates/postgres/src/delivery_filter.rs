//! A [`FailureFilter`] as SQL.

use crate::{
    database::{Database, Query},
    values::{map_to_vec, replace_nul, to_bigint, to_interval},
};
use sendoff_core::{DeliveryStatus, FailureFilter, FailureState, SubscriberId, TypeFilter};
use sqlx::AssertSqlSafe;

/// `failure_event` leaves out the rows that wait and refer to the log. `ids_of` is slow, and finds no pruned position.
const EVENT_CONDITION: &str = "event_id = $5 and id = any (array(
    select id from sendoff.failure where event_id = $5 and (payload is not null or state not in ('held', 'delayed'))
    union all select id from sendoff.failure where outbox_id = any ((
      select sendoff.ids_of($5) from sendoff.retention where only_row and ($10 is null or $10 > pruned))::bigint[])))";
/// `lower` costs more than the scan, so the longest part of `$7` without letters, such as an id, is tested first.
const ERROR_CONDITION: &str = r#"
    strpos(error, (select part from regexp_split_to_table($7 collate "C", '[a-z]') part
                   order by length(part) desc limit 1)) > 0
    and strpos(lower(error collate "C"), $7) > 0"#;
const METADATA_CONDITION: &str =
    "strpos(case when payload is null then (select metadata from sendoff.event where id = outbox_id)
                                          else metadata end, $13) > 0";

/// The condition that `event_type` matches one of the patterns in the array `patterns`.
pub(crate) fn build_type_condition(patterns: &str) -> String {
    format!("(event_type = any ({patterns}) or event_type ^@ any ((select sendoff.prefixes({patterns}))::text[]))")
}

impl Database {
    /// The statement that `build_sql` makes from `from … where …` and the sort key, with `$1` to `$13` bound.
    pub fn build_filter_query(&self, filter: &FailureFilter, build_sql: impl FnOnce(&str, &str) -> String) -> Query {
        let FailureFilter { ids, after, subscriber, outbox_ids, event_id, types, error_contains, .. } = filter;
        let types = types.as_ref().filter(|types| !types.is_all());
        let delivered_by = DeliveryStatus::RESOLVED_BY_DELIVERY.join(",");
        // Conditions that are left out, rather than tested for null, cannot prevent the use of an index.
        let conditions = [
            (ids.is_some(), "id = any ($1)"),
            (after.is_some(), "id > $2"),
            (subscriber.is_some(), "subscriber = $3"),
            (outbox_ids.is_some(), "outbox_id = any ($4)"),
            (event_id.is_some(), if ids.is_some() || outbox_ids.is_some() { "event_id = $5" } else { EVENT_CONDITION }),
            (types.is_some(), &build_type_condition("$6")),
            (error_contains.is_some(), ERROR_CONDITION),
            (filter.older_than.is_some(), "last_failed_at <= statement_timestamp() - $8"),
            (filter.newer_than.is_some(), "last_failed_at > statement_timestamp() - $9"),
            (filter.through.is_some(), "log_position <= $10"),
            (filter.key.is_some(), "key = $11"),
            (filter.tenant_id.is_some(), "tenant_id = $12"),
            (filter.metadata_contains.is_some(), METADATA_CONDITION),
            (filter.is_delivered == Some(true), &format!("resolved_by = any ('{{{delivered_by}}}')")),
            (filter.is_delivered == Some(false), &format!("resolved_by <> all ('{{{delivered_by}}}')")),
        ];
        // Each sort key is the order of ids, spelled so that stale statistics cannot lead to a full index scan.
        let (state, order) = match filter.states[..] {
            _ if ids.is_some() || outbox_ids.is_some() || event_id.is_some() => ("state || ''", "id + 0"),
            [state] if state != FailureState::Resolved => ("state", "state, id"),
            _ => ("state", "id"),
        };
        let states = map_to_vec(&filter.states, |state| state.as_str()).join(",");
        let mut source = format!("from sendoff.failure where {state} = any ('{{{states}}}')");
        for (_, condition) in conditions.iter().filter(|(is_given, _)| *is_given) {
            source = format!("{source} and {condition}");
        }
        // Planned on each call, for the size that the table has now, unless only one index can serve.
        let is_plan_cached = outbox_ids.is_some() && after.is_none() && !self.is_pooled;
        (self.build_query(AssertSqlSafe(build_sql(&source, order))).persistent(is_plan_cached))
            .bind(ids.as_deref())
            .bind(after)
            .bind(subscriber.as_ref().map(SubscriberId::as_str))
            .bind(outbox_ids.as_deref())
            .bind(event_id)
            .bind(types.map(TypeFilter::patterns))
            .bind(error_contains.as_deref().map(|part| replace_nul(part).to_ascii_lowercase()))
            .bind(filter.older_than.map(to_interval))
            .bind(filter.newer_than.map(to_interval))
            .bind(filter.through.map(to_bigint))
            .bind(filter.key.as_deref().map(replace_nul))
            .bind(filter.tenant_id.as_deref().map(replace_nul))
            .bind(filter.metadata_contains.as_deref().map(replace_nul))
    }
}
