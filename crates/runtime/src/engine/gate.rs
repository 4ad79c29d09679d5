//! Everything that can keep a ready item from starting: backoff, throttling, pauses and limits.

use super::{
    DispatchPolicy, TenantId,
    fairness::Candidate,
    limits::{Allowances, LimitScope, TenantPauses, WaitReason},
    throttle::{OutageBackoff, RetryThrottle},
};
use std::{collections::BTreeSet, time::Instant};

pub(super) struct Gate {
    pub backoff: OutageBackoff,
    pub throttle: RetryThrottle,
    pub pauses: TenantPauses,
    pub allowances: Allowances,
    /// What has blocked an item since the synchronizer took them.
    pub wait_reasons: BTreeSet<WaitReason>,
    /// The synchronizer has work before its next tick.
    pub needs_synchronizer: bool,
    /// An item has started since the synchronizer reset this.
    pub has_activity: bool,
}

impl Gate {
    pub fn new(policy: &DispatchPolicy) -> Self {
        Self {
            backoff: OutageBackoff::default(),
            throttle: RetryThrottle::new(policy.retry.unwrap_or_default()),
            pauses: TenantPauses::default(),
            allowances: Allowances::new(policy.limits),
            wait_reasons: BTreeSet::new(),
            needs_synchronizer: false,
            has_activity: false,
        }
    }

    /// Whether an item could be blocked although it is a first attempt.
    #[inline]
    pub fn is_selective(&self) -> bool {
        self.allowances.has_limits() || !self.pauses.is_empty()
    }

    /// Checks the limits of the whole subscriber for one more item. The error is the time to ask again.
    pub fn check_subscriber(&mut self, other_job_count: usize, now: Instant) -> Result<(), Instant> {
        self.check_limits(LimitScope::Subscriber, other_job_count, now)
    }

    /// Checks one more item of a tenant. The error is the time to ask again.
    #[inline]
    pub fn check_candidate(&mut self, candidate: Candidate, now: Instant) -> Result<(), Instant> {
        let Candidate { tenant, is_retry, other_job_count } = candidate;
        self.pauses.check_tenant(tenant, now)?;
        if is_retry {
            self.throttle.check_retry(tenant, now)?;
        }
        self.check_limits(LimitScope::Tenant(tenant), other_job_count, now)
    }

    #[inline]
    fn check_limits(&mut self, scope: LimitScope, other_job_count: usize, now: Instant) -> Result<(), Instant> {
        self.allowances.check_scope(scope, other_job_count, now).map_err(|refusal| {
            self.wait_reasons.extend(refusal.reason);
            self.needs_synchronizer |= refusal.needs_grant;
            refusal.retry_at
        })
    }

    /// An item starts, so the synchronizer must poll the pauses that other workers store.
    #[inline]
    pub fn record_activity(&mut self) {
        self.needs_synchronizer |= !std::mem::replace(&mut self.has_activity, true);
    }

    /// An item of `tenant` has passed the checks, and joins a job.
    #[inline]
    pub fn record_start(&mut self, tenant: TenantId, now: Instant) {
        self.allowances.use_slot(LimitScope::Subscriber, now);
        self.allowances.use_slot(LimitScope::Tenant(tenant), now);
    }
}
