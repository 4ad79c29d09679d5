use super::{NO_TENANT, TenantId, hash_tenant};
use crate::{
    Order, RetryPolicy,
    subscriber::{Grouping, Limits, SubscriberConfig},
};
use sendoff_core::{Envelope, OrderingKey, hash_key};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The settings of a subscriber that decide what runs next.
#[derive(Clone)]
pub(crate) struct DispatchPolicy {
    pub order: Order,
    /// `None` for a best-effort subscriber, whose every failure is final.
    pub retry: Option<RetryPolicy>,
    pub concurrency: usize,
    /// One job may hold several items of a key.
    pub allows_key_runs: bool,
    pub is_transactional: bool,
    pub deduplicates: bool,
    pub grouping: Grouping,
    pub limits: Limits,
}

impl From<&SubscriberConfig> for DispatchPolicy {
    fn from(config: &SubscriberConfig) -> Self {
        Self {
            order: config.order,
            retry: config.retry,
            concurrency: config.concurrency,
            allows_key_runs: config.allows_key_runs,
            is_transactional: config.handler.is_transactional(),
            deduplicates: config.deduplicates,
            grouping: config.grouping.clone(),
            limits: config.limits,
        }
    }
}

impl DispatchPolicy {
    /// `key_hash` is the [`hash_key`] of `event`. Stored rows hold the result, so it can never change.
    #[inline]
    pub fn get_ordering_key(&self, event: &Envelope, key_hash: u64) -> Option<OrderingKey> {
        match self.order {
            Order::Sequential => Some(0),
            Order::PerKey | Order::SkipDead if event.key().is_some() => Some(key_hash.cast_signed()),
            // Two copies of an event must not run at once, or neither would find the other in the inbox.
            // `key_hash` is mixed in because all items of an ordering key must be in one lane.
            _ => self.deduplicates.then(|| (key_hash ^ hash_key(None, event.event_id()).rotate_left(1)).cast_signed()),
        }
    }

    #[inline]
    pub fn get_tenant(&self, event: &Envelope) -> TenantId {
        match &self.grouping {
            Grouping::TenantId => hash_tenant(event.tenant_id()),
            Grouping::Off => NO_TENANT,
            // A panic here would restart the subscriber at the same event indefinitely.
            Grouping::Custom(get_group) => {
                hash_tenant(catch_unwind(AssertUnwindSafe(|| get_group(event))).unwrap_or_default().as_deref())
            }
        }
    }

    /// Differs between two policies whose [`get_ordering_key`](Self::get_ordering_key) can differ.
    pub fn get_key_scheme(&self) -> &'static str {
        match (self.order, self.deduplicates) {
            (Order::Sequential, _) => "sequential",
            (Order::PerKey | Order::SkipDead, false) => "per_key",
            (Order::PerKey | Order::SkipDead, true) => "per_key,deduplicated",
            (Order::Unordered, false) => "unordered",
            (Order::Unordered, true) => "unordered,deduplicated",
        }
    }
}
