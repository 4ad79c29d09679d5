//! The ports. Each call takes the lock once, and never holds it across an `await`.

use super::{
    MemoryStore, MemoryTransaction,
    budget::Budget,
    clock::get_elapsed,
    state::{ConflictError, State},
};
use async_trait::async_trait;
use sendoff_core::{repositories::LoopState, *};
use std::{
    collections::BTreeMap,
    ops::Bound::{Included, Unbounded},
    time::Duration,
};
use tokio::sync::broadcast;

impl MemoryStore {
    /// Runs `operation` under the lock, with the store's time.
    fn run_atomically<T>(&self, operation: impl FnOnce(&mut State, OffsetDateTime) -> T) -> Result<T, StoreError> {
        let mut state = self.connect()?;
        let now = state.clock.now();
        Ok(operation(&mut state, now))
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn migrate(&self) -> Result<(), StoreError> {
        self.check_health().await
    }

    async fn check_health(&self) -> Result<(), StoreError> {
        self.connect().map(drop)
    }

    async fn begin(&self, _: TransactionKind) -> Result<Box<dyn Transaction>, StoreError> {
        drop(self.connect()?);
        Ok(Box::new(MemoryTransaction::new(self.clone())))
    }

    async fn get_time(&self) -> Result<OffsetDateTime, StoreError> {
        Ok(self.connect()?.clock.now())
    }

    async fn find_inbox_records(&self, consumer: &SubscriberId, event_ids: &[Uuid]) -> Result<Vec<Uuid>, StoreError> {
        let state = self.connect()?;
        Ok(event_ids.iter().copied().filter(|&id| state.inbox.contains(&(consumer.clone(), id))).collect())
    }

    async fn delete_expired(&self, records: Expirable, age: Duration, limit: usize) -> Result<u64, StoreError> {
        self.run_atomically(|state, now| match records {
            Expirable::Resolved => state.rows.delete_expired(age, limit, now),
            Expirable::Inbox => state.inbox.delete_expired(age, limit, now),
            Expirable::IdempotencyKeys => state.idempotency_keys.delete_expired(age, limit, now),
            Expirable::Trail => state.trail.delete_expired(age, limit, now),
        } as u64)
    }

    async fn erase_events(&self, outbox_ids: &[OutboxId], event_ids: &[Uuid]) -> Result<(), StoreError> {
        self.run_atomically(|state, _| state.erase_events(outbox_ids, event_ids))
    }

    fn classify_conflict(&self, error: &(dyn std::error::Error + 'static)) -> Option<Conflict> {
        error.is::<ConflictError>().then_some(Conflict::Serialization)
    }

    fn get_loop_state(&self) -> &LoopState {
        &self.loop_state
    }

    fn subscribe_notifications(&self) -> broadcast::Receiver<Notification> {
        self.lock().subscribe_notifications()
    }
}

#[async_trait]
impl EventLog for MemoryStore {
    async fn get_bounds(&self) -> Result<Bounds, StoreError> {
        Ok(self.connect()?.log.get_bounds())
    }

    async fn read_entries(&self, after: Position, anchor: Anchor, limit: Limit) -> Result<Page, StoreError> {
        let state = self.connect()?;
        if !state.log.has_anchor(anchor) {
            return Err(StoreError::HistoryChanged);
        }
        Ok(Page {
            entries: state.log.read_entries(after, limit),
            anchor: state.log.get_head_anchor(),
            pruned: state.log.get_bounds().pruned,
            now: state.clock.now(),
        })
    }

    async fn scan_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        let mut page = self.read_entries(scan.after, scan.anchor, scan.limit).await?;
        let through = page.entries.last().map_or(scan.after, |last| last.position);
        page.entries.retain(|entry| scan.filter.matches(&entry.event));
        Ok(ScannedPage { page, through })
    }

    async fn find_entries(&self, lookup: Lookup<'_>) -> Result<Vec<Entry>, StoreError> {
        Ok(self.connect()?.log.find_entries(lookup))
    }

    async fn delete_entries(&self, through: Position, age: Duration, limit: usize) -> Result<u64, StoreError> {
        self.run_atomically(|state, now| {
            state.log.prune(through.min(state.consumers.get_min_position()), age, limit, now)
        })
    }

    async fn find_headers(
        &self,
        after: Position,
        through: Position,
        types: &TypeFilter,
    ) -> Result<Vec<Header>, StoreError> {
        let state = self.connect()?;
        let entries = state.log.iter_after(after).take_while(|entry| entry.position <= through);
        Ok(entries.filter(|entry| types.matches(entry.event.event_type())).map(Header::from).collect())
    }

    /// Bisecting would miss a late commit, whose `stored_at` is below its predecessor's.
    async fn find_position_before(&self, time: OffsetDateTime) -> Result<Position, StoreError> {
        let state = self.connect()?;
        let first = state.log.iter_after(0).find(|entry| entry.stored_at >= time);
        Ok(first.map_or(state.log.get_bounds().head, |entry| entry.position - 1))
    }
}

#[async_trait]
impl ConsumerStore for MemoryStore {
    async fn create_consumer(&self, registration: &Registration) -> Result<(), StoreError> {
        if registration.lanes == 0 {
            return Err(StoreError::Rejected("a consumer needs at least one lane".into()));
        }
        self.run_atomically(|state, now| state.consumers.create(registration, now))
    }

