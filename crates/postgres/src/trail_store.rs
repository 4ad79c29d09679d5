use crate::{
    PostgresStore,
    values::{Columns, map_to_vec, replace_nul, to_bigint, to_interval, to_row_count},
};
use async_trait::async_trait;
use sendoff_core::{StoreError, TrailCount, TrailRecord, TrailStore};
use std::time::Duration;
use uuid::Uuid;

/// During a restore, a record would take an id that the backup has too.
const APPEND_TRAIL: &str = "
    insert into sendoff.trail (event_id, event_type, subscriber, route, outcome, duration_micros, worker, error)
    select unnest($1), unnest($2), unnest($3), unnest($4), unnest($5), unnest($6), unnest($7), unnest($8)
    from sendoff.require_finished_restore()";

const LIST_TRAIL: &str = "
    select recorded_at, event_id, event_type, subscriber, route, outcome, duration_micros, worker, error
    from sendoff.trail where event_id = $1 order by id + 0 limit $2";

const COUNT_TRAIL: &str = "
    select * from (
      select subscriber, route, outcome, count(*), least(sum(duration_micros), 9223372036854775807)::bigint,
             max(duration_micros)
      from (select subscriber, route, outcome, duration_micros from sendoff.trail
            where recorded_at > statement_timestamp() - $1 order by recorded_at desc limit $2) newest
      group by 1, 2, 3 offset 0
    ) counted order by subscriber nulls first, route, outcome";

#[async_trait]
impl TrailStore for PostgresStore {
    async fn append_trail(&self, records: &[TrailRecord]) -> Result<(), StoreError> {
        let query = (self.database.build_query(APPEND_TRAIL))
            .bind(map_to_vec(records, |record| record.event_id))
            .bind(map_to_vec(records, |record| replace_nul(&record.event_type)))
            .bind(map_to_vec(records, |record| record.subscriber.as_deref().map(replace_nul)))
            .bind(map_to_vec(records, |record| replace_nul(&record.route)))
            .bind(map_to_vec(records, |record| replace_nul(&record.outcome)))
            .bind(map_to_vec(records, |record| to_bigint(record.duration_micros)))
            .bind(map_to_vec(records, |record| replace_nul(&record.worker)))
            .bind(map_to_vec(records, |record| record.error.as_deref().map(replace_nul)));
        self.database.execute(query).await
    }

    async fn list_trail(&self, event_id: Uuid, limit: usize) -> Result<Vec<TrailRecord>, StoreError> {
        let decode_record = |columns: &mut Columns<'_>| {
            Ok(TrailRecord {
                at: columns.get_time()?,
                event_id: columns.get()?,
                event_type: columns.get()?,
                subscriber: columns.get()?,
                route: columns.get()?,
                outcome: columns.get()?,
                duration_micros: columns.get_number()?,
                worker: columns.get()?,
                error: columns.get()?,
            })
        };
        self.database
            .fetch_all(self.database.build_query(LIST_TRAIL).bind(event_id).bind(to_row_count(limit)), decode_record)
            .await
    }

    async fn count_trail(&self, window: Duration, limit: usize) -> Result<Vec<TrailCount>, StoreError> {
        let decode_count = |columns: &mut Columns<'_>| {
            Ok(TrailCount {
                subscriber: columns.get()?,
                route: columns.get()?,
                outcome: columns.get()?,
                count: columns.get_number()?,
                total_micros: columns.get_number()?,
                max_micros: columns.get_number()?,
            })
        };
        self.database
            .fetch_all(
                self.database.build_query(COUNT_TRAIL).bind(to_interval(window)).bind(to_row_count(limit)),
                decode_count,
            )
            .await
    }
}
