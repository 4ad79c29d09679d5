//! The task that keeps a pipeline's allowances and pauses in step with the store. It sleeps while the pipeline is idle.

use super::{
    LimitScope, WaitReason,
    allowance::Round,
    record::LimitRecord,
    tenant_pauses::{Freshness, StoredPauses, merge_pauses},
    wait_reason::{RENEWAL_INTERVAL, record_wait_reason},
};
use crate::{
    engine::{
        Dispatcher, Origin, Pipeline, Source,
        dispatcher::MAX_RECHECK_DELAY,
        fairness::{ReadyQueues, TenantLoad},
    },
    telemetry::{Route, STORE_TIMEOUT},
};
use sendoff_core::{OffsetDateTime, SettingWrite, Store, StoreError, to_unix_micros};
use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::time::{sleep, timeout};

const MAX_SCOPES_PER_ROUND: usize = 500;
const MIN_TICK: Duration = Duration::from_millis(1);
const MIN_TICK_TIMEOUT: Duration = Duration::from_secs(2);
const LIMIT_TICK: Duration = Duration::from_millis(10);
const PAUSE_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How often the records of tenants that no worker uses are deleted.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const FIRST_SWEEP_DELAY: Duration = Duration::from_secs(5);
const ERROR_DELAY: Duration = Duration::from_millis(250);

struct Synchronizer<'a, S: Source> {
    pipeline: &'a Pipeline<S>,
    /// Only pauses work without one, and then within the process.
    store: Option<&'a dyn Store>,
    write_time: Duration,
    pauses_read_at: Option<Instant>,
    /// For one lease after this, the permits of other workers do not expire: they may have had the same outage.
    failed_at: Option<Instant>,
    reasons_recorded_at: BTreeMap<WaitReason, Instant>,
}

pub(in crate::engine) async fn synchronize_limits<S: Source>(pipeline: Arc<Pipeline<S>>) {
    let mut synchronizer = Synchronizer::new(&pipeline);
    let outage = &pipeline.context.limit_outage;
    // A connection that does not answer must be abandoned while there is still time to renew permits on another.
    let first_timeout = (pipeline.context.lease / 4).max(MIN_TICK_TIMEOUT);
    let mut tick_timeout = first_timeout;
    let tick = if pipeline.context.config.limits.is_set() { LIMIT_TICK } else { PAUSE_POLL_INTERVAL };
    loop {
        // An outage outlasts a pipeline, and only a tick can end it.
        if !outage.is_active() {
            pipeline.synchronizer_wakeup.notified().await;
        }
        loop {
            let started_at = Instant::now();
            let create_error = |_| StoreError::Unavailable("no answer to a request for limits".into());
            let result = timeout(tick_timeout, synchronizer.run_tick()).await.map_err(create_error).flatten();
            // A store that is only slow must be able to answer in the end.
            tick_timeout = if result.is_ok() { first_timeout } else { (tick_timeout * 2).min(STORE_TIMEOUT) };
            match outage.record_result(result) {
                Some(()) if outage.is_active() => outage.record_recovery(started_at),
                Some(()) => {}
                None => {
                    sleep(ERROR_DELAY).await;
                    synchronizer.failed_at = Some(Instant::now());
                }
            }
            sleep(MIN_TICK).await;
            let is_woken = timeout(tick, pipeline.synchronizer_wakeup.notified()).await.is_ok();
            if !is_woken && !outage.is_active() && !pipeline.with_dispatcher(poll_pending_work) {
                break;
            }
        }
    }
}

/// Deletes the records that have no reserved slot and no holder. It is a task of its own, since there may be many.
pub(in crate::engine) async fn sweep_limit_records<S: Source>(pipeline: Arc<Pipeline<S>>) {
    let synchronizer = Synchronizer::new(&pipeline);
    let Some(store) = synchronizer.store.filter(|_| pipeline.context.config.limits.tenant.is_set()) else { return };
    sleep(FIRST_SWEEP_DELAY).await;
    loop {
        // The synchronizer meets the same outage, and reports it.
        let _ = synchronizer.delete_unused_records(store).await;
        sleep(SWEEP_INTERVAL).await;
    }
}

