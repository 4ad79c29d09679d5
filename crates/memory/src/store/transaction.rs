use super::{
    MemoryStore,
    idempotency::{Claim, ClaimOutcome},
    inbox::InboxRecord,
    state::{create_conflict_error, inject_fault},
    table::Write,
    tombstones::CancelledIds,
};
use async_trait::async_trait;
use indexmap::{IndexMap, IndexSet};
use sendoff_core::{
    CancelTarget, Cancellation, CheckpointCommit, CommitOutcome, ConsumerUpdate, Entry, Envelope, Notification,
    OutboxId, StagedEvent, StoreError, SubscriberId, Transaction,
};
use std::{collections::HashMap, fmt, sync::Arc, time::Duration};
use tokio::{sync::OwnedMutexGuard, time::timeout};
use uuid::Uuid;

const SHARED_COMMIT_LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// A transaction on a [`MemoryStore`], with a small table of strings as a substitute for the application's own.
///
/// Transactions run concurrently, and take no lock on a value. A commit fails with [`StoreError::Busy`], and writes
/// nothing, if another one has meanwhile changed a value that this one [read](Self::get) or made the same inbox record.
pub struct MemoryTransaction {
    store: MemoryStore,
    staged: Vec<Entry>,
    claims: IndexMap<Arc<str>, Claim>,
    cancellations: Vec<CancelledIds>,
    inbox: IndexSet<InboxRecord>,
    checkpoints: Vec<CheckpointCommit>,
    /// Each id is also the consumer's lock against checkpoint commits.
    updates: Vec<(Arc<SubscriberId>, ConsumerUpdate)>,
    cleared_inboxes: Vec<SubscriberId>,
    writes: Vec<(String, Write)>,
    /// Kept through a savepoint's rollback, because the caller may still act on what it read.
    reads: HashMap<String, Option<String>>,
    savepoints: Vec<Savepoint>,
    shared_commit_lock: Option<OwnedMutexGuard<()>>,
}

/// The length of each buffer when the savepoint was opened, and a copy of the one that `clear_inbox` shrinks.
struct Savepoint {
    staged: usize,
    claims: usize,
    cancellations: usize,
    inbox: IndexSet<InboxRecord>,
    cleared_inboxes: usize,
    updates: usize,
    checkpoints: usize,
    writes: usize,
}

impl MemoryTransaction {
    pub(super) fn new(store: MemoryStore) -> Self {
        Self {
            store,
            staged: Vec::new(),
            claims: IndexMap::new(),
            cancellations: Vec::new(),
            inbox: IndexSet::new(),
            checkpoints: Vec::new(),
            updates: Vec::new(),
            cleared_inboxes: Vec::new(),
            writes: Vec::new(),
            reads: HashMap::new(),
            savepoints: Vec::new(),
            shared_commit_lock: None,
        }
    }

    /// Sets the value of `key`.
    pub fn put(&mut self, key: impl Into<String>, value: impl Into<String>) {
        self.writes.push((key.into(), Write::Put(value.into())));
    }

    /// The value of `key`: this transaction's own, or else the one that was committed when it first read `key`.
    pub fn get(&mut self, key: &str) -> Option<String> {
        let own_value =
            self.writes.iter().rev().filter(|(written, _)| written == key).find_map(|(_, write)| match write {
                Write::Put(value) => Some(Some(value.clone())),
                Write::Delete => Some(None),
                Write::Append(_) => None,
            });
        own_value.unwrap_or_else(|| self.reads.entry(key.to_owned()).or_insert_with(|| self.store.get(key)).clone())
    }

    /// Removes the value and the list of `key`.
    pub fn delete(&mut self, key: impl Into<String>) {
        self.writes.push((key.into(), Write::Delete));
    }

    /// Adds `value` to the [list](MemoryStore::list) of `key`, which is separate from its value. Appends never conflict.
    pub fn append(&mut self, key: impl Into<String>, value: impl Into<String>) {
        self.writes.push((key.into(), Write::Append(value.into())));
    }

    fn close_savepoint(&mut self) -> Result<Savepoint, StoreError> {
        drop(self.store.connect()?);
        self.savepoints.pop().ok_or_else(|| StoreError::Rejected("no savepoint is open".into()))
    }
}

