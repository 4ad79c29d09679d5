//! The columns of the table `failure`. `line` is a row's ordering key, and `place` its sequence number.
//!
//! A row whose `payload` is null has its payload and metadata in the log.

use crate::{
    database::Query,
    entry::{ENTRY_COLUMNS, bind_entries, decode_entry},
    values::{Columns, Timestamp, map_to_nullable, map_to_vec, replace_nul, select_arrays},
};
use sendoff_core::{
    DeliveryRecord, DeliveryStatus, Entry, Envelope, EnvelopeParts, Failure, FailureState, QueueSlot, StoreError,
    abbreviate_error,
};
use std::sync::LazyLock;

/// In the order of [`decode_status`].
pub(crate) const STATUS_COLUMNS: &str = "lane, line, place, state, attempts, crashes, replays, error, due_at, \
                                         first_failed_at, last_failed_at, resolved_at, resolved_by";

/// In the order of [`bind_statuses`].
pub(crate) static WRITTEN_COLUMNS: LazyLock<String> = LazyLock::new(|| format!("{STATUS_COLUMNS}, cause"));

/// The `set` list of an `on conflict` clause that replaces the status. A row that is neither held nor delayed gets its own copy
/// of the payload and the metadata.
pub(crate) fn build_status_assignments() -> String {
    let assign_status = |column| format!("{column} = excluded.{column}");
    let copy_from_log = |column| {
        format!(
            "{column} = case when failure.payload is null and excluded.state not in ('held', 'delayed')
                             then (select {column} from sendoff.event where id = excluded.outbox_id)
                             else failure.{column} end"
        )
    };
    let status_assignments = WRITTEN_COLUMNS.split(", ").map(assign_status);
    Vec::from_iter(status_assignments.chain(["metadata", "payload"].map(copy_from_log))).join(", ")
}

/// Selects [`WRITTEN_COLUMNS`] and [`ENTRY_COLUMNS`] from the arrays of [`bind_upserts`], from `first_parameter` on.
pub(crate) fn select_upserts(first_parameter: usize) -> String {
    let columns = format!("{}, {ENTRY_COLUMNS}", *WRITTEN_COLUMNS);
    let arrays = select_arrays(first_parameter, &columns);
    format!("select {} from ({arrays}) new", columns.replace("payload", "nullif(payload, '')"))
}

/// Binds an array for each column. A row that can refer to the log has no metadata and an empty payload in them.
pub(crate) fn bind_upserts(query: Query, upserts: &[(&Entry, &DeliveryStatus)]) -> Query {
    let entries = map_to_vec(upserts, |&(entry, status)| {
        let mut entry = entry.clone();
        if status.can_refer_to_log() {
            entry.event = Envelope::from_parts(EnvelopeParts { metadata: None, payload: "", ..entry.event.parts() });
        }
        entry
    });
    bind_entries(bind_statuses(query, &map_to_vec(upserts, |(_, status)| *status)), &Vec::from_iter(&entries))
}

/// Replaces the status of each row that `condition` finds. From `first_parameter` on, it takes an array for each of
/// `target_columns`, which `condition` refers to, and then those of [`bind_statuses`].
///
/// It is an insert that always conflicts with the row that it has locked. `update … from` would leave the join order
/// to the planner, which scans the whole table if that was empty when it was last analysed.
pub(crate) fn build_update_sql(first_parameter: usize, target_columns: &str, condition: &str) -> String {
    let columns = format!("id, subscriber, {}, {ENTRY_COLUMNS}", *WRITTEN_COLUMNS);
    format!(
        "insert into sendoff.failure ({columns}) overriding system value
         select {columns} from ({updates}) new,
           lateral (select id, subscriber, {ENTRY_COLUMNS} from sendoff.failure where {condition} for update) stored
         on conflict (id) do update set {assignments} returning id",
        updates = select_arrays(first_parameter, &format!("{target_columns}, {}", *WRITTEN_COLUMNS)),
        assignments = build_status_assignments(),
    )
}

/// Selects the rows with the ids in the array `ids`, in that order, for [`select_failures`].
pub(crate) fn select_by_ids(ids: &str) -> String {
    format!(
        "select f.* from unnest({ids}) requested (id), lateral (select * from sendoff.failure where id = requested.id offset 0) f"
    )
}