/// Whether the synchronizer has a reason to go on. If not, the pauses become stale.
fn poll_pending_work<S: Source>(dispatcher: &mut Dispatcher<S>) -> bool {
    let gate = &mut dispatcher.gate;
    let has_waiting_work = !gate.allowances.is_empty() || dispatcher.window.ready.count_items() > 0;
    let is_active = std::mem::take(&mut gate.has_activity) || has_waiting_work;
    if !is_active {
        gate.pauses.freshness = Freshness::Stale;
    }
    is_active
}

/// Saves the last pauses and gives up every permit. The executors must have been stopped.
pub(in crate::engine) async fn release_limits<S: Source>(pipeline: &Pipeline<S>) -> Result<(), StoreError> {
    let mut synchronizer = Synchronizer::new(pipeline);
    while pipeline.with_dispatcher(|dispatcher| dispatcher.gate.pauses.has_unsaved()) {
        synchronizer.synchronize_pauses().await?;
    }
    loop {
        let mut scopes = pipeline.with_dispatcher(|dispatcher| dispatcher.gate.allowances.list_held_scopes());
        scopes.truncate(MAX_SCOPES_PER_ROUND);
        let Some(store) = synchronizer.store.filter(|_| !scopes.is_empty()) else { return Ok(()) };
        synchronizer.run_round(store, &scopes, true).await?;
    }
}

/// What a dispatcher has of each scope.
struct LoadSnapshot {
    subscriber: TenantLoad,
    idle_executor_count: usize,
    /// Some tenant can start an item, or only waits for a grant. A start needs both grants at once, so they are requested
    /// together.
    has_startable_tenant: bool,
}

impl LoadSnapshot {
    /// Sorts the incoming items into their tenants first, since no executor may be free to do that.
    fn measure<S: Source>(dispatcher: &mut Dispatcher<S>, now: Instant) -> Self {
        dispatcher.admit_incoming(now);
        let job_count = dispatcher.window.count_jobs();
        let ready_count = dispatcher.window.ready.count_items();
        // A worker that cannot start jobs must not keep others from the limit.
        let is_halted = dispatcher.is_stopping || dispatcher.get_pause(now).is_some();
        let ready_count = if is_halted { 0 } else { ready_count };
        let ready = &dispatcher.window.ready;
        let has_early_timer = ready.get_next_timer().is_some_and(|at| at <= now + MAX_RECHECK_DELAY);
        Self {
            has_startable_tenant: ready.has_unblocked_items() || has_early_timer,
            subscriber: TenantLoad { ready_count, job_count },
            idle_executor_count: dispatcher.policy.concurrency - job_count,
        }
    }

    fn get_load<T: Origin>(&self, ready: &ReadyQueues<T>, scope: LimitScope) -> TenantLoad {
        match scope {
            LimitScope::Subscriber if self.has_startable_tenant => self.subscriber,
            LimitScope::Subscriber => TenantLoad { ready_count: 0, ..self.subscriber },
            LimitScope::Tenant(tenant) => {
                let load = ready.get_load(tenant);
                TenantLoad { ready_count: load.ready_count.min(self.subscriber.ready_count), ..load }
            }
        }
    }
}

fn to_unix_nanos(time: OffsetDateTime) -> i64 {
    to_unix_micros(time).saturating_mul(1000)
}

impl<'a, S: Source> Synchronizer<'a, S> {
    fn new(pipeline: &'a Pipeline<S>) -> Self {
        Self {
            pipeline,
            store: pipeline.context.shared_store.as_deref(),
            write_time: Duration::ZERO,
            pauses_read_at: None,
            failed_at: None,
            reasons_recorded_at: BTreeMap::new(),
        }
    }

