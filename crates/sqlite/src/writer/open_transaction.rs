//! A transaction whose caller sends its work to the writer's thread in steps.

use super::{
    Writer,
    request::{PendingNotifications, Reply, RequestKind, SqlOrigin, Work, box_work},
};
use crate::error::Result;
use rusqlite::Connection;
use sendoff_core::StoreError;
use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
};
use tokio::sync::oneshot;

pub(super) enum Step {
    Run(SqlOrigin, Work),
    Commit(Reply),
    Rollback(Reply),
}

/// The writer's side of an [`OpenTransaction`]. Dropping it tells the caller that the transaction was rolled back.
pub(super) struct StepQueue {
    pub(super) receiver: mpsc::Receiver<Step>,
    is_group_aborted: Arc<AtomicBool>,
}

impl StepQueue {
    /// Makes the caller report the rollback as [`StoreError::GroupAborted`].
    pub(super) fn set_group_aborted(&self) {
        self.is_group_aborted.store(true, SeqCst);
    }
}

/// The caller's side of a transaction that is open on the writer's thread. Dropping it rolls back.
pub(crate) struct OpenTransaction {
    /// Disconnected once the writer has rolled the transaction back. A step is then dropped, and its reply with it.
    steps: mpsc::Sender<Step>,
    is_group_aborted: Arc<AtomicBool>,
    /// Until the first step of a grouped transaction.
    deferred_begin: Option<(Arc<Writer>, StepQueue)>,
}

impl OpenTransaction {
    pub(super) fn new() -> (Self, StepQueue) {
        let (steps, receiver) = mpsc::channel();
        let is_group_aborted = Arc::new(AtomicBool::new(false));
        let queue = StepQueue { receiver, is_group_aborted: is_group_aborted.clone() };
        (Self { steps, is_group_aborted, deferred_begin: None }, queue)
    }

    /// It requests the write lock with its first step, so that the writer does not wait for the caller in between.
    pub(crate) fn new_grouped(writer: Arc<Writer>) -> Self {
        let (transaction, queue) = Self::new();
        Self { deferred_begin: Some((writer, queue)), ..transaction }
    }

    /// Runs `work` on the writer's thread. If it panics, so does this call.
    pub(crate) async fn run<T: Send + 'static>(
        &mut self,
        origin: SqlOrigin,
        work: impl FnOnce(&Connection, &mut PendingNotifications) -> Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (work, output) = box_work(work);
        let _ = self.steps.send(Step::Run(origin, work));
        if let Some((writer, queue)) = self.deferred_begin.take() {
            // If the wait fails or is cancelled, later steps must fail at once, and not wait for the abandoned request.
            let steps = mem::replace(&mut self.steps, mpsc::channel().0);
            writer.submit(RequestKind::Grouped(queue)).await?;
            self.steps = steps;
        }
        output
            .receive()
            .await
            .unwrap_or_else(|| require_not_aborted(&self.is_group_aborted).and(Err(StoreError::RolledBack)))
    }

    pub(crate) async fn commit(self) -> Result<(), StoreError> {
        self.finish(Step::Commit, Err(StoreError::RolledBack)).await
    }

    pub(crate) async fn rollback(self) -> Result<(), StoreError> {
        self.finish(Step::Rollback, Ok(())).await
    }

    async fn finish(
        self,
        create_step: fn(Reply) -> Step,
        result_if_rolled_back: Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        if self.deferred_begin.is_some() {
            return Ok(());
        }
        let (reply, receiver) = oneshot::channel();
        let _ = self.steps.send(create_step(reply));
        let reply = receiver.await;
        reply.unwrap_or_else(|_| require_not_aborted(&self.is_group_aborted).and(result_if_rolled_back))
    }
}

fn require_not_aborted(is_group_aborted: &AtomicBool) -> Result<(), StoreError> {
    if is_group_aborted.load(SeqCst) { Err(StoreError::GroupAborted) } else { Ok(()) }
}
