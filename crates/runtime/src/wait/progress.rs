//! What a handle's concurrent waits for one subscriber share, so that the store's load does not grow with their number.

use crate::{
    Error,
    source::log::{REQUEST_INTERVAL, request_commits},
};
use sendoff_core::{Consumer, Store, SubscriberId};
use std::{
    collections::BTreeMap,
    sync::{Arc, PoisonError},
    time::{Duration, Instant},
};
use tokio::{sync::Mutex, time::sleep_until};

const MIN_READ_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct AwaitedSubscribers(std::sync::Mutex<BTreeMap<SubscriberId, Arc<AwaitedSubscriber>>>);

pub(super) struct AwaitedSubscriber {
    pub id: SubscriberId,
    last_read: Mutex<Option<ConsumerRead>>,
    next_request_at: Mutex<Instant>,
}

struct ConsumerRead {
    consumer: Arc<Consumer>,
    requested_at: Instant,
    received_at: Instant,
}

impl AwaitedSubscribers {
    pub(super) fn get_or_create(&self, id: SubscriberId) -> Arc<AwaitedSubscriber> {
        let mut subscribers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        // One with no wait is kept until its next request is due, so that consecutive waits share a request too.
        subscribers.retain(|_, subscriber| {
            Arc::strong_count(subscriber) > 1 || subscriber.next_request_at.try_lock().is_ok_and(|at| *at > now)
        });
        let create = || AwaitedSubscriber { id: id.clone(), last_read: Mutex::new(None), next_request_at: now.into() };
        subscribers.entry(id.clone()).or_insert_with(|| Arc::new(create())).clone()
    }
}

impl AwaitedSubscriber {
    /// The subscriber's stored progress, from a recent read that began after `min_requested_at`.
    pub async fn get_consumer(&self, store: &dyn Store, min_requested_at: Instant) -> Result<Arc<Consumer>, Error> {
        let called_at = Instant::now();
        let mut last_read = self.last_read.lock().await;
        if let Some(read) = &*last_read
            && read.requested_at >= min_requested_at
            && read.received_at + MIN_READ_INTERVAL > called_at
        {
            return Ok(read.consumer.clone());
        }
        let requested_at = Instant::now();
        let consumer = store.list_consumers(Some(std::slice::from_ref(&self.id))).await?.pop();
        let consumer = Arc::new(consumer.ok_or_else(|| Error::UnknownSubscriber(self.id.to_string()))?);
        *last_read = Some(ConsumerRead { consumer: consumer.clone(), requested_at, received_at: Instant::now() });
        Ok(consumer)
    }

    /// One caller at a time makes the requests. When it is dropped, the next takes over.
    pub async fn repeat_commit_requests(&self, store: &dyn Store) -> ! {
        let mut next_request_at = self.next_request_at.lock().await;
        loop {
            if *next_request_at > Instant::now() {
                sleep_until((*next_request_at).into()).await;
            }
            if let Err(error) = request_commits(store, &self.id).await {
                tracing::debug!(subscriber = %self.id, %error, "requesting a commit failed; waiting for the regular one");
            }
            *next_request_at = Instant::now() + REQUEST_INTERVAL;
        }
    }
}
