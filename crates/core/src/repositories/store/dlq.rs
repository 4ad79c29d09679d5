use super::failure_recording::record_failure;
use crate::{
    ConditionalWrite, ConsumerKind, DeliveryRecord, DeliveryStatus, Entry, Error, Expirable, Failure, FailureCount,
    FailureFilter, FailureId, FailureState, Limit, Store, SubscriberId, Transition,
    repositories::{DLQRepository, provider::DLQProvider},
    retention::delete_expired_records,
    sanitize_text,
};
use async_trait::async_trait;
use std::{collections::BTreeSet, time::Duration};

const WRITE_BATCH_SIZE: usize = 2000;
const MAX_PAGE_BYTES: usize = 64 << 20;

#[async_trait]
#[diagnostic::do_not_recommend]
impl<P: DLQProvider + ?Sized> DLQRepository for P {
    async fn add_failed_event(&self, subscriber: &str, entry: &Entry, error: &str) -> Result<FailureId, Error> {
        record_failure(self.get_store()?, &subscriber.parse()?, entry, &sanitize_text(error)).await
    }

    async fn get_failed_events(&self, filter: &FailureFilter, limit: usize) -> Result<Vec<Failure>, Error> {
        if limit == 0 {
            return Ok(Vec::new());
        }
        let limit = Limit { count: limit.min(i32::MAX as usize), bytes: MAX_PAGE_BYTES };
        Ok(self.get_store()?.list_deliveries(filter, limit).await?)
    }

    async fn count_by_subscriber(&self, filter: &FailureFilter) -> Result<Vec<FailureCount>, Error> {
        Ok(self.get_store()?.count_deliveries(filter).await?)
    }

    async fn replay(&self, filter: &FailureFilter) -> Result<u64, Error> {
        apply_to_matching_rows(self.get_store()?, filter, &[FailureState::Dead], Transition::Replay).await
    }

    async fn resolve(&self, filter: &FailureFilter, by: &str) -> Result<u64, Error> {
        let mut by = sanitize_text(by);
        if DeliveryStatus::RESOLVED_BY_DELIVERY.contains(&by.as_str()) {
            // The row would read as delivered.
            by = format!("operator {by}");
        }
        let states = [FailureState::Dead, FailureState::Retrying];
        apply_to_matching_rows(self.get_store()?, filter, &states, Transition::Resolve { by: &by }).await
    }

    async fn delete_resolved_events(&self, age: Duration) -> Result<u64, Error> {
        Ok(delete_expired_records(self.get_store()?, Expirable::Resolved, age).await?)
    }
}

/// Applies `transition` to the rows that match `filter` and are in one of `states`, and returns how many it changed.
async fn apply_to_matching_rows(
    store: &dyn Store,
    filter: &FailureFilter,
    states: &[FailureState],
    transition: Transition<'_>,
) -> Result<u64, Error> {
    let mut filter = filter.clone();
    filter.states.retain(|state| states.contains(state));
    let Some(mut ids) = filter.ids.take() else { return apply_in_pages(store, filter, transition).await };
    ids.sort_unstable();
    ids.dedup();
    let mut changed_count = 0;
    // So that no page sends every id to the store.
    for batch in ids.chunks(WRITE_BATCH_SIZE) {
        changed_count +=
            apply_in_pages(store, FailureFilter { ids: Some(batch.to_vec()), ..filter.clone() }, transition).await?;
    }
    Ok(changed_count)
}

/// It pages by id, so that a replayed event which fails again at once is not replayed twice. Any `filter.ids` fit
/// in one page.
async fn apply_in_pages(
    store: &dyn Store,
    mut filter: FailureFilter,
    transition: Transition<'_>,
) -> Result<u64, Error> {
    let mut changed_count = 0;
    while !filter.states.is_empty() {
        let mut records = store.list_delivery_records(&filter, WRITE_BATCH_SIZE).await?;
        let is_last_page = records.len() < WRITE_BATCH_SIZE || filter.ids.is_some();
        filter.after = records.last().map(|record| record.id);
        remove_leased_rows(store, &mut records).await?;
        if !records.is_empty() {
            let now = store.get_time().await?;
            let build_write = |expected: DeliveryRecord| {
                let status = expected.status.clone().apply(transition, now);
                ConditionalWrite::Update { expected, status }
            };
            let writes: Vec<_> = records.into_iter().map(build_write).collect();
            changed_count += store.write_deliveries_if(&writes).await?.len() as u64;
        }
        if is_last_page {
            break;
        }
    }
    Ok(changed_count)
}

/// Removes the `Retrying` rows of workers and drains, which only the owner of the lane may change.
async fn remove_leased_rows(store: &dyn Store, records: &mut Vec<DeliveryRecord>) -> Result<(), Error> {
    let is_retrying = |record: &DeliveryRecord| record.status.state == FailureState::Retrying;
    let ids: BTreeSet<SubscriberId> =
        records.iter().filter(|record| is_retrying(record)).map(|record| record.subscriber.clone()).collect();
    if ids.is_empty() {
        return Ok(());
    }
    let mut owners = store.list_consumers(Some(&Vec::from_iter(ids))).await?;
    owners.retain(|consumer| consumer.kind != ConsumerKind::Checkpoint);
    records.retain(|record| !is_retrying(record) || owners.iter().all(|owner| owner.id != record.subscriber));
    Ok(())
}
