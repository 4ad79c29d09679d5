//! The part of each limit that one pipeline has leased, and when it must ask the store again. Nothing here does I/O.

use super::{
    Limit, LimitScope, Limits, WaitReason,
    record::{LimitRecord, PermitRequest},
};
use crate::engine::fairness::TenantLoad;
use foldhash::HashMap;
use sendoff_core::WorkerId;
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// Slots are reserved this far ahead. One can also be used this long after its time, or one interval if that is longer,
/// which is what bounds a burst.
const SLOT_HORIZON: Duration = Duration::from_millis(100);
/// How often a concurrency limit is read while permits should move between workers, and otherwise.
const CONTENDED_POLL_INTERVAL: Duration = Duration::from_millis(25);
const SETTLED_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The most tenants that may have new slots and not use them, as when a limit of the whole subscriber holds them back.
const MAX_UNUSED_GRANT_COUNT: usize = 128;
/// When an item that waits for a grant is checked again, if no grant unblocks it first.
const RECHECK_DELAY: Duration = Duration::from_millis(100);

pub(in crate::engine) struct Allowances {
    limits: Limits,
    scopes: HashMap<LimitScope, Allowance>,
}

#[derive(Default)]
struct Allowance {
    slots: Slots,
    permits: Permits,
    /// When the store was last asked, so that the longest wait goes first.
    requested_at: Option<Instant>,
}

#[derive(Default)]
struct Slots {
    /// Each is the time of a slot, and the number of slots from it on.
    runs: VecDeque<(Instant, usize)>,
    /// Slots that were used recently: it halves for each [`SLOT_HORIZON`] and write of the record.
    used_count: usize,
    decayed_at: Option<Instant>,
    /// The store has no slot to give before this.
    next_request_at: Option<Instant>,
}

#[derive(Default)]
struct Permits {
    max_job_count: usize,
    expires_at: Option<Instant>,
    /// The demand that the record has for this worker; `None` if it does not list the worker.
    stored_demand: Option<usize>,
    next_poll_at: Option<Instant>,
}

pub(in crate::engine) struct Refusal {
    pub retry_at: Instant,
    /// `None` if the store has not been asked yet.
    pub reason: Option<WaitReason>,
    pub needs_grant: bool,
}

/// One request to the store, with its clock.
#[derive(Clone, Copy)]
pub(super) struct Round {
    pub worker_id: WorkerId,
    pub permit_ttl: Duration,
    pub idle_executor_count: usize,
    /// The store's time in Unix nanoseconds, which it had between the two instants.
    pub store_time: i64,
    pub requested_at: Instant,
    pub answered_at: Instant,
    /// How long the last write took. No slot is of use before this round's write returns.
    pub write_time: Duration,
}

/// What a round gives a scope, once its record is stored.
pub(super) struct Grant {
    scope: LimitScope,
    slot_run: Option<(Instant, usize)>,
    next_slot_request_at: Option<Instant>,
    permits: Option<Permits>,
}

