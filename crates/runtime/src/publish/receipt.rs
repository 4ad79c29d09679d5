//! Publishing for a caller that needs the event's id.

use super::{Destination, attach_request_context, context::Stamped, span::PublishSpan};
use crate::{BoxFuture, Error, Sendoff};
use sendoff_core::{Envelope, IntoEnvelope, JoinedBlocking, StagedEvent, Uuid};

/// Which event a publish has left in the outbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The event's id; for a duplicate, that of the first event.
    pub event_id: Uuid,
    /// Nothing was stored, because an earlier event has the same idempotency key.
    pub is_duplicate: bool,
}

fn build_receipts(events: &[Envelope], staged: Vec<StagedEvent>) -> Vec<Receipt> {
    let build_receipt = |(event, staged): (&Envelope, StagedEvent)| {
        let first_event_id = staged.get_first_event_id();
        Receipt { event_id: first_event_id.unwrap_or(event.event_id()), is_duplicate: first_event_id.is_some() }
    };
    events.iter().zip(staged).map(build_receipt).collect()
}

impl Sendoff {
    /// [`publish_on_commit`](Self::publish_on_commit), which returns the event's id. It uses the outbox whatever the routing.
    pub fn publish_returning<'a, M>(
        &'a self,
        transaction: &'a mut impl Destination<M>,
        event: impl IntoEnvelope,
    ) -> BoxFuture<'a, Result<Receipt, Error>> {
        let receipts = event.into_envelope().map(|event| self.publish_many_returning(transaction, [event]));
        Box::pin(async move { Ok(receipts?.await?[0]) })
    }

    /// [`publish_returning`](Self::publish_returning) for a batch, in order.
    pub fn publish_many_returning<'a, M>(
        &'a self,
        transaction: &'a mut impl Destination<M>,
        events: impl IntoIterator<Item = Envelope>,
    ) -> BoxFuture<'a, Result<Vec<Receipt>, Error>> {
        let events = Stamped::new(events);
        Box::pin(async move {
            let (span, events) = PublishSpan::start(events.into_events());
            let staged = span.instrument(transaction.stage(self, &events)).await;
            Ok(build_receipts(&events, span.finish(staged)?))
        })
    }

    /// [`publish_returning`](Self::publish_returning) for a blocking driver: rusqlite or Diesel.
    pub fn publish_returning_blocking<A>(
        &self,
        transaction: impl JoinedBlocking<A>,
        event: impl IntoEnvelope,
    ) -> Result<Receipt, Error> {
        let (span, events) = PublishSpan::start(attach_request_context([event.into_envelope()?]));
        let staged = span.in_scope(|| self.stage_blocking(transaction, &events));
        Ok(build_receipts(&events, span.finish(staged)?)[0])
    }
}
