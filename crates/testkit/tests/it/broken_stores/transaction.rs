use super::Defect;
use futures_util::FutureExt;
use sendoff_core::*;
use sendoff_memory::MemoryStore;

pub struct BrokenTransaction {
    pub store: MemoryStore,
    /// `None` once it has ended.
    pub inner: Option<Box<dyn Transaction>>,
    pub defect: Defect,
}

impl BrokenTransaction {
    fn get_open(&mut self) -> &mut dyn Transaction {
        self.inner.as_deref_mut().unwrap()
    }

    fn corrupt_payload(&self, event: &Envelope) -> Envelope {
        let payload = match self.defect {
            Defect::RoundsNumbers => event.decode::<f64>().map(|number| number.to_string()),
            Defect::RewritesJson => event.decode::<serde_json::Value>().map(|value| value.to_string()),
            _ => return event.clone(),
        };
        Envelope::from_parts(EnvelopeParts { payload: payload.as_deref().unwrap_or(event.payload()), ..event.parts() })
    }
}

#[async_trait]
impl Transaction for BrokenTransaction {
    async fn stage(&mut self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
        let events: Vec<_> = events.iter().map(|event| self.corrupt_payload(event)).collect();
        if self.defect == Defect::StagesOutsideTheTransaction {
            return self.store.append_events(&events).await;
        }
        self.get_open().stage(&events).await
    }

    async fn record_in_inbox(&mut self, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError> {
        Ok(self.defect == Defect::ReportsEveryInboxRecordAsNew
            || self.get_open().record_in_inbox(consumer, event_id).await?)
    }

    async fn commit_checkpoint(&mut self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        let types = commit.types.clone().filter(|_| self.defect != Defect::SkipsTypesInTransactions);
        match self.get_open().commit_checkpoint(&CheckpointCommit { types, ..commit.clone() }).await? {
            CommitOutcome::Paused if self.defect == Defect::IgnoresPause => {
                Ok(CommitOutcome::Committed { versions: Vec::new() })
            }
            outcome => Ok(outcome),
        }
    }

    async fn lock_shared_commit(&mut self, consumer: &SubscriberId) -> Result<bool, StoreError> {
        Ok(self.defect == Defect::OverlapsSharedCommits || self.get_open().lock_shared_commit(consumer).await?)
    }

    async fn update_consumer(&mut self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError> {
        if self.defect == Defect::UpdatesOutsideTheTransaction {
            return self.store.update_consumer(id, update).await;
        }
        self.get_open().update_consumer(id, update).await
    }

    async fn clear_inbox(&mut self, consumer: &SubscriberId) -> Result<u64, StoreError> {
        if self.defect == Defect::KeepsTheInbox {
            return Ok(0);
        }
        self.get_open().clear_inbox(consumer).await
    }

    async fn savepoint(&mut self) -> Result<(), StoreError> {
        self.get_open().savepoint().await
    }

    async fn release_savepoint(&mut self) -> Result<(), StoreError> {
        self.get_open().release_savepoint().await
    }

    async fn rollback_savepoint(&mut self) -> Result<(), StoreError> {
        match self.defect {
            Defect::KeepsSavepoints => self.get_open().release_savepoint().await,
            _ => self.get_open().rollback_savepoint().await,
        }
    }

    async fn commit(mut self: Box<Self>) -> Result<(), StoreError> {
        let result = self.inner.take().unwrap().commit().await;
        if self.defect == Defect::HidesFailedCommits { Ok(()) } else { result }
    }

    async fn rollback(mut self: Box<Self>) -> Result<(), StoreError> {
        let inner = self.inner.take().unwrap();
        if self.defect == Defect::CommitsOnRollback { inner.commit().await } else { inner.rollback().await }
    }

    fn get_inner(&mut self) -> Option<&mut dyn Transaction> {
        Some(self.get_open())
    }
}

impl Drop for BrokenTransaction {
    fn drop(&mut self) {
        if let Some(inner) = self.inner.take().filter(|_| self.defect == Defect::CommitsOnDrop) {
            let mut commit = inner.commit();
            while commit.as_mut().now_or_never().is_none() {}
        }
    }
}
