use super::lane_update::LaneUpdate;
use crate::{
    ConsumerKind, Error, LastEvent, Position, Progress, StoreError, SubscriberId, TypeFilter,
    consumers::{ResetTo, find_consumer, reset_consumer},
    lag::{Lag, measure_lag},
    repositories::{Checkpoint, CheckpointRepository, Saved, provider::CheckpointProvider},
    settings::decode_setting,
};
use async_trait::async_trait;
use std::time::Duration;

#[async_trait]
#[diagnostic::do_not_recommend]
impl<P: CheckpointProvider + ?Sized> CheckpointRepository for P {
    async fn get_checkpoint(&self, subscriber: &str) -> Result<Option<Checkpoint>, Error> {
        let (store, id) = (self.get_store()?, SubscriberId::new(subscriber)?);
        store.get_loop_state().histories.reload_checkpoint(store, &id).await?;
        Ok(find_consumer(store, &id).await?.as_ref().map(Checkpoint::from))
    }

    async fn get_all_checkpoints(&self) -> Result<Vec<Checkpoint>, Error> {
        Ok(self.get_store()?.list_consumers(None).await?.iter().map(Checkpoint::from).collect())
    }

    async fn save_checkpoint(
        &self,
        subscriber: &str,
        position: Position,
        last_event: Option<LastEvent>,
    ) -> Result<Saved, Error> {
        let (store, id) = (self.get_store()?, SubscriberId::new(subscriber)?);
        let history = store.get_loop_state().histories.get_checkpoint_history(&id);
        // The commit presents the anchor, and so fails unless the log reaches it.
        if position > history.get_anchor().position {
            let head = store.get_bounds().await?.head;
            if position > head {
                // A restore can be the cause, and is reported instead.
                history.renew_anchor(store).await?;
                return Ok(Saved::Ahead(head));
            }
        }
        loop {
            let mut update = LaneUpdate::begin(store, &id, ConsumerKind::Checkpoint).await?;
            if update.history.has_changed() {
                return Err(StoreError::HistoryChanged.into());
            }
            let stored_position = update.lane.finished.position();
            let saved = if position < stored_position { Saved::Behind(stored_position) } else { Saved::Done };
            if saved == Saved::Done {
                update.lane.finished = Progress::through(position);
                if last_event.is_some() && update.lane.last_event != last_event {
                    update.lane.processed += 1;
                    update.lane.last_event.clone_from(&last_event);
                }
            }
            if update.commit().await? {
                return Ok(saved);
            }
        }
    }

    async fn get_source_position(&self, subscriber: &str) -> Result<Option<u64>, Error> {
        let name = format_source_setting(subscriber)?;
        let value = self.get_store()?.get_setting(&name).await?;
        Ok(value.map(|value| decode_setting(&name, &value)).transpose()?)
    }

    async fn save_source_position(&self, subscriber: &str, position: u64) -> Result<Saved, Error> {
        let (store, name) = (self.get_store()?, format_source_setting(subscriber)?);
        loop {
            let stored_value = store.get_setting(&name).await?;
            let stored_position = stored_value.as_deref().map_or(Ok(0), |value| decode_setting(&name, value))?;
            if position < stored_position {
                return Ok(Saved::Behind(stored_position));
            }
            if store.put_setting_if(&name, stored_value.as_deref(), Some(&position.to_string())).await? {
                return Ok(Saved::Done);
            }
        }
    }

    async fn reset_checkpoint(&self, subscriber: &str) -> Result<bool, Error> {
        let (store, name) = (self.get_store()?, format_source_setting(subscriber)?);
        let has_source_position = store.get_setting(&name).await?.is_some();
        if has_source_position {
            store.put_setting(&name, None).await?;
        }
        match reset_consumer(store, &subscriber.parse()?, ResetTo::Beginning).await {
            Err(Error::UnknownSubscriber(_)) => Ok(has_source_position),
            result => result.map(|_| true),
        }
    }

    async fn get_lag_metrics(&self, subscriber: &str, types: Option<&TypeFilter>) -> Result<Option<Lag>, Error> {
        let store = self.get_store()?;
        let Some(consumer) = find_consumer(store, &subscriber.parse()?).await? else { return Ok(None) };
        Ok(measure_lag(store, &[consumer], types).await?.lags.pop().map(|measured| measured.lag))
    }

    // Overridden to use the store's clock, and to measure all consumers at once.
    async fn get_stale_subscribers(&self, age: Duration) -> Result<Vec<Checkpoint>, Error> {
        let store = self.get_store()?;
        let mut consumers = store.list_consumers(None).await?;
        let now = store.get_time().await?;
        consumers.retain(|consumer| Checkpoint::from(consumer).is_older_than(age, now));
        let lags = measure_lag(store, &consumers, None).await?.lags;
        let stale = consumers.iter().zip(lags).filter(|(_, measured)| measured.lag.oldest >= Some(age));
        Ok(stale.map(|(consumer, _)| Checkpoint::from(consumer)).collect())
    }
}

fn format_source_setting(subscriber: &str) -> Result<String, Error> {
    Ok(format!("source_position:{}", SubscriberId::new(subscriber)?))
}
