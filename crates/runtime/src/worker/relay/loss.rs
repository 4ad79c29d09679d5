//! Detects that a remote bus lost events that it had acknowledged, and resets the relay so that it resends them.
//!
//! A server applies writes in order, so a [`BusCheckpoint`] proves the events that were sent before it. Each one is
//! written to the server and then to the store: a server with an older one than the store has lost data. Batches sent
//! since the last checkpoint are covered by [`RemoteBus::count_lost_writes`].

use super::{registry::Registry, remote::RemoteGuard};
use crate::{Error, telemetry::Outage};
use sendoff_core::{
    BusCheckpoint, BusIdentity, Consumer, EventBus, FailureFilter, FailureState, Limit, Position, RemoteBus,
    SubscriberId, Uuid, WorkerId,
    consumers::{ResetTo, reset_consumer},
};
use serde::{Deserialize, Serialize};
use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};
use tokio::sync::Mutex;

/// Followed by a relay id. It names both the record and the lock for changing it.
pub(super) const RECORD_PREFIX: &str = "relay/checkpoint/";
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const ONE_ROW: Limit = Limit { count: 1, bytes: 1 << 20 };

/// What the store knows about the server that a relay feeds.
#[derive(Serialize, Deserialize)]
pub(super) struct CheckpointRecord {
    /// Names the checkpoint on the server, where relays of several stores can have the same id.
    checkpoint_id: Uuid,
    /// The server was not meant to get the events up to this position, so they are never resent.
    start_position: Position,
    /// The sequence number of the last checkpoint; 0 before the first.
    sequence: u64,
    /// The relay's position at the last checkpoint or reset.
    position: Position,
    /// With `reset_position`, tells a worker that another has already recovered from the loss that it detects.
    reset_count: u64,
    reset_position: Position,
}

/// The state at this worker's last successful check.
#[derive(Clone, Copy, Default)]
struct Baseline {
    batch_count: u64,
    lost_write_count: u64,
    reset_count: u64,
    /// Every later batch has only events above this position.
    position: Position,
}

struct Inspection {
    record: CheckpointRecord,
    server_checkpoint: BusCheckpoint,
    current: Baseline,
    action: Option<Action>,
}

enum Action {
    WriteCheckpoint { relay_position: Position },
    ResetRelay(Position),
}

/// One worker's checks of its relay's server.
pub(crate) struct LossMonitor {
    registry: Registry,
    bus: Arc<dyn EventBus>,
    guard: Arc<RemoteGuard>,
    worker_id: WorkerId,
    baseline: Mutex<Baseline>,
    outage: Outage,
}

impl CheckpointRecord {
    pub fn new(start_position: Position) -> Self {
        let (checkpoint_id, position) = (Uuid::new_v4(), start_position);
        Self { checkpoint_id, start_position, sequence: 0, position, reset_count: 0, reset_position: 0 }
    }
}

impl LossMonitor {
    pub(super) fn new(
        registry: Registry,
        bus: Arc<dyn EventBus>,
        guard: Arc<RemoteGuard>,
        worker_id: WorkerId,
    ) -> Self {
        let outage = Outage::new(format!("the data loss check of {}", guard.relay_id));
        Self { registry, bus, guard, worker_id, baseline: Mutex::default(), outage }
    }

