//! Slows down what keeps failing: the retries of one tenant, or a subscriber whose handler is unavailable.

use super::TenantId;
use crate::RetryPolicy;
use foldhash::HashMap;
use std::time::{Duration, Instant};

/// A failure adds 1 and a success subtracts 10, so only a failure rate above 90% reaches this score.
const TRIP_SCORE: u32 = 50;
const SUCCESS_CREDIT: u32 = 10;
const PROBES_PER_PAUSE: usize = 16;
const MAX_PAUSE: Duration = Duration::from_secs(5);
/// Beyond this many tenants, those with the lowest scores are forgotten.
const MAX_TENANT_COUNT: usize = 16_384;

/// Limits a tenant's retries to a few probes while nearly all of its attempts fail. First attempts never wait for it.
pub(super) struct RetryThrottle {
    retry: RetryPolicy,
    /// Only the tenants with a score above 0.
    tenants: HashMap<TenantId, TenantScore>,
}

#[derive(Default)]
struct TenantScore {
    score: u32,
    /// Pauses since the last success.
    pause_count: u32,
    /// Retries since the last pause.
    probe_count: usize,
    paused_until: Option<Instant>,
}

impl RetryThrottle {
    pub fn new(retry: RetryPolicy) -> Self {
        Self { retry, tenants: HashMap::default() }
    }

    pub fn is_tripped(&self) -> bool {
        self.tenants.values().any(|tenant| tenant.score >= TRIP_SCORE)
    }

    /// The error is the end of the pause.
    pub fn check_retry(&self, tenant: TenantId, now: Instant) -> Result<(), Instant> {
        self.tenants
            .get(&tenant)
            .and_then(|tenant| tenant.paused_until)
            .filter(|&until| now < until)
            .map_or(Ok(()), Err)
    }

    pub fn record_retry(&mut self, tenant: TenantId, now: Instant) {
        let Some(tenant) = self.tenants.get_mut(&tenant).filter(|tenant| tenant.score >= TRIP_SCORE) else { return };
        tenant.probe_count += 1;
        if tenant.probe_count >= PROBES_PER_PAUSE {
            (tenant.probe_count, tenant.pause_count) = (0, tenant.pause_count.saturating_add(1));
            tenant.paused_until = Some(now + self.retry.get_backoff(tenant.pause_count.min(4)).min(MAX_PAUSE));
        }
    }

    /// Returns whether that ended a pause.
    #[inline]
    pub fn record_success(&mut self, tenant: TenantId) -> bool {
        if self.tenants.is_empty() {
            return false;
        }
        let Some(old) = self.tenants.remove(&tenant) else { return false };
        if old.score > SUCCESS_CREDIT {
            self.tenants.insert(tenant, TenantScore { score: old.score - SUCCESS_CREDIT, ..TenantScore::default() });
        }
        old.paused_until.is_some()
    }

    pub fn record_failure(&mut self, tenant: TenantId) {
        if self.tenants.len() >= MAX_TENANT_COUNT {
            let mut scores: Vec<_> = self.tenants.iter().map(|(&id, tenant)| (tenant.score, id)).collect();
            let median = *scores.select_nth_unstable(MAX_TENANT_COUNT / 2).1;
            self.tenants.retain(|&id, tenant| (tenant.score, id) >= median);
        }
        let tenant = self.tenants.entry(tenant).or_default();
        tenant.score = TRIP_SCORE.min(tenant.score + 1);
    }
}

/// The pause of a whole subscriber after [`HandlerError::unavailable`](crate::HandlerError::unavailable).
#[derive(Default)]
pub(super) struct OutageBackoff {
    /// Pauses since the last success.
    pause_count: u32,
    paused_until: Option<Instant>,
}

impl OutageBackoff {
    #[inline]
    pub fn get_pause_end(&self, now: Instant) -> Option<Instant> {
        self.paused_until.filter(|&until| now < until)
    }

    #[inline]
    pub fn record_success(&mut self) {
        *self = Self::default();
    }

    pub fn record_unavailable(&mut self, now: Instant) {
        if self.get_pause_end(now).is_none() {
            self.pause_count = self.pause_count.saturating_add(1);
            let pause = Duration::from_millis(25) * 2u32.pow(self.pause_count.min(8));
            self.paused_until = Some(now + pause.min(MAX_PAUSE));
        }
    }
}
