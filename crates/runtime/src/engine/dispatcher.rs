//! Forms jobs from the window, and decides what follows from their results.

use super::{Admission, DispatchPolicy, Item, Source, TenantId, Window, gate::Gate};
use crate::{HandlerError, HandlerResult, Order, subscriber::ErrorKind};
use sendoff_core::{DeliveryStatus, OrderingKey, Transition};
use std::time::{Duration, Instant};

const MAX_JOB_BYTES: usize = 4 << 20;
/// An item that only waits for an answer of the store is checked again sooner than this.
pub(super) const MAX_RECHECK_DELAY: Duration = Duration::from_millis(250);

pub(crate) enum Dispatch {
    Job(Job),
    /// Nothing can start until something changes, or until this time.
    Wait(Option<Instant>),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Job {
    /// Its item may have crashed a process. Call `record_isolated_attempt`, and wait for the write, before it runs.
    pub is_suspect: bool,
    /// Another executor may find a job too.
    pub has_more_items: bool,
}

pub(crate) struct Dispatcher<S: Source> {
    pub source: S,
    pub window: Window<S::Origin>,
    pub policy: DispatchPolicy,
    /// No more jobs start.
    pub is_stopping: bool,
    pub(super) gate: Gate,
    /// For each executor, the tenants that count its job as running.
    job_tenants: Vec<Vec<TenantId>>,
    /// Identifies the job that is being formed.
    job_number: u64,
    /// When a limit of the whole subscriber, which refused the last item, is to be checked again.
    limited_until: Option<Instant>,
    /// Alternates, so that neither ready nor incoming items can starve the other.
    prefers_ready: bool,
}

impl<S: Source> Dispatcher<S> {
    pub fn new(source: S, policy: DispatchPolicy) -> Self {
        Self {
            source,
            window: Window::new(policy.concurrency),
            is_stopping: false,
            gate: Gate::new(&policy),
            job_tenants: vec![Vec::new(); policy.concurrency],
            job_number: 0,
            limited_until: None,
            prefers_ready: true,
            policy,
        }
    }

    /// For a dispatcher whose tenant pauses are not in a store.
    pub fn keep_pauses_in_memory(&mut self, now: Instant) {
        self.gate.pauses.keep_in_memory(now);
    }

    /// Whether some tenant's retries are slowed, because nearly all of its attempts fail.
    pub fn is_throttled(&self) -> bool {
        self.gate.throttle.is_tripped()
    }

    /// The time until jobs can start again, if the handler was unavailable.
    pub fn get_pause(&self, now: Instant) -> Option<Duration> {
        self.gate.backoff.get_pause_end(now).map(|until| until - now)
    }

    /// Whether the first incoming item could enter a job or a tenant's queue now.
    pub fn has_admissible_item(&self) -> bool {
        self.window.incoming.front().is_some_and(|item| !matches!(self.source.check_admission(item), Admission::Wait))
    }

    /// Whether no job is running, and the gate lets none of the ready items start within `horizon`.
    pub fn is_stalled(&self, horizon: Duration, now: Instant) -> bool {
        let ready = &self.window.ready;
        let blocked_until = if ready.has_unblocked_items() { self.limited_until } else { ready.get_next_timer() };
        let is_blocked = blocked_until.is_some_and(|until| until > now + horizon.max(MAX_RECHECK_DELAY));
        self.window.count_jobs() == 0 && ready.count_items() > 0 && is_blocked && !self.has_admissible_item()
    }

    /// With one tenant and nothing that can block a first attempt, incoming items start in order and are not counted.
    #[inline]
    fn is_grouped(&self) -> bool {
        self.window.has_tenants || self.gate.is_selective()
    }

