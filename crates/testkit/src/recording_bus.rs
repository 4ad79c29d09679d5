use sendoff_core::{
    BusDeadLetter, BusError, BusIdentity, BusOrder, BusSubscriberStatus, Envelope, EventBus, Start, SubscriberId,
    Subscription, TypeFilter, async_trait,
};
use sendoff_memory::MemoryBus;
use std::sync::{Mutex, PoisonError};

/// An in-process bus that records every published event, even if it has no subscriber.
#[derive(Default)]
pub(crate) struct RecordingBus {
    pub inner: MemoryBus,
    sent: Mutex<Vec<Envelope>>,
}

impl RecordingBus {
    pub fn sent(&self) -> Vec<Envelope> {
        self.sent.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

#[async_trait]
impl EventBus for RecordingBus {
    fn name(&self) -> String {
        self.inner.name()
    }

    fn get_identity(&self) -> BusIdentity<'_> {
        self.inner.get_identity()
    }

    fn is_in_process(&self) -> bool {
        true
    }

    async fn publish(&self, events: &[Envelope]) -> Result<(), BusError> {
        let result = self.inner.publish(events).await;
        let sent = match result {
            Ok(()) => events.len(),
            Err(BusError::Refused { index, .. }) => index,
            Err(_) => 0,
        };
        self.sent.lock().unwrap_or_else(PoisonError::into_inner).extend_from_slice(&events[..sent]);
        result
    }

    async fn subscribe(
        &self,
        name: &SubscriberId,
        types: &TypeFilter,
        start: Start,
        order: BusOrder,
    ) -> Result<Box<dyn Subscription>, BusError> {
        self.inner.subscribe(name, types, start, order).await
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
