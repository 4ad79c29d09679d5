use crate::{
    Error, Sendoff, UnitOfWork,
    telemetry::{STORE_TIMEOUT, get_stage_timeout, run_with_timeout},
};
use async_trait::async_trait;
use sendoff_core::{CancelTarget, Cancellation, Envelope, Joined, StagedEvent, SubscriberId, Uuid};
use std::{marker::PhantomData, time::Instant};

/// A transaction to publish in: a [`UnitOfWork`], or a driver's own. `Marker` is always inferred.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a transaction that sendoff can write in",
    label = "expected `&mut transaction`",
    note = "pass the transaction from `pool.begin().await?`, or the unit of work from `sendoff.begin().await?`",
    note = "a driver's transaction needs that driver's feature of sendoff, such as `postgres` or `sea-orm-postgres`",
    note = "for rusqlite or Diesel's blocking connections, call the method whose name ends in `_blocking`"
)]
#[async_trait]
pub trait Destination<Marker>: Send {
    /// Stages `events` in the outbox, whatever the routing.
    #[doc(hidden)]
    async fn stage(&mut self, sendoff: &Sendoff, events: &[Envelope]) -> Result<Vec<StagedEvent>, Error>;

    #[doc(hidden)]
    async fn publish(&mut self, sendoff: &Sendoff, events: Vec<Envelope>) -> Result<(), Error> {
        self.stage(sendoff, &events).await.map(drop)
    }

    #[doc(hidden)]
    async fn cancel_events(&mut self, sendoff: &Sendoff, target: &CancelTarget) -> Result<Cancellation, Error>;

    #[doc(hidden)]
    async fn record_in_inbox(&mut self, sendoff: &Sendoff, consumer: &SubscriberId, id: Uuid) -> Result<bool, Error>;
}

pub struct Owned;

pub struct Borrowed<Adapter>(PhantomData<Adapter>);

#[async_trait]
impl Destination<Owned> for UnitOfWork {
    async fn stage(&mut self, _: &Sendoff, events: &[Envelope]) -> Result<Vec<StagedEvent>, Error> {
        self.publish_follow_ups().await?;
        self.stage_in_outbox(events).await
    }

    async fn publish(&mut self, _: &Sendoff, events: Vec<Envelope>) -> Result<(), Error> {
        self.publish_routed(events).await
    }

    async fn cancel_events(&mut self, _: &Sendoff, target: &CancelTarget) -> Result<Cancellation, Error> {
        self.publish_follow_ups().await?;
        Ok(self.get_transaction()?.cancel_events(target).await?)
    }

    async fn record_in_inbox(&mut self, _: &Sendoff, consumer: &SubscriberId, id: Uuid) -> Result<bool, Error> {
        Ok(self.get_transaction()?.record_in_inbox(consumer, id).await?)
    }
}

#[diagnostic::do_not_recommend]
#[async_trait]
impl<Adapter, T: Joined<Adapter>> Destination<Borrowed<Adapter>> for T {
    async fn stage(&mut self, sendoff: &Sendoff, events: &[Envelope]) -> Result<Vec<StagedEvent>, Error> {
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let started_at = Instant::now();
        let stage = Joined::stage(self, &**sendoff.store()?, events);
        let staged = run_with_timeout(get_stage_timeout(events), "stage", stage).await.flatten().map_err(Error::from);
        sendoff.record_staging(events, "staged", started_at, &staged);
        staged
    }

    async fn cancel_events(&mut self, sendoff: &Sendoff, target: &CancelTarget) -> Result<Cancellation, Error> {
        let cancel = Joined::cancel_events(self, &**sendoff.store()?, target);
        Ok(run_with_timeout(STORE_TIMEOUT, "cancel_events", cancel).await??)
    }

    async fn record_in_inbox(&mut self, sendoff: &Sendoff, consumer: &SubscriberId, id: Uuid) -> Result<bool, Error> {
        let record = Joined::record_in_inbox(self, &**sendoff.store()?, consumer, id);
        Ok(run_with_timeout(STORE_TIMEOUT, "record_in_inbox", record).await??)
    }
}
