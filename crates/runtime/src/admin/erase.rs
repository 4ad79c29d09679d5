//! Erasing events while workers run.
//!
//! A worker may have a copy of an event in memory, which it could deliver or store in a row. So after the log and the
//! rows are erased, each subscriber that may have one must reload, and then the rows are erased again.
//! The trail is erased again last. A worker writes its errors there before it commits, and before it reloads.

use super::Admin;
use crate::Error;
use sendoff_core::{
    ConditionalWrite, Consumer, ConsumerKind, ConsumerUpdate, DLQRepository, ErasableEntry, EraseTarget, Failure,
    FailureFilter, FailureId, FailureState, Limit, Lookup, OutboxId, Position, Store, StoreError, SubscriberId,
    Tombstone, Transition, Uuid, lag::is_finished,
};
use serde::Serialize;
use std::{
    collections::{BTreeSet, HashSet},
    time::{Duration, Instant},
};
use tokio::time::sleep;

/// The positions that one query searches.
const SCAN_SIZE: Position = 20_000;
const BATCH: Limit = Limit { count: 500, bytes: 8 << 20 };
/// A write can lose a deadlock with a checkpoint commit.
const MAX_WRITE_ATTEMPTS: u32 = 5;
const RELOAD_TIMEOUT: Duration = Duration::from_secs(60);
const RELOAD_POLL_INTERVAL: Duration = Duration::from_millis(20);
const RESOLVED_BY: &str = "erase";

/// What an erase changed, or would change.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Erasure {
    /// The events that were not erased before: in the log, or only in delivery rows.
    pub event_count: u64,
    /// Their dead letters, which are resolved.
    pub dead_letter_count: u64,
    /// Where copies may remain, in words for an operator.
    pub unreachable: Vec<String>,
}

impl Admin {
    /// Removes the payload, the metadata and the error text of the events of `target`, from the log, the delivery rows and
    /// the trail. Once it has returned, no worker starts a handler for one of them. If it fails, repeat it.
    ///
    /// A subscriber that has yet to finish one of them reloads its checkpoint, which cancels its running handlers and
    /// repeats what it has handled since its last commit.
    pub async fn erase(&self, target: &EraseTarget) -> Result<Erasure, Error> {
        Eraser::start(&**self.0.store()?, target, false).await?.run().await
    }

    /// What [`erase`](Self::erase) would do. It changes nothing.
    pub async fn preview_erase(&self, target: &EraseTarget) -> Result<Erasure, Error> {
        Eraser::start(&**self.0.store()?, target, true).await?.run().await
    }
}

struct Eraser<'a> {
    store: &'a dyn Store,
    target: &'a EraseTarget,
    is_dry_run: bool,
    /// The log had the positions `pruned + 1..=head` at the start. Later events are left alone.
    pruned: Position,
    head: Position,
    report: Erasure,
    /// The events that were counted by a row, since the log no longer has them.
    row_only_ids: HashSet<OutboxId>,
    dead_letter_ids: BTreeSet<FailureId>,
    /// The start of each range of [`SCAN_SIZE`] positions that has one of the events.
    matching_ranges: Vec<Position>,
    /// The events that retention may take out of those ranges, or that are in none: one given by id, and those with rows.
    other_event_ids: HashSet<Uuid>,
    /// The consumers that may have one of the events in memory.
    pending_consumers: BTreeSet<SubscriberId>,
    /// The consumers that take one of the events, and so may have passed it on.
    receivers: BTreeSet<SubscriberId>,
}

impl<'a> Eraser<'a> {
    async fn start(store: &'a dyn Store, target: &'a EraseTarget, is_dry_run: bool) -> Result<Self, Error> {
        target.validate()?;
        let bounds = store.get_bounds().await?;
        Ok(Self {
            store,
            target,
            is_dry_run,
            pruned: bounds.pruned,
            head: bounds.head,
            report: Erasure::default(),
            row_only_ids: HashSet::new(),
            dead_letter_ids: BTreeSet::new(),
            matching_ranges: Vec::new(),
            other_event_ids: HashSet::new(),
            pending_consumers: BTreeSet::new(),
            receivers: BTreeSet::new(),
        })
    }

