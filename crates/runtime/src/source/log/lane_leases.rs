//! Checks a subscriber's leases against each membership snapshot, and acquires or retires lanes to match its share.

use super::{
    context::{Session, StepError},
    key_scheme::requeue_rows,
    type_change::adopt_stored_types,
};
use crate::cluster::{MembershipSnapshot, assign_lanes};
use sendoff_core::{
    CheckpointCommit, Consumer, FailureFilter, FailureState, KeyQueue, Lane, LaneClaim, LaneState, StoreError,
    consumers::claim_lane,
};
use std::time::Instant;

pub(super) struct LaneLeases {
    /// A snapshot that was requested before this may not show this worker's last change of lanes.
    changed_at: Instant,
    last_snapshot_at: Option<Instant>,
}

impl LaneLeases {
    pub fn new(snapshot: &MembershipSnapshot) -> Self {
        Self { changed_at: snapshot.requested_at, last_snapshot_at: None }
    }

    pub fn record_release(&mut self, session: &Session) {
        self.changed_at = Instant::now();
        session.log.membership.request_snapshot();
    }

    /// Whether `snapshot` is newer than the last one, and than the last change of lanes.
    pub fn is_new_snapshot(&self, snapshot: &MembershipSnapshot) -> bool {
        snapshot.requested_at >= self.changed_at && self.last_snapshot_at < Some(snapshot.requested_at)
    }

    /// `consumer` is the subscriber in `snapshot`.
    pub async fn reconcile_lanes(
        &mut self,
        session: &Session,
        snapshot: &MembershipSnapshot,
        consumer: &Consumer,
    ) -> Result<(), StepError> {
        let Session { pipeline, .. } = session;
        let share = assign_lanes(consumer, pipeline.context.worker_id);
        let claims = apply_snapshot(session, snapshot, consumer, &share)?;
        if pipeline.with_dispatcher(|dispatcher| *dispatcher.source.get_verified_types() != consumer.types) {
            adopt_stored_types(session).await?;
        }
        update_presence(session, consumer).await?;
        // If the events for which the handler was unavailable have left with their lanes, no call can end its outage.
        let checked_at = Instant::now();
        if pipeline.context.handler_outage.is_active()
            && pipeline.with_dispatcher(|dispatcher| dispatcher.source.is_window_empty())
        {
            pipeline.context.handler_outage.record_recovery(checked_at);
        }
        if !claims.is_empty() {
            self.acquire_lanes(session, consumer, &claims, &share).await?;
        }
        self.last_snapshot_at = Some(snapshot.requested_at);
        // This also starts another executor if the only running one has blocked its thread.
        pipeline.executor_wakeup.notify_one();
        Ok(())
    }

    async fn acquire_lanes(
        &mut self,
        session: &Session,
        consumer: &Consumer,
        claims: &[LaneClaim],
        share: &[Lane],
    ) -> Result<(), StepError> {
        let Session { log, subscriber, pipeline, cache } = session;
        let (store, context) = (&*log.store, &subscriber.context);
        // An erase that has fenced the last session searches the trail as soon as these lanes are acquired.
        context.sendoff.flush_trail_errors().await;
        let acquired = store.acquire_lanes(&context.id, context.worker_id, claims).await;
        self.changed_at = Instant::now();
        let Consumer { mut lanes, types, .. } = acquired?.ok_or(StepError::Invalidated)?;
        if lanes.is_empty() {
            return Ok(());
        }
        cache.clear_pages();
        if !types.covers(&context.types) && subscriber.registered.renew_registration(store).await? {
            adopt_stored_types(session).await?;
        }
        // The anchor must cover the inherited progress, or the first read after a restore would continue from it.
        cache.history.renew_anchor(store).await?;
        let queues = load_key_queues(session, &mut lanes, consumer.next_due.is_some()).await?;
        // That may have committed, and an earlier snapshot would show the lanes' versions as undone.
        self.changed_at = Instant::now();
        let has_crashes = lanes.iter().any(|state| state.crashes > 0);
        let head = if has_crashes { store.get_bounds().await?.head } else { 0 };
        let surplus: Vec<_> = lanes.iter().map(|state| state.lane).filter(|lane| !share.contains(lane)).collect();
        pipeline.with_dispatcher(|dispatcher| {
            dispatcher.source.add_lanes(&lanes, &queues, head);
            dispatcher.source.retire_lanes(&surplus, &mut dispatcher.window);
        });
        pipeline.reader_wakeup.notify_one();
        Ok(())
    }
}

