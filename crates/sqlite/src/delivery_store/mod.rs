//! The delivery rows. The columns `line` and `place` hold a row's ordering key and sequence number.
//!
//! Queries name their index. The application owns the file's statistics, which may be missing or stale, and a wrong
//! estimate would make the planner scan the table.

mod due;
mod filter;
mod key_queues;
mod lag;
#[cfg(test)]
mod query_cost_tests;
mod read;
mod write;

pub(crate) use due::find_next_due_at;
pub(crate) use filter::{FilterClause, build_type_condition, delete_rows};
pub(crate) use write::{apply_writes, copy_referenced_bodies};

use crate::{SqliteStore, tombstones};
use async_trait::async_trait;
use sendoff_core::{
    ConditionalWrite, DeliveryRecord, DeliveryStore, DueQuery, DueRows, ErrorVisitor, Failure, FailureCount,
    FailureFilter, FailureId, KeyQueue, Lane, Limit, OutboxId, QueueSlot, RowLag, StoreError, SubscriberId, TypeFilter,
};
use std::collections::BTreeMap;
use time::OffsetDateTime;

/// The columns of a [`DeliveryStatus`](sendoff_core::DeliveryStatus).
const STATUS_COLUMNS: &str = "lane, line, place, state, attempts, crashes, replays, error, due_at, first_failed_at,
                              last_failed_at, resolved_at, resolved_by";

#[async_trait]
impl DeliveryStore for SqliteStore {
    async fn list_due(&self, query: &DueQuery<'_>) -> Result<DueRows, StoreError> {
        let &DueQuery { is_delayed, due_by, limit, .. } = query;
        let (subscriber, lanes, excluded) = (query.subscriber.clone(), query.lanes.to_vec(), query.excluded.to_vec());
        let rows = self.readers.read(move |connection| {
            let (subscriber, lanes, excluded) = (&subscriber, &lanes, &excluded);
            due::list_due(connection, &DueQuery { subscriber, lanes, is_delayed, excluded, due_by, limit })
        });
        rows.await
    }

    async fn list_key_queues(&self, subscriber: &SubscriberId, lanes: &[Lane]) -> Result<Vec<KeyQueue>, StoreError> {
        let (subscriber, lanes) = (subscriber.clone(), lanes.to_vec());
        self.readers.read(move |connection| key_queues::list_key_queues(connection, &subscriber, &lanes)).await
    }

    async fn list_queued(
        &self,
        subscriber: &SubscriberId,
        cursors: &[QueueSlot],
        rows_per_queue: usize,
        limit: Limit,
    ) -> Result<Vec<Failure>, StoreError> {
        let (subscriber, cursors) = (subscriber.clone(), cursors.to_vec());
        self.readers
            .read(move |connection| key_queues::list_queued(connection, &subscriber, &cursors, rows_per_queue, limit))
            .await
    }

    async fn list_deliveries(&self, filter: &FailureFilter, limit: Limit) -> Result<Vec<Failure>, StoreError> {
        let filter = filter.clone();
        self.readers.read(move |connection| read::list_deliveries(connection, &filter, limit)).await
    }

    async fn count_deliveries(&self, filter: &FailureFilter) -> Result<Vec<FailureCount>, StoreError> {
        let filter = filter.clone();
        self.readers.read(move |connection| filter::count_rows(connection, &filter)).await
    }

    async fn write_deliveries_if(&self, writes: &[ConditionalWrite]) -> Result<Vec<FailureId>, StoreError> {
        let writes = writes.to_vec();
        let ids = self.writer.write(move |connection, pending| {
            let ids = write::apply_conditional_writes(connection, &writes)?;
            pending.has_control_change |= !ids.is_empty();
            Ok(ids)
        });
        ids.await
    }

    async fn list_uncancelled(&self, ids: &[OutboxId]) -> Result<Vec<OutboxId>, StoreError> {
        let ids = ids.to_vec();
        self.writer.write(move |connection, _| tombstones::list_uncancelled(connection, ids)).await
    }

    async fn list_delivery_records(
        &self,
        filter: &FailureFilter,
        limit: usize,
    ) -> Result<Vec<DeliveryRecord>, StoreError> {
        let filter = filter.clone();
        self.readers.read(move |connection| read::list_records(connection, &filter, limit)).await
    }

    async fn list_delivery_ids(&self, filter: &FailureFilter, limit: usize) -> Result<Vec<FailureId>, StoreError> {
        let filter = filter.clone();
        self.readers
            .read(move |connection| filter::select_rows(connection, "id", &filter, limit, |row| Ok(row.get(0)?)))
            .await
    }

    async fn visit_errors(&self, filter: &FailureFilter, visitor: ErrorVisitor) -> Result<(), StoreError> {
        let filter = filter.clone();
        self.readers.read(move |connection| filter::visit_errors(connection, &filter, &visitor)).await
    }

    async fn measure_row_lag(
        &self,
        types: Option<&TypeFilter>,
        now: OffsetDateTime,
    ) -> Result<BTreeMap<SubscriberId, RowLag>, StoreError> {
        let types = types.cloned();
        self.readers.read(move |connection| lag::measure_row_lag(connection, types, now)).await
    }
}
