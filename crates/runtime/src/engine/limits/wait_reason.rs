//! Tells status why a subscriber's events wait. A worker renews a setting for each reason while it applies.

use super::LimitScope;
use sendoff_core::{OffsetDateTime, Store, StoreError, SubscriberId, to_unix_micros};
use serde::Serialize;
use std::{collections::BTreeMap, fmt, time::Duration};

/// Followed by a reason, `/` and a subscriber id. The value is when it expires, in Unix microseconds.
const SETTING_PREFIX: &str = "waiting/";
pub(super) const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
const TTL: Duration = Duration::from_secs(5);

/// A limit or a pause that holds back events which are due.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WaitReason {
    /// [`Subscriber::rate_limit`](crate::Subscriber::rate_limit).
    RateLimit,
    /// [`Subscriber::global_concurrency`](crate::Subscriber::global_concurrency).
    GlobalConcurrency,
    /// [`Subscriber::tenant_rate_limit`](crate::Subscriber::tenant_rate_limit).
    TenantRateLimit,
    /// [`Subscriber::tenant_concurrency`](crate::Subscriber::tenant_concurrency).
    TenantConcurrency,
    /// [`HandlerError::pause_tenant`](crate::HandlerError::pause_tenant).
    TenantPause,
}

impl WaitReason {
    const ALL: [Self; 5] =
        [Self::RateLimit, Self::GlobalConcurrency, Self::TenantRateLimit, Self::TenantConcurrency, Self::TenantPause];

    pub(super) fn for_rate(scope: LimitScope) -> Self {
        if scope == LimitScope::Subscriber { Self::RateLimit } else { Self::TenantRateLimit }
    }

    pub(super) fn for_concurrency(scope: LimitScope) -> Self {
        if scope == LimitScope::Subscriber { Self::GlobalConcurrency } else { Self::TenantConcurrency }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::RateLimit => "rate limit",
            Self::GlobalConcurrency => "global concurrency",
            Self::TenantRateLimit => "tenant rate limit",
            Self::TenantConcurrency => "tenant concurrency",
            Self::TenantPause => "tenant pause",
        }
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

pub(super) async fn record_wait_reason(
    store: &dyn Store,
    id: &SubscriberId,
    reason: WaitReason,
) -> Result<(), StoreError> {
    let expires_at = to_unix_micros(store.get_time().await? + TTL);
    store.put_setting(&format!("{SETTING_PREFIX}{reason}/{id}"), Some(&expires_at.to_string())).await
}

/// The reasons that apply at the store's time `now`, by subscriber id.
pub(crate) async fn list_wait_reasons(
    store: &dyn Store,
    now: OffsetDateTime,
) -> Result<BTreeMap<String, Vec<WaitReason>>, StoreError> {
    let mut reasons = BTreeMap::<_, Vec<_>>::new();
    for (name, expires_at) in store.list_settings(SETTING_PREFIX).await? {
        if expires_at.parse().is_ok_and(|expires_at: i64| expires_at > to_unix_micros(now))
            && let Some((reason_name, id)) = name.trim_prefix(SETTING_PREFIX).split_once('/')
            && let Some(reason) = WaitReason::ALL.into_iter().find(|reason| reason.as_str() == reason_name)
        {
            reasons.entry(id.to_owned()).or_default().push(reason);
        }
    }
    Ok(reasons)
}
