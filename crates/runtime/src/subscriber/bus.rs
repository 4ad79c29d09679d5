use super::{
    BatchOutcome, Handler, HandlerError, HandlerResult, IntoHandler, SubscriberConfig,
    config::define_config_setters,
    into_handler::{TypedHandler, WithoutUnit},
};
use sendoff_core::{Envelope, FromEnvelope, Start};

/// A subscriber to the bus. Replicas with one id share its events, and keep its [order](Self::order) between them.
///
/// It takes every type, from the beginning of the bus, one event at a time. A failing event holds back its own key
/// while it is retried, and then becomes one of the bus's dead letters.
#[derive(Clone)]
#[must_use]
pub struct BusSubscriber {
    pub(crate) config: SubscriberConfig,
    pub(crate) logs_metadata_values: bool,
}

/// Turns a fallible handler into a bus subscriber that logs a failure and continues, so that one function can serve
/// as a durable subscriber and on the bus.
///
/// The log has the event's type and id, the subscriber, the request id, and the names in the metadata.
pub fn best_effort<F, Fut>(id: impl Into<String>, handler: F) -> BusSubscriber
where
    F: Fn(Envelope) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = HandlerResult> + Send + 'static,
{
    BusSubscriber::new(id, handler).best_effort()
}

impl BusSubscriber {
    fn from_handler(id: String, handler: Handler) -> Self {
        Self { config: SubscriberConfig::new(id, Start::Beginning, handler, 1), logs_metadata_values: false }
    }

    /// As [`Subscriber::from_fn`](crate::Subscriber::from_fn), but the handler cannot take a unit of work.
    pub fn from_fn<M>(id: impl Into<String>, handler: impl IntoHandler<WithoutUnit<M>>) -> Self {
        let TypedHandler { handler, event_types } = handler.into_handler();
        Self::from_handler(id.into(), handler).types(event_types.iter().copied())
    }

    /// As [`Subscriber::new`](crate::Subscriber::new).
    pub fn new<F, Fut>(id: impl Into<String>, handler: F) -> Self
    where
        F: Fn(Envelope) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        Self::from_handler(id.into(), Handler::from_each(handler))
    }

    /// As [`Subscriber::typed`](crate::Subscriber::typed).
    pub fn typed<T, F, Fut>(id: impl Into<String>, handler: F) -> Self
    where
        T: FromEnvelope,
        F: Fn(T, Envelope) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        Self::from_handler(id.into(), Handler::from_typed(handler)).types(T::EVENT_TYPES.iter().copied())
    }

    /// As [`Subscriber::batch`](crate::Subscriber::batch).
    pub fn batch<F, Fut, O>(id: impl Into<String>, handler: F) -> Self
    where
        F: Fn(Vec<Envelope>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, HandlerError>> + Send + 'static,
        O: BatchOutcome,
    {
        Self::from_handler(id.into(), Handler::from_batch(handler))
    }

    define_config_setters!();

    /// Sets where it starts if the bus does not know it yet.
    pub fn start(mut self, start: Start) -> Self {
        self.config.start = start;
        self
    }

    /// Logs a failure and continues with the next event, as [`best_effort`] does.
    pub fn best_effort(mut self) -> Self {
        self.config.retry = None;
        self
    }

    /// Logs the metadata's values with a failure, not only its names. They may be sensitive.
    pub fn log_metadata_values(mut self) -> Self {
        self.logs_metadata_values = true;
        self
    }
}
