use super::{
    context::{FollowUps, Stamped},
    span::PublishSpan,
};
use crate::{
    Error, Sendoff,
    telemetry::{Route, UncommittedEvents},
};
use sendoff_core::{Envelope, StagedEvent, StoreError, Transaction, TransactionKind, idempotency::stage_events};
use std::{sync::Arc, time::Instant};

/// A transaction from the store, alike on every adapter. Dropping it rolls it back.
///
/// It lends its connection for your own writes through the `sendoff` crate's `postgres()`, `sqlite()` and `memory()`.
#[must_use = "dropping a unit of work rolls it back"]
pub struct UnitOfWork {
    sendoff: Sendoff,
    transaction: Option<Box<dyn Transaction>>,
    started_at: Instant,
    /// Events for the bus, sent after the commit.
    bus_events: Vec<Envelope>,
    /// Staged events, kept only for the trail.
    trail_events: UncommittedEvents,
    staged_count: usize,
    /// A publish failed or was cancelled. Committing would store the caller's writes without their event.
    is_incomplete: bool,
    savepoints: Vec<Savepoint>,
    /// What its handler has given to [`Sendoff::publish`]. That goes before whatever is done to the unit next.
    pub(crate) follow_ups: Option<Arc<FollowUps>>,
}

struct Savepoint {
    bus_events: usize,
    staged_count: usize,
    is_incomplete: bool,
}

impl UnitOfWork {
    pub(crate) async fn begin(sendoff: &Sendoff, kind: TransactionKind) -> Result<Self, Error> {
        let started_at = Instant::now();
        let transaction = match &sendoff.0.store {
            Some(store) => Some(store.begin(kind).await?),
            None => None,
        };
        Ok(Self {
            sendoff: sendoff.clone(),
            transaction,
            started_at,
            bus_events: Vec::new(),
            trail_events: UncommittedEvents::default(),
            staged_count: 0,
            is_incomplete: false,
            savepoints: Vec::new(),
            follow_ups: None,
        })
    }

    /// The adapter's own transaction type, which lends its connection. An error if the store is of another kind.
    pub fn adapter<T: Transaction>(&mut self) -> Result<&mut T, Error> {
        Ok(self.get_transaction()?.as_adapter()?)
    }

    pub(crate) fn get_transaction(&mut self) -> Result<&mut dyn Transaction, Error> {
        let create_error = || Error::Misconfigured("this needs a store, and none was given".into());
        self.transaction.as_deref_mut().ok_or_else(create_error)
    }

    pub(crate) async fn publish_follow_ups(&mut self) -> Result<(), Error> {
        self.publish_routed(Vec::new()).await
    }

    fn take_follow_ups(&self) -> Vec<Envelope> {
        self.follow_ups.as_ref().map_or_default(|follow_ups| follow_ups.take())
    }

    pub(super) async fn publish_routed(&mut self, mut events: Vec<Envelope>) -> Result<(), Error> {
        events.splice(..0, self.take_follow_ups());
        let was_incomplete = std::mem::replace(&mut self.is_incomplete, true);
        let (outbox, bus) = self.sendoff.route_events(events).await;
        self.stage_in_outbox(&outbox).await?;
        self.bus_events.extend(bus);
        self.is_incomplete = was_incomplete;
        Ok(())
    }

    pub(super) async fn stage_in_outbox(&mut self, events: &[Envelope]) -> Result<Vec<StagedEvent>, Error> {
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let was_incomplete = std::mem::replace(&mut self.is_incomplete, true);
        let staged = stage_events(self.get_transaction()?, events).await.map_err(Error::from).inspect_err(|error| {
            // `transact` publishes the events of an aborted group again.
            if !matches!(error, Error::Store(StoreError::GroupAborted)) {
                self.sendoff.record_publish(events, Route::Outbox, "staged", self.started_at, Some(error));
            }
        })?;
        self.is_incomplete = was_incomplete;
        let stored_events = super::skip_duplicates(events, &staged);
        self.staged_count += stored_events.len();
        if self.sendoff.0.trail.is_some() {
            self.trail_events.extend(&stored_events);
        }
        Ok(staged)
    }

    /// Opens a savepoint. They nest.
    pub async fn savepoint(&mut self) -> Result<(), Error> {
        self.publish_follow_ups().await?;
        if let Some(transaction) = &mut self.transaction {
            transaction.savepoint().await?;
        }
        self.savepoints.push(Savepoint {
            bus_events: self.bus_events.len(),
            staged_count: self.staged_count,
            is_incomplete: self.is_incomplete,
        });
        Ok(())
    }

    /// Closes the innermost savepoint. Its writes and events now wait for the commit.
    pub async fn release_savepoint(&mut self) -> Result<(), Error> {
        self.get_innermost_savepoint()?;
        if let Some(transaction) = &mut self.transaction {
            transaction.release_savepoint().await?;
        }
        self.savepoints.pop();
        Ok(())
    }

    /// Closes the innermost savepoint, and discards its writes and events.
    pub async fn rollback_savepoint(&mut self) -> Result<(), Error> {
        let &Savepoint { bus_events, staged_count, is_incomplete } = self.get_innermost_savepoint()?;
        self.is_incomplete = true;
        if let Some(transaction) = &mut self.transaction {
            transaction.rollback_savepoint().await?;
        }
        self.savepoints.pop();
        self.take_follow_ups();
        self.bus_events.truncate(bus_events);
        self.trail_events.truncate(staged_count);
        (self.staged_count, self.is_incomplete) = (staged_count, is_incomplete);
        Ok(())
    }

    fn get_innermost_savepoint(&self) -> Result<&Savepoint, Error> {
        self.savepoints.last().ok_or_else(|| Error::Misconfigured("no savepoint is open".into()))
    }

    /// Commits, then sends the events held for the bus. It fails, and commits nothing, if a publish in it failed or
    /// the database had already aborted the transaction.
    pub async fn commit(self) -> Result<(), Error> {
        if self.is_incomplete {
            self.rollback().await?;
            return Err(StoreError::RolledBack.into());
        }
        if let Some(transaction) = self.transaction {
            transaction.commit().await?;
        }
        super::count_published(Route::Outbox, "published", self.staged_count);
        if let Some(trail) = &self.sendoff.0.trail {
            trail.record_commit(self.trail_events, self.started_at.elapsed()).await;
        }
        // The caller's work is committed, so a failed send, which is logged, must not look like a failed commit.
        let _ = self.sendoff.send_to_bus(&self.bus_events).await;
        Ok(())
    }

    pub(super) async fn commit_with(mut self, events: Stamped) -> Result<(), Error> {
        let (span, events) = PublishSpan::start(events.into_events());
        let committed = async {
            self.publish_routed(events).await?;
            self.commit().await
        };
        let result = span.instrument(committed).await;
        span.finish(result)
    }

    /// Discards the writes and the events.
    pub async fn rollback(self) -> Result<(), Error> {
        if let Some(transaction) = self.transaction {
            transaction.rollback().await?;
        }
        Ok(())
    }
}