    /// Gives `executor` a job of up to `max_count` items, in `window.jobs[executor]`.
    pub fn take_job(&mut self, executor: usize, max_count: usize, now: Instant) -> Dispatch {
        if self.is_stopping {
            return Dispatch::Wait(None);
        }
        if let Some(until) = self.gate.backoff.get_pause_end(now) {
            return Dispatch::Wait(Some(until));
        }
        if self.gate.pauses.needs_read(self.window.has_tenants) {
            // The synchronizer wakes an executor when it has read them.
            self.gate.needs_synchronizer |= self.window.has_candidates();
            return Dispatch::Wait(None);
        }
        let max_count = max_count.min(self.source.get_max_job_size(&self.window, now));
        self.fill_job(executor, max_count, now);
        let Some(first) = self.window.jobs[executor].first() else {
            return Dispatch::Wait(self.limited_until.into_iter().chain(self.window.ready.get_next_timer()).min());
        };
        let is_suspect = self.source.take_isolation_flag() || first.is_suspect;
        Dispatch::Job(Job { is_suspect, has_more_items: self.window.has_candidates() })
    }

    #[inline]
    fn fill_job(&mut self, executor: usize, max_count: usize, now: Instant) {
        (self.job_number, self.limited_until) = (self.job_number + 1, None);
        self.window.ready.unblock_due(now);
        self.admit_incoming(now);
        let other_job_count = if self.policy.limits.subscriber.is_set() { self.window.count_jobs() } else { 0 };
        let mut bytes = 0;
        while self.window.jobs[executor].len() < max_count && bytes < MAX_JOB_BYTES {
            if self.policy.limits.subscriber.is_set() && !self.check_subscriber_limits(executor, other_job_count, now) {
                break;
            }
            let Some(item) = self.pop_item(executor, now) else { break };
            if item.get_event().get_tombstone().is_some() {
                self.finish_without_call(item, None, executor, now);
                continue;
            }
            if let Some(error) = self.find_rejection(&item) {
                self.finish_without_call(item, Some(&error), executor, now);
                continue;
            }
            let runs_alone = item.runs_alone;
            if runs_alone && !self.window.jobs[executor].is_empty() {
                self.window.unreserve_item(item, executor);
                // So that the next job starts with it.
                self.prefers_ready = false;
                break;
            }
            bytes += item.get_event().size();
            self.start_item(item, executor, now);
            if runs_alone {
                break;
            }
        }
    }

    fn check_subscriber_limits(&mut self, executor: usize, other_job_count: usize, now: Instant) -> bool {
        // Asking with no item to start would lease a part of the limit for nothing.
        if !self.window.ready.has_unblocked_items() && self.window.jobs[executor].is_empty() {
            return false;
        }
        self.limited_until = self.gate.check_subscriber(other_job_count, now).err();
        self.limited_until.is_none()
    }

    #[inline]
    fn start_item(&mut self, item: Item<S::Origin>, executor: usize, now: Instant) {
        if item.is_retry() {
            self.gate.throttle.record_retry(item.tenant, now);
        }
        self.gate.record_activity();
        if self.is_grouped() {
            self.gate.record_start(item.tenant, now);
            if self.window.ready.start_job(item.tenant, self.job_number) {
                self.job_tenants[executor].push(item.tenant);
            }
        }
        self.window.jobs[executor].push(item);
    }

    /// Moves the incoming items to their tenants' queues or behind their keys, if tenants are told apart.
    #[inline]
    pub fn admit_incoming(&mut self, now: Instant) {
        while self.is_grouped()
            && let Some(item) = self.pop_admitted(now)
        {
            self.window.resume_item(item);
        }
    }

    /// The first incoming item that the source lets run.
    #[inline]
    fn pop_admitted(&mut self, now: Instant) -> Option<Item<S::Origin>> {
        loop {
            match self.source.check_admission(self.window.incoming.front()?) {
                Admission::Wait => return None,
                Admission::Hold => self.source.hold_item(self.window.incoming.pop_front()?, now),
                Admission::Run => return self.window.incoming.pop_front(),
            }
        }
    }

    /// The next item that may run, with its key reserved for `executor`.
    #[inline]
    fn pop_item(&mut self, executor: usize, now: Instant) -> Option<Item<S::Origin>> {
        if self.policy.allows_key_runs
            && let Some(item) = self.window.pop_key_run(executor, |ready, next| {
                self.gate.check_candidate(ready.describe_candidate(next, self.job_number), now).is_ok()
            })
        {
            return Some(item);
        }
        self.prefers_ready = !self.prefers_ready;
        if self.is_grouped() {
            self.pop_ready(executor, now)
        } else if self.prefers_ready {
            self.pop_ready(executor, now).or_else(|| self.pop_incoming(executor, now))
        } else {
            self.pop_incoming(executor, now).or_else(|| self.pop_ready(executor, now))
        }
    }

