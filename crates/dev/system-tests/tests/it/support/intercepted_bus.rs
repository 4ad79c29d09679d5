//! A bus whose subscriptions can fail or panic in a chosen call.

use super::{Arc, Bus, Duration, Envelope, Result, Sendoff, Start};
use async_trait::async_trait;
use sendoff::{
    BusError, SubscriberId, TypeFilter,
    ports::{BusDeadLetter, BusOrder, BusSubscriberStatus, EventBus, Limit, Message, Subscription},
};

/// Runs before each call of a [`Subscription`], with the method's name. An error replaces the call.
type Interceptor = Arc<dyn Fn(&str) -> Result<(), BusError> + Send + Sync>;

/// A handle with no store, whose subscriptions to `bus` call `interceptor` before each method.
pub async fn open_intercepted(
    bus: &Bus,
    interceptor: impl Fn(&str) -> Result<(), BusError> + Send + Sync + 'static,
) -> Result<Sendoff> {
    let bus = Intercepted { inner: bus.connect().await?, interceptor: Arc::new(interceptor) };
    Ok(Sendoff::builder().bus(Arc::new(bus)).build()?)
}

struct Intercepted<T> {
    inner: T,
    interceptor: Interceptor,
}

#[async_trait]
impl EventBus for Intercepted<Arc<dyn EventBus>> {
    fn name(&self) -> String {
        self.inner.name()
    }

    fn is_in_process(&self) -> bool {
        self.inner.is_in_process()
    }

    async fn publish(&self, events: &[Envelope]) -> Result<(), BusError> {
        self.inner.publish(events).await
    }

    async fn subscribe(
        &self,
        name: &SubscriberId,
        types: &TypeFilter,
        start: Start,
        order: BusOrder,
    ) -> Result<Box<dyn Subscription>, BusError> {
        let inner = self.inner.subscribe(name, types, start, order).await?;
        Ok(Box::new(Intercepted { inner, interceptor: self.interceptor.clone() }))
    }

    async fn list_subscribers(&self) -> Result<Vec<BusSubscriberStatus>, BusError> {
        self.inner.list_subscribers().await
    }

    async fn unsubscribe(&self, name: &SubscriberId) -> Result<bool, BusError> {
        self.inner.unsubscribe(name).await
    }

    async fn list_dead_letters(&self, after: Option<&str>, limit: usize) -> Result<Vec<BusDeadLetter>, BusError> {
        self.inner.list_dead_letters(after, limit).await
    }

    async fn replay(&self, ids: &[String]) -> Result<u64, BusError> {
        self.inner.replay(ids).await
    }

    async fn resolve(&self, ids: &[String]) -> Result<u64, BusError> {
        self.inner.resolve(ids).await
    }
}

#[async_trait]
impl Subscription for Intercepted<Box<dyn Subscription>> {
    async fn receive(&self, limit: Limit, wait: Duration) -> Result<Vec<Message>, BusError> {
        (self.interceptor)("receive")?;
        self.inner.receive(limit, wait).await
    }

    async fn acknowledge(&self, ids: &[String]) -> Result<(), BusError> {
        (self.interceptor)("acknowledge")?;
        self.inner.acknowledge(ids).await
    }

    async fn dead_letter(&self, message: &Message, attempts: u32, error: &str) -> Result<(), BusError> {
        (self.interceptor)("dead_letter")?;
        self.inner.dead_letter(message, attempts, error).await
    }

    async fn save_states(&self, states: &[(String, String)]) -> Result<(), BusError> {
        (self.interceptor)("save_states")?;
        self.inner.save_states(states).await
    }

    async fn is_idle(&self) -> Result<bool, BusError> {
        (self.interceptor)("is_idle")?;
        self.inner.is_idle().await
    }

    async fn close(&self) -> Result<(), BusError> {
        (self.interceptor)("close")?;
        self.inner.close().await
    }
}
