//! Empties a projection and resets its subscriber in one transaction.
//!
//! The reset comes before the clean-up, or a handler could commit between the two and its event would apply twice.
//! The fence then refuses handlers, but workers would keep starting new ones, which lock the projection and can
//! deadlock with the clean-up. So the lanes first get new tokens in a commit of their own: each worker then cancels its
//! handlers, and waits for its lanes with no lock on the projection.

use super::Admin;
use crate::{Error, UnitOfWork};
use futures_util::future::try_join_all;
use sendoff_core::{
    BoxError, Conflict, Consumer, LaneClaim, LaneState, OffsetDateTime, Position, Store, StoreError, SubscriberId,
    WorkerId,
    consumers::{ResetPlan, ResetTo, claim_lane, find_consumer},
};
use std::{collections::BTreeMap, error::Error as StdError, time::Duration};

/// For the transaction, and for the clean-up in it.
const MAX_ATTEMPTS: u32 = 10;
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// Where a [rebuild](Admin::rebuild) starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RebuildFrom {
    /// The first event ever published.
    Beginning,
    /// The first event that is still in the log, whatever was pruned before it.
    OldestKept,
    /// The first event above this position, as after loading a snapshot.
    Position(Position),
    /// The first event that was stored at or after this time.
    Time(OffsetDateTime),
}

impl Admin {
    /// Runs `clean_up`, resets `subscriber` and clears its inbox, all in one transaction. Returns the position after
    /// which it continues; its workers then deliver the events again.
    ///
    /// A [transactional](crate::Subscriber::transactional) subscriber's workers may keep running: each event after that
    /// position takes effect exactly once after `clean_up`. Stop the workers of any other subscriber first, because a
    /// handler that is running can still write after `clean_up`.
    ///
    /// Nothing changes if it fails or is dropped before the commit. It fails with [`Error::EventsPruned`] if events of
    /// the subscriber's types after `from` are gone, which [`keep_events`](crate::Subscriber::keep_events) prevents.
    /// After a deadlock, or if the store is busy, `clean_up` is rolled back and a clone of it is called.
    pub async fn rebuild(
        &self,
        subscriber: &str,
        from: RebuildFrom,
        // With `AsyncFnMut`, the compiler cannot prove `Send` for a closure that captures a reference.
        clean_up: impl AsyncFnOnce(&mut UnitOfWork) -> Result<(), BoxError> + Clone,
    ) -> Result<Position, Error> {
        let id = SubscriberId::new(subscriber)?;
        let mut attempt = 1;
        loop {
            match self.try_rebuild(&id, from, clean_up.clone(), attempt == MAX_ATTEMPTS).await {
                Err(Error::Store(StoreError::Busy(_))) if attempt < MAX_ATTEMPTS => {}
                result => return result,
            }
            tokio::time::sleep(RETRY_DELAY * attempt).await;
            attempt += 1;
        }
    }

    async fn try_rebuild(
        &self,
        id: &SubscriberId,
        from: RebuildFrom,
        clean_up: impl AsyncFnOnce(&mut UnitOfWork) -> Result<(), BoxError> + Clone,
        is_last_attempt: bool,
    ) -> Result<Position, Error> {
        let store = &**self.0.store()?;
        let plan = plan_rebuild(store, id, from).await?;
        let unused_tokens = replace_tokens(store, &plan.consumer).await?;
        let mut unit = self.0.begin().await?;
        if !unit.get_transaction()?.update_consumer(id, &plan.to_update()).await? {
            return Err(StoreError::Busy("the log was pruned while the rebuild started; try again".into()).into());
        }
        // A valid token risks a deadlock but no wrong result, so the last attempt goes on.
        if !is_last_attempt && has_valid_token(store, id, &unused_tokens).await? {
            return Err(StoreError::Busy("a worker acquired a lane before the rebuild locked it".into()).into());
        }
        run_clean_up(store, &mut unit, clean_up).await?;
        unit.get_transaction()?.clear_inbox(id).await?;
        unit.commit().await?;
        // An error would make the caller repeat a rebuild that has committed.
        if let Err(error) = sendoff_core::skipping::record_reset(store, &plan.consumer, plan.position).await {
            tracing::warn!(subscriber = %id, %error, "the rebuild committed, but events that it reads may show as skipped");
        }
        Ok(plan.position)
    }
}

