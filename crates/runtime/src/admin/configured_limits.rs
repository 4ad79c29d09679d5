//! Limits are set in code, so a worker records them in a setting for status to report.

use crate::subscriber::Limits;
use sendoff_core::{Store, StoreError, SubscriberId};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Followed by a subscriber id. The value is [`ConfiguredLimits`] as JSON, and is absent if no limit is set.
const SETTING_PREFIX: &str = "configured_limits/";

/// A subscriber's limits in the worker that started it last. A rate is text that parses as a [`Rate`](crate::Rate).
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ConfiguredLimits {
    /// [`Subscriber::rate_limit`](crate::Subscriber::rate_limit).
    pub rate_limit: Option<String>,
    /// [`Subscriber::global_concurrency`](crate::Subscriber::global_concurrency).
    pub global_concurrency: Option<usize>,
    /// [`Subscriber::tenant_rate_limit`](crate::Subscriber::tenant_rate_limit).
    pub tenant_rate_limit: Option<String>,
    /// [`Subscriber::tenant_concurrency`](crate::Subscriber::tenant_concurrency).
    pub tenant_concurrency: Option<usize>,
}

/// Writes only if `limits` differ from the recorded ones.
pub(crate) async fn record_limits(store: &dyn Store, id: &SubscriberId, limits: &Limits) -> Result<(), StoreError> {
    let configured = ConfiguredLimits {
        rate_limit: limits.subscriber.rate.map(|rate| rate.to_string()),
        global_concurrency: limits.subscriber.concurrency,
        tenant_rate_limit: limits.tenant.rate.map(|rate| rate.to_string()),
        tenant_concurrency: limits.tenant.concurrency,
    };
    let name = format!("{SETTING_PREFIX}{id}");
    let value = limits.is_set().then(|| serde_json::json!(configured).to_string());
    if store.get_setting(&name).await? != value {
        store.put_setting(&name, value.as_deref()).await?;
    }
    Ok(())
}

/// By subscriber id. A value that cannot be parsed is left out.
pub(super) async fn list_limits(store: &dyn Store) -> Result<BTreeMap<String, ConfiguredLimits>, StoreError> {
    let parse_setting = |(name, json): (String, String)| {
        Some((name.trim_prefix(SETTING_PREFIX).to_owned(), serde_json::from_str(&json).ok()?))
    };
    Ok(store.list_settings(SETTING_PREFIX).await?.into_iter().filter_map(parse_setting).collect())
}