    /// Runs until it is dropped.
    pub async fn check_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            self.check_server().await;
        }
    }

    /// Resets the relay if the server has lost data, and otherwise writes a checkpoint if one is due. Errors are logged.
    pub async fn check_server(&self) {
        let BusIdentity::Remote(bus) = self.bus.get_identity() else { return };
        let started_at = Instant::now();
        if self.outage.record_result(self.reconcile_server(bus).await).is_some() {
            self.outage.record_recovery(started_at);
        }
    }

    async fn reconcile_server(&self, bus: &dyn RemoteBus) -> Result<(), Error> {
        let mut baseline = self.baseline.lock().await;
        let previous = *baseline;
        let Some(inspection) = self.inspect_server(bus, previous).await? else { return Ok(()) };
        if inspection.action.is_none() {
            *baseline = inspection.current;
            return Ok(());
        }
        let update = async {
            // Another worker may have acted before this one got the lock.
            if let Some(inspection) = self.inspect_server(bus, previous).await? {
                *baseline = self.apply_action(bus, inspection).await?;
            }
            Ok(())
        };
        let lock_name = format!("{RECORD_PREFIX}{}", self.guard.relay_id);
        self.registry.run_with_lock(&lock_name, self.worker_id, update).await
    }

    /// `None` if the relay was removed. The order of the reads matters: each must show at least what the previous did.
    async fn inspect_server(&self, bus: &dyn RemoteBus, previous: Baseline) -> Result<Option<Inspection>, Error> {
        let relay_id = &self.guard.relay_id;
        let batch_count = self.guard.batch_count.load(SeqCst);
        let record = self.registry.list_records(RECORD_PREFIX).await?.remove(relay_id);
        let mut record = record.unwrap_or_else(|| CheckpointRecord::new(0));
        let ids = [SubscriberId::new(relay_id)?];
        let Some(relay) = self.registry.store.list_consumers(Some(&ids)).await?.pop() else {
            return Ok(None);
        };
        // Stored at once, because the server may be down, and the next batch hides the reset.
        let start_position = self.find_start_position(&record, &relay).await?;
        if start_position != record.start_position {
            record.start_position = start_position;
            self.registry.put_record(RECORD_PREFIX, relay_id, &record).await?;
        }
        self.guard.verify_server(&self.registry, bus).await?;
        let server_checkpoint = bus.read_checkpoint(record.checkpoint_id).await?.unwrap_or_default();
        let lost_write_count = bus.count_lost_writes().await?;

        let position = relay.position();
        let has_new_batches = self.guard.batch_count.load(SeqCst) != previous.batch_count;
        let first_batch_position = previous.position.max(record.start_position);
        let is_recovered = record.reset_count > previous.reset_count && record.reset_position <= first_batch_position;
        let has_lost_batch = has_new_batches && lost_write_count != previous.lost_write_count && !is_recovered;
        let action = if has_lost_batch || server_checkpoint.sequence < record.sequence {
            // Another worker may have written the server's checkpoint after the loss of this one's batch.
            let limit = if has_lost_batch { position.min(first_batch_position) } else { position };
            Some(Action::ResetRelay(server_checkpoint.position.max(record.start_position).min(limit)))
        } else {
            let is_current = server_checkpoint.sequence == record.sequence
                && server_checkpoint.position <= position
                && record.position == position;
            (has_new_batches || !is_current).then_some(Action::WriteCheckpoint { relay_position: position })
        };
        let position = server_checkpoint.position;
        let current = Baseline { batch_count, lost_write_count, reset_count: record.reset_count, position };
        Ok(Some(Inspection { record, server_checkpoint, current, action }))
    }

    /// The record's `start_position`, adjusted to an operator's reset.
    async fn find_start_position(&self, record: &CheckpointRecord, relay: &Consumer) -> Result<Position, Error> {
        // A reset clears `last_event`, and only delayed or failed events move the position without setting it.
        if relay.position() > record.position && relay.lanes.iter().all(|lane| lane.last_event.is_none()) {
            return Ok(self.find_sent_position(relay.position(), 0).await?.max(record.start_position));
        }
        Ok(record.start_position.min(relay.position()))
    }

    /// The caller holds the lock. The record is written last, so an interrupted action is repeated.
    async fn apply_action(&self, bus: &dyn RemoteBus, inspection: Inspection) -> Result<Baseline, Error> {
        let Inspection { mut record, server_checkpoint, current, action } = inspection;
        let position = match action {
            None => return Ok(current),
            Some(Action::WriteCheckpoint { relay_position }) => {
                let lower_bound = if server_checkpoint.sequence == record.sequence { current.position } else { 0 };
                let position = self.find_sent_position(relay_position, lower_bound).await?;
                (record.sequence, record.position) = (server_checkpoint.sequence + 1, relay_position);
                bus.write_checkpoint(record.checkpoint_id, BusCheckpoint { sequence: record.sequence, position })
                    .await?;
                position
            }
            Some(Action::ResetRelay(safe_position)) => {
                record.position = self.reset_relay(safe_position).await?;
                record.sequence = server_checkpoint.sequence;
                (record.reset_count, record.reset_position) = (record.reset_count + 1, safe_position);
                safe_position
            }
        };
        self.registry.put_record(RECORD_PREFIX, &self.guard.relay_id, &record).await?;
        Ok(Baseline { reset_count: record.reset_count, position, ..current })
    }

    /// Lowers `position` below every delayed or failed event, which the relay has passed but may send later. No such
    /// event is at or below `lower_bound`.
    async fn find_sent_position(&self, mut position: Position, lower_bound: Position) -> Result<Position, Error> {
        let subscriber = Some(SubscriberId::new(&self.guard.relay_id)?);
        let mut filter = FailureFilter { subscriber, ..FailureFilter::any_state() };
        filter.states.retain(|&state| state != FailureState::Resolved);
        while position > lower_bound {
            filter.through = Some(position);
            let rows = self.registry.store.list_deliveries(&filter, ONE_ROW).await?;
            let Some(row) = rows.first() else { break };
            position = row.entry.position.saturating_sub(1);
        }
        Ok(position)
    }

    /// Returns the new position, which is above `safe_position` if retention has deleted events.
    async fn reset_relay(&self, safe_position: Position) -> Result<Position, Error> {
        let relay_id = SubscriberId::new(&self.guard.relay_id)?;
        let position = reset_consumer(&*self.registry.store, &relay_id, ResetTo::Position(safe_position)).await?;
        tracing::warn!(
            relay = %relay_id,
            position,
            pruned_count = position - safe_position,
            "the bus lost data that it had acknowledged; resending the events after `position`",
        );
        Ok(position)
    }
}
