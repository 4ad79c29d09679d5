use sendoff_core::{BusError, Envelope, EventBus, EventSink, SendResult, SinkError, async_trait};
use std::sync::Arc;

/// A bus as a relay's sink. It sends a prefix of each batch, in order, so its batches may hold whole keys.
pub(super) struct BusSink(pub Arc<dyn EventBus>);

#[async_trait]
impl EventSink for BusSink {
    fn name(&self) -> String {
        self.0.name()
    }

    async fn send(&self, events: &[Envelope]) -> Result<Vec<SendResult>, SinkError> {
        let (sent_count, refusal) = match self.0.publish(events).await {
            Ok(()) => (events.len(), None),
            Err(BusError::Refused { index, source }) if index < events.len() => (index, Some(source)),
            Err(error) => return Err(SinkError::Unavailable(error.into())),
        };
        Ok((0..sent_count).map(|_| Ok(())).chain(refusal.map(|cause| Err(SinkError::Refused(cause)))).collect())
    }
}
