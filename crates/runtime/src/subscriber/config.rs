//! The settings that durable and bus subscribers share.

use super::{Handler, Limits, Order, RetryPolicy, relay::validate_relay};
use crate::Error;
use sendoff_core::{Batching, Envelope, Start, SubscriberId, TypeFilter};
use std::{sync::Arc, time::Duration};

type GroupFn = dyn Fn(&Envelope) -> Option<String> + Send + Sync;

/// Which events count as one tenant's.
#[derive(Clone)]
pub(crate) enum Grouping {
    TenantId,
    Custom(Arc<GroupFn>),
    Off,
}

#[derive(Clone)]
pub(crate) struct SubscriberConfig {
    pub id: String,
    pub start: Start,
    pub types: Vec<String>,
    pub handler: Handler,
    /// `None` logs a failure and continues with the next event.
    pub retry: Option<RetryPolicy>,
    pub timeout: Duration,
    pub concurrency: usize,
    pub order: Order,
    pub max_batch: usize,
    /// One job may hold several events of a key.
    pub allows_key_runs: bool,
    pub deduplicates: bool,
    pub grouping: Grouping,
    pub limits: Limits,
    /// Set for a relay to a sink.
    pub sink_batching: Option<Batching>,
}

impl SubscriberConfig {
    pub(super) fn new(id: String, start: Start, handler: Handler, concurrency: usize) -> Self {
        Self {
            id,
            start,
            types: vec!["*".to_owned()],
            // A transaction with a failure is rolled back, so later events of the key leave no effect.
            allows_key_runs: handler.is_transactional(),
            handler,
            retry: Some(RetryPolicy::default()),
            timeout: Duration::from_secs(60),
            concurrency,
            order: Order::default(),
            max_batch: 1000,
            deduplicates: false,
            grouping: Grouping::TenantId,
            limits: Limits::default(),
            sink_batching: None,
        }
    }

    pub fn validate(&self) -> Result<(), Error> {
        let id = SubscriberId::new(&self.id)?;
        TypeFilter::new(&self.types)?;
        if matches!(self.grouping, Grouping::Off) && self.limits.tenant.is_set() {
            return Err(Error::Misconfigured(format!(
                "{id:?} has a tenant limit, which `without_fairness` would disable"
            )));
        }
        if let Some(batching) = self.sink_batching {
            validate_relay(self, batching)?;
        }
        self.limits.validate(&id)
    }

    /// Whether a bus subscriber with these settings needs a store.
    pub fn needs_store(&self) -> bool {
        self.deduplicates || self.limits.is_set()
    }
}

/// The builder methods of a type that has a `config: SubscriberConfig`.
macro_rules! define_config_setters {
    () => {
        /// Takes only these types: exact names, prefixes such as `order.*`, or `*`.
        ///
        /// For a durable subscriber, registering only ever widens the types in the store;
        /// [`Admin::set_types`](crate::admin::Admin::set_types) narrows them.
        pub fn types(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
            self.config.types = patterns.into_iter().map(Into::into).collect();
            self
        }

        /// Sets how failures are retried.
        pub fn retry(mut self, policy: crate::RetryPolicy) -> Self {
            self.config.retry = Some(policy);
            self
        }

        /// Sets how long one call of the handler may take before it is dropped and counts as failed. The default is 60 s.
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self.config.timeout = timeout;
            self
        }

        /// Sets how many calls of the handler run at once in each process, from 1 to 4,096. The default is 16 for a
        /// durable subscriber, and 1 on a bus.
        pub fn concurrency(mut self, call_count: usize) -> Self {
            self.config.concurrency = call_count.clamp(1, 4096);
            self
        }

        /// Sets which events wait for which.
        pub fn order(mut self, order: crate::Order) -> Self {
            self.config.order = order;
            self
        }

        /// Sets the most events in a batch or a shared commit; at least 1. The default is 1,000.
        pub fn max_batch(mut self, event_count: usize) -> Self {
            self.config.max_batch = event_count.max(1);
            self
        }

        /// Lets a [batch](Self::batch) hold several events of one key, in order.
        ///
        /// The handler must not act on an event after an earlier one of its key has failed; those are delivered again.
        pub fn whole_keys(mut self) -> Self {
            self.config.allows_key_runs = true;
            self
        }

        /// Skips an event whose `event_id` this subscriber has handled before, as when it was published twice. The
        /// record is in the store's inbox, so the handle needs a store.
        pub fn deduplicate(mut self) -> Self {
            self.config.deduplicates = true;
            self
        }

        /// Makes the events with one value of `get_group` count as a tenant, in place of those with one `tenant_id`.
        ///
        /// Tenants share the concurrency evenly, and each has its own limits, pause and throttling of retries. The
        /// events that get `None` count as one tenant. `get_group` must be fast, and the same in every process.
        pub fn group_by(mut self, get_group: impl Fn(&Envelope) -> Option<String> + Send + Sync + 'static) -> Self {
            self.config.grouping = super::Grouping::Custom(std::sync::Arc::new(get_group));
            self
        }

        /// Makes all events count as one tenant's, so that they start in the order in which they were published.
        pub fn without_fairness(mut self) -> Self {
            self.config.grouping = super::Grouping::Off;
            self
        }

        /// Limits how many events start in all processes together. Waiting spends no attempt and no timeout.
        ///
        /// Starts are evenly spaced. Any period has at most its share of them, plus a burst: 2, or 100 ms' worth and
        /// 1 if that is more.
        pub fn rate_limit(mut self, rate: crate::Rate) -> Self {
            self.config.limits.subscriber.rate = Some(rate);
            self
        }

        /// [`rate_limit`](Self::rate_limit) for each tenant.
        pub fn tenant_rate_limit(mut self, rate: crate::Rate) -> Self {
            self.config.limits.tenant.rate = Some(rate);
            self
        }

        /// Limits how many calls of the handler run at once in all processes together. If it is 0, the start fails.
        pub fn global_concurrency(mut self, call_count: usize) -> Self {
            self.config.limits.subscriber.concurrency = Some(call_count);
            self
        }

        /// [`global_concurrency`](Self::global_concurrency) for each tenant.
        pub fn tenant_concurrency(mut self, call_count: usize) -> Self {
            self.config.limits.tenant.concurrency = Some(call_count);
            self
        }

        /// Its id.
        pub fn id(&self) -> &str {
            &self.config.id
        }
    };
}
pub(super) use define_config_setters;
