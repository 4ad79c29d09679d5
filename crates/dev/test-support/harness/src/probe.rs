use crate::{HOUR, get_label, get_labels, wait_until};
use anyhow::{Context, Result};
use sendoff::{BoxFuture, BusSubscriber, Envelope, HandlerError, HandlerResult, Start, Subscriber};
use std::{
    future::{Ready, ready},
    sync::{Arc, Mutex},
};

/// Records the events that reach a handler. Clones share their records.
#[derive(Clone, Default)]
pub struct Probe(Arc<Mutex<Vec<Envelope>>>);

impl Probe {
    /// Appends `event` to the records.
    pub fn record(&self, event: Envelope) {
        self.0.lock().unwrap().push(event);
    }

    /// The recorded events, in order.
    pub fn events(&self) -> Vec<Envelope> {
        self.0.lock().unwrap().clone()
    }

    /// The labels of the recorded events, in order.
    pub fn labels(&self) -> Vec<String> {
        get_labels(&self.events())
    }

    /// The number of recorded events.
    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// Waits until there are at least `count` events, and returns the labels.
    pub async fn wait_for(&self, count: usize) -> Result<Vec<String>> {
        let result = wait_until(&format!("{count} events are recorded"), async || Ok(self.count() >= count)).await;
        result.with_context(|| format!("{} events are recorded", self.count()))?;
        Ok(self.labels())
    }

    /// A handler that records every call, and returns the result of `handler`.
    pub fn record_calls<F>(&self, handler: F) -> impl Fn(Envelope) -> Ready<HandlerResult> + use<F>
    where
        F: Fn(&Envelope) -> HandlerResult,
    {
        let probe = self.clone();
        move |event| {
            probe.record(event.clone());
            ready(handler(&event))
        }
    }

    /// A handler that records an event after `handler` has succeeded.
    pub fn record_successes<F, Fut>(
        &self,
        handler: F,
    ) -> impl Fn(Envelope) -> BoxFuture<'static, HandlerResult> + Send + Sync + use<F, Fut>
    where
        F: Fn(Envelope) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        let probe = self.clone();
        move |event| {
            let (probe, handling) = (probe.clone(), handler(event.clone()));
            Box::pin(async move { handling.await.map(|()| probe.record(event)) })
        }
    }

    /// A durable subscriber that starts at the beginning of the log and always succeeds.
    pub fn subscriber(&self, id: &str) -> Subscriber {
        self.subscriber_from(id, Start::Beginning)
    }

    /// A durable subscriber that always succeeds.
    pub fn subscriber_from(&self, id: &str, start: Start) -> Subscriber {
        Subscriber::new(id, start, self.record_successes(async |_| Ok(())))
    }

    /// A bus subscriber that always succeeds.
    pub fn bus_subscriber(&self, id: &str) -> BusSubscriber {
        BusSubscriber::new(id, self.record_successes(async |_| Ok(())))
    }

    /// The durable subscriber `main`, which always succeeds.
    pub fn main(&self) -> Subscriber {
        self.subscriber("main")
    }

    /// The durable subscriber `main`, which records the successes of `handler`.
    pub fn main_with<F, Fut>(&self, handler: F) -> Subscriber
    where
        F: Fn(Envelope) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        Subscriber::new("main", Start::Beginning, self.record_successes(handler))
    }

    /// The durable subscriber `main`, with the handler [`fail_by_label`].
    pub fn main_failing_by_label(&self) -> Subscriber {
        self.main_with(fail_by_label)
    }
}

/// A handler that fails permanently if the label starts with `dead`, and defers by an hour if it starts with `later`.
pub async fn fail_by_label(event: Envelope) -> HandlerResult {
    match get_label(&event) {
        label if label.starts_with("dead") => Err(HandlerError::permanent("refused")),
        label if label.starts_with("later") => Err(HandlerError::later(HOUR)),
        _ => Ok(()),
    }
}
