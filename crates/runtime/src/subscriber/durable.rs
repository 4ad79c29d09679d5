use super::{
    BatchOutcome, Handler, HandlerError, HandlerResult, IntoHandler, SubscriberConfig, TransactionalBatchFn,
    TransactionalHandler, config::define_config_setters, handler::collect_results, into_handler::TypedHandler,
};
use crate::{BoxFuture, UnitOfWork};
use futures_util::TryFutureExt;
use sendoff_core::{ConsumerKind, Envelope, FromEnvelope, MAX_DELAY, Start};
use std::{sync::Arc, time::Duration};

pub(crate) type BackfillFn = dyn Fn() -> BoxFuture<'static, HandlerResult> + Send + Sync;

/// The job that repairs a subscriber's state if its events were never published, or it handled them wrongly.
#[derive(Clone)]
pub(crate) enum Backfill {
    Undeclared,
    Unneeded,
    Periodic { interval: Duration, run: Arc<BackfillFn> },
}

/// A durable subscriber: it gets every committed event of its types at least once, across restarts.
///
/// The id is its identity in the store, so keep it stable. It takes every type, unless its handler takes a payload or
/// [`types`](Self::types) is called.
#[derive(Clone)]
#[must_use]
pub struct Subscriber {
    pub(crate) config: SubscriberConfig,
    pub(crate) kind: ConsumerKind,
    pub(crate) lane_count: u16,
    pub(crate) backfill: Backfill,
    pub(crate) keeps_events: bool,
}

impl Subscriber {
    fn from_handler(id: String, start: Start, handler: Handler) -> Self {
        let config = SubscriberConfig::new(id, start, handler, 16);
        Self {
            config,
            kind: ConsumerKind::Subscriber,
            lane_count: 16,
            backfill: Backfill::Undeclared,
            keeps_events: false,
        }
    }

    /// A subscriber whose handler is an `async fn` or an async closure. Its [signature](IntoHandler) sets the event
    /// types, and whether it is transactional or takes batches.
    ///
    /// The other constructors each take one exact signature, so that a plain closure needs no type annotations.
    pub fn from_fn<M>(id: impl Into<String>, start: Start, handler: impl IntoHandler<M>) -> Self {
        let TypedHandler { handler, event_types } = handler.into_handler();
        Self::from_handler(id.into(), start, handler).types(event_types.iter().copied())
    }

    /// A subscriber whose handler takes one envelope at a time.
    pub fn new<F, Fut>(id: impl Into<String>, start: Start, handler: F) -> Self
    where
        F: Fn(Envelope) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        Self::from_handler(id.into(), start, Handler::from_each(handler))
    }

    /// A subscriber to the event types of `T`, whose handler takes the payload, upgraded if it was old.
    pub fn typed<T, F, Fut>(id: impl Into<String>, start: Start, handler: F) -> Self
    where
        T: FromEnvelope,
        F: Fn(T, Envelope) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        Self::from_handler(id.into(), start, Handler::from_typed(handler)).types(T::EVENT_TYPES.iter().copied())
    }

    /// A subscriber whose handler takes many events at once, no two of them with the same key.
    ///
    /// If it fails as a whole, each event runs again alone before any attempt is spent.
    pub fn batch<F, Fut, O>(id: impl Into<String>, start: Start, handler: F) -> Self
    where
        F: Fn(Vec<Envelope>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, HandlerError>> + Send + 'static,
        O: BatchOutcome,
    {
        Self::from_handler(id.into(), start, Handler::from_batch(handler))
    }

    /// A subscriber whose handler writes in a transaction on the store's database. Its writes, the events that it
    /// publishes and its progress commit together, so they take effect exactly once.
    ///
    /// Many events share a commit. When one fails, the transaction is rolled back and the others run again, so
    /// whatever else the handler does may be repeated.
    ///
    /// ```
    /// # use sendoff_runtime::Subscriber;
    /// # use sendoff_core::{Envelope, Start};
    /// # fn invoicer(sendoff: sendoff_runtime::Sendoff) -> Subscriber {
    /// Subscriber::transactional("invoicer", Start::Beginning, move |unit, order| {
    ///     let sendoff = sendoff.clone();
    ///     Box::pin(async move {
    ///         let invoice = Envelope::new("invoice.due", &order.decode::<u64>()?)?;
    ///         Ok(sendoff.publish_on_commit(unit, invoice).await?)
    ///     })
    /// })
    /// # }
    /// ```
    pub fn transactional<F>(id: impl Into<String>, start: Start, handler: F) -> Self
    where
        F: for<'u> Fn(&'u mut UnitOfWork, Envelope) -> BoxFuture<'u, HandlerResult> + Send + Sync + 'static,
    {
        Self::from_handler(id.into(), start, Handler::Transactional(TransactionalHandler::Each(Arc::new(handler))))
    }

    /// [`transactional`](Self::transactional) with many events at once, those of one key in order.
    ///
    /// If some results are failures, the transaction is rolled back and the handler is called again without them.
    pub fn transactional_batch<F, O>(id: impl Into<String>, start: Start, handler: F) -> Self
    where
        F: for<'u> Fn(&'u mut UnitOfWork, Vec<Envelope>) -> BoxFuture<'u, Result<O, HandlerError>>,
        F: Send + Sync + 'static,
        O: BatchOutcome,
    {
        let handler: Arc<TransactionalBatchFn> = Arc::new(move |unit, events| {
            let event_count = events.len();
            Box::pin(handler(unit, events).map_ok(move |outcome| collect_results(outcome, event_count)))
        });
        Self::from_handler(id.into(), start, Handler::Transactional(TransactionalHandler::Batch(handler)))
    }

    define_config_setters!();

    /// Sets how many processes can share the work, from 1 to 256. The default is 16. The first registration fixes it.
    pub fn lanes(mut self, lane_count: u16) -> Self {
        self.lane_count = lane_count.clamp(1, 256);
        self
    }

    /// Makes retention, in every process, keep all events of this subscriber's types for a
    /// [rebuild](crate::admin::Admin::rebuild).
    ///
    /// The log is pruned only from its old end, so every event after the first of those is kept too, whatever its type.
    /// That ends when the subscriber is removed, or a worker has started it without this call and none with it runs.
    pub fn keep_events(mut self) -> Self {
        self.keeps_events = true;
        self
    }

    /// Declares a reconciliation job, which one replica runs when it first starts and then at each `interval`.
    pub fn backfill<F, Fut>(mut self, interval: Duration, run: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        self.backfill =
            Backfill::Periodic { interval: interval.min(MAX_DELAY), run: Arc::new(move || Box::pin(run())) };
        self
    }

    /// Declares why no [backfill](Self::backfill) is needed. A blank reason declares nothing.
    pub fn no_backfill(mut self, reason: &str) -> Self {
        self.backfill = if reason.trim().is_empty() { Backfill::Undeclared } else { Backfill::Unneeded };
        self
    }

    /// Registers it as a tool's subscriber, so that it and an application's can never take each other's name.
    #[doc(hidden)]
    pub fn for_command_line(mut self) -> Self {
        self.kind = ConsumerKind::Command;
        self
    }

    /// Whether it has a [backfill](Self::backfill), or [a reason for none](Self::no_backfill).
    pub fn declares_net(&self) -> bool {
        !matches!(self.backfill, Backfill::Undeclared)
    }
}
