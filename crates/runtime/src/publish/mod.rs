//! Publishing. How an event travels is decided here, never at the call site.

mod cancel;
mod context;
mod destination;
mod receipt;
mod routing;
mod span;
mod transact;
mod unit_of_work;

pub(crate) use context::{FollowUps, Scope, attach_request_context};
pub use context::{attempt, request_id, with_request_id, with_request_id_blocking};
pub use destination::Destination;
pub use receipt::Receipt;
pub(crate) use routing::Router;
pub use routing::Routing;
pub use unit_of_work::UnitOfWork;

use crate::{Error, Sendoff, telemetry::Route};
use context::Stamped;
use futures_util::future::{Either, ready};
use sendoff_core::{
    BusError, Envelope, IntoEnvelope, JoinedBlocking, StagedEvent, StoreError, SubscriberId, TransactionKind, Uuid,
    error_chain, idempotency::append_events,
};
use span::PublishSpan;
use std::{
    borrow::Cow,
    time::{Duration, Instant},
};

/// A transaction that holds only events is repeated after a serialization failure or deadlock, within these limits.
/// The duration excludes a `Busy` that has already waited out a lock or pool timeout.
const MAX_CONFLICT_RETRIES: u32 = 3;
const CONFLICT_RETRY_WINDOW: Duration = Duration::from_secs(1);

/// What became of events given to [`Sendoff::publish`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Published {
    /// They are committed to the outbox.
    Stored,
    /// Nothing was stored, because each has the idempotency key of an earlier event. This is the id of the first's.
    Duplicate(Uuid),
    /// They were published in a transactional handler or in [`Sendoff::transact`], and commit or roll back with it.
    Staged,
    /// They were sent to the bus: all of them, or those that did not need the outbox.
    Sent,
    /// They may not have been published. This was logged and counted.
    Failed(Error),
}

impl Published {
    /// For a caller that does want to fail when publishing did.
    pub fn into_result(self) -> Result<(), Error> {
        match self {
            Self::Failed(error) => Err(error),
            _ => Ok(()),
        }
    }
}

/// Each call captures the ambient request id when it is made, not when its events commit. A call made outside any
/// request takes that of the scope in which its future runs.
impl Sendoff {
    /// Starts a unit of work: a transaction that sendoff can see commit.
    pub async fn begin(&self) -> Result<UnitOfWork, Error> {
        UnitOfWork::begin(self, TransactionKind::Application).await
    }

