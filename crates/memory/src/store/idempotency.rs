use super::clock::get_elapsed;
use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};
use time::OffsetDateTime;
use tokio::sync::watch;
use uuid::Uuid;

#[derive(Default)]
pub(super) struct IdempotencyKeys {
    event_ids: HashMap<Arc<str>, Uuid>,
    by_age: VecDeque<(OffsetDateTime, Arc<str>)>,
    /// A channel is closed when the transaction that claimed its key has dropped that claim.
    claims: HashMap<Arc<str>, watch::Receiver<()>>,
}

/// A key that an open transaction has recorded.
pub(super) struct Claim {
    pub(super) event_id: Uuid,
    _lock: watch::Sender<()>,
}

pub(super) enum ClaimOutcome {
    Claimed(Claim),
    /// The id of the committed event that has the key.
    Taken(Uuid),
    /// Another transaction has a claim, until this channel is closed.
    Locked(watch::Receiver<()>),
}

impl IdempotencyKeys {
    pub(super) fn claim_key(&mut self, key: &Arc<str>, event_id: Uuid) -> ClaimOutcome {
        if let Some(&first_event_id) = self.event_ids.get(key) {
            return ClaimOutcome::Taken(first_event_id);
        }
        if let Some(receiver) = self.claims.get(key).filter(|receiver| receiver.has_changed().is_ok()) {
            return ClaimOutcome::Locked(receiver.clone());
        }
        let (sender, receiver) = watch::channel(());
        self.claims.insert(key.clone(), receiver);
        ClaimOutcome::Claimed(Claim { event_id, _lock: sender })
    }

    pub(super) fn commit_claim(&mut self, key: Arc<str>, claim: Claim, now: OffsetDateTime) {
        self.claims.remove(&key);
        self.event_ids.insert(key.clone(), claim.event_id);
        self.by_age.push_back((now, key));
    }

    pub(super) fn delete_expired(&mut self, age: Duration, limit: usize, now: OffsetDateTime) -> usize {
        self.claims.retain(|_, receiver| receiver.has_changed().is_ok());
        let oldest = self.by_age.iter().take(limit);
        let expired_count = oldest.take_while(|(recorded_at, _)| get_elapsed(*recorded_at, now) >= age).count();
        for (_, key) in self.by_age.drain(..expired_count) {
            self.event_ids.remove(&key);
        }
        expired_count
    }
}