    #[inline]
    fn pop_ready(&mut self, executor: usize, now: Instant) -> Option<Item<S::Origin>> {
        if !self.window.ready.has_unblocked_items() {
            return None;
        }
        let is_first_item = self.window.jobs[executor].is_empty();
        let check = |candidate| self.gate.check_candidate(candidate, now);
        let item = self.window.ready.pop_item(self.job_number, is_first_item, check)?;
        self.window.assign_key(&item, executor);
        Some(item)
    }

    #[inline]
    fn pop_incoming(&mut self, executor: usize, now: Instant) -> Option<Item<S::Origin>> {
        loop {
            let item = self.pop_admitted(now)?;
            if let Some(item) = self.window.reserve_key(item, executor, self.policy.allows_key_runs) {
                return Some(item);
            }
        }
    }

    #[inline]
    fn find_rejection(&self, item: &Item<S::Origin>) -> Option<HandlerError> {
        if let Some(status) = item.status.as_ref().filter(|status| status.crashes > 0) {
            let has_attempts_left = self.policy.retry.is_some_and(|retry| retry.has_attempts_left(status.attempts));
            if status.crashes >= S::MAX_CRASH_COUNT || !has_attempts_left {
                return Some(HandlerError::new(ErrorKind::Crashed, DeliveryStatus::CRASH_ERROR));
            }
        }
        // No publisher can write version 0. It marks the placeholder of an event that the store could not read.
        if item.get_event().schema_version() == 0 {
            return Some(HandlerError::permanent(match item.get_event().payload() {
                "null" => "the event was deleted from the log by hand while it was held or delayed",
                _ => "the event was stored with invalid UTF-8; its payload has the bytes",
            }));
        }
        self.source.find_rejection(item)
    }

    /// Fails an item with `error`, or else completes it, without a call of the handler.
    fn finish_without_call(
        &mut self,
        mut item: Item<S::Origin>,
        error: Option<&HandlerError>,
        executor: usize,
        now: Instant,
    ) {
        let (key, tenant) = (item.key, item.tenant);
        if self.window.has_key_in_job(key, executor) {
            // It comes here again when the items before it have a result.
            item.runs_alone = true;
            return self.window.requeue_item(item);
        }
        match error {
            Some(error) => self.fail_item(item, error, now),
            None => self.source.complete_item(item, now),
        }
        if let Some(key) = key {
            self.release_key(key, executor, now);
        }
        self.window.ready.unblock_tenant(tenant);
    }

    /// Ends the job of `executor`, given one result for each of its items.
    pub fn finish_job(&mut self, executor: usize, results: &[HandlerResult], now: Instant) {
        self.finish_items(executor, results, now);
        for tenant in self.job_tenants[executor].drain(..) {
            self.window.ready.end_job(tenant);
        }
    }

    #[inline]
    fn finish_items(&mut self, executor: usize, results: &[HandlerResult], now: Instant) {
        if let [Ok(())] = results
            && let Some(item) = self.window.jobs[executor].pop()
        {
            let key = item.key;
            self.complete_item(item, now);
            if let Some(key) = key {
                self.release_key(key, executor, now);
            }
            return;
        }
        let mut job = std::mem::take(&mut self.window.jobs[executor]);
        let keys: Vec<_> = job.iter().filter_map(|item| item.key).collect();
        let untried = self.apply_results(job.drain(..).zip(results), now);
        // Keeps the allocation.
        self.window.jobs[executor] = job;
        for mut item in untried.into_iter().rev() {
            self.cancel_isolated_attempt(&mut item, now);
            if let Some(item) = self.source.retain_item(item) {
                self.window.requeue_item(item);
            }
        }
        for key in keys {
            self.release_key(key, executor, now);
        }
    }