    /// Publishes an event about work that is already committed. It never fails its caller.
    ///
    /// A crash between that commit and this call loses the event; the other calls close the gap.
    pub fn publish<E: IntoEnvelope>(&self, event: E) -> impl Future<Output = Published> + Send + use<'_, E> {
        match event.into_envelope() {
            Ok(event) => Either::Left(self.publish_stamped(Stamped::new([event]))),
            Err(error) => Either::Right(ready(report_invalid_event::<E>(error.into()))),
        }
    }

    /// [`publish`](Self::publish) for a batch, in order.
    pub fn publish_many<I>(&self, events: I) -> impl Future<Output = Published> + Send + use<'_, I>
    where
        I: IntoIterator<Item = Envelope>,
    {
        self.publish_stamped(Stamped::new(events))
    }

    async fn publish_stamped(&self, events: Stamped) -> Published {
        let events = events.into_events();
        if let Some(follow_ups) = FollowUps::find_current(self) {
            follow_ups.extend(events);
            return Published::Staged;
        }
        let (span, events) = PublishSpan::start(events);
        let published = async {
            let (outbox, bus) = self.route_events(events).await;
            let staged = if outbox.is_empty() { Ok(Vec::new()) } else { self.append_in_own_transaction(&outbox).await };
            let staged = match staged {
                Ok(staged) => staged,
                Err(error) => {
                    log_failure(&outbox, &error);
                    return Published::Failed(error);
                }
            };
            let first_event_ids: Option<Vec<_>> = staged.into_iter().map(StagedEvent::get_first_event_id).collect();
            match self.send_to_bus(&bus).await {
                Err(error) => Published::Failed(error),
                Ok(()) if bus.is_empty() => {
                    first_event_ids.and_then(|ids| ids.first().copied()).map_or(Published::Stored, Published::Duplicate)
                }
                Ok(()) => Published::Sent,
            }
        };
        let published = span.instrument(published).await;
        if let Published::Failed(error) = &published {
            span.record_error(error);
        }
        published
    }

    /// Publishes an event and commits `unit`, so that one commit covers both. An error means that neither happened,
    /// unless the connection was lost during the commit.
    ///
    /// On the bus route the commit comes first, and a failed send is only logged.
    pub fn publish_committing<E: IntoEnvelope>(
        &self,
        unit: UnitOfWork,
        event: E,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<E> {
        match event.into_envelope() {
            Ok(event) => Either::Left(unit.commit_with(Stamped::new([event]))),
            Err(error) => Either::Right(ready(Err(error.into()))),
        }
    }

    /// [`publish_committing`](Self::publish_committing) for a batch, in order. An empty one still commits.
    pub fn publish_many_committing<I: IntoIterator<Item = Envelope>>(
        &self,
        unit: UnitOfWork,
        events: I,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<I> {
        unit.commit_with(Stamped::new(events))
    }

    /// Publishes an event if and when `transaction` commits: a [`UnitOfWork`], or one of your own driver.
    pub fn publish_on_commit<'a, M>(
        &'a self,
        transaction: &'a mut impl Destination<M>,
        event: impl IntoEnvelope,
    ) -> crate::BoxFuture<'a, Result<(), Error>> {
        match event.into_envelope() {
            Ok(event) => self.publish_many_on_commit(transaction, [event]),
            Err(error) => Box::pin(ready(Err(error.into()))),
        }
    }

    /// [`publish_on_commit`](Self::publish_on_commit) for a batch, in order. An empty one does nothing.
    pub fn publish_many_on_commit<'a, M>(
        &'a self,
        transaction: &'a mut impl Destination<M>,
        events: impl IntoIterator<Item = Envelope>,
    ) -> crate::BoxFuture<'a, Result<(), Error>> {
        let events = Stamped::new(events);
        Box::pin(async move {
            let (span, events) = PublishSpan::start(events.into_events());
            let result = span.instrument(transaction.publish(self, events)).await;
            span.finish(result)
        })
    }

    /// [`publish_on_commit`](Self::publish_on_commit) for a blocking driver: rusqlite or Diesel.
    pub fn publish_on_commit_blocking<A>(
        &self,
        transaction: impl JoinedBlocking<A>,
        event: impl IntoEnvelope,
    ) -> Result<(), Error> {
        self.publish_many_on_commit_blocking(transaction, [event.into_envelope()?])
    }

    /// [`publish_on_commit_blocking`](Self::publish_on_commit_blocking) for a batch, in order.
    pub fn publish_many_on_commit_blocking<A>(
        &self,
        transaction: impl JoinedBlocking<A>,
        events: impl IntoIterator<Item = Envelope>,
    ) -> Result<(), Error> {
        let (span, events) = PublishSpan::start(attach_request_context(events));
        let result = span.in_scope(|| self.stage_blocking(transaction, &events));
        span.finish(result).map(drop)
    }

    /// Notes in `transaction` that `consumer` has processed `event`. False if it had before: then skip the effect.
    pub async fn record_in_inbox<M>(
        &self,
        transaction: &mut impl Destination<M>,
        consumer: &str,
        event: &Envelope,
    ) -> Result<bool, Error> {
        transaction.record_in_inbox(self, &SubscriberId::new(consumer)?, event.event_id()).await
    }

    /// [`record_in_inbox`](Self::record_in_inbox) for a blocking driver: rusqlite or Diesel.
    pub fn record_in_inbox_blocking<A>(
        &self,
        transaction: impl JoinedBlocking<A>,
        consumer: &str,
        event: &Envelope,
    ) -> Result<bool, Error> {
        Ok(transaction.record_in_inbox(&**self.store()?, &SubscriberId::new(consumer)?, event.event_id())?)
    }

    pub(crate) fn stage_blocking<A>(
        &self,
        transaction: impl JoinedBlocking<A>,
        events: &[Envelope],
    ) -> Result<Vec<StagedEvent>, Error> {
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let started_at = Instant::now();
        let staged = transaction.stage(&**self.store()?, events).map_err(Error::from);
        self.record_staging(events, "staged", started_at, &staged);
        staged
    }

    /// Stores `events` in a transaction of their own.
    pub(crate) async fn append_in_own_transaction(&self, events: &[Envelope]) -> Result<Vec<StagedEvent>, Error> {
        let started_at = Instant::now();
        let mut retry_count = 0;
        let stored = loop {
            let stored = append_events(&**self.store()?, events).await.map_err(Error::from);
            let is_busy = matches!(stored, Err(Error::Store(StoreError::Busy(_))));
            if !is_busy || retry_count == MAX_CONFLICT_RETRIES || started_at.elapsed() > CONFLICT_RETRY_WINDOW {
                break stored;
            }
            retry_count += 1;
        };
        self.record_staging(events, "published", started_at, &stored);
        stored
    }

    /// Sends `events` to the bus and logs what fails. A refused event does not stop those after it.
    async fn send_to_bus(&self, mut events: &[Envelope]) -> Result<(), Error> {
        let mut result = Ok(());
        while !events.is_empty() {
            let started_at = Instant::now();
            let error = self.bus()?.publish(events).await.err();
            let (sent, failed) = match &error {
                None => (events.len(), 0),
                Some(BusError::Refused { index, .. }) if *index < events.len() => (*index, 1),
                Some(_) => (0, events.len()),
            };
            self.record_publish(&events[..sent], Route::Bus, "published", started_at, None);
            if let Some(error) = error.map(Error::from) {
                self.record_publish(&events[sent..sent + failed], Route::Bus, "published", started_at, Some(&error));
                log_failure(&events[sent..sent + failed], &error);
                result = Err(error);
            }
            events = &events[sent + failed..];
        }
        result
    }

    fn record_staging(
        &self,
        events: &[Envelope],
        outcome: &'static str,
        started_at: Instant,
        staged: &Result<Vec<StagedEvent>, Error>,
    ) {
        let events = staged.as_ref().map_or(events.into(), |staged| skip_duplicates(events, staged));
        self.record_publish(&events, Route::Outbox, outcome, started_at, staged.as_ref().err());
    }

    /// Counts a publish and puts it on the trail, as `failed` if there is an error.
    fn record_publish(
        &self,
        events: &[Envelope],
        route: Route,
        outcome: &'static str,
        started_at: Instant,
        error: Option<&Error>,
    ) {
        let outcome = if error.is_some() { "failed" } else { outcome };
        count_published(route, outcome, events.len());
        if let Some(trail) = &self.0.trail {
            let (duration, error) = (started_at.elapsed(), error.map(|error| error_chain(error)));
            for event in events {
                trail.record_event(
                    (event.event_id(), event.event_type()),
                    None,
                    route,
                    outcome,
                    duration,
                    error.as_deref(),
                );
            }
        }
    }
}

