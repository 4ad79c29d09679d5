use crate::{
    Result,
    store::{Tables, read_clock},
};
use sendoff_core::*;
use std::sync::Arc;
use tokio::sync::{OwnedMutexGuard, watch};

pub struct PlainTransaction {
    pub tables: Tables,
    savepoints: Vec<Tables>,
    committed: watch::Sender<Arc<Tables>>,
    _write_lock: OwnedMutexGuard<()>,
}

impl PlainTransaction {
    pub fn new(committed: watch::Sender<Arc<Tables>>, write_lock: OwnedMutexGuard<()>) -> Self {
        let tables = Tables::clone(&committed.borrow());
        Self { tables, savepoints: Vec::new(), committed, _write_lock: write_lock }
    }

    fn pop_savepoint(&mut self) -> Result<Tables> {
        self.savepoints.pop().ok_or_else(|| StoreError::Rejected("no savepoint is open".into()))
    }
}

#[async_trait]
impl Transaction for PlainTransaction {
    async fn stage(&mut self, events: &[Envelope]) -> Result<Vec<OutboxId>> {
        let mut ids = Vec::new();
        // With one writer, the position is known before the commit and can serve as the id.
        for (event, position) in events.iter().zip(self.tables.get_head() + 1..) {
            let id = position.cast_signed();
            self.tables.log.push(Entry { id, position, stored_at: read_clock(), event: event.clone() });
            ids.push(id);
        }
        Ok(ids)
    }

    async fn record_in_inbox(&mut self, consumer: &SubscriberId, event_id: Uuid) -> Result<bool> {
        let key = (consumer.clone(), event_id);
        let is_new = !self.tables.inbox.contains_key(&key);
        self.tables.inbox.entry(key).or_insert_with(read_clock);
        Ok(is_new)
    }

    async fn commit_checkpoint(&mut self, commit: &CheckpointCommit) -> Result<CommitOutcome> {
        let is_paused = self.tables.consumers.get(&commit.subscriber).is_some_and(|consumer| consumer.paused);
        Ok(if is_paused { CommitOutcome::Paused } else { self.tables.commit_checkpoint(commit) })
    }

    async fn update_consumer(&mut self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool> {
        Ok(self.tables.update_consumer(id, update))
    }

    async fn clear_inbox(&mut self, consumer: &SubscriberId) -> Result<u64> {
        Ok(self.tables.inbox.extract_if(.., |(owner, _), _| owner == consumer).count() as u64)
    }

    async fn savepoint(&mut self) -> Result<()> {
        self.savepoints.push(self.tables.clone());
        Ok(())
    }

    async fn release_savepoint(&mut self) -> Result<()> {
        self.pop_savepoint().map(drop)
    }

    async fn rollback_savepoint(&mut self) -> Result<()> {
        self.tables = self.pop_savepoint()?;
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        self.committed.send_replace(Arc::new(self.tables));
        Ok(())
    }

    async fn rollback(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