    async fn run(mut self) -> Result<Erasure, Error> {
        self.erase_log().await?;
        self.erase_rows().await?;
        let consumers = self.store.list_consumers(None).await?;
        let is_pending = |consumer: &&Consumer| self.pending_consumers.contains(&consumer.id);
        let workers = consumers.iter().filter(is_pending).filter(|consumer| !consumer.kind.is_hand_written());
        let reloading_ids = Vec::from_iter(workers.map(|consumer| consumer.id.clone()));
        if !self.is_dry_run && !reloading_ids.is_empty() {
            self.reload_subscribers(&reloading_ids).await?;
            self.erase_rows().await?;
        }
        self.resolve_dead_letters().await?;
        if !self.is_dry_run && !self.receivers.is_empty() {
            self.erase_late_trail().await?;
        }
        self.report.unreachable = self.describe_unreachable(&consumers);
        Ok(self.report)
    }

    async fn erase_log(&mut self) -> Result<(), Error> {
        if let &EraseTarget::EventId(event_id) = self.target {
            let entries = self.store.find_entries(Lookup::Event(event_id)).await?;
            let found = Vec::from_iter(entries.iter().map(ErasableEntry::from));
            // The trail can outlast the event.
            self.write_tombstones(&[], &[event_id]).await?;
            self.other_event_ids.insert(event_id);
            return self.erase_entries(&found).await;
        }
        for after in (self.pruned..self.head).step_by(SCAN_SIZE as usize) {
            let found = self.find_in_range(after).await?;
            self.matching_ranges.extend((!found.is_empty()).then_some(after));
            for batch in found.chunks(BATCH.count) {
                self.erase_entries(batch).await?;
            }
        }
        Ok(())
    }

    async fn find_in_range(&self, after: Position) -> Result<Vec<ErasableEntry>, StoreError> {
        self.store.find_erasable(after, self.head.min(after + SCAN_SIZE), self.target).await
    }

    async fn erase_entries(&mut self, entries: &[ErasableEntry]) -> Result<(), Error> {
        self.report.event_count += entries.iter().filter(|entry| !entry.is_erased).count() as u64;
        let (outbox_ids, event_ids): (Vec<_>, Vec<_>) =
            entries.iter().map(|entry| (entry.id, entry.header.event_id)).unzip();
        self.write_tombstones(&outbox_ids, &event_ids).await?;
        // After the write, so that a consumer which registers or is reset later can read only tombstones.
        for consumer in self.store.list_consumers(None).await? {
            for header in
                entries.iter().map(|entry| &entry.header).filter(|header| consumer.types.matches(&header.event_type))
            {
                self.receivers.insert(consumer.id.clone());
                self.pending_consumers.extend((!is_finished(&consumer, header)).then(|| consumer.id.clone()));
            }
        }
        Ok(())
    }

    async fn erase_rows(&mut self) -> Result<(), Error> {
        let event_id = if let &EraseTarget::EventId(event_id) = self.target { Some(event_id) } else { None };
        let mut filter = FailureFilter { event_id, through: Some(self.head), ..FailureFilter::any_state() };
        loop {
            let mut rows = self.store.list_deliveries(&filter, BATCH).await?;
            let Some(last) = rows.last() else { return Ok(()) };
            filter.after = Some(last.id);
            rows.retain(|row| self.target.matches(&row.entry.event));
            self.erase_row_batch(&rows).await?;
        }
    }

    async fn erase_row_batch(&mut self, rows: &[Failure]) -> Result<(), Error> {
        for row in rows {
            let is_new =
                row.entry.position <= self.pruned && row.entry.event.get_tombstone() != Some(Tombstone::Erased);
            self.report.event_count += u64::from(is_new && self.row_only_ids.insert(row.entry.id));
            self.receivers.insert(row.subscriber.clone());
            self.other_event_ids.insert(row.entry.event.event_id());
            match row.state {
                FailureState::Dead => _ = self.dead_letter_ids.insert(row.id),
                FailureState::Resolved => {}
                _ => _ = self.pending_consumers.insert(row.subscriber.clone()),
            }
        }
        let (outbox_ids, event_ids): (Vec<_>, Vec<_>) =
            rows.iter().map(|row| (row.entry.id, row.entry.event.event_id())).unzip();
        self.write_tombstones(&outbox_ids, &event_ids).await?;
        self.make_rows_due(rows).await
    }

    /// A tombstone's row is deleted when it is due. Until then it would count in status, and block its key.
    async fn make_rows_due(&self, rows: &[Failure]) -> Result<(), Error> {
        let is_waiting = |row: &&Failure| matches!(row.state, FailureState::Retrying | FailureState::Delayed);
        if self.is_dry_run || !rows.iter().any(|row| is_waiting(&row)) {
            return Ok(());
        }
        let now = self.store.get_time().await?;
        let build_write = |row: &Failure| {
            let (expected, _) = row.clone().into_parts();
            let status = expected.status.clone().apply(Transition::Erase, now);
            ConditionalWrite::Update { expected, status }
        };
        self.store.write_deliveries_if(&Vec::from_iter(rows.iter().filter(is_waiting).map(build_write))).await?;
        Ok(())
    }