/// Selects for [`decode_failure`] the rows of `failure` that `rows` selects, in order, until they hold `max_bytes`.
pub(crate) fn select_failures(rows: &str, max_bytes: &str) -> String {
    let entry_columns = ENTRY_COLUMNS
        .replace("schema_version", "case when whole_payload is null then 0 else schema_version end")
        .replace("metadata, payload", "whole_metadata, coalesce(whole_payload, 'null')");
    format!(
        "select id, subscriber, {STATUS_COLUMNS}, {entry_columns}, ordinality
         from (select *, count(*) over earlier + 1 as ordinality,
                      sum(sendoff.size_of(whole_metadata, whole_payload)) over earlier as bytes_before
               from (select f.*, coalesce(f.metadata, e.metadata) as whole_metadata,
                            coalesce(f.payload, e.payload) as whole_payload
                     from ({rows} offset 0) f left join lateral (
                       select metadata, payload from sendoff.event where id = f.outbox_id and f.payload is null offset 0
                     ) e on true) whole
               window earlier as (rows between unbounded preceding and 1 preceding)
         ) sized where ordinality = 1 or coalesce(bytes_before, 0) < {max_bytes}"
    )
}

/// Binds an array for each of [`WRITTEN_COLUMNS`].
pub(crate) fn bind_statuses(query: Query, statuses: &[&DeliveryStatus]) -> Query {
    query
        .bind(map_to_vec(statuses, |status| i32::from(status.lane)))
        .bind(map_to_vec(statuses, |status| status.queue_slot.map(|slot| slot.key)))
        .bind(map_to_vec(statuses, |status| status.queue_slot.map(|slot| slot.sequence_number)))
        .bind(map_to_vec(statuses, |status| status.state.as_str()))
        .bind(map_to_vec(statuses, |status| i64::from(status.attempts)))
        .bind(map_to_vec(statuses, |status| i64::from(status.crashes)))
        .bind(map_to_vec(statuses, |status| i64::from(status.replays)))
        .bind(map_to_nullable(statuses, |status| status.error.as_deref().map(replace_nul)))
        .bind(map_to_nullable(statuses, |status| status.due_at.map(Timestamp::from)))
        .bind(map_to_nullable(statuses, |status| status.first_failed_at.map(Timestamp::from)))
        .bind(map_to_nullable(statuses, |status| status.last_failed_at.map(Timestamp::from)))
        .bind(map_to_nullable(statuses, |status| status.resolved_at.map(Timestamp::from)))
        .bind(map_to_nullable(statuses, |status| status.resolved_by.as_deref().map(replace_nul)))
        .bind(map_to_nullable(statuses, |status| abbreviate_error(&replace_nul(status.error.as_deref()?))))
}

pub(crate) fn decode_failure(columns: &mut Columns<'_>) -> Result<Failure, StoreError> {
    let (id, subscriber) = (columns.get()?, columns.get_subscriber()?);
    let status = decode_status(columns)?;
    Ok(Failure::new(id, subscriber, decode_entry(columns)?, status))
}

pub(crate) fn decode_record(columns: &mut Columns<'_>) -> Result<DeliveryRecord, StoreError> {
    let (id, subscriber, outbox_id) = (columns.get()?, columns.get_subscriber()?, columns.get()?);
    Ok(DeliveryRecord { id, subscriber, outbox_id, status: decode_status(columns)? })
}

fn decode_status(columns: &mut Columns<'_>) -> Result<DeliveryStatus, StoreError> {
    Ok(DeliveryStatus {
        lane: columns.get_number()?,
        queue_slot: match (columns.get()?, columns.get()?) {
            (Some(key), Some(sequence_number)) => Some(QueueSlot { key, sequence_number }),
            _ => None,
        },
        state: FailureState::parse(columns.get()?)?,
        attempts: columns.get_number()?,
        crashes: columns.get_number()?,
        replays: columns.get_number()?,
        error: columns.get()?,
        due_at: columns.get_optional_time()?,
        first_failed_at: columns.get_optional_time()?,
        last_failed_at: columns.get_optional_time()?,
        resolved_at: columns.get_optional_time()?,
        resolved_by: columns.get()?,
    })
}