async fn plan_rebuild(store: &dyn Store, id: &SubscriberId, from: RebuildFrom) -> Result<ResetPlan, Error> {
    let target = match from {
        RebuildFrom::Beginning | RebuildFrom::OldestKept => ResetTo::Beginning,
        RebuildFrom::Position(position) => ResetTo::Position(position),
        RebuildFrom::Time(time) => ResetTo::Time(time),
    };
    let plan = ResetPlan::load(store, id, target).await?;
    if plan.consumer.kind.is_hand_written() {
        return Err(Error::Misconfigured(format!(
            "{id:?} is a hand-written loop, which a rebuild cannot fence; stop the loop, clean up, and call `reset`"
        )));
    }
    if from != RebuildFrom::OldestKept && plan.has_missing_events(store).await? {
        return Err(Error::EventsPruned { subscriber: id.to_string(), pruned: plan.position });
    }
    Ok(plan)
}

/// Acquires each owned lane in its owner's name, and returns the new tokens, which no worker has.
async fn replace_tokens(store: &dyn Store, consumer: &Consumer) -> Result<Vec<i64>, StoreError> {
    let mut claims_by_owner = BTreeMap::<WorkerId, Vec<LaneClaim>>::new();
    for lane in &consumer.lanes {
        if let Some(owner) = lane.owner {
            claims_by_owner.entry(owner).or_default().push(claim_lane(lane, owner));
        }
    }
    let mut acquisitions = Vec::new();
    for (&owner, claims) in &claims_by_owner {
        acquisitions.push(store.acquire_lanes(&consumer.id, owner, claims));
    }
    let acquired = try_join_all(acquisitions).await?;
    Ok(acquired.iter().flatten().flat_map(|consumer| &consumer.lanes).map(|lane| lane.token).collect())
}

/// Whether a worker can have the committed token of a lane.
async fn has_valid_token(store: &dyn Store, id: &SubscriberId, unused_tokens: &[i64]) -> Result<bool, StoreError> {
    let is_valid = |lane: &LaneState| lane.owner.is_some() && !unused_tokens.contains(&lane.token);
    Ok(find_consumer(store, id).await?.is_some_and(|consumer| consumer.lanes.iter().any(is_valid)))
}

/// A handler that has not reached the fence can still take the projection's locks in another order than `clean_up`.
/// A retry from a savepoint keeps the lanes locked, so that no new handler starts.
async fn run_clean_up(
    store: &dyn Store,
    unit: &mut UnitOfWork,
    clean_up: impl AsyncFnOnce(&mut UnitOfWork) -> Result<(), BoxError> + Clone,
) -> Result<(), Error> {
    let mut attempt = 1;
    loop {
        unit.savepoint().await?;
        let Err(error) = clean_up.clone()(unit).await else { return Ok(()) };
        if attempt == MAX_ATTEMPTS || !is_lock_conflict(store, &*error) {
            return Err(Error::CleanUpFailed(error));
        }
        // `clean_up` may have left savepoints of its own open.
        unit.rollback_savepoint().await?;
        while unit.rollback_savepoint().await.is_ok() {}
        attempt += 1;
    }
}

fn is_lock_conflict(store: &dyn Store, error: &(dyn StdError + 'static)) -> bool {
    std::iter::successors(Some(error), |&cause| cause.source()).any(|cause| {
        matches!(cause.downcast_ref(), Some(Error::Store(StoreError::Busy(_))))
            || store.classify_conflict(cause) == Some(Conflict::Deadlock)
    })
}