#[async_trait]
impl Transaction for MemoryTransaction {
    async fn stage(&mut self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
        let (ids, stored_at) = {
            let mut state = self.store.connect()?;
            inject_fault(&mut state.faults.failing_staging_count, "`fail_next_stagings` is in effect")?;
            let first = state.last_outbox_id + 1;
            state.last_outbox_id += events.len() as OutboxId;
            (first..state.last_outbox_id + 1, state.clock.now())
        };
        let entries = ids.clone().zip(events.iter().cloned());
        self.staged.extend(entries.map(|(id, event)| Entry { id, position: 0, stored_at, event }));
        Ok(ids.collect())
    }

    async fn stage_idempotent(&mut self, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        // In the order of the keys, so that two batches cannot deadlock.
        let mut keys =
            Vec::from_iter((0..).zip(events).filter_map(|(index, event)| Some((event.idempotency_key()?, index))));
        keys.sort_unstable();
        let (mut first_event_ids, mut claims) = (vec![None; events.len()], IndexMap::<Arc<str>, Claim>::new());
        for (key, index) in keys {
            let key = Arc::from(key);
            first_event_ids[index] = self.claims.get(&key).or(claims.get(&key)).map(|claim| claim.event_id);
            while first_event_ids[index].is_none() && !claims.contains_key(&key) {
                let outcome = self.store.connect()?.idempotency_keys.claim_key(&key, events[index].event_id());
                match outcome {
                    ClaimOutcome::Claimed(claim) => drop(claims.insert(key.clone(), claim)),
                    ClaimOutcome::Taken(event_id) => first_event_ids[index] = Some(event_id),
                    ClaimOutcome::Locked(mut receiver) => drop(receiver.changed().await),
                }
            }
        }
        let new_events = events.iter().zip(&first_event_ids).filter(|(_, first_event_id)| first_event_id.is_none());
        let new_events = Vec::from_iter(new_events.map(|(event, _)| Envelope::from_parts(event.parts())));
        let outbox_ids = self.stage(&new_events).await?;
        self.claims.extend(claims);
        Ok(StagedEvent::merge_ids(first_event_ids, outbox_ids))
    }

    async fn cancel_events(&mut self, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        let (cancellation, ids) = self.store.connect()?.begin_cancellation(target, &self.staged, &self.cancellations);
        self.cancellations.push(ids);
        Ok(cancellation)
    }

