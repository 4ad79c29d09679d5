//! Collects the delivery reports of one batch. A channel for each message would cost two allocations more.

use rdkafka::{
    error::KafkaError,
    message::{BorrowedMessage, Headers, Message},
};
use sendoff_core::Uuid;
use std::sync::{Arc, Mutex, PoisonError};
use tokio::sync::oneshot;

pub(crate) struct FailedDelivery {
    pub event_id: Option<Uuid>,
    pub topic: String,
    pub error: KafkaError,
}

/// Each message holds a reference until its report arrives, so the batch is dropped when every message has one.
pub(crate) struct PendingBatch {
    failures: Mutex<Vec<FailedDelivery>>,
    sender: Option<oneshot::Sender<Vec<FailedDelivery>>>,
}

impl PendingBatch {
    pub fn new() -> (Arc<Self>, oneshot::Receiver<Vec<FailedDelivery>>) {
        let (sender, receiver) = oneshot::channel();
        (Arc::new(Self { failures: Mutex::default(), sender: Some(sender) }), receiver)
    }

    pub fn record_failure(&self, message: &BorrowedMessage<'_>, error: &KafkaError) {
        let header = message.headers().and_then(|headers| headers.iter().find(|header| header.key == "ce_id"));
        let event_id = header.and_then(|header| Uuid::try_parse_ascii(header.value?).ok());
        let failure = FailedDelivery { event_id, topic: message.topic().to_owned(), error: error.clone() };
        self.failures.lock().unwrap_or_else(PoisonError::into_inner).push(failure);
    }
}

impl Drop for PendingBatch {
    fn drop(&mut self) {
        let failures = std::mem::take(self.failures.get_mut().unwrap_or_else(PoisonError::into_inner));
        // The call may have been dropped.
        let _ = self.sender.take().map(|sender| sender.send(failures));
    }
}
