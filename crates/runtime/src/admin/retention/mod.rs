mod policy;

use super::Admin;
use crate::Error;
use policy::{Policy, StoredPolicies};
use sendoff_core::{
    Expirable, Store, SubscriberId,
    lag::measure_age,
    retention::{delete_declaration, delete_expired_records, list_keeping_subscribers, prune_log},
};
use serde::Serialize;
use std::{collections::BTreeMap, time::Duration};

const DAY: Duration = Duration::from_secs(86_400);

/// How long records are kept. Open dead letters are never deleted.
///
/// A period that differs from its default is stored in the database, and every pass by any process applies the longest
/// one stored. A period that is left at its default never shortens a stored one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Retention {
    /// Events, 7 days by default; longer while any consumer has not passed them, there is no consumer, or a subscriber
    /// [keeps them](crate::Subscriber::keep_events).
    pub events: Duration,
    /// Resolved dead letters, 30 days by default.
    pub resolved: Duration,
    /// Inbox records and idempotency keys, 30 days by default. A duplicate that comes later than this is not recognised.
    pub inbox: Duration,
    /// The trail, 7 days by default.
    pub trail: Duration,
    /// How often a worker makes a pass, every minute by default.
    pub every: Duration,
}

impl Default for Retention {
    fn default() -> Self {
        Self { events: 7 * DAY, resolved: 30 * DAY, inbox: 30 * DAY, trail: 7 * DAY, every: Duration::from_secs(60) }
    }
}

/// What one pass of retention deleted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Maintained {
    /// Events.
    pub events: u64,
    /// Resolved dead letters.
    pub resolved: u64,
    /// Inbox records and idempotency keys.
    pub inbox: u64,
    /// Trail records.
    pub trail: u64,
}

impl Admin {
    /// Makes one pass of retention, in bounded batches, and updates the search index. Workers do both by themselves.
    ///
    /// It keeps what `retention` or any [stored policy](Self::list_retention_policies) keeps. A period that is longer
    /// than its default is stored under the name `maintenance`.
    pub async fn maintain(&self, retention: &Retention) -> Result<Maintained, Error> {
        let store = &**self.0.store()?;
        retention.save(store, &[]).await?;
        // A period that equals its default may have been meant, so it is a minimum here too.
        let maintained = run_pass(store, Policy::from_all_periods(retention)).await?;
        super::update_index(store, || 0).await?;
        Ok(maintained)
    }

    /// The stored retention policies, by the name of the subscriber whose worker configured each, or `maintenance`.
    pub async fn list_retention_policies(&self) -> Result<BTreeMap<String, Retention>, Error> {
        let policies = StoredPolicies::load(&**self.0.store()?).await?;
        Ok(policies.by_owner.into_iter().map(|(owner, policy)| (owner, policy.to_retention())).collect())
    }

    /// The subscribers for which retention [keeps events](crate::Subscriber::keep_events), sorted.
    pub async fn list_keeping_subscribers(&self) -> Result<Vec<SubscriberId>, Error> {
        Ok(list_keeping_subscribers(&**self.0.store()?).await?)
    }

    /// Deletes the stored policy of `owner` and its [`keep_events`](crate::Subscriber::keep_events), so that later passes
    /// may delete what they kept. False if it had neither.
    ///
    /// A worker that is still configured with it stores it again.
    pub async fn forget_retention(&self, owner: &str) -> Result<bool, Error> {
        let store = &**self.0.store()?;
        let had_policy = policy::delete_policy(store, owner).await?;
        Ok(delete_declaration(store, owner).await? || had_policy)
    }
}

impl Retention {
    pub(crate) fn has_configured_period(&self) -> bool {
        Policy::from(self) != Policy::default()
    }

    /// Stores the configured periods for each of `subscribers`, or as the shared policy if there are none.
    pub(crate) async fn save(&self, store: &dyn Store, subscribers: &[SubscriberId]) -> Result<(), Error> {
        let (stored, configured) = (StoredPolicies::load(store).await?, Policy::from(self));
        if subscribers.is_empty() {
            return stored.raise_shared_policy(store, configured).await;
        }
        for subscriber in subscribers {
            stored.update_policy(store, subscriber, configured).await?;
        }
        Ok(())
    }

    /// For a worker: a stored period replaces one that is at its default, also if it is shorter.
    pub(crate) async fn run_pass(&self, store: &dyn Store) -> Result<Maintained, Error> {
        run_pass(store, Policy::from(self)).await
    }
}

async fn run_pass(store: &dyn Store, own_policy: Policy) -> Result<Maintained, Error> {
    // First, because it fails during a restore, which may not have loaded the policies yet.
    let head = store.get_bounds().await?.head;
    let policies = StoredPolicies::load(store).await?.by_owner.into_values();
    let retention = policies.fold(own_policy, Policy::take_longest).to_retention();
    Ok(Maintained {
        events: prune_log(store, head, retention.events).await?,
        resolved: delete_expired_records(store, Expirable::Resolved, get_resolved_age(store, &retention).await?)
            .await?,
        inbox: delete_expired_records(store, Expirable::Inbox, retention.inbox).await?
            + delete_expired_records(store, Expirable::IdempotencyKeys, retention.inbox).await?,
        trail: delete_expired_records(store, Expirable::Trail, retention.trail).await?,
    })
}

/// Without its row, a discarded event that is still in the log shows as done. So rows that are meant to outlast their
/// events also do while something holds the log back.
async fn get_resolved_age(store: &dyn Store, retention: &Retention) -> Result<Duration, Error> {
    /// The store applies the age later, to each batch.
    const MAX_PASS_DURATION: Duration = Duration::from_secs(3600);
    if retention.resolved <= retention.events {
        return Ok(retention.resolved);
    }
    let Some(oldest) = store.read_headers(store.get_bounds().await?.pruned, 1).await?.pop() else {
        return Ok(retention.resolved);
    };
    Ok(retention.resolved.max(measure_age(store.get_time().await?, oldest.stored_at) + MAX_PASS_DURATION))
}
