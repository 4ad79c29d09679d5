use super::{Admin, record_limits};
use crate::{Error, subscriber::Limits};
use sendoff_core::{
    ConsumerUpdate, FailureFilter, Store, StoreError, SubscriberId, TypeFilter,
    consumers::{find_consumer, set_types_if},
    skipping::delete_history,
    to_unix_micros,
};

impl Admin {
    /// Whether a consumer has this name, or a delivery row does, as those of a hand-written loop can without one.
    pub async fn has_subscriber(&self, id: &SubscriberId) -> Result<bool, Error> {
        let filter = FailureFilter { subscriber: Some(id.clone()), ..FailureFilter::any_state() };
        Ok(find_consumer(&**self.0.store()?, id).await?.is_some()
            || !self.list_failure_ids(&filter, 1).await?.is_empty())
    }

    /// Stops a subscriber's or a relay's workers from starting events, within about a second. Its events are kept.
    ///
    /// No transactional handler commits after it returns. Other handlers that are running may finish.
    pub async fn pause(&self, subscriber: &str) -> Result<(), Error> {
        self.update_consumer(subscriber, ConsumerUpdate::SetPaused(true)).await
    }

    /// Undoes [`pause`](Self::pause).
    pub async fn resume(&self, subscriber: &str) -> Result<(), Error> {
        self.update_consumer(subscriber, ConsumerUpdate::SetPaused(false)).await
    }

    /// Replaces a subscriber's types. A worker that starts with more types widens them again.
    pub async fn set_types(&self, subscriber: &str, types: TypeFilter) -> Result<(), Error> {
        let (store, id) = (&**self.0.store()?, SubscriberId::new(subscriber)?);
        while let Some(consumer) = find_consumer(store, &id).await? {
            record_narrowing(store, &id).await?;
            if set_types_if(store, consumer, types.clone()).await? {
                return Ok(());
            }
        }
        Err(Error::UnknownSubscriber(subscriber.to_owned()))
    }

    /// Deletes a consumer with its progress, its dead letters and its stored retention policy. Running workers drop it;
    /// one that starts later registers it anew.
    pub async fn remove(&self, subscriber: &str) -> Result<(), Error> {
        record_narrowing(&**self.0.store()?, &subscriber.parse()?).await?;
        self.update_consumer(subscriber, ConsumerUpdate::Remove).await?;
        record_limits(&**self.0.store()?, &subscriber.parse()?, &Limits::default()).await?;
        delete_history(&**self.0.store()?, &subscriber.parse()?).await?;
        self.forget_retention(subscriber).await.map(drop)
    }

    /// Makes the bus forget a subscriber, and so stop keeping events for it. Stop its replicas first.
    pub async fn remove_from_bus(&self, subscriber: &str) -> Result<(), Error> {
        let exists = self.0.bus()?.unsubscribe(&SubscriberId::new(subscriber)?).await?;
        exists.ok_or_else(|| Error::Misconfigured(format!("the bus has no subscriber named {subscriber:?}")))
    }

    async fn update_consumer(&self, subscriber: &str, update: ConsumerUpdate) -> Result<(), Error> {
        let exists = self.0.store()?.update_consumer(&subscriber.parse()?, &update).await?;
        exists.ok_or_else(|| Error::UnknownSubscriber(subscriber.to_owned()))
    }
}

fn format_narrowing_setting(id: &SubscriberId) -> String {
    format!("narrowed_at:{id}")
}

/// When an operator last removed the consumer or set its types, in Unix microseconds.
pub(crate) async fn get_last_narrowed_at(store: &dyn Store, id: &SubscriberId) -> Result<Option<i64>, StoreError> {
    Ok(store.get_setting(&format_narrowing_setting(id)).await?.and_then(|micros| micros.parse().ok()))
}

/// Call it before the change, or a running worker would take the change for a restore and undo it.
async fn record_narrowing(store: &dyn Store, id: &SubscriberId) -> Result<(), StoreError> {
    let now = to_unix_micros(store.get_time().await?);
    // The value must rise even if the store's clock does not.
    let micros = get_last_narrowed_at(store, id).await?.map_or(now, |last| now.max(last.saturating_add(1)));
    store.put_setting(&format_narrowing_setting(id), Some(&micros.to_string())).await
}
