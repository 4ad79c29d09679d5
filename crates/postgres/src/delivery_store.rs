//! The table `failure` swings between empty and huge, so its statistics mislead. Each query here leaves the planner
//! one index, and `lateral (… offset 0)` or a `limit` fixes the join order.

use crate::{
    PostgresStore,
    database::Priority,
    delivery_filter::build_type_condition,
    delivery_row::{
        STATUS_COLUMNS, WRITTEN_COLUMNS, bind_statuses, build_update_sql, decode_failure, decode_record, select_by_ids,
        select_failures,
    },
    entry::{ENTRY_COLUMNS, bind_entries},
    values::{Columns, Timestamp, map_to_vec, select_arrays, to_bigint, to_row_count},
};
use async_trait::async_trait;
use sendoff_core::{
    ConditionalWrite, DeliveryRecord, DeliveryStore, DueQuery, DueRows, ErrorRecord, ErrorVisitor, Failure,
    FailureCount, FailureFilter, FailureId, FailureState, KeyQueue, Lane, Limit, Notification, OutboxId, QueueSlot,
    RowLag, StoreError, SubscriberId, TypeFilter,
};
use std::{collections::BTreeMap, sync::LazyLock};
use time::OffsetDateTime;

/// Each row has the time, the next `due_at`, and a delivery if any is due.
///
/// `bound` comes from a few rows of each lane. It shows how far the answer can reach, which saves reading `$6` rows
/// from every lane.
static LIST_DUE: LazyLock<String> = LazyLock::new(|| {
    let scan_lanes = |condition: &str, rows_per_lane: &str| {
        format!(
            "select f.* from (select distinct unnest($2)) requested (lane), lateral (
               select id, due_at, log_position from sendoff.failure
               where subscriber = $1 and lane = requested.lane and (state = 'delayed') = (select $3) and {condition}
                 and outbox_id not in (select unnest($4))
               order by due_at, log_position limit {rows_per_lane}) f
             order by due_at, log_position"
        )
    };
    let cutoff = "least(statement_timestamp(), $5)";
    let last_due_at = format!("coalesce((select due_at from bound), {cutoff})");
    let last_position = format!("coalesce((select log_position from bound), {})", i64::MAX);
    let within_bound =
        format!("due_at <= {last_due_at} and (due_at, log_position) <= ({last_due_at}, {last_position})");
    format!(
        "with bound as materialized ({sample} offset $6 limit 1)
         select statement_timestamp(), coalesce(due_times[ordinality + 1], later_due_at), page.id is not null, page.*
         from (select array_agg(id) as ids, array_agg(due_at) as due_times,
                      (select min(due_at) from ({later}) later) as later_due_at
               from ({due} limit $6 + 1) due) due
         left join lateral ({page}) page on true",
        sample = scan_lanes(&format!("due_at <= {cutoff}"), "2 * $6 / greatest(cardinality($2), 1) + 2"),
        due = scan_lanes(&within_bound, "$6 + 1"),
        later = scan_lanes(&format!("due_at > {cutoff}"), "1"),
        page = select_failures(&select_by_ids("ids[:$6]"), "$7"),
    )
});

/// There may be a million keys, or a million rows with one key. So it reads 64 rows, and skips the rest of their last
/// key. `width_bucket` gives the index of a key's last row in a chunk.
static LIST_KEY_QUEUES: LazyLock<String> = LazyLock::new(|| {
    let select_chunk = |condition: &str| {
        format!(
            "select array_agg(lane), array_agg(line), array_agg(place), array_agg(state) from (
               select lane, line, place, state from sendoff.failure
               where subscriber = $1 and {condition} order by line, place limit 64) f"
        )
    };
    format!(
        "with recursive chunk (lanes, lines, places, states) as (
           {first_chunk} union all select next.* from chunk, lateral ({next_chunk}) next where cardinality(lines) = 64)
         select lane, line, state, place,
                case when line = lines[64] then (select place from sendoff.failure
                                                 where subscriber = $1 and line = head.line order by place desc limit 1)
                     else places[width_bucket(line, lines)] end
         from chunk, unnest(lanes, lines, places, states) with ordinality head (lane, line, place, state)
         where lane = any ($2) and line is distinct from lines[ordinality - 1]",
        first_chunk = select_chunk("line is not null"),
        next_chunk = select_chunk("line > lines[64]"),
    )
});

static LIST_QUEUED: LazyLock<String> = LazyLock::new(|| {
    let rows = "select f.* from unnest($2, $3) cursor (line, place), lateral (
                  select * from sendoff.failure where subscriber = $1 and line = cursor.line and place > cursor.place
                  order by place limit $4) f limit $5";
    select_failures(rows, "$6")
});

