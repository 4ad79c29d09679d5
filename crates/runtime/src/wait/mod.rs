//! Read your writes: waiting until a subscriber has handled an event.

mod error;
mod progress;

pub use error::WaitError;
pub(crate) use progress::AwaitedSubscribers;

use crate::{Error, Sendoff, admin::find_queue_head};
use progress::AwaitedSubscriber;
use sendoff_core::{
    Consumer, DeliveryRecord, DeliveryStatus, Entry, FailureFilter, FailureState, Header, Lookup, OutboxId, Store,
    Uuid, lag::is_finished,
};
use std::time::{Duration, Instant};
use tokio::time::sleep;

const MAX_ROW_COUNT: usize = 1000;

impl Sendoff {
    /// Waits until the durable subscriber `subscriber` has handled the event `event_id`, in whichever process.
    ///
    /// Call it after the event has committed. It waits through retries, and fails at once if the event is a dead letter
    /// or is held behind one. An event from before the subscriber's start counts as handled.
    pub async fn wait_until_handled(
        &self,
        subscriber: &str,
        event_id: Uuid,
        timeout: Duration,
    ) -> Result<(), WaitError> {
        let awaited = self.0.awaited_subscribers.get_or_create(subscriber.parse().map_err(Error::from)?);
        let wait = EventWait { store: &**self.store()?, awaited: &awaited, event_id, started_at: Instant::now() };
        let timed_out = |_| WaitError::TimedOut { subscriber: subscriber.to_owned(), event_id, timeout };
        tokio::time::timeout(timeout, wait.wait_for_outcome()).await.map_err(timed_out)?
    }
}

struct EventWait<'a> {
    store: &'a dyn Store,
    awaited: &'a AwaitedSubscriber,
    event_id: Uuid,
    started_at: Instant,
}

impl EventWait<'_> {
    async fn wait_for_outcome(&self) -> Result<(), WaitError> {
        let entries = self.store.find_entries(Lookup::Event(self.event_id)).await?;
        // An event from an external source has no position, and no consumer reads it from the log.
        let headers: Vec<_> = entries.iter().filter(|entry| entry.position > 0).map(Header::from).collect();
        if headers.is_empty() && self.list_rows(&[]).await?.is_empty() {
            return Err(WaitError::UnknownEvent(self.event_id));
        }
        self.require_no_tombstone(&entries)?;
        let ids = Vec::from_iter(entries.iter().map(|entry| entry.id));
        if self.is_handled(&headers, &ids).await? {
            return Ok(());
        }
        let poll = async {
            while !self.is_handled(&headers, &ids).await? {
                sleep(get_poll_interval(self.started_at.elapsed())).await;
            }
            // A consumer also passes an event that has become a tombstone meanwhile.
            self.require_no_tombstone(&self.store.find_entries(Lookup::Ids(&ids)).await?)
        };
        // Concurrently, because a request is a write, which may wait for a lock.
        tokio::select! {
            biased;
            never = self.awaited.repeat_commit_requests(self.store) => never,
            result = poll => result,
        }
    }

    fn require_no_tombstone(&self, entries: &[Entry]) -> Result<(), WaitError> {
        let tombstone = entries.iter().find_map(|entry| entry.event.get_tombstone());
        tombstone.map_or(Ok(()), |tombstone| Err(WaitError::Removed { event_id: self.event_id, tombstone }))
    }

    /// `headers` and `ids` have an item for each entry of the event in the log.
    async fn is_handled(&self, headers: &[Header], ids: &[OutboxId]) -> Result<bool, WaitError> {
        // Progress before rows: a position is also finished if its event has a row, which the same commit writes.
        let consumer = self.awaited.get_consumer(self.store, self.started_at).await?;
        if let Some(header) = headers.iter().find(|header| !consumer.types.matches(&header.event_type)) {
            let (subscriber, event_type) = (consumer.id.to_string(), header.event_type.clone());
            return Err(WaitError::NotSubscribed { subscriber, event_type });
        }
        let is_finished = |header| is_finished(&consumer, header);
        if !headers.is_empty() && !headers.iter().any(is_finished) {
            return Ok(false);
        }
        let (mut is_handled, rows) = (headers.iter().all(is_finished), self.list_rows(ids).await?);
        if headers.is_empty() && rows.is_empty() {
            // The event was pruned, and a cancel or an erase deletes its row just as a success does.
            return Err(WaitError::UnknownEvent(self.event_id));
        }
        for row in rows {
            is_handled &= self.is_row_handled(&consumer, row).await?;
        }
        Ok(is_handled)
    }

    async fn list_rows(&self, ids: &[OutboxId]) -> Result<Vec<DeliveryRecord>, WaitError> {
        let subscriber = Some(self.awaited.id.clone());
        let outbox_ids = (!ids.is_empty()).then(|| ids.to_vec());
        let filter =
            FailureFilter { subscriber, outbox_ids, event_id: Some(self.event_id), ..FailureFilter::any_state() };
        Ok(self.store.list_delivery_records(&filter, MAX_ROW_COUNT).await?)
    }

    async fn is_row_handled(&self, consumer: &Consumer, row: DeliveryRecord) -> Result<bool, WaitError> {
        let (subscriber, event_id, status) = (consumer.id.to_string(), self.event_id, row.status);
        match (status.state, status.queue_slot) {
            (FailureState::Dead, _) => {
                Err(WaitError::DeadLetter { subscriber, event_id, id: row.id, error: status.error.unwrap_or_default() })
            }
            // A hand-written loop resolves a row when it marks its entry.
            (FailureState::Resolved, _) if consumer.kind.is_hand_written() => Ok(true),
            (FailureState::Resolved, _) => match status.resolved_by.as_deref() {
                Some(DeliveryStatus::RESOLVED_BY_REPLAY) => Ok(true),
                _ => Err(WaitError::Resolved { subscriber, event_id }),
            },
            (FailureState::Held, Some(slot)) => {
                let head = find_queue_head(self.store, &consumer.id, slot.key).await?;
                match head.filter(|head| head.state == FailureState::Dead && head.id != row.id) {
                    Some(head) => Err(WaitError::Held { subscriber, event_id, dead_letter_id: head.id }),
                    None => Ok(false),
                }
            }
            _ => Ok(false),
        }
    }
}

/// A quarter of the time waited, up to 5 ms; after half a second, a hundredth of it.
fn get_poll_interval(elapsed: Duration) -> Duration {
    (elapsed / 4).min(Duration::from_millis(5)).max(elapsed / 100).min(Duration::from_millis(250))
}
