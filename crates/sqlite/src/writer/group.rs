//! Group commit: consecutive requests of one kind each get a savepoint, and share one SQLite transaction.
//!
//! Writes and grouped transactions never share one. The application's SQL can roll a whole group back, and a write
//! cannot be repeated.

use super::{
    connection::{WorkOutcome, WriteConnection},
    open_transaction::StepQueue,
    request::{Reply, RequestKind, Work},
    server::{Server, TransactionEnd},
};
use crate::error::{Result, share_error};
use sendoff_core::StoreError;
use std::time::{Duration, Instant};

/// A group is committed when it reaches either limit, or the next request in the queue is not of its kind.
const MAX_GROUP_SIZE: usize = 64;
const MAX_GROUP_DURATION: Duration = Duration::from_millis(10);
/// A grouped transaction that keeps earlier ones from their commit for this long is rolled back. It may be waiting for
/// one of their callers.
const MEMBER_TIMEOUT: Duration = Duration::from_millis(50);

/// The grouped transactions that have ended, and wait for the commit.
#[derive(Default)]
struct EndedMembers {
    committed: Vec<Reply>,
    /// They may have read the writes of `committed`.
    rolled_back: Vec<Reply>,
}

impl EndedMembers {
    fn send_replies(self, result: Result<(), StoreError>) {
        let member_count = self.committed.len() + self.rolled_back.len();
        let rollback_result = || if result.is_ok() { Ok(()) } else { Err(StoreError::GroupAborted) };
        for reply in self.rolled_back {
            let _ = reply.send(rollback_result());
        }
        // A deferred constraint does not say which member broke it. After any other error the commit may be durable.
        if member_count > 1 && matches!(result, Err(StoreError::Rejected(_))) {
            return send_group_aborted(self.committed);
        }
        send_shared_result(self.committed, result);
    }
}

impl Server {
    /// Runs a write and those queued directly behind it, and commits them together.
    pub(super) fn serve_writes(&mut self, connection: &mut WriteConnection, mut work: Work, reply: Reply) {
        let (started_at, mut replies) = (Instant::now(), vec![reply]);
        let result = loop {
            match connection.run_atomically(work) {
                Ok(WorkOutcome::Succeeded | WorkOutcome::Failed) => {}
                Ok(WorkOutcome::RolledBack { work_succeeded }) => {
                    // After `Ok`, the caller of the failed write receives its own error from its `WorkOutput`.
                    if !work_succeeded && let Some(reply) = replies.pop() {
                        let _ = reply.send(Ok(()));
                    }
                    break Err(StoreError::Busy("a failed write rolled back the commit that it shared".into()).into());
                }
                Err(error) => {
                    connection.rollback();
                    break Err(error);
                }
            }
            let next = self.take_member(replies.len(), started_at, |kind| matches!(kind, RequestKind::Write(_)));
            let Some((RequestKind::Write(next_work), reply)) = next else { break connection.commit() };
            work = next_work;
            replies.push(reply);
        };
        send_shared_result(replies, self.record_result(result));
    }

    /// Runs a grouped transaction and those queued directly behind it, and commits them together.
    pub(super) fn serve_grouped(&mut self, connection: &mut WriteConnection, mut steps: StepQueue, mut reply: Reply) {
        let (started_at, mut members) = (Instant::now(), EndedMembers::default());
        loop {
            if !self.run_member(connection, steps, reply, &mut members) {
                connection.rollback();
                return send_group_aborted(members.committed.into_iter().chain(members.rolled_back));
            }
            if members.committed.is_empty() {
                return connection.rollback();
            }
            let next =
                self.take_member(members.committed.len(), started_at, |kind| matches!(kind, RequestKind::Grouped(_)));
            let Some((RequestKind::Grouped(next_steps), next_reply)) = next else { break };
            (steps, reply) = (next_steps, next_reply);
        }
        members.send_replies(self.record_result(connection.commit()));
    }

    /// Runs one transaction in a savepoint. False if the whole group is lost.
    fn run_member(
        &self,
        connection: &mut WriteConnection,
        steps: StepQueue,
        begin_reply: Reply,
        members: &mut EndedMembers,
    ) -> bool {
        if let Err(error) = connection.open_savepoint() {
            let _ = begin_reply.send(Err(error.into()));
            return false;
        }
        let _ = begin_reply.send(Ok(()));
        let is_first = members.committed.is_empty();
        let deadline = (!is_first).then(|| Instant::now() + MEMBER_TIMEOUT);
        match self.run_steps(connection, &steps, deadline) {
            TransactionEnd::Commit(reply) => {
                members.committed.push(reply);
                return connection.release_savepoint().is_ok();
            }
            TransactionEnd::RolledBack => {
                if !is_first {
                    steps.set_group_aborted();
                }
                return false;
            }
            TransactionEnd::Rollback(reply) if is_first => drop(reply.send(Ok(()))),
            TransactionEnd::Rollback(reply) => members.rolled_back.push(reply),
            TransactionEnd::Dropped | TransactionEnd::TimedOut => {}
        }
        connection.rollback_savepoint().is_ok()
    }

    /// Claims the next request, if it `is_member` and the group has capacity.
    fn take_member(
        &mut self,
        member_count: usize,
        started_at: Instant,
        is_member: fn(&RequestKind) -> bool,
    ) -> Option<(RequestKind, Reply)> {
        while member_count < MAX_GROUP_SIZE && started_at.elapsed() < MAX_GROUP_DURATION {
            let request = self.requests.try_recv().ok()?;
            if !is_member(&request.kind) {
                self.next_request = Some(request);
                break;
            }
            if request.claim() {
                return Some((request.kind, request.reply));
            }
        }
        None
    }
}

fn send_shared_result(replies: Vec<Reply>, result: Result<(), StoreError>) {
    let create_error = result.err().map(share_error);
    for reply in replies {
        let _ = reply.send(create_error.as_ref().map_or(Ok(()), |create_error| Err(create_error())));
    }
}

fn send_group_aborted(replies: impl IntoIterator<Item = Reply>) {
    for reply in replies {
        let _ = reply.send(Err(StoreError::GroupAborted));
    }
}