/// `(select true)` is opaque to the planner, which would otherwise read every delayed row through `failure_open`.
static MEASURE_ROW_LAG: LazyLock<String> = LazyLock::new(|| {
    format!(
        "select subscriber, count(*) filter (where state = 'delayed'), min(greatest(stored_at, deliver_at))
         from (select subscriber, state, event_type, stored_at, deliver_at from sendoff.failure
               where state = any ('{{retrying,held}}')
               union all
               select f.* from sendoff.lane l, lateral (
                 select subscriber, state, event_type, stored_at, deliver_at from sendoff.failure
                 where subscriber = l.consumer and lane = l.lane and (state = 'delayed') = (select true)
                   and due_at <= $1 offset 0) f
         ) due where {} group by subscriber",
        build_type_condition("$2")
    )
});

static WRITE_IF: LazyLock<String> = LazyLock::new(|| {
    let update = build_update_sql(
        3,
        "target_id, old_state, old_attempts, old_replays, old_line, old_place",
        "id = target_id and (state, attempts, replays, line, place)
           is not distinct from (old_state, old_attempts, old_replays, old_line, old_place)",
    );
    let columns = format!("subscriber, {}, {ENTRY_COLUMNS}", *WRITTEN_COLUMNS);
    format!(
        "with updated as ({update}),
              inserted as (insert into sendoff.failure ({columns}) {rows} on conflict do nothing returning id)
         select ids, case when ids <> '{{}}' then pg_notify($1, $2) end
         from (select array(table updated union all table inserted) as ids offset 0) written",
        rows = select_arrays(23, &columns)
    )
});

#[async_trait]
impl DeliveryStore for PostgresStore {
    async fn list_due(&self, query: &DueQuery<'_>) -> Result<DueRows, StoreError> {
        let query = (self.database.build_query(LIST_DUE.as_str()))
            .bind(query.subscriber.as_str())
            .bind(map_to_vec(query.lanes, |&lane| i32::from(lane)))
            .bind(query.is_delayed)
            .bind(query.excluded)
            .bind(query.due_by.map(Timestamp::from))
            .bind(to_row_count(query.limit.count.max(1)))
            .bind(to_bigint(query.limit.bytes));
        let mut due = DueRows { rows: Vec::new(), next_due_at: None, now: OffsetDateTime::UNIX_EPOCH };
        let add_row = |row| {
            let mut columns = Columns::new(&row);
            due.now = columns.get_time()?;
            due.next_due_at = columns.get_optional_time()?;
            if columns.get()? {
                due.rows.push(decode_failure(&mut columns)?);
            }
            Ok(())
        };
        self.database.for_each_row(Priority::Bulk, query, add_row).await?;
        Ok(due)
    }

