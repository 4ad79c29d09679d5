//! The retention periods that processes have configured, as the store's settings hold them.
//!
//! A process has no stable name, so a worker's policy is stored under each of its subscribers. A later deploy of that
//! service replaces it, and another service cannot.

use super::Retention;
use crate::Error;
use sendoff_core::{Store, list_json_settings};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, time::Duration};

const SETTING_PREFIX: &str = "retention:";
/// The owner for callers that run no subscriber. They cannot be told apart, so none can shorten its periods.
const SHARED_OWNER: &str = "maintenance";

/// A period is `None` where it was left at its default. This is a stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Policy {
    events: Option<Duration>,
    resolved: Option<Duration>,
    inbox: Option<Duration>,
    trail: Option<Duration>,
}

impl From<&Retention> for Policy {
    fn from(retention: &Retention) -> Self {
        Self::from_all_periods(retention)
            .combine(Self::get_defaults(), |period, default| period.filter(|_| period != default))
    }
}

impl Policy {
    pub fn from_all_periods(&Retention { events, resolved, inbox, trail, .. }: &Retention) -> Self {
        Self { events: Some(events), resolved: Some(resolved), inbox: Some(inbox), trail: Some(trail) }
    }

    fn get_defaults() -> Self {
        Self::from_all_periods(&Retention::default())
    }

    fn combine(self, other: Self, choose: fn(Option<Duration>, Option<Duration>) -> Option<Duration>) -> Self {
        Self {
            events: choose(self.events, other.events),
            resolved: choose(self.resolved, other.resolved),
            inbox: choose(self.inbox, other.inbox),
            trail: choose(self.trail, other.trail),
        }
    }

    pub fn take_longest(self, other: Self) -> Self {
        self.combine(other, Option::max)
    }

    fn keep_longer_than_default(self) -> Self {
        self.combine(Self::get_defaults(), |period, default| period.filter(|_| period > default))
    }

    pub fn to_retention(self) -> Retention {
        let default = Retention::default();
        Retention {
            events: self.events.unwrap_or(default.events),
            resolved: self.resolved.unwrap_or(default.resolved),
            inbox: self.inbox.unwrap_or(default.inbox),
            trail: self.trail.unwrap_or(default.trail),
            ..default
        }
    }
}

pub(super) struct StoredPolicies {
    pub by_owner: BTreeMap<String, Policy>,
}

impl StoredPolicies {
    /// Fails on a policy that cannot be read, because ignoring it could delete what it keeps.
    pub async fn load(store: &dyn Store) -> Result<Self, Error> {
        Ok(Self { by_owner: list_json_settings(store, SETTING_PREFIX).await? })
    }

    fn get_policy(&self, owner: &str) -> Policy {
        self.by_owner.get(owner).copied().unwrap_or_default()
    }

    /// A period that is no longer configured returns to its default, unless that would shorten it.
    pub async fn update_policy(&self, store: &dyn Store, owner: &str, configured: Policy) -> Result<(), Error> {
        let policy = configured.combine(self.get_policy(owner).keep_longer_than_default(), Option::or);
        self.put_policy(store, owner, policy).await
    }

    /// Only periods above their defaults are stored, so that one purge by hand does not become the policy.
    pub async fn raise_shared_policy(&self, store: &dyn Store, configured: Policy) -> Result<(), Error> {
        let policy = self.get_policy(SHARED_OWNER).take_longest(configured.keep_longer_than_default());
        self.put_policy(store, SHARED_OWNER, policy).await
    }

    async fn put_policy(&self, store: &dyn Store, owner: &str, policy: Policy) -> Result<(), Error> {
        if policy == self.get_policy(owner) {
            return Ok(());
        }
        let value = (policy != Policy::default()).then(|| serde_json::json!(policy).to_string());
        Ok(store.put_setting(&format!("{SETTING_PREFIX}{owner}"), value.as_deref()).await?)
    }
}

/// False if `owner` has no policy. It does not parse the policy, so that one that cannot be read can be deleted.
pub(super) async fn delete_policy(store: &dyn Store, owner: &str) -> Result<bool, Error> {
    let name = format!("{SETTING_PREFIX}{owner}");
    let exists = store.get_setting(&name).await?.is_some();
    if exists {
        store.put_setting(&name, None).await?;
    }
    Ok(exists)
}