    /// Removes the errors of the attempts that ran, or were not yet recorded, when their events were erased.
    async fn erase_late_trail(&self) -> Result<(), Error> {
        for &after in &self.matching_ranges {
            let found = self.find_in_range(after).await?;
            self.erase_trail(found.iter().map(|entry| entry.header.event_id).collect()).await?;
        }
        self.erase_trail(self.other_event_ids.iter().copied().collect()).await
    }

    async fn erase_trail(&self, event_ids: Vec<Uuid>) -> Result<(), Error> {
        for batch in event_ids.chunks(BATCH.count) {
            self.write_tombstones(&[], batch).await?;
        }
        Ok(())
    }

    /// It releases the rows behind them, so it comes after every row is erased.
    async fn resolve_dead_letters(&mut self) -> Result<(), Error> {
        let ids = Vec::from_iter(std::mem::take(&mut self.dead_letter_ids));
        self.report.dead_letter_count = ids.len() as u64;
        for batch in ids.chunks(BATCH.count).filter(|_| !self.is_dry_run) {
            self.store
                .resolve(&FailureFilter { ids: Some(batch.to_vec()), ..FailureFilter::default() }, RESOLVED_BY)
                .await?;
        }
        Ok(())
    }

    async fn write_tombstones(&self, outbox_ids: &[OutboxId], event_ids: &[Uuid]) -> Result<(), StoreError> {
        if self.is_dry_run || event_ids.is_empty() {
            return Ok(());
        }
        for _ in 1..MAX_WRITE_ATTEMPTS {
            match self.store.erase_events(outbox_ids, event_ids).await {
                Err(StoreError::Busy(_)) => {}
                result => return result,
            }
        }
        self.store.erase_events(outbox_ids, event_ids).await
    }

    /// Fences the workers of `ids`, and waits until each has acquired its lanes again or has no lease.
    async fn reload_subscribers(&self, ids: &[SubscriberId]) -> Result<(), Error> {
        let token = Uuid::new_v4().as_u64_pair().1.cast_signed();
        for id in ids {
            self.store.update_consumer(id, &ConsumerUpdate::SetToken(token)).await?;
        }
        let has_stale_owner = |consumer: &&Consumer| {
            let mut fenced_lanes = consumer.lanes.iter().filter(|lane| lane.token == token);
            fenced_lanes.any(|lane| consumer.workers.iter().any(|worker| lane.owner == Some(worker.id)))
        };
        let deadline = Instant::now() + RELOAD_TIMEOUT;
        while let Some(stale) = self.store.list_consumers(Some(ids)).await?.iter().find(has_stale_owner) {
            if Instant::now() >= deadline {
                let cause =
                    format!("a worker of {} has not reloaded within {RELOAD_TIMEOUT:?}; repeat the erase", stale.id);
                return Err(StoreError::Busy(cause.into()).into());
            }
            sleep(RELOAD_POLL_INTERVAL).await;
        }
        Ok(())
    }

    fn describe_unreachable(&self, consumers: &[Consumer]) -> Vec<String> {
        // Nothing says who got the events that are pruned, but a bus may keep them for long.
        let is_receiver = |consumer: &&Consumer| {
            self.receivers.contains(&consumer.id) || self.pruned > 0 && consumer.kind == ConsumerKind::Relay
        };
        let receivers = consumers.iter().filter(is_receiver);
        let mut locations = Vec::from_iter(receivers.map(|Consumer { id, kind, .. }| match kind {
            ConsumerKind::Relay => format!("the bus that {id} feeds, with its dead letters and its subscribers"),
            _ => format!("whatever {id} has stored or sent for these events"),
        }));
        if self.pruned > 0 {
            let copies = "what their subscribers keep, and the brokers and webhooks that relays sent them to";
            let trail = if matches!(self.target, EraseTarget::EventId(_)) { "" } else { "error text in the trail, " };
            locations.push(format!("for events that retention has deleted: {trail}{copies}"));
        }
        locations
            .push("backups, replicas' history, the write-ahead log, and old row versions until a vacuum".to_owned());
        locations.push("application logs that quote a handler's error".to_owned());
        locations
    }
}