    async fn list_key_queues(&self, subscriber: &SubscriberId, lanes: &[Lane]) -> Result<Vec<KeyQueue>, StoreError> {
        let query = (self.database.build_query(LIST_KEY_QUEUES.as_str()))
            .bind(subscriber.as_str())
            .bind(map_to_vec(lanes, |&lane| i32::from(lane)));
        let decode_queue = |columns: &mut Columns<'_>| {
            Ok(KeyQueue {
                lane: columns.get_number()?,
                key: columns.get()?,
                head_state: FailureState::parse(columns.get()?)?,
                first_sequence_number: columns.get()?,
                last_sequence_number: columns.get()?,
            })
        };
        self.database.fetch_all(query, decode_queue).await
    }

    async fn list_queued(
        &self,
        subscriber: &SubscriberId,
        cursors: &[QueueSlot],
        rows_per_queue: usize,
        limit: Limit,
    ) -> Result<Vec<Failure>, StoreError> {
        let query = (self.database.build_query(LIST_QUEUED.as_str()))
            .bind(subscriber.as_str())
            .bind(map_to_vec(cursors, |cursor| cursor.key))
            .bind(map_to_vec(cursors, |cursor| cursor.sequence_number))
            .bind(to_row_count(rows_per_queue))
            .bind(to_row_count(limit.count.max(1)))
            .bind(to_bigint(limit.bytes));
        self.database.fetch_all(query, decode_failure).await
    }

    async fn list_deliveries(&self, filter: &FailureFilter, limit: Limit) -> Result<Vec<Failure>, StoreError> {
        let query = self.database.build_filter_query(filter, |source, order| {
            select_failures(&select_by_ids(&format!("array(select id {source} order by {order} limit $14)")), "$15")
        });
        let query = query.bind(to_row_count(limit.count.max(1))).bind(to_bigint(limit.bytes));
        self.database.fetch_all(query, decode_failure).await
    }

    async fn count_deliveries(&self, filter: &FailureFilter) -> Result<Vec<FailureCount>, StoreError> {
        self.database.pools.enable_overflow();
        let query = self.database.build_filter_query(filter, |source, _| {
            format!(
                "select subscriber, state, count(*), count(line), sum(attempts)::bigint, min(stored_at) {source}
                 group by subscriber, state"
            )
        });
        let decode_count = |columns: &mut Columns<'_>| {
            Ok(FailureCount {
                subscriber: columns.get_subscriber()?,
                state: FailureState::parse(columns.get()?)?,
                rows: columns.get_number()?,
                queued_count: columns.get_number()?,
                attempts: columns.get_number()?,
                oldest: columns.get_time()?,
            })
        };
        let mut counts = self.database.fetch_all(query, decode_count).await?;
        counts.sort_by_key(|count| (count.subscriber.clone(), count.state));
        Ok(counts)
    }

    async fn write_deliveries_if(&self, writes: &[ConditionalWrite]) -> Result<Vec<FailureId>, StoreError> {
        let (mut updates, mut inserts) = (Vec::new(), Vec::new());
        for write in writes {
            match write {
                ConditionalWrite::Update { expected, status } => updates.push((expected, status)),
                ConditionalWrite::Insert { subscriber, entry, status } => inserts.push((subscriber, entry, status)),
            }
        }
        // Two callers that lock rows in one order cannot deadlock.
        updates.sort_unstable_by_key(|(expected, _)| expected.id);
        let query = (self.database.build_control_query(WRITE_IF.as_str()))
            .bind(map_to_vec(&updates, |(expected, _)| expected.id))
            .bind(map_to_vec(&updates, |(expected, _)| expected.status.state.as_str()))
            .bind(map_to_vec(&updates, |(expected, _)| i64::from(expected.status.attempts)))
            .bind(map_to_vec(&updates, |(expected, _)| i64::from(expected.status.replays)))
            .bind(map_to_vec(&updates, |(expected, _)| expected.status.queue_slot.map(|slot| slot.key)))
            .bind(map_to_vec(&updates, |(expected, _)| expected.status.queue_slot.map(|slot| slot.sequence_number)));
        let query = bind_statuses(query, &map_to_vec(&updates, |(_, status)| *status));
        let query = query.bind(map_to_vec(&inserts, |(subscriber, ..)| subscriber.as_str()));
        let query = bind_statuses(query, &map_to_vec(&inserts, |(.., status)| *status));
        let query = bind_entries(query, &map_to_vec(&inserts, |(_, entry, _)| *entry));
        let written_ids: Vec<FailureId> = self.database.fetch_value(query).await?;
        if !written_ids.is_empty() {
            self.database.notify_locally(Notification::Control);
        }
        Ok(written_ids)
    }

    async fn list_uncancelled(&self, ids: &[OutboxId]) -> Result<Vec<OutboxId>, StoreError> {
        self.database.list_uncancelled(ids).await
    }

    async fn list_delivery_records(
        &self,
        filter: &FailureFilter,
        limit: usize,
    ) -> Result<Vec<DeliveryRecord>, StoreError> {
        let query = self.database.build_filter_query(filter, |source, order| {
            format!("select id, subscriber, outbox_id, {STATUS_COLUMNS} {source} order by {order} limit $14")
        });
        self.database.fetch_all(query.bind(to_row_count(limit)), decode_record).await
    }

    async fn list_delivery_ids(&self, filter: &FailureFilter, limit: usize) -> Result<Vec<FailureId>, StoreError> {
        let query = self.database.build_filter_query(filter, |source, order| {
            format!("select array(select id {source} order by {order} limit $14)")
        });
        self.database.fetch_value(query.bind(to_row_count(limit))).await
    }

    async fn visit_errors(&self, filter: &FailureFilter, visitor: ErrorVisitor) -> Result<(), StoreError> {
        self.database.pools.enable_overflow();
        let query = self.database.build_filter_query(filter, |source, _| {
            format!(
                "select id, subscriber, coalesce(cause, error), key, tenant_id, first_failed_at, last_failed_at
                 {source} and error is not null"
            )
        });
        let visit_row = |row| {
            let mut columns = Columns::new(&row);
            visitor(ErrorRecord {
                id: columns.get()?,
                subscriber: columns.get()?,
                error: columns.get()?,
                key: columns.get()?,
                tenant_id: columns.get()?,
                first_failed_at: columns.get_optional_time()?,
                last_failed_at: columns.get_optional_time()?,
            });
            Ok(())
        };
        self.database.for_each_row(Priority::Bulk, query, visit_row).await
    }

    async fn measure_row_lag(
        &self,
        types: Option<&TypeFilter>,
        now: OffsetDateTime,
    ) -> Result<BTreeMap<SubscriberId, RowLag>, StoreError> {
        let types = types.cloned().unwrap_or_else(TypeFilter::all);
        let query =
            self.database.build_query(MEASURE_ROW_LAG.as_str()).bind(Timestamp::from(now)).bind(types.patterns());
        let decode_lag = |columns: &mut Columns<'_>| {
            let subscriber = columns.get_subscriber()?;
            Ok((subscriber, RowLag { overdue_count: columns.get_number()?, earliest_due_at: columns.get_time()? }))
        };
        Ok(self.database.fetch_all(query, decode_lag).await?.into_iter().collect())
    }
}
