//! What the running request or handler passes on to the events that it publishes.

use crate::Sendoff;
use sendoff_core::Envelope;
use std::sync::{Arc, Mutex, PoisonError};

tokio::task_local! {
    static SCOPE: Scope;
}

#[derive(Clone, Default)]
pub(crate) struct Scope {
    request: Request,
    attempt: Option<u32>,
    follow_ups: Option<Arc<FollowUps>>,
}

#[derive(Clone, Default)]
enum Request {
    #[default]
    None,
    Id(Arc<str>),
    /// Parsed only if someone asks, because most handlers never do.
    Of(Envelope),
}

/// What a transactional handler, or the closure of [`Sendoff::transact`], passes to [`Sendoff::publish`].
///
/// A transaction of their own would commit apart from the handler's, and on SQLite would wait for its lock.
pub(crate) struct FollowUps {
    sendoff: Sendoff,
    events: Mutex<Vec<Envelope>>,
}

impl FollowUps {
    pub fn new(sendoff: Sendoff) -> Arc<Self> {
        Arc::new(Self { sendoff, events: Mutex::default() })
    }

    /// Those of the running handler or closure, if its transaction is on the store of `sendoff`.
    pub fn find_current(sendoff: &Sendoff) -> Option<Arc<Self>> {
        let current = SCOPE.try_with(|scope| scope.follow_ups.clone()).ok()??;
        if Arc::ptr_eq(&current.sendoff.0, &sendoff.0) {
            return Some(current);
        }
        // Each handle has its own decorator, so the stores are compared by a field of the adapter.
        let (own_store, other_store) = (current.sendoff.0.store.as_ref()?, sendoff.0.store.as_ref()?);
        std::ptr::eq(own_store.get_loop_state(), other_store.get_loop_state()).then_some(current)
    }

    pub fn extend(&self, events: Vec<Envelope>) {
        self.events.lock().unwrap_or_else(PoisonError::into_inner).extend(events);
    }

    pub fn take(&self) -> Vec<Envelope> {
        std::mem::take(&mut self.events.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Scope {
    /// A batch has no one request, so only a single event passes its own on.
    pub fn for_handler(events: &[Envelope], attempt: u32, follow_ups: Option<Arc<FollowUps>>) -> Self {
        let request = match events {
            [event] if event.metadata() != "{}" => Request::Of(event.clone()),
            _ => Request::None,
        };
        Self { request, attempt: Some(attempt), follow_ups }
    }

    fn with_id(id: Arc<str>) -> Self {
        Self { request: Request::Id(id), ..SCOPE.try_with(Self::clone).unwrap_or_default() }
    }

    /// The current scope, in which [`Sendoff::publish`] adds to `follow_ups`.
    pub fn with_follow_ups(follow_ups: Arc<FollowUps>) -> Self {
        Self { follow_ups: Some(follow_ups), ..SCOPE.try_with(Self::clone).unwrap_or_default() }
    }

    pub fn run<F: Future>(self, future: F) -> impl Future<Output = F::Output> {
        SCOPE.scope(self, future)
    }
}

/// Runs `future` so that the events it publishes carry the request id `id`, unless they have their own.
///
/// A task that it spawns does not inherit the id.
pub fn with_request_id<F: Future>(id: &str, future: F) -> impl Future<Output = F::Output> + use<F> {
    let id = Arc::from(id);
    // The outer scope is looked up where the future runs. Spawned from a transactional handler, it would otherwise add
    // its events to a transaction that has ended.
    async move { Scope::with_id(id).run(future).await }
}

/// [`with_request_id`] for blocking code, on the current thread.
pub fn with_request_id_blocking<T>(id: &str, work: impl FnOnce() -> T) -> T {
    SCOPE.sync_scope(Scope::with_id(id.into()), work)
}

/// The ambient request id. In a handler, it is that of the event being handled.
pub fn request_id() -> Option<String> {
    let id = SCOPE.try_with(|scope| match &scope.request {
        Request::None => None,
        Request::Id(id) => Some(id.to_string()),
        Request::Of(event) => event.request_id(),
    });
    id.ok().flatten()
}

/// In a handler, which attempt this is, counted from 1.
pub fn attempt() -> Option<u32> {
    SCOPE.try_with(|scope| scope.attempt).ok().flatten()
}

/// Events that were stamped by the call that made a future, and wait for it to run.
pub(crate) struct Stamped {
    events: Vec<Envelope>,
    in_request: bool,
}

impl Stamped {
    pub fn new(events: impl IntoIterator<Item = Envelope>) -> Self {
        Self { events: attach_request_context(events), in_request: request_id().is_some() }
    }

    /// In `with_request_id(id, sendoff.publish(event))` the call comes before the scope, and only its future is inside.
    pub fn into_events(self) -> Vec<Envelope> {
        if !self.in_request && request_id().is_some() { attach_request_context(self.events) } else { self.events }
    }
}

/// Gives `events` the ambient request id and trace context, where they have none.
pub(crate) fn attach_request_context(events: impl IntoIterator<Item = Envelope>) -> Vec<Envelope> {
    let request = request_id();
    attach_trace_context(events.into_iter().map(|event| match &request {
        Some(id) => event.with_default_metadata(Envelope::REQUEST_ID, id),
        None => event,
    }))
}

pub(super) fn attach_trace_context(events: impl IntoIterator<Item = Envelope>) -> Vec<Envelope> {
    let trace = crate::telemetry::get_trace_context();
    let attach = |event: Envelope| {
        // The two trace names belong together, so a caller's own `traceparent` keeps both of ours out.
        if trace.is_empty() || event.metadata_value::<String>(Envelope::TRACEPARENT).is_some() {
            return event;
        }
        trace.iter().fold(event, |event, (name, value)| event.with_default_metadata(name, value))
    };
    events.into_iter().map(attach).collect()
}
