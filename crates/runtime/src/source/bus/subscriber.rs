//! One bus subscriber of a running worker, as the worker sees it.

use super::{coordinator::run_session, state::BusSource};
use crate::{
    Error, Order,
    engine::{Dispatcher, Pipeline, SubscriberContext},
    telemetry::Outage,
};
use sendoff_core::{BusError, BusOrder, EventBus, Subscription};
use std::{
    sync::{Arc, Mutex, PoisonError, Weak},
    time::{Duration, Instant},
};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

pub(super) const ERROR_DELAY: Duration = Duration::from_millis(250);
/// How long a stop waits for a bus that does not answer.
pub(super) const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct RunningBusSubscriber {
    pub context: Arc<SubscriberContext>,
    pub(super) logs_metadata_values: bool,
    bus: Arc<dyn EventBus>,
    subscription: Mutex<Arc<dyn Subscription>>,
    /// `None` until the first session starts.
    pipeline: Mutex<Option<Weak<Pipeline<BusSource>>>>,
    pub(super) outages: BusOutages,
    pub(super) polls: PollCounts,
    /// When running handlers are cancelled; `None` until a stop is requested.
    pub(super) stop_deadline: watch::Sender<Option<Instant>>,
    stopped: CancellationToken,
}

/// One for each kind of call, so that the success of one does not hide the failure of another.
pub(super) struct BusOutages {
    pub receive: Outage,
    pub acknowledge: Outage,
    pub dead_letter: Outage,
}

/// Lets an idle check ask the receiver whether the bus has a message right now.
#[derive(Default)]
pub(super) struct PollCounts {
    pub requested: watch::Sender<u64>,
    /// The value of `requested` at the start of the last receive that could take nothing.
    pub answered: watch::Sender<u64>,
}

impl RunningBusSubscriber {
    /// Joins the bus. No message is received until [`run`](Self::run) is called.
    pub async fn subscribe(context: SubscriberContext, logs_metadata_values: bool) -> Result<Self, Error> {
        let bus = context.sendoff.bus()?.clone();
        let subscription = join_bus(&*bus, &context).await?;
        let create_outage = |call: &str| Outage::new(format!("`{call}` for the bus subscriber {}", context.id));
        let outages = BusOutages {
            receive: create_outage("receive"),
            acknowledge: create_outage("acknowledge"),
            dead_letter: create_outage("dead_letter"),
        };
        Ok(Self {
            context: Arc::new(context),
            logs_metadata_values,
            bus,
            subscription: Mutex::new(subscription.into()),
            pipeline: Mutex::default(),
            outages,
            polls: PollCounts::default(),
            stop_deadline: watch::Sender::new(None),
            stopped: CancellationToken::new(),
        })
    }

    /// Delivers messages until a stop. Call it again if it panics.
    pub async fn run(self: Arc<Self>) {
        let is_restart = self.pipeline.lock().unwrap_or_else(PoisonError::into_inner).is_some();
        if !is_restart || self.resubscribe().await {
            run_session(&self).await;
        }
        self.stopped.cancel();
    }

    /// Replaces the subscription, whose messages were lost with the last pipeline. False if a stop came first.
    async fn resubscribe(&self) -> bool {
        // If this fails, the bus takes the messages back when the subscription is dropped.
        let _ = timeout(STOP_TIMEOUT, self.get_subscription().close()).await;
        while self.stop_deadline.borrow().is_none() {
            let subscribed = join_bus(&*self.bus, &self.context).await;
            if let Some(subscription) = self.outages.receive.record_result(subscribed) {
                *self.subscription.lock().unwrap_or_else(PoisonError::into_inner) = subscription.into();
                return true;
            }
            tokio::time::sleep(ERROR_DELAY).await;
        }
        false
    }

    pub(super) fn get_subscription(&self) -> Arc<dyn Subscription> {
        self.subscription.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn set_pipeline(&self, pipeline: &Arc<Pipeline<BusSource>>) {
        *self.pipeline.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::downgrade(pipeline));
    }

    /// `None` between two pipelines.
    fn inspect_dispatcher<T>(&self, inspect: impl FnOnce(&Dispatcher<BusSource>) -> T) -> Option<T> {
        let pipeline = self.pipeline.lock().unwrap_or_else(PoisonError::into_inner).as_ref()?.upgrade()?;
        Some(pipeline.with_dispatcher(|dispatcher| inspect(dispatcher)))
    }

    pub fn get_problem(&self) -> Option<String> {
        let BusOutages { receive, acknowledge, dead_letter } = &self.outages;
        self.context
            .get_problem()
            .or_else(|| [receive, acknowledge, dead_letter].into_iter().find_map(Outage::get_error))
    }

    /// Starts no more handlers, and cancels at `deadline` those that are running.
    pub fn request_stop(&self, deadline: Instant) {
        self.stop_deadline.send_modify(|stop_deadline| *stop_deadline = stop_deadline.or(Some(deadline)));
    }

    pub async fn wait_until_stopped(&self) {
        self.stopped.cancelled().await;
    }

    /// Rises with each outcome of a handler.
    pub fn count_outcomes(&self) -> u64 {
        self.inspect_dispatcher(|dispatcher| dispatcher.source.outcome_count).unwrap_or(0)
    }

    /// Whether no replica has a message that is unread or unacknowledged.
    pub async fn is_bus_idle(&self) -> Result<bool, BusError> {
        self.get_subscription().is_idle().await
    }

    /// Whether this replica can start nothing within `horizon`, unless the bus gets a new message.
    pub async fn has_nothing_due(&self, horizon: Duration) -> bool {
        if !self.is_dispatcher_idle(horizon) {
            return false;
        }
        let mut request = 0;
        self.polls.requested.send_modify(|count| {
            *count += 1;
            request = *count;
        });
        let mut answers = self.polls.answered.subscribe();
        // The receiver gives no answer while messages keep coming.
        let is_answered = timeout(ERROR_DELAY, answers.wait_for(|&answered| answered >= request)).await.is_ok();
        is_answered && self.is_dispatcher_idle(horizon)
    }

    fn is_dispatcher_idle(&self, horizon: Duration) -> bool {
        let is_idle = |dispatcher: &Dispatcher<BusSource>| {
            let now = Instant::now();
            let is_paused = dispatcher.get_pause(now).is_some_and(|pause| pause > horizon);
            let has_retry = dispatcher.source.get_retry_delay().is_some_and(|delay| delay <= horizon);
            let has_no_item = !dispatcher.window.has_candidates() || dispatcher.is_stalled(horizon, now);
            dispatcher.window.count_jobs() == 0 && (is_paused || has_no_item && !has_retry)
        };
        self.inspect_dispatcher(is_idle).unwrap_or(false)
    }
}

async fn join_bus(bus: &dyn EventBus, context: &SubscriberContext) -> Result<Box<dyn Subscription>, BusError> {
    let order = match context.config.order {
        Order::PerKey | Order::SkipDead => BusOrder::PerKey,
        Order::Sequential => BusOrder::Sequential,
        Order::Unordered => BusOrder::Unordered,
    };
    bus.subscribe(&context.id, &context.types, context.config.start, order).await
}
