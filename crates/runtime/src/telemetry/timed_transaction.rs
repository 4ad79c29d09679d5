//! Gives each call on a store's transaction a timeout, on every adapter.

use super::{STORE_TIMEOUT, get_stage_timeout, instrumented_store::BACKLOG_TIMEOUT, run_with_timeout};
use async_trait::async_trait;
use sendoff_core::{
    CancelTarget, Cancellation, CheckpointCommit, CommitOutcome, ConsumerUpdate, Envelope, OutboxId, StagedEvent,
    StoreError, SubscriberId, Transaction, Uuid,
};
use std::time::{Duration, Instant};

pub(super) struct TimedTransaction {
    /// `None` after a timeout. Whether that call took effect is unknown, so the transaction is dropped and rolls back.
    inner: Option<Box<dyn Transaction>>,
    began_at: Instant,
}

impl TimedTransaction {
    pub fn new(inner: Box<dyn Transaction>) -> Self {
        Self { inner: Some(inner), began_at: Instant::now() }
    }

    /// A commit or its fence runs the application's deferred constraints, whose cost grows with the transaction.
    fn get_commit_timeout(&self) -> Duration {
        STORE_TIMEOUT + self.began_at.elapsed()
    }

    fn require_inner(&mut self) -> Result<&mut dyn Transaction, StoreError> {
        self.inner.as_deref_mut().ok_or_else(create_abandoned_error)
    }

    fn abandon_on_timeout<T>(&mut self, outcome: Result<Result<T, StoreError>, StoreError>) -> Result<T, StoreError> {
        outcome.inspect_err(|_| self.inner = None)?
    }
}

fn create_abandoned_error() -> StoreError {
    StoreError::Unavailable("the transaction was rolled back, because an earlier call in it timed out".into())
}

#[async_trait]
impl Transaction for TimedTransaction {
    async fn stage(&mut self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
        let outcome = run_with_timeout(get_stage_timeout(events), "stage", self.require_inner()?.stage(events)).await;
        self.abandon_on_timeout(outcome)
    }

    async fn stage_idempotent(&mut self, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        let stage = self.require_inner()?.stage_idempotent(events);
        let outcome = run_with_timeout(get_stage_timeout(events), "stage_idempotent", stage).await;
        self.abandon_on_timeout(outcome)
    }

    async fn cancel_events(&mut self, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        let outcome =
            run_with_timeout(STORE_TIMEOUT, "cancel_events", self.require_inner()?.cancel_events(target)).await;
        self.abandon_on_timeout(outcome)
    }

    async fn record_in_inbox(&mut self, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError> {
        let record = self.require_inner()?.record_in_inbox(consumer, event_id);
        let outcome = run_with_timeout(STORE_TIMEOUT, "record_in_inbox", record).await;
        self.abandon_on_timeout(outcome)
    }

    async fn commit_checkpoint(&mut self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        let timeout = self.get_commit_timeout();
        let outcome =
            run_with_timeout(timeout, "commit_checkpoint", self.require_inner()?.commit_checkpoint(commit)).await;
        self.abandon_on_timeout(outcome)
    }

    async fn lock_shared_commit(&mut self, consumer: &SubscriberId) -> Result<bool, StoreError> {
        let lock = self.require_inner()?.lock_shared_commit(consumer);
        let outcome = run_with_timeout(STORE_TIMEOUT, "lock_shared_commit", lock).await;
        self.abandon_on_timeout(outcome)
    }

    async fn update_consumer(&mut self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError> {
        let update = self.require_inner()?.update_consumer(id, update);
        let outcome = run_with_timeout(BACKLOG_TIMEOUT, "update_consumer", update).await;
        self.abandon_on_timeout(outcome)
    }

    async fn clear_inbox(&mut self, consumer: &SubscriberId) -> Result<u64, StoreError> {
        let outcome =
            run_with_timeout(BACKLOG_TIMEOUT, "clear_inbox", self.require_inner()?.clear_inbox(consumer)).await;
        self.abandon_on_timeout(outcome)
    }

    async fn savepoint(&mut self) -> Result<(), StoreError> {
        let outcome = run_with_timeout(STORE_TIMEOUT, "savepoint", self.require_inner()?.savepoint()).await;
        self.abandon_on_timeout(outcome)
    }

    async fn release_savepoint(&mut self) -> Result<(), StoreError> {
        let outcome =
            run_with_timeout(STORE_TIMEOUT, "release_savepoint", self.require_inner()?.release_savepoint()).await;
        self.abandon_on_timeout(outcome)
    }

    async fn rollback_savepoint(&mut self) -> Result<(), StoreError> {
        let rollback = self.require_inner()?.rollback_savepoint();
        let outcome = run_with_timeout(STORE_TIMEOUT, "rollback_savepoint", rollback).await;
        self.abandon_on_timeout(outcome)
    }

    async fn commit(self: Box<Self>) -> Result<(), StoreError> {
        let timeout = self.get_commit_timeout();
        run_with_timeout(timeout, "commit", self.inner.ok_or_else(create_abandoned_error)?.commit()).await?
    }

    async fn rollback(self: Box<Self>) -> Result<(), StoreError> {
        run_with_timeout(STORE_TIMEOUT, "rollback", self.inner.ok_or_else(create_abandoned_error)?.rollback()).await?
    }

    fn get_inner(&mut self) -> Option<&mut dyn Transaction> {
        self.inner.as_deref_mut()
    }
}
