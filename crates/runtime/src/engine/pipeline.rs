//! One subscriber's dispatcher, shared by its executors and by its source's reader and coordinator.

use super::{
    DispatchPolicy, Dispatcher, Source,
    batch_sizer::BatchSizer,
    executor,
    limits::{release_limits, sweep_limit_records, synchronize_limits},
    transactional::TransactionContext,
};
use crate::{
    Sendoff,
    subscriber::SubscriberConfig,
    telemetry::{Outage, Route},
};
use sendoff_core::{Store, SubscriberId, TypeFilter, WorkerId};
use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::timeout,
};

/// A handler that blocks its thread cannot be cancelled, so the wait for it is bounded.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// One subscriber of a running worker. It outlasts the subscriber's pipelines.
pub(crate) struct SubscriberContext {
    pub id: SubscriberId,
    /// The types that its handler takes.
    pub types: TypeFilter,
    pub config: SubscriberConfig,
    pub route: Route,
    pub sendoff: Sendoff,
    pub worker_id: WorkerId,
    /// How long a permit of a concurrency limit lasts without a renewal.
    pub lease: Duration,
    /// Where its limits and tenant pauses are shared with other processes.
    pub shared_store: Option<Arc<dyn Store>>,
    pub limit_outage: Outage,
    /// Active while its handler returns [`HandlerError::unavailable`](crate::HandlerError::unavailable).
    pub handler_outage: Outage,
    /// Shared by the worker's subscribers, and held while a crash suspect runs, so that a crash counts against one.
    pub isolation_lock: Arc<tokio::sync::Mutex<()>>,
    /// `None` if the worker has no dead-letter hook.
    pub dead_letter_queue: Option<crate::subscriber::DeadLetterQueue>,
}

impl SubscriberContext {
    pub fn get_problem(&self) -> Option<String> {
        self.handler_outage.get_error().or_else(|| self.limit_outage.get_error())
    }
}

/// A pipeline ends when a lease is lost, the database is rewound or a task panics. None of its state is kept then.
pub(crate) struct Pipeline<S: Source> {
    pub context: Arc<SubscriberContext>,
    state: Mutex<State<S>>,
    /// `None` unless the handler is transactional.
    pub(super) transactions: Option<TransactionContext>,
    pub executor_wakeup: Notify,
    pub reader_wakeup: Notify,
    pub coordinator_wakeup: Notify,
    pub(super) synchronizer_wakeup: Notify,
    /// The number of the last batch of outcomes that the coordinator has stored.
    pub stored_batch_number: watch::Sender<u64>,
    is_invalid: AtomicBool,
}

pub(super) struct State<S: Source> {
    pub dispatcher: Dispatcher<S>,
    pub sizer: BatchSizer,
}

impl<S: Source> Pipeline<S> {
    /// Spawns the executors and the synchronizer of limits into `tasks`.
    pub fn start(
        context: Arc<SubscriberContext>,
        source: S,
        policy: DispatchPolicy,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let mut dispatcher = Dispatcher::new(source, policy);
        if context.shared_store.is_none() {
            dispatcher.keep_pauses_in_memory(Instant::now());
        }
        let state = State { dispatcher, sizer: BatchSizer::new(&context.config) };
        let pipeline = Arc::new(Self {
            transactions: context.config.handler.is_transactional().then(|| TransactionContext::new(&context.id)),
            context,
            state: Mutex::new(state),
            executor_wakeup: Notify::new(),
            reader_wakeup: Notify::new(),
            coordinator_wakeup: Notify::new(),
            synchronizer_wakeup: Notify::new(),
            stored_batch_number: watch::Sender::new(0),
            is_invalid: AtomicBool::new(false),
        });
        tasks.spawn(synchronize_limits(pipeline.clone()));
        tasks.spawn(sweep_limit_records(pipeline.clone()));
        for index in 0..pipeline.context.config.concurrency {
            tasks.spawn(executor::run_jobs(pipeline.clone(), index));
        }
        pipeline
    }

    /// Runs `access` under the lock, and then wakes the reader and the coordinator if they have new work.
    #[inline]
    pub fn with_dispatcher<T>(&self, access: impl FnOnce(&mut Dispatcher<S>) -> T) -> T {
        self.with_state(|state| access(&mut state.dispatcher))
    }

    #[inline]
    pub(super) fn with_state<T>(&self, access: impl FnOnce(&mut State<S>) -> T) -> T {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let result = access(&mut state);
        let Dispatcher { source, window, gate, .. } = &mut state.dispatcher;
        let wakeups = source.take_wakeups(window);
        let needs_synchronizer = std::mem::take(&mut gate.needs_synchronizer);
        drop(state);
        if needs_synchronizer {
            self.synchronizer_wakeup.notify_one();
        }
        if wakeups.reader {
            self.reader_wakeup.notify_one();
        }
        if wakeups.coordinator {
            self.coordinator_wakeup.notify_one();
        }
        result
    }

    pub fn count_jobs(&self) -> usize {
        self.with_dispatcher(|dispatcher| dispatcher.window.count_jobs())
    }

    /// Lets running jobs finish, and starts no more.
    pub fn stop_dispatch(&self) {
        self.with_dispatcher(|dispatcher| dispatcher.is_stopping = true);
    }

    /// Cancels `tasks`, with the handlers that they are running, and releases the permits of those.
    pub async fn cancel_tasks(&self, tasks: &mut JoinSet<()>) {
        self.stop_dispatch();
        if timeout(CANCEL_TIMEOUT, tasks.shutdown()).await.is_ok() {
            // If this fails, the permits expire.
            let _ = timeout(RELEASE_TIMEOUT, release_limits(self)).await;
        }
    }

    /// Memory may no longer match the store, so the coordinator must discard the pipeline.
    pub fn invalidate(&self) {
        self.is_invalid.store(true, Relaxed);
        self.stop_dispatch();
        self.coordinator_wakeup.notify_one();
    }

    pub fn is_invalid(&self) -> bool {
        self.is_invalid.load(Relaxed)
    }

    /// Waits until every status that was recorded so far is stored.
    pub(super) async fn wait_until_stored(&self) {
        let pending_number = self.with_dispatcher(|dispatcher| dispatcher.source.get_pending_batch_number());
        let _ = self.stored_batch_number.subscribe().wait_for(|&number| number >= pending_number).await;
    }
}
