//! Reads of the stored state. A function that takes no subscriber id is about the subscriber `main`.

use crate::{get_label, get_labels, sorted, wait_until};
use anyhow::{Context, Result};
use sendoff::{Entry, Failure, FailureFilter, FailureState, Sendoff, admin::SubscriberStatus, ports::Consumer};

/// The whole log.
pub async fn read_log(sendoff: &Sendoff) -> Result<Vec<Entry>> {
    Ok(sendoff.outbox().read(0, usize::MAX).await?)
}

/// The label of each event in the log.
pub async fn read_log_labels(sendoff: &Sendoff) -> Result<Vec<String>> {
    Ok(get_labels(read_log(sendoff).await?.iter().map(|entry| &entry.event)))
}

/// The first 1,000 deliveries that have a row: retrying, held, delayed, dead or resolved.
pub async fn list_deliveries(sendoff: &Sendoff) -> Result<Vec<Failure>> {
    Ok(sendoff.dlq().get_failed_events(&FailureFilter::any_state(), 1000).await?)
}

/// The first 1,000 deliveries in `state`.
pub async fn list_deliveries_in(sendoff: &Sendoff, state: FailureState) -> Result<Vec<Failure>> {
    let filter = FailureFilter { states: vec![state], ..FailureFilter::default() };
    Ok(sendoff.dlq().get_failed_events(&filter, 1000).await?)
}

/// The first 1,000 dead letters.
pub async fn list_dead_letters(sendoff: &Sendoff) -> Result<Vec<Failure>> {
    list_deliveries_in(sendoff, FailureState::Dead).await
}

/// Each row of [`list_deliveries`] as `LABEL STATE ATTEMPTS`, sorted.
pub async fn describe_deliveries(sendoff: &Sendoff) -> Result<Vec<String>> {
    let describe = |row: &Failure| format!("{} {} {}", get_label(&row.entry.event), row.state.as_str(), row.attempts);
    Ok(sorted(list_deliveries(sendoff).await?.iter().map(describe).collect()))
}

/// The status of the subscriber `id`.
pub async fn get_subscriber_status(sendoff: &Sendoff, id: &str) -> Result<SubscriberStatus> {
    let subscribers = sendoff.admin().status().await?.subscribers;
    subscribers.into_iter().find(|status| status.id == id).with_context(|| format!("the status has no subscriber {id}"))
}

/// The stored state of `main`.
pub async fn get_main_consumer(sendoff: &Sendoff) -> Result<Consumer> {
    Ok(sendoff.store()?.list_consumers(Some(&["main".parse()?])).await?.remove(0))
}

/// The fencing token of each lane, which changes whenever the lane's lease does.
pub async fn get_lane_tokens(sendoff: &Sendoff) -> Result<Vec<i64>> {
    Ok(get_main_consumer(sendoff).await?.lanes.iter().map(|lane| lane.token).collect())
}

/// Waits until exactly `worker_count` workers are alive, and own even shares of all the lanes.
pub async fn wait_until_balanced(sendoff: &Sendoff, worker_count: usize) -> Result<()> {
    wait_until(&format!("{worker_count} workers share the lanes"), async || {
        let main = get_main_consumer(sendoff).await?;
        let count_lanes = |id| main.lanes.iter().filter(|lane| lane.owner == Some(id)).count();
        let shares: Vec<_> = main.workers.iter().map(|worker| count_lanes(worker.id)).collect();
        let is_even = shares.iter().all(|&share| share >= main.lanes.len() / worker_count);
        Ok(shares.len() == worker_count && is_even && shares.iter().sum::<usize>() == main.lanes.len())
    })
    .await
}

/// Whether the stored checkpoint is at the end of the log, with nothing left to retry.
pub async fn is_finished(sendoff: &Sendoff) -> Result<bool> {
    Ok(sendoff.admin().status().await?.subscribers.iter().any(|status| status.id == "main" && status.lag_events == 0))
}

/// Waits for [`is_finished`].
pub async fn wait_until_finished(sendoff: &Sendoff) -> Result<()> {
    wait_until("the subscriber has finished", async || is_finished(sendoff).await).await
}