    async fn list_consumers(&self, ids: Option<&[SubscriberId]>) -> Result<Vec<Consumer>, StoreError> {
        self.run_atomically(|state, now| {
            let get_time_until_due =
                |id: &SubscriberId, is_delayed| Some(get_elapsed(now, state.rows.find_first_due_at(id, is_delayed)?));
            let mut consumers = state.consumers.list(ids);
            for consumer in &mut consumers {
                consumer.workers = state.leases.list_live_workers(&consumer.id, now);
                consumer.next_due = get_time_until_due(&consumer.id, false);
                consumer.next_delayed = get_time_until_due(&consumer.id, true);
            }
            consumers
        })
    }

    async fn update_consumer(&self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError> {
        self.run_atomically(|state, now| state.update_consumer(id, update, now))
    }

    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        self.run_atomically(|state, now| {
            state.require_unlocked(&commit.subscriber)?;
            let outcome = state.check_fence(commit);
            if let CommitOutcome::Committed { .. } = outcome {
                state.write_checkpoint(commit, now);
            }
            Ok(outcome)
        })?
    }
}

#[async_trait]
impl LeaseStore for MemoryStore {
    async fn record_heartbeat(&self, heartbeat: &Heartbeat) -> Result<(), StoreError> {
        self.run_atomically(|state, now| {
            if state.leases.record_heartbeat(heartbeat, now) {
                state.notify(Notification::Control);
            }
        })
    }

    async fn acquire_lanes(
        &self,
        id: &SubscriberId,
        worker: WorkerId,
        claims: &[LaneClaim],
    ) -> Result<Option<Consumer>, StoreError> {
        self.run_atomically(|state, now| {
            state.consumers.acquire_lanes(id, worker, claims, |owner| state.leases.is_live(owner, now))
        })
    }

    async fn acquire_job_lease(&self, name: &str, worker: WorkerId, ttl: Duration) -> Result<bool, StoreError> {
        self.run_atomically(|state, now| state.leases.acquire_job(name, worker, ttl, now))
    }
}

/// Clones the first of `rows` that fit in `limit`.
fn collect_rows<'a>(rows: impl Iterator<Item = &'a Failure>, limit: Limit) -> Vec<Failure> {
    let mut budget = Budget::new(limit);
    rows.take_while(|row| budget.try_admit(&row.entry)).cloned().collect()
}

