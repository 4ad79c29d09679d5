use crate::{
    DeliveryRecord, DeliveryStatus, Entry, ErrorRecord, ErrorVisitor, Failure, FailureCount, FailureFilter, FailureId,
    FailureState, Lane, Limit, OrderingKey, OutboxId, QueueSlot, RowLag, StoreError, SubscriberId, TypeFilter,
};
use async_trait::async_trait;
use std::collections::BTreeMap;
use time::OffsetDateTime;

/// What the provided methods read at a time.
const PAGE: Limit = Limit { count: 1000, bytes: 8 << 20 };

/// The delivery rows: one for each delivery that failed, is delayed, or waits behind its key.
///
/// A row has an id, an entry that outlives pruning, and a [`DeliveryStatus`]. There is at most one for a subscriber and
/// outbox id. The subscriber need not be registered, the outbox id may be negative, and the position may be 0. A store
/// never computes a status, and a write of one row never changes another.
///
/// The owner of a lane writes its rows through [`commit_checkpoint`](crate::ConsumerStore::commit_checkpoint).
#[async_trait]
pub trait DeliveryStore: Send + Sync + 'static {
    /// The first rows that `query` selects whose `due_at` has come, by `due_at` and then by position.
    async fn list_due(&self, query: &DueQuery<'_>) -> Result<DueRows, StoreError>;

    /// One summary for each ordering key that has rows in `lanes`, in any order.
    async fn list_key_queues(&self, subscriber: &SubscriberId, lanes: &[Lane]) -> Result<Vec<KeyQueue>, StoreError>;

    /// For each of `cursors` in turn, the first `rows_per_queue` rows of its key with a higher sequence number, in
    /// order. `limit` cuts the whole list short. Each key is given at most once.
    async fn list_queued(
        &self,
        subscriber: &SubscriberId,
        cursors: &[QueueSlot],
        rows_per_queue: usize,
        limit: Limit,
    ) -> Result<Vec<Failure>, StoreError>;

    /// The first rows that match, by id.
    async fn list_deliveries(&self, filter: &FailureFilter, limit: Limit) -> Result<Vec<Failure>, StoreError>;

    /// The rows that match, counted for each subscriber and state that has any.
    async fn count_deliveries(&self, filter: &FailureFilter) -> Result<Vec<FailureCount>, StoreError>;

    /// Makes each write whose condition holds, and returns the ids of the rows that it wrote, in any order.
    ///
    /// Each check is atomic with its write. Each row is named at most once, and concurrent calls may name rows in any
    /// order. If it wrote any, it sends [`Notification::Control`](crate::Notification::Control).
    async fn write_deliveries_if(&self, writes: &[ConditionalWrite]) -> Result<Vec<FailureId>, StoreError>;

    /// Those of the due, delayed entries `ids` that are not [cancelled](crate::Transaction::cancel_events), in any order.
    ///
    /// It leaves out one that an open transaction has cancelled, or waits for that transaction. A store that cannot
    /// cancel needs no override.
    async fn list_uncancelled(&self, ids: &[OutboxId]) -> Result<Vec<OutboxId>, StoreError> {
        Ok(ids.to_vec())
    }

    /// The first `limit` rows that match, by id. Override it to leave the entries unread.
    async fn list_delivery_records(
        &self,
        filter: &FailureFilter,
        limit: usize,
    ) -> Result<Vec<DeliveryRecord>, StoreError> {
        let (mut filter, mut records) = (filter.clone(), Vec::new());
        while records.len() < limit {
            let count = PAGE.count.min(limit - records.len());
            let rows = self.list_deliveries(&filter, Limit { count, ..PAGE }).await?;
            let Some(last) = rows.last() else { break };
            filter.after = Some(last.id);
            records.extend(rows.into_iter().map(|row| row.into_parts().0));
        }
        Ok(records)
    }

    /// The ids of those rows. Override it to read nothing else.
    async fn list_delivery_ids(&self, filter: &FailureFilter, limit: usize) -> Result<Vec<FailureId>, StoreError> {
        Ok(self.list_delivery_records(filter, limit).await?.iter().map(|record| record.id).collect())
    }

    /// Calls `visitor` once for each row that matches and has an error, in any order. Override it to leave the payloads
    /// unread.
    async fn visit_errors(&self, filter: &FailureFilter, visitor: ErrorVisitor) -> Result<(), StoreError> {
        let mut filter = filter.clone();
        loop {
            let rows = self.list_deliveries(&filter, PAGE).await?;
            let Some(last) = rows.last() else { return Ok(()) };
            filter.after = Some(last.id);
            for &Failure { id, ref subscriber, ref error, first_failed_at, last_failed_at, ref entry, .. } in &rows {
                let Some(error) = error else { continue };
                let (key, tenant_id) = (entry.event.key(), entry.event.tenant_id());
                visitor(ErrorRecord { id, subscriber, error, key, tenant_id, first_failed_at, last_failed_at });
            }
        }
    }

    /// The lag at `now` of each registered consumer's rows for events of `types`, or of every type. A consumer is left
    /// out if none of its rows is lag, and a name that is not registered may be.
    ///
    /// This version reads every row with its entry. Override it to aggregate in the database.
    async fn measure_row_lag(
        &self,
        types: Option<&TypeFilter>,
        now: OffsetDateTime,
    ) -> Result<BTreeMap<SubscriberId, RowLag>, StoreError> {
        let (mut filter, mut lags) = (RowLag::build_filter(types), BTreeMap::new());
        loop {
            let rows = self.list_deliveries(&filter, PAGE).await?;
            let Some(last) = rows.last() else { return Ok(lags) };
            filter.after = Some(last.id);
            RowLag::add_rows(&mut lags, &rows, now);
        }
    }
}

