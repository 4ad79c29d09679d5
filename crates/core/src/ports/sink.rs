use crate::{BoxError, Envelope};
use async_trait::async_trait;
use std::time::Duration;

/// The outcome of sending one event.
pub type SendResult = Result<(), SinkError>;

/// A destination that a relay sends events to. The relay decides the order, the retries and the dead letters.
#[async_trait]
pub trait EventSink: Send + Sync + 'static {
    /// Tells this destination from others. It is the same in every process, and holds no credential.
    fn name(&self) -> String;

    /// Sends `events`, and returns their results in the same order. `Ok` means that the destination has acknowledged
    /// the event, so the relay never sends it again.
    ///
    /// No event of a batch has to wait for another, so they may be sent in any order or all at once. If there are fewer
    /// results than events, the rest are sent again. An error for the whole batch applies to each event, except that
    /// after [`SinkError::Refused`] or [`SinkError::Failed`] each is first sent again alone.
    ///
    /// An empty batch sends nothing, but fails if the destination cannot be reached. Calls run concurrently, and a call
    /// is dropped after 30 s or when the worker stops. The sink reconnects by itself.
    async fn send(&self, events: &[Envelope]) -> Result<Vec<SendResult>, SinkError>;

    /// How a relay calls [`send`](Self::send). The default suits a destination that acknowledges pipelined messages.
    fn get_batching(&self) -> Batching {
        Batching::PIPELINED
    }
}

/// The size and number of a sink's batches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Batching {
    /// The most events in one batch.
    pub max_batch: usize,
    /// How many batches a relay sends at once, unless the application sets another number.
    pub concurrency: usize,
}

impl Batching {
    /// While the destination works on one batch, the relay prepares a second.
    pub const PIPELINED: Self = Self { max_batch: 1000, concurrency: 2 };
}

/// Why a sink did not send an event. The destination may still have received it. Holds no payload or credential.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SinkError {
    /// The destination takes no event for now. The whole relay waits, and spends no attempt.
    #[error("the sink is unavailable")]
    Unavailable(#[source] BoxError),
    /// As `Unavailable`, and the relay makes no call for `retry_after`.
    #[error("the sink asked for a pause of {retry_after:?}")]
    Throttled {
        /// The relay waits for at most an hour.
        retry_after: Duration,
        /// The destination's answer.
        source: BoxError,
    },
    /// The cause may be this event or an outage. Only its key waits, and it spends no attempt.
    #[error("the sink failed on the event")]
    Failed(#[source] BoxError),
    /// As `Failed`, and the event is not sent again for `retry_after`.
    #[error("the sink deferred the event by {retry_after:?}")]
    Deferred {
        /// The event waits for at least a second, and at most an hour.
        retry_after: Duration,
        /// The destination's answer.
        source: BoxError,
    },
    /// The destination will not take this event. It spends an attempt, and is a dead letter after the last.
    #[error("the sink refused the event")]
    Refused(#[source] BoxError),
}