/// Extends the lease, retires the lanes outside `share`, and returns the claims for the missing ones.
fn apply_snapshot(
    session: &Session,
    snapshot: &MembershipSnapshot,
    consumer: &Consumer,
    share: &[Lane],
) -> Result<Vec<LaneClaim>, StepError> {
    let worker_id = session.pipeline.context.worker_id;
    let is_live = |owner| snapshot.is_recovering || consumer.workers.iter().any(|worker| worker.id == owner);
    // A lane that is left over from an earlier session is acquired even outside the share, so that it can be released.
    let is_claimable = |state: &LaneState| {
        state.owner == Some(worker_id) || share.contains(&state.lane) && !state.owner.is_some_and(is_live)
    };
    session.pipeline.with_dispatcher(|dispatcher| {
        let source = &mut dispatcher.source;
        if !source.matches_stored_lanes(&consumer.lanes, snapshot.requested_at) {
            return Err(StepError::Invalidated);
        }
        source.lease_expires_at = Some(snapshot.lease_expires_at);
        let surplus: Vec<_> = source.list_active_lanes().into_iter().filter(|lane| !share.contains(lane)).collect();
        source.retire_lanes(&surplus, &mut dispatcher.window);
        let owned_lanes = source.list_owned_lanes();
        let missing =
            consumer.lanes.iter().filter(|state| !dispatcher.is_stopping && !owned_lanes.contains(&state.lane));
        Ok(missing.filter(|state| is_claimable(state)).map(|state| claim_lane(state, worker_id)).collect())
    })
}

/// The key queues of `lanes`, under the subscriber's current order. `has_retries` is false if it has no retrying row.
async fn load_key_queues(
    session: &Session,
    lanes: &mut [LaneState],
    has_retries: bool,
) -> Result<Vec<KeyQueue>, StepError> {
    let Session { log, pipeline, cache, .. } = session;
    let (store, context) = (&*log.store, &pipeline.context);
    let lane_numbers: Vec<_> = lanes.iter().map(|state| state.lane).collect();
    let queues = store.list_key_queues(&context.id, &lane_numbers).await?;
    let policy = pipeline.with_dispatcher(|dispatcher| dispatcher.policy.clone());
    let is_current = lanes.iter().all(|state| state.consumer_state.as_deref() == Some(policy.get_key_scheme()));
    if is_current || queues.is_empty() && !has_retries {
        return Ok(queues);
    }
    let template = CheckpointCommit {
        subscriber: context.id.clone(),
        worker: context.worker_id,
        anchor: cache.history.get_anchor(),
        types: None,
        lanes: Vec::new(),
        writes: Vec::new(),
    };
    requeue_rows(store, &policy, &template, lanes).await?;
    Ok(store.list_key_queues(&context.id, &lane_numbers).await?)
}

/// Tells other workers which lanes this one cannot serve, because they need newer code.
async fn update_presence(session: &Session, consumer: &Consumer) -> Result<(), StoreError> {
    let Session { log, subscriber, pipeline, .. } = session;
    let (too_new_ids, is_throttled) = pipeline
        .with_dispatcher(|dispatcher| (std::mem::take(&mut dispatcher.source.too_new_ids), dispatcher.is_throttled()));
    metrics::gauge!("sendoff_slowed_down", "subscriber" => consumer.id.to_string()).set(u8::from(is_throttled));
    let presence = &subscriber.presence;
    let mut has_changed = presence.set_outdated(!subscriber.context.types.covers(&consumer.types));
    has_changed |= presence.decline_lanes(too_new_ids);
    let outbox_ids = presence.list_expired_declines();
    if !outbox_ids.is_empty() {
        let filter = FailureFilter {
            subscriber: Some(consumer.id.clone()),
            states: vec![FailureState::Retrying],
            outbox_ids: Some(outbox_ids.clone()),
            ..FailureFilter::default()
        };
        let waiting = log.store.list_delivery_records(&filter, consumer.lanes.len()).await?;
        let waiting_ids: Vec<_> = waiting.iter().map(|record| record.outbox_id).collect();
        has_changed |= presence.renew_declines(&outbox_ids, &waiting_ids);
    }
    if has_changed {
        log.membership.request_snapshot();
    }
    Ok(())
}