/// Counts the duplicates among `events`, and returns the others.
fn skip_duplicates<'a>(events: &'a [Envelope], staged: &[StagedEvent]) -> Cow<'a, [Envelope]> {
    let is_stored = |staged: &StagedEvent| matches!(staged, StagedEvent::Stored(_));
    if staged.iter().all(is_stored) {
        return events.into();
    }
    let stored = events.iter().zip(staged).filter(|(_, staged)| is_stored(staged));
    let stored_events = Vec::from_iter(stored.map(|(event, _)| event.clone()));
    count_published(Route::Outbox, "duplicate", events.len() - stored_events.len());
    stored_events.into()
}

fn count_published(route: Route, outcome: &'static str, events: usize) {
    if events > 0 {
        metrics::counter!("sendoff_published_total", "route" => route.as_str(), "outcome" => outcome)
            .increment(events as u64);
    }
}

fn report_invalid_event<E>(error: Error) -> Published {
    count_published(Route::Outbox, "failed", 1);
    tracing::error!(payload_type = std::any::type_name::<E>(), error = error_chain(&error), "publishing failed");
    Published::Failed(error)
}

fn log_failure(events: &[Envelope], error: &Error) {
    if let Some(first) = events.first() {
        tracing::error!(
            event_type = first.event_type(),
            event_id = %first.event_id(),
            request_id = first.request_id(),
            events = events.len(),
            error = error_chain(error),
            "publishing failed",
        );
    }
}
