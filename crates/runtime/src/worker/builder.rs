use super::{RunningWorker, idle::StopCondition};
use crate::{
    BusSubscriber, DeadLetter, Error, HandlerError, RetryPolicy, Sendoff, Subscriber,
    admin::Retention,
    subscriber::{AsyncCall, DeadLetterHook},
};
use sendoff_core::{BusError, MAX_DELAY, TypeFilter};
use std::time::Duration;

/// Describes a worker: the subscribers that a process runs, and its background jobs.
///
/// Run the same worker in any number of processes. They share the work, with no leader.
#[derive(Clone)]
#[must_use]
pub struct Worker {
    pub(super) sendoff: Sendoff,
    pub(super) subscribers: Vec<Subscriber>,
    pub(super) bus_subscribers: Vec<BusSubscriber>,
    pub(super) relay_retry: Option<RetryPolicy>,
    pub(super) retention: Option<Retention>,
    pub(super) lease: Duration,
    pub(super) grace: Duration,
    pub(super) dead_letter_hook: Option<DeadLetterHook>,
}

impl Worker {
    pub(crate) fn new(sendoff: Sendoff) -> Self {
        Self {
            sendoff,
            subscribers: Vec::new(),
            bus_subscribers: Vec::new(),
            relay_retry: Some(RetryPolicy::for_relay()),
            retention: Some(Retention::default()),
            lease: Duration::from_secs(10),
            grace: Duration::from_secs(10),
            dead_letter_hook: None,
        }
    }

    /// Adds a durable subscriber.
    pub fn subscribe(mut self, subscriber: Subscriber) -> Self {
        if let Ok(types) = TypeFilter::new(&subscriber.config.types) {
            self.sendoff.0.router.add_durable(&types);
        }
        self.subscribers.push(subscriber);
        self
    }

    /// Adds a subscriber to the bus.
    pub fn listen(mut self, subscriber: BusSubscriber) -> Self {
        self.bus_subscribers.push(subscriber);
        self
    }

    /// Sets an `async fn(DeadLetter) -> Result<(), E>` to call after one of this worker's subscribers, or its relay, has
    /// stored a dead letter. It may be an async closure, or take state through [`with_state`](crate::with_state).
    ///
    /// It is called at most once each time that a delivery becomes a dead letter, one call at a time, for up to 30 s
    /// each. Delivery never waits for it, and a call that fails or panics is logged. A dead letter gets no call if the
    /// process ends first, if the worker cannot confirm its write, if a stop's grace period runs out, or if 16,384
    /// calls or 64 MiB of events are already queued.
    pub fn on_dead_letter<E: Into<HandlerError> + 'static>(
        mut self,
        hook: impl AsyncCall<(DeadLetter,), Output = Result<(), E>>,
    ) -> Self {
        self.dead_letter_hook = Some(DeadLetterHook::new(hook));
        self
    }

    /// Sets how the relay retries an event that the bus refuses. The default is 5 attempts.
    pub fn relay_retry(mut self, policy: RetryPolicy) -> Self {
        self.relay_retry = Some(policy);
        self
    }

    /// Leaves relaying the outbox to the bus to another process.
    pub fn without_relay(mut self) -> Self {
        self.relay_retry = None;
        self
    }

    /// Sets how long records are kept. The periods are stored, and the longest of any worker on the store applies.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.retention = Some(retention);
        self
    }

    /// Leaves retention to another process.
    pub fn without_retention(mut self) -> Self {
        self.retention = None;
        self
    }

    /// Sets how long after its last heartbeat this worker's work may be taken over, from 100 ms to an hour. The
    /// default is 10 s. It does not limit how long a handler runs.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease.clamp(Duration::from_millis(100), Duration::from_secs(3600));
        self
    }

    /// Sets how long a stop waits for running handlers. The default is 10 s. Those that are cancelled spend no attempt.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace.min(MAX_DELAY);
        self
    }

    /// The durable subscribers.
    pub fn subscribers(&self) -> &[Subscriber] {
        &self.subscribers
    }

    /// Registers the subscribers and starts them. From then on it recovers from every outage by itself.
    pub async fn start(self) -> Result<RunningWorker, Error> {
        let mut running = RunningWorker::register(&self).await?;
        running.start_maintenance(self.retention);
        running.start_delivery();
        Ok(running)
    }

    /// Runs until `shutdown` completes, then stops gracefully.
    pub async fn run(self, shutdown: impl Future) -> Result<(), Error> {
        let running = self.start().await?;
        shutdown.await;
        running.stop().await;
        Ok(())
    }

    /// Runs until it is [idle](RunningWorker::idle), waiting for retries on the way.
    pub async fn run_until_idle(self) -> Result<(), Error> {
        let running = self.start().await?;
        running.idle().await;
        running.stop().await;
        Ok(())
    }

    /// Runs what is due, backfills included, and stops. It waits for no retry, and a failure of the store is an error.
    ///
    /// This is for tests, which move the clock between calls. Every policy is the same as in production.
    pub async fn run_due(mut self) -> Result<(), Error> {
        // Nothing is due for the subscribers of a bus that is down.
        if !self.bus_subscribers.is_empty()
            && matches!(self.sendoff.bus()?.publish(&[]).await, Err(BusError::Unavailable(_)))
        {
            self.bus_subscribers.clear();
        }
        let mut running = RunningWorker::register(&self).await?;
        if let Some(maintenance) = running.get_maintenance() {
            maintenance.run_due_backfills().await;
        }
        running.start_delivery();
        let result = running.wait_until(StopCondition::NothingDue).await;
        running.stop_tasks(false).await;
        result
    }
}
