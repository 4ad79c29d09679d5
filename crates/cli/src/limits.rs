//! The options of `sendoff consume` and `sendoff relay` that limit all of a subscriber's processes together.

use sendoff::Rate;

#[derive(clap::Args)]
#[command(next_help_heading = "Limits for all processes together")]
pub struct LimitArgs {
    /// How many events start in a period, such as 20/s, 100/min or 10/30s
    #[arg(long, value_name = "RATE")]
    pub rate_limit: Option<Rate>,
    /// The same for each tenant_id
    #[arg(long, value_name = "RATE")]
    pub tenant_rate_limit: Option<Rate>,
    /// How many commands or sends run at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub global_concurrency: Option<u32>,
    /// The same for each tenant_id
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub tenant_concurrency: Option<u32>,
}

impl LimitArgs {
    pub fn is_set(&self) -> bool {
        self.rate_limit.or(self.tenant_rate_limit).is_some()
            || self.global_concurrency.or(self.tenant_concurrency).is_some()
    }
}

/// Sets the [`LimitArgs`] on a durable or a bus subscriber. The two have the same methods, but no common trait.
macro_rules! apply_limits {
    ($subscriber:expr, $limits:expr) => {{
        let mut subscriber = $subscriber;
        if let Some(rate) = $limits.rate_limit {
            subscriber = subscriber.rate_limit(rate);
        }
        if let Some(rate) = $limits.tenant_rate_limit {
            subscriber = subscriber.tenant_rate_limit(rate);
        }
        if let Some(call_count) = $limits.global_concurrency {
            subscriber = subscriber.global_concurrency(call_count as usize);
        }
        if let Some(call_count) = $limits.tenant_concurrency {
            subscriber = subscriber.tenant_concurrency(call_count as usize);
        }
        subscriber
    }};
}
pub(crate) use apply_limits;
