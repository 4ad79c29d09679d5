//! Deduplication for handlers that have no transaction.

use super::SubscriberContext;
use crate::{Error, HandlerError, HandlerResult};
use sendoff_core::{Envelope, OrderingKey, TransactionKind, Uuid, error_chain};
use std::collections::{HashMap, HashSet};

/// Calls `handle` with those of `events` that are not in the subscriber's inbox, and records the ones that it handles.
///
/// The record comes after the handler, so a crash in between repeats the event where the other order would lose it.
pub(super) async fn skip_duplicates<F: Future<Output = Vec<HandlerResult>>>(
    context: &SubscriberContext,
    events: &[Envelope],
    keys: &[Option<OrderingKey>],
    handle: impl FnOnce(Vec<Envelope>) -> F,
) -> Vec<HandlerResult> {
    let new_events = match filter_new_events(context, events).await {
        Ok(new_events) if new_events.is_empty() => return vec![Ok(()); events.len()],
        Ok(new_events) => new_events,
        Err(error) => return HandlerError::unavailable(error).repeat_for(events.len()),
    };
    let new_ids: Vec<_> = new_events.iter().map(Envelope::event_id).collect();
    let results: HashMap<_, _> = new_ids.into_iter().zip(handle(new_events).await).collect();
    // An event behind a failure of its key is delivered again, whatever its result says.
    let (mut failed_keys, mut handled_ids) = (HashSet::new(), Vec::new());
    for (event, key) in events.iter().zip(keys) {
        match results.get(&event.event_id()) {
            Some(Ok(())) if !key.is_some_and(|key| failed_keys.contains(&key)) => handled_ids.push(event.event_id()),
            Some(Err(_)) => failed_keys.extend(*key),
            _ => {}
        }
    }
    if let Err(error) = record_in_inbox(context, &handled_ids).await {
        tracing::warn!(consumer = %context.id, error = error_chain(&error), "handled events are missing from the inbox");
    }
    events.iter().map(|event| results.get(&event.event_id()).cloned().unwrap_or(Ok(()))).collect()
}

/// The first copy of each event that is not in the inbox.
async fn filter_new_events(context: &SubscriberContext, events: &[Envelope]) -> Result<Vec<Envelope>, Error> {
    let event_ids: Vec<_> = events.iter().map(Envelope::event_id).collect();
    let recorded_ids = context.sendoff.store()?.find_inbox_records(&context.id, &event_ids).await?;
    let mut seen_ids: HashSet<_> = recorded_ids.into_iter().collect();
    Ok(events.iter().filter(|event| seen_ids.insert(event.event_id())).cloned().collect())
}

async fn record_in_inbox(context: &SubscriberContext, event_ids: &[Uuid]) -> Result<(), Error> {
    if event_ids.is_empty() {
        return Ok(());
    }
    let mut transaction = context.sendoff.store()?.begin(TransactionKind::Application).await?;
    for &event_id in event_ids {
        transaction.record_in_inbox(&context.id, event_id).await?;
    }
    Ok(transaction.commit().await?)
}
