//! Whether a worker's subscribers have anything left to do, in this process or any other.

use super::RunningWorker;
use crate::{
    Error, Order,
    source::{
        bus::RunningBusSubscriber,
        log::{LogContext, LogSubscriber},
    },
};
use sendoff_core::{Consumer, FailureState, Position, StoreError};
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};
use tokio::time::{sleep, timeout, timeout_at};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What a caller waits for. It changes nothing in how the worker delivers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StopCondition {
    /// Nothing is pending, running or awaiting a retry.
    Idle,
    /// Nothing can start before some time has passed.
    NothingDue,
}

/// Makes the coordinators commit without delay while it exists.
struct IdleWaiter<'a>(&'a LogContext);

impl<'a> IdleWaiter<'a> {
    fn new(log: &'a LogContext) -> Self {
        log.idle_waiter_count.fetch_add(1, Relaxed);
        log.membership.wake_coordinators();
        Self(log)
    }
}

impl Drop for IdleWaiter<'_> {
    fn drop(&mut self) {
        self.0.idle_waiter_count.fetch_sub(1, Relaxed);
    }
}

impl RunningWorker {
    /// Waits until nothing is pending, running or awaiting a retry.
    ///
    /// What is delayed, held behind a dead letter, or waiting for a paused subscriber does not count.
    pub async fn idle(&self) {
        while self.wait_until(StopCondition::Idle).await.is_err() {
            // The worker's own tasks meet the same outage, and report it.
            sleep(MAX_POLL_INTERVAL).await;
        }
    }

    pub(super) async fn wait_until(&self, condition: StopCondition) -> Result<(), Error> {
        let _waiter = self.log.as_deref().map(IdleWaiter::new);
        let mut commit_counts = self.log.as_ref().map(|log| log.commit_count.subscribe());
        let mut interval = MIN_POLL_INTERVAL;
        while !self.meets_condition(condition).await? {
            match &mut commit_counts {
                Some(counts) => drop(timeout(interval, counts.changed()).await),
                None => sleep(interval).await,
            }
            interval = (interval * 2).min(MAX_POLL_INTERVAL);
        }
        Ok(())
    }

    /// Handlers on either route can publish to the other, so the store is checked before and after the bus.
    async fn meets_condition(&self, condition: StopCondition) -> Result<bool, Error> {
        let outcome_count = count_outcomes(&self.bus_subscribers);
        let Some(head) = self.find_finished_head(condition).await? else { return Ok(false) };
        if self.bus_subscribers.is_empty() {
            return Ok(true);
        }
        for subscriber in &self.bus_subscribers {
            let is_met = match condition {
                StopCondition::Idle => subscriber.is_bus_idle().await?,
                StopCondition::NothingDue => subscriber.has_nothing_due(Duration::ZERO).await,
            };
            if !is_met {
                return Ok(false);
            }
        }
        let is_store_unchanged = self.find_finished_head(condition).await? == Some(head);
        Ok(is_store_unchanged && count_outcomes(&self.bus_subscribers) == outcome_count)
    }

