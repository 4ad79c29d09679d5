use crate::{Error, Rate};

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Limit {
    pub rate: Option<Rate>,
    pub concurrency: Option<usize>,
}

/// A subscriber's limits.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Limits {
    pub subscriber: Limit,
    /// For each tenant.
    pub tenant: Limit,
}

impl Limit {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.rate.is_some() || self.concurrency.is_some()
    }
}

impl Limits {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.subscriber.is_set() || self.tenant.is_set()
    }

    pub fn has_rate(&self) -> bool {
        self.subscriber.rate.is_some() || self.tenant.rate.is_some()
    }

    /// `id` names the subscriber in the error.
    pub fn validate(&self, id: &str) -> Result<(), Error> {
        let limits = [
            (self.subscriber, "rate_limit", "global_concurrency"),
            (self.tenant, "tenant_rate_limit", "tenant_concurrency"),
        ];
        for (limit, rate_name, concurrency_name) in limits {
            if let Some(Err(error)) = limit.rate.map(Rate::validate) {
                return Err(Error::Misconfigured(format!("`{rate_name}` of {id:?} is invalid: {error}")));
            }
            if limit.concurrency == Some(0) {
                return Err(Error::Misconfigured(format!("`{concurrency_name}` of {id:?} must be at least 1")));
            }
        }
        Ok(())
    }
}