    /// A durable and a bus subscriber with one id have separate settings.
    fn format_setting_name(&self, kind: &str) -> String {
        format!("{kind}/{}/{}", self.pipeline.context.route.as_str(), self.pipeline.context.id)
    }

    fn format_record_name(&self, scope: LimitScope) -> String {
        match scope {
            LimitScope::Subscriber => format!("{}/all", self.format_setting_name("limit")),
            LimitScope::Tenant(tenant) => format!("{}/{tenant:x}", self.format_setting_name("limit")),
        }
    }

    async fn run_tick(&mut self) -> Result<(), StoreError> {
        let needs_pauses = self.pipeline.with_dispatcher(|dispatcher| {
            dispatcher.gate.pauses.has_unsaved() || dispatcher.gate.pauses.freshness != Freshness::Current
        });
        if needs_pauses || self.pauses_read_at.is_none_or(|at| at.elapsed() >= PAUSE_POLL_INTERVAL) {
            let result = self.synchronize_pauses().await;
            // Also after an error: a pause that cannot be read must not stop every tenant, and its handler can repeat it.
            self.pipeline.with_dispatcher(|dispatcher| dispatcher.gate.pauses.freshness = Freshness::Current);
            self.pipeline.executor_wakeup.notify_one();
            result?;
        }
        let Some(store) = self.store else { return Ok(()) };
        if self.pipeline.context.config.limits.is_set() {
            let scopes = self.pipeline.with_dispatcher(|dispatcher| {
                let now = Instant::now();
                let (loads, ready) = (LoadSnapshot::measure(dispatcher, now), &dispatcher.window.ready);
                let get_load = |scope| loads.get_load(ready, scope);
                let gate = &mut dispatcher.gate;
                gate.wait_reasons.extend(gate.allowances.list_rate_waits(get_load, now));
                gate.allowances.plan_round(get_load, loads.idle_executor_count, MAX_SCOPES_PER_ROUND, now)
            });
            if !scopes.is_empty() {
                self.run_round(store, &scopes, false).await?;
            }
        }
        self.record_wait_reasons(store).await
    }

    /// Reads the records of `scopes`, and replaces each by compare-and-set. One that lost a race is due again.
    async fn run_round(
        &mut self,
        store: &dyn Store,
        scopes: &[LimitScope],
        is_release: bool,
    ) -> Result<(), StoreError> {
        let (pipeline, context) = (self.pipeline, &self.pipeline.context);
        let names: Vec<_> = scopes.iter().map(|&scope| self.format_record_name(scope)).collect();
        let mut stored = store.get_settings(&names).await?;
        let requested_at = Instant::now();
        let store_time = to_unix_nanos(store.get_time().await?);
        let answered_at = Instant::now();
        let is_recovering = self.failed_at.is_some_and(|at| at.elapsed() < context.lease);
        let mut writes = Vec::new();
        // Each with the index of its write, if it needs one.
        let mut grants = Vec::new();
        pipeline.with_dispatcher(|dispatcher| {
            let loads = LoadSnapshot::measure(dispatcher, answered_at);
            let round = Round {
                worker_id: context.worker_id,
                permit_ttl: context.lease,
                idle_executor_count: loads.idle_executor_count,
                store_time,
                requested_at,
                answered_at,
                write_time: self.write_time,
            };
            for (&scope, name) in scopes.iter().zip(names) {
                let expected = stored.remove(&name);
                let mut record =
                    LimitRecord::decode(expected.as_deref(), if is_recovering { i64::MIN } else { store_time });
                let load =
                    if is_release { TenantLoad::default() } else { loads.get_load(&dispatcher.window.ready, scope) };
                let grant = dispatcher.gate.allowances.request_grant(scope, &mut record, load, &round);
                let value = record.encode(store_time);
                grants.push((grant, (value != expected).then_some(writes.len())));
                if value != expected {
                    writes.push(SettingWrite { name, expected, value });
                }
            }
        });
        let mut are_written = Vec::new();
        if !writes.is_empty() {
            are_written = store.put_settings_if(&writes).await?;
            self.write_time = answered_at.elapsed();
        }
        pipeline.with_dispatcher(|dispatcher| {
            for (grant, write_index) in grants {
                if write_index.is_none_or(|index| are_written.get(index) == Some(&true))
                    && let LimitScope::Tenant(tenant) = dispatcher.gate.allowances.apply_grant(grant)
                {
                    dispatcher.window.ready.unblock_tenant(tenant);
                }
            }
        });
        pipeline.executor_wakeup.notify_one();
        Ok(())
    }