fn to_nanos(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Round {
    /// The earliest instant at which the store's clock has certainly reached `time`.
    fn get_instant_after(&self, time: i64) -> Instant {
        self.answered_at + Duration::from_nanos(time.saturating_sub(self.store_time).max(0).unsigned_abs())
    }

    /// The latest instant at which the store's clock has certainly not passed `time`.
    fn get_instant_before(&self, time: i64) -> Instant {
        self.requested_at + Duration::from_nanos(time.saturating_sub(self.store_time).max(0).unsigned_abs())
    }
}

impl Slots {
    /// The time of the first slot that has not expired.
    fn find_next_slot(&mut self, interval: Duration, now: Instant) -> Option<Instant> {
        let validity = SLOT_HORIZON.max(interval);
        while let Some((slot_at, count)) = self.runs.front_mut() {
            let overdue = now.saturating_duration_since(*slot_at + validity);
            let expired_count = overdue.as_nanos().div_ceil(interval.as_nanos()) as usize;
            if expired_count < *count {
                (*slot_at, *count) = (*slot_at + interval * expired_count as u32, *count - expired_count);
                return Some(*slot_at);
            }
            self.runs.pop_front();
        }
        None
    }

    fn decay_used_count(&mut self, half_life: Duration, now: Instant) {
        let halving_count = (now - *self.decayed_at.get_or_insert(now)).div_duration_f64(half_life) as u32;
        if halving_count > 0 {
            (self.used_count, self.decayed_at) = (self.used_count.unbounded_shr(halving_count), Some(now));
        }
    }

    /// How many more slots the pipeline could use. It grows with use, so that a worker does not take what it wastes.
    fn count_missing(
        &mut self,
        interval: Duration,
        load: TenantLoad,
        idle_executor_count: usize,
        now: Instant,
    ) -> usize {
        if load.ready_count == 0 && load.job_count == 0 {
            return 0;
        }
        self.find_next_slot(interval, now);
        let demand = load.ready_count.min(idle_executor_count) + 2 * self.used_count;
        demand.saturating_sub(self.runs.iter().map(|&(_, count)| count).sum())
    }
}

impl Allowance {
    /// The idle executors that have a permit. Slots for any others would expire unused, and be lost to other workers.
    fn count_startable(&self, limit: &Limit, load: TenantLoad, idle_executor_count: usize) -> usize {
        let free_permit_count = self.permits.max_job_count.saturating_sub(load.job_count);
        if limit.concurrency.is_some() { idle_executor_count.min(free_permit_count) } else { idle_executor_count }
    }

    /// Whether it has asked for its first slots within [`SLOT_HORIZON`], and has used none.
    fn has_unused_slots(&self, now: Instant) -> bool {
        self.slots.used_count == 0
            && !self.slots.runs.is_empty()
            && self.requested_at.is_some_and(|at| now < at + SLOT_HORIZON)
    }

    fn needs_round(&mut self, limit: &Limit, load: TenantLoad, idle_executor_count: usize, now: Instant) -> bool {
        let startable_count = self.count_startable(limit, load, idle_executor_count);
        let needs_slots = limit.rate.is_some_and(|rate| {
            self.slots.next_request_at.is_none_or(|at| at <= now)
                && self.slots.count_missing(rate.get_interval(), load, startable_count, now) > 0
        });
        let needs_permits = limit.concurrency.is_some_and(|concurrency| {
            let demand = count_permit_demand(load, idle_executor_count).min(concurrency);
            match self.permits.stored_demand {
                Some(stored_demand) => demand > stored_demand || self.permits.next_poll_at.is_none_or(|at| at <= now),
                None => demand > 0,
            }
        });
        needs_slots || needs_permits
    }
}

fn count_permit_demand(load: TenantLoad, idle_executor_count: usize) -> usize {
    // An executor that is about to finish needs a permit for its next item, which may be of another tenant.
    load.job_count + load.ready_count.min(idle_executor_count.max(1))
}

impl Allowances {
    pub fn new(limits: Limits) -> Self {
        Self { limits, scopes: HashMap::default() }
    }

    #[inline]
    pub fn has_limits(&self) -> bool {
        self.limits.is_set()
    }

    /// Whether one more item of `scope` may start, beside `other_job_count` running jobs of it.
    #[inline]
    pub fn check_scope(&mut self, scope: LimitScope, other_job_count: usize, now: Instant) -> Result<(), Refusal> {
        let limit = self.limits.get_limit(scope);
        if !limit.is_set() {
            return Ok(());
        }
        let Allowance { slots, permits, .. } = self.scopes.entry(scope).or_default();
        let has_permit = other_job_count < permits.max_job_count && permits.expires_at.is_some_and(|at| now < at);
        if let Some(concurrency) = limit.concurrency.filter(|_| !has_permit) {
            let needs_grant = other_job_count < concurrency && permits.stored_demand <= Some(other_job_count);
            let reason = (!needs_grant).then(|| WaitReason::for_concurrency(scope));
            return Err(Refusal { retry_at: now + RECHECK_DELAY, reason, needs_grant });
        }
        let Some(rate) = limit.rate else { return Ok(()) };
        let reason = Some(WaitReason::for_rate(scope));
        match (slots.find_next_slot(rate.get_interval(), now), slots.next_request_at.filter(|&at| now < at)) {
            (Some(slot_at), _) if slot_at <= now => Ok(()),
            (Some(retry_at), _) | (None, Some(retry_at)) => Err(Refusal { retry_at, reason, needs_grant: false }),
            (None, None) => Err(Refusal { retry_at: now + RECHECK_DELAY, reason: None, needs_grant: true }),
        }
    }

    /// Spends the slot that [`check_scope`](Self::check_scope) found.
    #[inline]
    pub fn use_slot(&mut self, scope: LimitScope, now: Instant) {
        let Some(rate) = self.limits.get_limit(scope).rate else { return };
        let slots = &mut self.scopes.entry(scope).or_default().slots;
        slots.used_count += 1;
        if slots.find_next_slot(rate.get_interval(), now).is_some()
            && let Some((slot_at, count)) = slots.runs.front_mut()
        {
            (*slot_at, *count) = (*slot_at + rate.get_interval(), *count - 1);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.scopes.is_empty()
    }

    /// The limits that are holding back ready items with no slot to wait for, and so are not checked again meanwhile.
    pub(super) fn list_rate_waits(&self, get_load: impl Fn(LimitScope) -> TenantLoad, now: Instant) -> Vec<WaitReason> {
        let is_waiting = |&(&scope, allowance): &(&LimitScope, &Allowance)| {
            allowance.slots.next_request_at.is_some_and(|at| now + SLOT_HORIZON < at) && get_load(scope).ready_count > 0
        };
        self.scopes.iter().filter(is_waiting).map(|(&scope, _)| WaitReason::for_rate(scope)).collect()
    }

    /// Up to `max_count` scopes to ask the store for. It forgets those that have nothing and need nothing.
    pub(super) fn plan_round(
        &mut self,
        get_load: impl Fn(LimitScope) -> TenantLoad,
        idle_executor_count: usize,
        max_count: usize,
        now: Instant,
    ) -> Vec<LimitScope> {
        let unused_count = self.scopes.values().filter(|allowance| allowance.has_unused_slots(now)).count();
        let mut due = Vec::new();
        self.scopes.retain(|&scope, allowance| {
            let (limit, load) = (self.limits.get_limit(scope), get_load(scope));
            if allowance.needs_round(limit, load, idle_executor_count, now) {
                let is_speculative =
                    scope != LimitScope::Subscriber && limit.concurrency.is_none() && allowance.slots.used_count == 0;
                due.push(((scope != LimitScope::Subscriber, allowance.requested_at), scope, is_speculative));
            }
            let has_slots =
                limit.rate.is_some_and(|rate| allowance.slots.find_next_slot(rate.get_interval(), now).is_some());
            load.ready_count > 0 || load.job_count > 0 || has_slots || allowance.permits.stored_demand.is_some()
        });
        due.sort_unstable_by_key(|&(priority, ..)| priority);
        let mut remaining_count = MAX_UNUSED_GRANT_COUNT.saturating_sub(unused_count);
        due.retain(|&(.., is_speculative)| {
            let is_allowed = !is_speculative || remaining_count > 0;
            remaining_count -= usize::from(is_speculative && is_allowed);
            is_allowed
        });
        due.into_iter().take(max_count).map(|(_, scope, _)| scope).collect()
    }

    /// The scopes whose records list this worker.
    pub(super) fn list_held_scopes(&self) -> Vec<LimitScope> {
        let held = self.scopes.iter().filter(|(_, allowance)| allowance.permits.stored_demand.is_some());
        held.map(|(&scope, _)| scope).collect()
    }

    /// Changes `record` for `load`. The grant is valid once the record is stored; what it gives up ends at once.
    pub(super) fn request_grant(
        &mut self,
        scope: LimitScope,
        record: &mut LimitRecord,
        load: TenantLoad,
        round: &Round,
    ) -> Grant {
        let (limit, now) = (*self.limits.get_limit(scope), round.answered_at);
        let allowance = self.scopes.entry(scope).or_default();
        allowance.requested_at = Some(now);
        let mut grant = Grant { scope, slot_run: None, next_slot_request_at: None, permits: None };
        if let Some(interval) = limit.rate.map(|rate| rate.get_interval()) {
            allowance.slots.decay_used_count(SLOT_HORIZON + round.write_time, now);
            let startable_count = allowance.count_startable(&limit, load, round.idle_executor_count);
            let missing_count = allowance.slots.count_missing(interval, load, startable_count, now);
            let earliest = round.store_time + to_nanos(round.write_time.min(Duration::from_secs(1)));
            let latest = earliest + to_nanos(SLOT_HORIZON);
            let (first_at, count) = record.reserve_slots(to_nanos(interval), earliest, latest, missing_count);
            grant.slot_run = (count > 0).then(|| (round.get_instant_after(first_at), count));
            // Early enough for the next slots to arrive before these end.
            let lead_time = to_nanos(SLOT_HORIZON / 2) + (earliest - round.store_time);
            grant.next_slot_request_at = Some(round.get_instant_after(record.next_slot_at.saturating_sub(lead_time)));
        }
        if let Some(limit) = limit.concurrency {
            let demand = count_permit_demand(load, round.idle_executor_count).min(limit);
            let (worker_id, ttl) = (round.worker_id, to_nanos(round.permit_ttl));
            let request = PermitRequest { worker_id, limit, job_count: load.job_count, demand, ttl };
            let granted = record.update_permits(request, round.store_time);
            let is_contended = granted.max_job_count < demand || granted.permit_count > granted.max_job_count;
            let poll_interval = if is_contended { CONTENDED_POLL_INTERVAL } else { SETTLED_POLL_INTERVAL };
            let permits = &mut allowance.permits;
            permits.max_job_count = permits.max_job_count.min(granted.max_job_count);
            // Whether the write takes effect may stay unknown, so the record is read again in any case.
            (permits.stored_demand, permits.next_poll_at) = (permits.stored_demand.or(Some(0)), None);
            grant.permits = Some(Permits {
                max_job_count: granted.max_job_count,
                expires_at: Some(round.get_instant_before(granted.expires_at)),
                stored_demand: (demand > 0).then_some(demand),
                next_poll_at: Some(now + poll_interval.min(round.permit_ttl / 4)),
            });
        }
        grant
    }

    /// The record of `grant` is stored. Returns its scope.
    pub(super) fn apply_grant(&mut self, grant: Grant) -> LimitScope {
        let Allowance { slots, permits, .. } = self.scopes.entry(grant.scope).or_default();
        slots.runs.extend(grant.slot_run);
        slots.next_request_at = grant.next_slot_request_at;
        if let Some(granted) = grant.permits {
            *permits = granted;
        }
        grant.scope
    }
}