    /// Returns the items that have no outcome, in order.
    fn apply_results<'a>(
        &mut self,
        results: impl Iterator<Item = (Item<S::Origin>, &'a HandlerResult)>,
        now: Instant,
    ) -> Vec<Item<S::Origin>> {
        let mut failed_keys = foldhash::HashSet::default();
        let mut untried = Vec::new();
        for (mut item, result) in results {
            if item.key.is_some_and(|key| failed_keys.contains(&key)) {
                untried.push(item);
                continue;
            }
            let Err(error) = result else {
                self.complete_item(item, now);
                continue;
            };
            failed_keys.extend(item.key);
            match error.kind {
                ErrorKind::Untried { runs_alone } => {
                    item.runs_alone |= runs_alone;
                    untried.push(item);
                }
                ErrorKind::Unavailable if self.policy.retry.is_some() => {
                    self.gate.backoff.record_unavailable(now);
                    untried.push(item);
                }
                ErrorKind::PauseTenant(duration) if self.policy.retry.is_some() => {
                    self.gate.pauses.pause_tenant(item.tenant, now + duration);
                    self.gate.needs_synchronizer = true;
                    untried.push(item);
                }
                _ => self.fail_item(item, error, now),
            }
        }
        untried
    }

    #[inline]
    fn complete_item(&mut self, item: Item<S::Origin>, now: Instant) {
        self.gate.backoff.record_success();
        if self.gate.throttle.record_success(item.tenant) {
            self.window.ready.unblock_tenant(item.tenant);
        }
        self.source.complete_item(item, now);
    }

    fn fail_item(&mut self, item: Item<S::Origin>, error: &HandlerError, now: Instant) {
        let attempt_count = item.count_attempts();
        let delay = self.policy.retry.and_then(|retry| {
            if matches!(error.kind, ErrorKind::Retry | ErrorKind::Undiagnosed) {
                self.gate.throttle.record_failure(item.tenant);
            }
            let first_failed_at = item.status.as_ref().and_then(|status| status.first_failed_at);
            let failing_for = first_failed_at.and_then(|at| (self.source.get_time(now) - at).try_into().ok());
            retry.get_retry_delay(error.kind, attempt_count, failing_for.unwrap_or_default())
        });
        let spends_attempt = error.kind.spends_attempt();
        let releases_key = delay.is_none() && self.policy.order == Order::SkipDead;
        let transition = match delay {
            Some(delay) => Transition::Retry { delay, error: Some(&error.text), spends_attempt },
            None => Transition::DeadLetter { error: &error.text, spends_attempt, releases_key },
        };
        if let Some(key) = item.key.filter(|_| !releases_key) {
            self.window.hold_waiting_after_job(key);
        }
        self.source.fail_item(item, error, transition, now);
    }

    #[inline]
    fn release_key(&mut self, key: OrderingKey, executor: usize, now: Instant) {
        let Some(held_items) = self.window.release_key(key, executor) else { return };
        if !held_items.is_empty() {
            self.source.hold_items(held_items, &mut self.window, now);
        }
        self.source.release_key(key, now);
    }

    /// Counts the attempt of `executor` before it runs, so that it stays counted if it crashes the process.
    pub fn record_isolated_attempt(&mut self, executor: usize, now: Instant) {
        for item in &mut self.window.jobs[executor] {
            (item.is_suspect, item.runs_alone, item.is_attempt_recorded) = (true, true, true);
            let delay = self.policy.retry.unwrap_or_default().get_backoff(item.count_attempts().saturating_add(1));
            self.source.record_transition(item, Transition::StartIsolatedAttempt { delay }, now);
        }
    }

    fn cancel_isolated_attempt(&mut self, item: &mut Item<S::Origin>, now: Instant) {
        if std::mem::take(&mut item.is_attempt_recorded) {
            self.source.record_transition(item, Transition::CancelIsolatedAttempt, now);
        }
    }

    /// Ends every job without a result. The executors must have been stopped.
    pub fn cancel_jobs(&mut self, now: Instant) {
        let items: Vec<_> = self.window.jobs.iter_mut().flat_map(std::mem::take).collect();
        for mut item in items {
            // A transaction that was cancelled in its commit may have resolved the row, and this write would reopen it.
            if !self.policy.is_transactional {
                self.cancel_isolated_attempt(&mut item, now);
            }
            self.source.retain_item(item);
        }
    }
}