    async fn delete_unused_records(&self, store: &dyn Store) -> Result<(), StoreError> {
        let records = store.list_settings(&format!("{}/", self.format_setting_name("limit"))).await?;
        let now = to_unix_nanos(store.get_time().await?);
        // A worker that has just had an outage may be about to renew its permits.
        let expired_at = now.saturating_sub(SWEEP_INTERVAL.as_nanos() as i64);
        let unused =
            records.into_iter().filter(|(_, json)| LimitRecord::decode(Some(json), expired_at).encode(now).is_none());
        let writes: Vec<_> =
            unused.map(|(name, json)| SettingWrite { name, expected: Some(json), value: None }).collect();
        for batch in writes.chunks(MAX_SCOPES_PER_ROUND) {
            store.put_settings_if(batch).await?;
        }
        Ok(())
    }

    async fn synchronize_pauses(&mut self) -> Result<(), StoreError> {
        let (pipeline, name) = (self.pipeline, self.format_setting_name("pauses"));
        let Some(store) = self.store else {
            pipeline.with_dispatcher(|dispatcher| dispatcher.gate.pauses.keep_in_memory(Instant::now()));
            return Ok(());
        };
        let unsaved = pipeline.with_dispatcher(|dispatcher| dispatcher.gate.pauses.list_unsaved());
        let json = store.get_setting(&name).await?;
        let mut pauses: StoredPauses =
            json.as_deref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let requested_at = Instant::now();
        let store_micros =
            if json.is_some() || !unsaved.is_empty() { to_unix_micros(store.get_time().await?) } else { 0 };
        let answered_at = Instant::now();
        merge_pauses(&mut pauses, &unsaved, store_micros, requested_at);
        let new_json =
            (!pauses.is_empty()).then(|| serde_json::to_string(&pauses).expect("a map of numbers is valid JSON"));
        let is_stored = new_json == json || store.put_setting_if(&name, json.as_deref(), new_json.as_deref()).await?;
        self.pauses_read_at = is_stored.then_some(requested_at);
        pipeline.with_dispatcher(|dispatcher| {
            let (gate, ready) = (&mut dispatcher.gate, &mut dispatcher.window.ready);
            let had_effect = !gate.pauses.is_empty();
            gate.pauses.adopt_pauses(&pauses, if is_stored { &unsaved } else { &[] }, store_micros, answered_at);
            gate.needs_synchronizer |= gate.pauses.has_unsaved();
            if gate.pauses.iterate_paused(answered_at).any(|tenant| ready.get_load(tenant).ready_count > 0) {
                gate.wait_reasons.insert(WaitReason::TenantPause);
            }
            if had_effect {
                ready.unblock_all();
            }
        });
        Ok(())
    }

    async fn record_wait_reasons(&mut self, store: &dyn Store) -> Result<(), StoreError> {
        let context = &self.pipeline.context;
        let reasons = self.pipeline.with_dispatcher(|dispatcher| std::mem::take(&mut dispatcher.gate.wait_reasons));
        // Status does not list bus subscribers.
        for reason in reasons.into_iter().filter(|_| context.route == Route::Outbox) {
            if self.reasons_recorded_at.get(&reason).is_none_or(|at| at.elapsed() >= RENEWAL_INTERVAL) {
                record_wait_reason(store, &context.id, reason).await?;
                self.reasons_recorded_at.insert(reason, Instant::now());
            }
        }
        Ok(())
    }
}
