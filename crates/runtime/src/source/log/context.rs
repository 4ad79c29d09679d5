//! What the tasks of durable subscribers share.

use super::{LogHead, SubscriberRegistration, log_cache::LogCache, state::LogSource};
use crate::{
    Subscriber,
    cluster::{Membership, Presence},
    engine::{Dispatcher, Pipeline, SubscriberContext},
    subscriber::Backfill,
    telemetry::Outage,
};
use sendoff_core::{ConsumerKind, Store, StoreError};
use std::{
    sync::{Arc, Mutex, PoisonError, Weak, atomic::AtomicUsize},
    time::Duration,
};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// One for each running worker that has a store.
pub(crate) struct LogContext {
    pub store: Arc<dyn Store>,
    pub membership: Arc<Membership>,
    pub head: LogHead,
    pub store_outage: Arc<Outage>,
    pub stop: CancellationToken,
    /// How long running handlers may take after `stop`.
    pub grace: Duration,
    /// How many callers wait to see the worker idle. Progress is committed without delay meanwhile.
    pub idle_waiter_count: Arc<AtomicUsize>,
    pub commit_requests: super::CommitRequests,
    /// Changes with each checkpoint commit.
    pub commit_count: watch::Sender<u64>,
}

/// One durable subscriber or relay of a running worker.
pub(crate) struct LogSubscriber {
    pub context: Arc<SubscriberContext>,
    pub kind: ConsumerKind,
    pub backfill: Backfill,
    pub keeps_events: bool,
    pub presence: Arc<Presence>,
    pub(super) registered: SubscriberRegistration,
    pipeline: Mutex<Weak<Pipeline<LogSource>>>,
}

impl LogSubscriber {
    pub fn new(subscriber: &Subscriber, context: SubscriberContext, registered: SubscriberRegistration) -> Self {
        let presence = Arc::new(Presence::new(context.id.clone()));
        Self {
            context: Arc::new(context),
            kind: subscriber.kind,
            backfill: subscriber.backfill.clone(),
            keeps_events: subscriber.keeps_events,
            presence,
            registered,
            pipeline: Mutex::default(),
        }
    }

    /// Reads the dispatcher; `None` between two pipelines.
    pub fn inspect_dispatcher<T>(&self, inspect: impl FnOnce(&Dispatcher<LogSource>) -> T) -> Option<T> {
        let pipeline = self.pipeline.lock().unwrap_or_else(PoisonError::into_inner).upgrade()?;
        Some(pipeline.with_dispatcher(|dispatcher| inspect(dispatcher)))
    }

    pub(super) fn set_pipeline(&self, pipeline: &Arc<Pipeline<LogSource>>) {
        *self.pipeline.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(pipeline);
    }
}

/// A subscriber's pipeline, with what its reader and its coordinator need for I/O.
#[derive(Clone)]
pub(super) struct Session {
    pub log: Arc<LogContext>,
    pub subscriber: Arc<LogSubscriber>,
    pub pipeline: Arc<Pipeline<LogSource>>,
    /// Kept for the whole session, so that it never mixes two histories.
    pub cache: Arc<LogCache>,
}

/// Why a step of the coordinator did not finish.
pub(super) enum StepError {
    /// The step is repeated.
    Store(StoreError),
    /// A lease was lost or the database was rewound. Handlers are cancelled, and the session ends.
    Invalidated,
    /// The subscriber's types changed in a way that memory cannot follow. Handlers finish, and the session ends.
    TypesChanged,
}

impl From<StoreError> for StepError {
    fn from(error: StoreError) -> Self {
        if let StoreError::HistoryChanged = error { Self::Invalidated } else { Self::Store(error) }
    }
}
