use crate::{Destination, Error, Sendoff, publish::attach_request_context};
use sendoff_core::{
    Envelope, JoinedBlocking, OutboxId, OutboxRepository, SubscriberId,
    idempotency::find_outbox_ids,
    repositories::provider::{DEFAULT_DRAIN, OutboxProvider},
};

/// A handle's [`OutboxRepository`]: the outbox as one named drain sees it. Each drain marks entries separately.
///
/// It stores events whatever the routing, and adds the request id and the trace context to them as publishing does.
#[derive(Clone)]
pub struct Outbox {
    pub(super) sendoff: Sendoff,
    /// `None` for the default drain.
    name: Option<SubscriberId>,
}

impl Outbox {
    pub(crate) fn new(sendoff: Sendoff) -> Self {
        Self { sendoff, name: None }
    }

    /// The same outbox as another drain sees it.
    pub fn drain(&self, name: &str) -> Result<Self, Error> {
        Ok(Self { sendoff: self.sendoff.clone(), name: Some(name.parse()?) })
    }

    /// [`OutboxRepository::add_events`] for any iterator.
    pub async fn add_events(&self, events: impl IntoIterator<Item = Envelope>) -> Result<Vec<OutboxId>, Error> {
        OutboxRepository::add_events(self, Vec::from_iter(events)).await
    }

    /// [`add_event`](OutboxRepository::add_event) inside `transaction`.
    pub async fn add_event_in<M>(
        &self,
        transaction: &mut impl Destination<M>,
        event: Envelope,
    ) -> Result<OutboxId, Error> {
        Ok(self.add_events_in(transaction, [event]).await?[0])
    }

    /// [`add_events`](Self::add_events) inside `transaction`.
    pub async fn add_events_in<M>(
        &self,
        transaction: &mut impl Destination<M>,
        events: impl IntoIterator<Item = Envelope>,
    ) -> Result<Vec<OutboxId>, Error> {
        let staged = transaction.stage(&self.sendoff, &attach_request_context(events)).await?;
        Ok(find_outbox_ids(&**self.sendoff.store()?, staged).await?)
    }

    /// [`add_events`](Self::add_events) inside the transaction of a blocking driver. A duplicate gets the id 0.
    pub fn add_events_blocking<A>(
        &self,
        transaction: impl JoinedBlocking<A>,
        events: impl IntoIterator<Item = Envelope>,
    ) -> Result<Vec<OutboxId>, Error> {
        let staged = self.sendoff.stage_blocking(transaction, &attach_request_context(events))?;
        Ok(staged.into_iter().map(|staged| staged.get_outbox_id().unwrap_or(0)).collect())
    }
}

impl OutboxProvider for Outbox {
    fn get_drain_name(&self) -> &str {
        self.name.as_deref().unwrap_or(DEFAULT_DRAIN)
    }

    async fn store_events(&self, events: Vec<Envelope>) -> Result<Vec<OutboxId>, Error> {
        let staged = self.sendoff.append_in_own_transaction(&attach_request_context(events)).await?;
        Ok(find_outbox_ids(&**self.sendoff.store()?, staged).await?)
    }
}
