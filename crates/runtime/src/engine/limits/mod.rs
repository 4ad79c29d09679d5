//! Rate limits, concurrency limits and tenant pauses that hold across processes.
//!
//! Each limit is a [`record`] in the store's settings. A pipeline's [`synchronizer`] task leases a part of it by
//! compare-and-set, and the dispatcher spends that [`allowance`] with no I/O.

mod allowance;
#[cfg(test)]
mod model;
mod record;
mod synchronizer;
mod tenant_pauses;
mod wait_reason;

pub(super) use allowance::Allowances;
pub(super) use synchronizer::{release_limits, sweep_limit_records, synchronize_limits};
pub(super) use tenant_pauses::TenantPauses;
pub use wait_reason::WaitReason;
pub(crate) use wait_reason::list_wait_reasons;

use super::TenantId;
use crate::subscriber::{Limit, Limits};

/// What one record limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum LimitScope {
    Subscriber,
    Tenant(TenantId),
}

impl Limits {
    #[inline]
    fn get_limit(&self, scope: LimitScope) -> &Limit {
        if scope == LimitScope::Subscriber { &self.subscriber } else { &self.tenant }
    }
}