    async fn record_in_inbox(&mut self, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError> {
        let record = (consumer.clone(), event_id);
        let is_stored = self.store.connect()?.inbox.contains(&record) && !self.cleared_inboxes.contains(consumer);
        Ok(!is_stored && self.inbox.insert(record))
    }

    async fn commit_checkpoint(&mut self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        let mut outcome = self.store.connect()?.check_transaction_fence(commit);
        if let CommitOutcome::Committed { versions } = &mut outcome {
            // The lanes are not locked, so a concurrent transaction would return the same versions.
            versions.clear();
            self.checkpoints.push(commit.clone());
        }
        Ok(outcome)
    }

    async fn update_consumer(&mut self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError> {
        let mut state = self.store.connect()?;
        if !state.accepts_updates(self.updates.iter().map(|(id, update)| (&**id, update)).chain([(id, update)])) {
            return Ok(false);
        }
        let lock = Arc::new(id.clone());
        state.locked_consumers.push(Arc::downgrade(&lock));
        self.updates.push((lock, update.clone()));
        Ok(true)
    }

    async fn clear_inbox(&mut self, consumer: &SubscriberId) -> Result<u64, StoreError> {
        let stored_count = self.store.connect()?.inbox.count_records(consumer);
        let is_cleared = self.cleared_inboxes.contains(consumer);
        let own_count = self.inbox.iter().filter(|(owner, _)| owner == consumer).count();
        self.inbox.retain(|(owner, _)| owner != consumer);
        self.cleared_inboxes.push(consumer.clone());
        Ok((own_count + if is_cleared { 0 } else { stored_count }) as u64)
    }

    async fn lock_shared_commit(&mut self, consumer: &SubscriberId) -> Result<bool, StoreError> {
        let lock = self.store.connect()?.shared_commit_locks.entry(consumer.clone()).or_default().clone();
        self.shared_commit_lock = timeout(SHARED_COMMIT_LOCK_TIMEOUT, lock.lock_owned()).await.ok();
        Ok(self.shared_commit_lock.is_some())
    }

    async fn savepoint(&mut self) -> Result<(), StoreError> {
        drop(self.store.connect()?);
        self.savepoints.push(Savepoint {
            staged: self.staged.len(),
            claims: self.claims.len(),
            cancellations: self.cancellations.len(),
            inbox: self.inbox.clone(),
            cleared_inboxes: self.cleared_inboxes.len(),
            updates: self.updates.len(),
            checkpoints: self.checkpoints.len(),
            writes: self.writes.len(),
        });
        Ok(())
    }

    async fn release_savepoint(&mut self) -> Result<(), StoreError> {
        self.close_savepoint().map(drop)
    }

    async fn rollback_savepoint(&mut self) -> Result<(), StoreError> {
        let Savepoint { staged, claims, cancellations, inbox, cleared_inboxes, updates, checkpoints, writes } =
            self.close_savepoint()?;
        self.staged.truncate(staged);
        self.claims.truncate(claims);
        self.cancellations.truncate(cancellations);
        self.inbox = inbox;
        self.cleared_inboxes.truncate(cleared_inboxes);
        self.updates.truncate(updates);
        self.checkpoints.truncate(checkpoints);
        self.writes.truncate(writes);
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<(), StoreError> {
        // A publisher that never waits would starve the readers that its last commit woke.
        tokio::task::yield_now().await;
        let Self {
            store,
            staged,
            claims,
            cancellations,
            inbox,
            cleared_inboxes,
            updates,
            checkpoints,
            writes,
            reads,
            ..
        } = *self;
        let mut state = store.connect()?;
        inject_fault(&mut state.faults.failing_commit_count, "`fail_next_commits` is in effect")?;
        // The store's lock is held from here on, so this transaction's consumer locks can go.
        let updates: Vec<_> = updates.into_iter().map(|(id, update)| (Arc::unwrap_or_clone(id), update)).collect();
        if !updates.is_empty() && !state.accepts_updates(updates.iter().map(|(id, update)| (id, update))) {
            return Err(create_conflict_error("the condition of a consumer's update no longer holds"));
        }
        for checkpoint in &checkpoints {
            match state.check_transaction_fence(checkpoint) {
                CommitOutcome::Committed { .. } => {}
                CommitOutcome::LeaseLost => {
                    return Err(StoreError::Rejected("a lane's token changed before the commit".into()));
                }
                CommitOutcome::TypesChanged | CommitOutcome::Paused => {
                    return Err(create_conflict_error("the consumer was updated before the commit"));
                }
            }
        }
        if inbox.iter().any(|record| state.inbox.contains(record) && !cleared_inboxes.contains(&record.0)) {
            return Err(create_conflict_error("another transaction made the same inbox record first"));
        }
        if reads.iter().any(|(key, read_value)| state.table.get(key) != *read_value) {
            return Err(create_conflict_error("another transaction changed a value that this one read"));
        }

        let now = state.clock.now();
        state.commit_count += 1;
        for (key, write) in writes {
            state.table.apply(key, write);
        }
        for consumer in &cleared_inboxes {
            state.inbox.clear(consumer);
        }
        for record in inbox {
            state.inbox.insert(record, now);
        }
        for checkpoint in &checkpoints {
            state.write_checkpoint(checkpoint, now);
        }
        for (id, update) in &updates {
            state.update_consumer(id, update, now);
        }
        if !staged.is_empty() {
            state.log.append(staged, now);
            state.notify(Notification::Head(state.log.get_bounds().head));
        }
        for (key, claim) in claims {
            state.idempotency_keys.commit_claim(key, claim, now);
        }
        for ids in cancellations {
            state.commit_cancellation(&ids);
        }
        Ok(())
    }

    async fn rollback(self: Box<Self>) -> Result<(), StoreError> {
        self.store.connect().map(drop)
    }
}

impl fmt::Debug for MemoryTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryTransaction").field("staged", &self.staged.len()).finish_non_exhaustive()
    }
}