/// Selects the rows that have a `due_at`, for [`list_due`](DeliveryStore::list_due).
#[derive(Debug, Clone, Copy)]
pub struct DueQuery<'a> {
    /// Whose rows.
    pub subscriber: &'a SubscriberId,
    /// In which lanes.
    pub lanes: &'a [Lane],
    /// True selects only the rows in the state `Delayed`, and false only the others.
    pub is_delayed: bool,
    /// The outbox ids of rows to leave out.
    pub excluded: &'a [OutboxId],
    /// A row is returned only if its `due_at` is at or before this time as well as the store's.
    pub due_by: Option<OffsetDateTime>,
    /// For the whole answer.
    pub limit: Limit,
}

/// The answer to a [`DueQuery`].
#[derive(Debug, Clone)]
pub struct DueRows {
    /// By `due_at` and then by position.
    pub rows: Vec<Failure>,
    /// The earliest `due_at` of the selected rows that the time or the limit left out.
    pub next_due_at: Option<OffsetDateTime>,
    /// The store's time.
    pub now: OffsetDateTime,
}

/// The rows of one subscriber that have one ordering key in their [`QueueSlot`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeyQueue {
    /// The lane of its rows.
    pub lane: Lane,
    /// The key.
    pub key: OrderingKey,
    /// The state of the row with the lowest sequence number.
    pub head_state: FailureState,
    /// The lowest sequence number.
    pub first_sequence_number: i64,
    /// The highest sequence number.
    pub last_sequence_number: i64,
}

/// A write of one row by the owner of its lane.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DeliveryWrite {
    /// Creates the row. If it exists, replaces its status and keeps its id.
    ///
    /// If the status [allows it](DeliveryStatus::can_refer_to_log), no earlier commit has finished the entry's position.
    /// The store may then leave the event in the log, and copy it only when it is pruned or the row's state changes.
    /// If someone deletes it from the log by hand, the row's event has schema version 0 and the payload `null`.
    Upsert(Entry, DeliveryStatus),
    /// Replaces the status of the row, if it exists.
    Update(OutboxId, DeliveryStatus),
    /// Deletes the row, if it exists.
    Delete(OutboxId),
}

impl DeliveryWrite {
    /// The outbox id of the row.
    pub fn get_outbox_id(&self) -> OutboxId {
        match self {
            Self::Upsert(entry, _) => entry.id,
            Self::Update(id, _) | Self::Delete(id) => *id,
        }
    }

    /// The status that it writes; `None` for a deletion.
    pub fn get_status(&self) -> Option<&DeliveryStatus> {
        match self {
            Self::Upsert(_, status) | Self::Update(_, status) => Some(status),
            Self::Delete(_) => None,
        }
    }
}

/// A write of one row by a caller that holds no lease.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ConditionalWrite {
    /// Creates the row, unless the subscriber has one for this outbox id.
    Insert {
        /// Whose row.
        subscriber: SubscriberId,
        /// Its entry.
        entry: Entry,
        /// Its status.
        status: DeliveryStatus,
    },
    /// Replaces the status of a row whose `state`, `attempts`, `replays` and `queue_slot` are still those of `expected`.
    Update {
        /// The row as the caller read it.
        expected: DeliveryRecord,
        /// Its new status.
        status: DeliveryStatus,
    },
}