    /// The head of the log, if every durable subscriber meets `condition` for it.
    async fn find_finished_head(&self, condition: StopCondition) -> Result<Option<Position>, StoreError> {
        let Some(log) = self.log.as_ref().filter(|_| !self.log_subscribers.is_empty()) else { return Ok(Some(0)) };
        let ids = log.membership.list_subscriber_ids();
        // Progress first: a handler's follow-up events commit before its progress does, so the head then includes them.
        let consumers = log.store.list_consumers(Some(&ids)).await?;
        let head = log.store.get_bounds().await?.head;
        log.head.raise_position(head);
        let mut unpaused = Vec::new();
        for subscriber in self.log_subscribers.iter().filter(|subscriber| !subscriber.presence.is_removed()) {
            // It is about to be dropped as removed, or registered again after a restore.
            let Some(consumer) = find_consumer(&consumers, subscriber) else { return Ok(None) };
            if consumer.paused || condition == StopCondition::NothingDue && is_stalled(subscriber, head) {
                continue;
            }
            if has_known_pending_work(subscriber, consumer, head, condition) {
                return Ok(None);
            }
            unpaused.push((subscriber, consumer));
        }
        for &(_, consumer) in &unpaused {
            if has_queued_work(log, consumer, head).await? {
                return Ok(None);
            }
        }
        // Without a commit or a replay meanwhile, the key queues were read in the same state as the consumers.
        let current = log.store.list_consumers(Some(&ids)).await?;
        let is_unchanged = unpaused.iter().all(|(subscriber, consumer)| {
            find_consumer(&current, subscriber)
                .is_some_and(|current| current.lanes == consumer.lanes && !has_due_rows(current, condition))
        });
        Ok(is_unchanged.then_some(head))
    }
}

fn find_consumer<'a>(consumers: &'a [Consumer], subscriber: &LogSubscriber) -> Option<&'a Consumer> {
    consumers.iter().find(|consumer| consumer.id == subscriber.context.id)
}

/// Whether all that the subscriber has left in this process waits for its handler, a pause, a throttle or a limit.
fn is_stalled(subscriber: &LogSubscriber, head: Position) -> bool {
    let is_stalled = subscriber.inspect_dispatcher(|dispatcher| {
        dispatcher.is_stalled(Duration::ZERO, Instant::now()) && dispatcher.has_loaded_everything(head)
    });
    is_stalled.unwrap_or(false) || subscriber.context.handler_outage.is_active()
}

fn has_due_rows(consumer: &Consumer, condition: StopCondition) -> bool {
    consumer.next_due.is_some_and(|delay| delay.is_zero() || condition == StopCondition::Idle)
}

fn is_behind(consumer: &Consumer, head: Position) -> bool {
    consumer.position() < head || consumer.next_delayed.is_some_and(|delay| delay.is_zero())
}

/// What can be told without another query.
fn has_known_pending_work(
    subscriber: &LogSubscriber,
    consumer: &Consumer,
    head: Position,
    condition: StopCondition,
) -> bool {
    let may_be_halted = subscriber.context.config.order == Order::Sequential;
    has_due_rows(consumer, condition)
        || is_behind(consumer, head) && !may_be_halted
        || subscriber.inspect_dispatcher(|dispatcher| dispatcher.source.has_open_queue()).unwrap_or(false)
}

/// Whether a key queue has a head that can run, or a sequential subscriber is behind with no queue that halts it.
async fn has_queued_work(log: &LogContext, consumer: &Consumer, head: Position) -> Result<bool, StoreError> {
    let lanes: Vec<_> = consumer.lanes.iter().map(|state| state.lane).collect();
    let queues = log.store.list_key_queues(&consumer.id, &lanes).await?;
    Ok(queues.iter().any(|queue| queue.head_state == FailureState::Held)
        || queues.is_empty() && is_behind(consumer, head))
}

fn count_outcomes(subscribers: &[Arc<RunningBusSubscriber>]) -> u64 {
    subscribers.iter().map(|subscriber| subscriber.count_outcomes()).sum()
}

/// Waits until none of `subscribers` can start a handler before `deadline`, or until then.
pub(super) async fn wait_until_bus_drained(subscribers: &[Arc<RunningBusSubscriber>], deadline: Instant) {
    let is_drained = async || {
        let outcome_count = count_outcomes(subscribers);
        for subscriber in subscribers {
            if !subscriber.has_nothing_due(deadline.saturating_duration_since(Instant::now())).await {
                return false;
            }
        }
        // A handler may have published to a subscriber that was already checked.
        count_outcomes(subscribers) == outcome_count
    };
    let _ = timeout_at(deadline.into(), async {
        while !is_drained().await {
            sleep(MIN_POLL_INTERVAL).await;
        }
    })
    .await;
}