#[async_trait]
impl DeliveryStore for MemoryStore {
    async fn list_due(&self, query: &DueQuery<'_>) -> Result<DueRows, StoreError> {
        self.run_atomically(|state, now| state.rows.list_due(query, now))
    }

    async fn list_key_queues(&self, subscriber: &SubscriberId, lanes: &[Lane]) -> Result<Vec<KeyQueue>, StoreError> {
        Ok(self.connect()?.rows.list_key_queues(subscriber, lanes))
    }

    async fn list_queued(
        &self,
        subscriber: &SubscriberId,
        cursors: &[QueueSlot],
        rows_per_queue: usize,
        limit: Limit,
    ) -> Result<Vec<Failure>, StoreError> {
        let state = self.connect()?;
        let rows = cursors.iter().flat_map(|&cursor| state.rows.iter_queued(subscriber, cursor).take(rows_per_queue));
        Ok(collect_rows(rows, limit))
    }

    async fn list_deliveries(&self, filter: &FailureFilter, limit: Limit) -> Result<Vec<Failure>, StoreError> {
        self.run_atomically(|state, now| collect_rows(state.rows.iter_matching(filter, now), limit))
    }

    async fn count_deliveries(&self, filter: &FailureFilter) -> Result<Vec<FailureCount>, StoreError> {
        self.run_atomically(|state, now| state.rows.count_matching(filter, now))
    }

    async fn write_deliveries_if(&self, writes: &[ConditionalWrite]) -> Result<Vec<FailureId>, StoreError> {
        let mut state = self.connect()?;
        let mut written_ids = Vec::new();
        for write in writes {
            written_ids.extend(state.rows.write_if(write));
        }
        if !written_ids.is_empty() {
            state.notify(Notification::Control);
        }
        Ok(written_ids)
    }

    async fn list_uncancelled(&self, ids: &[OutboxId]) -> Result<Vec<OutboxId>, StoreError> {
        self.run_atomically(|state, _| ids.iter().copied().filter(|&id| state.is_uncancelled(id)).collect())
    }

    async fn measure_row_lag(
        &self,
        types: Option<&TypeFilter>,
        now: OffsetDateTime,
    ) -> Result<BTreeMap<SubscriberId, RowLag>, StoreError> {
        Ok(self.connect()?.rows.measure_lag(types, now))
    }
}

#[async_trait]
impl TrailStore for MemoryStore {
    async fn append_trail(&self, records: &[TrailRecord]) -> Result<(), StoreError> {
        self.run_atomically(|state, now| state.trail.append(records, now))
    }

    async fn list_trail(&self, event_id: Uuid, limit: usize) -> Result<Vec<TrailRecord>, StoreError> {
        Ok(self.connect()?.trail.list_records(event_id, limit))
    }

    async fn count_trail(&self, window: Duration, limit: usize) -> Result<Vec<TrailCount>, StoreError> {
        self.run_atomically(|state, now| state.trail.count_records(window, limit, now))
    }
}

#[async_trait]
impl SettingStore for MemoryStore {
    async fn list_settings(&self, prefix: &str) -> Result<BTreeMap<String, String>, StoreError> {
        let state = self.connect()?;
        let candidates = state.settings.range::<str, _>((Included(prefix), Unbounded));
        let matching = candidates.take_while(|(name, _)| name.starts_with(prefix));
        Ok(matching.map(|(name, value)| (name.clone(), value.clone())).collect())
    }

    async fn put_setting_if(
        &self,
        name: &str,
        expected: Option<&str>,
        value: Option<&str>,
    ) -> Result<bool, StoreError> {
        let mut state = self.connect()?;
        if state.settings.get(name).map(String::as_str) != expected {
            return Ok(false);
        }
        match value {
            Some(value) => state.settings.insert(name.to_owned(), value.to_owned()),
            None => state.settings.remove(name),
        };
        Ok(true)
    }
}
