//! Calls an application's hook for each stored dead letter, in a task that delivery never waits for.

use super::{HandlerError, HandlerResult, async_call::AsyncCall, run_user_code};
use crate::BoxFuture;
use futures_util::TryFutureExt;
use sendoff_core::{Envelope, SubscriberId};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_QUEUE_BYTES: usize = 64 << 20;
/// What a queued dead letter counts as at least, which bounds the queue at 16,384 of them.
const MIN_ENTRY_BYTES: usize = 4096;

/// A delivery that has become a dead letter, as [`Worker::on_dead_letter`](crate::Worker::on_dead_letter) reports it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The durable subscriber, bus subscriber or relay that failed.
    pub subscriber: SubscriberId,
    /// The event.
    pub event: Envelope,
    /// The number of attempts that were spent on it.
    pub attempts: u32,
    /// The last error.
    pub error: String,
    /// True if it is among the bus's dead letters, and false if it is among the store's.
    pub is_on_bus: bool,
}

#[derive(Clone)]
pub(crate) struct DeadLetterHook(Arc<dyn Fn(DeadLetter) -> BoxFuture<'static, HandlerResult> + Send + Sync>);

/// The permit is the dead letter's share of [`MAX_QUEUE_BYTES`].
type QueueEntry = (DeadLetter, OwnedSemaphorePermit);

#[derive(Clone)]
pub(crate) struct DeadLetterQueue {
    sender: mpsc::UnboundedSender<QueueEntry>,
    free_bytes: Arc<Semaphore>,
}

pub(crate) struct RunningHook {
    pub queue: DeadLetterQueue,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl DeadLetterHook {
    pub fn new<E: Into<HandlerError> + 'static>(hook: impl AsyncCall<(DeadLetter,), Output = Result<(), E>>) -> Self {
        Self(Arc::new(move |dead_letter| Box::pin(hook.start_call((dead_letter,)).map_err(E::into))))
    }

    pub fn spawn_task(self) -> RunningHook {
        let (sender, receiver) = mpsc::unbounded_channel();
        let stop = CancellationToken::new();
        let task = AbortOnDropHandle::new(tokio::spawn(self.run_calls(receiver, stop.clone())));
        let queue = DeadLetterQueue { sender, free_bytes: Arc::new(Semaphore::new(MAX_QUEUE_BYTES)) };
        RunningHook { queue, stop, task }
    }

    async fn run_calls(self, mut receiver: mpsc::UnboundedReceiver<QueueEntry>, stop: CancellationToken) {
        while let Some(Some(entry)) = stop.run_until_cancelled(receiver.recv()).await {
            self.call_hook(entry).await;
        }
        receiver.close();
        while let Some(entry) = receiver.recv().await {
            self.call_hook(entry).await;
        }
    }

    async fn call_hook(&self, (dead_letter, _permit): QueueEntry) {
        let (subscriber, event_id) = (dead_letter.subscriber.clone(), dead_letter.event.event_id());
        if let Err(error) = run_user_code(async { self.0(dead_letter).await }, CALL_TIMEOUT, || ()).await {
            tracing::error!(%subscriber, %event_id, error = ?error.text, "the dead-letter hook failed");
        }
    }
}

impl DeadLetterQueue {
    /// Never waits. Those that do not fit in the queue get no call.
    pub fn push_stored(&self, dead_letters: impl IntoIterator<Item = DeadLetter>) {
        let mut skipped_count = 0;
        for dead_letter in dead_letters {
            let size = (dead_letter.event.size() + dead_letter.error.len()).clamp(MIN_ENTRY_BYTES, MAX_QUEUE_BYTES);
            match self.free_bytes.clone().try_acquire_many_owned(size as u32) {
                // The receiver closes only after the subscribers have stopped.
                Ok(permit) => drop(self.sender.send((dead_letter, permit))),
                Err(_) => skipped_count += 1,
            }
        }
        if skipped_count > 0 {
            tracing::error!(skipped_count, "the dead-letter hook's queue is full; see `sendoff dlq list`");
        }
    }
}

impl RunningHook {
    /// Makes the queued calls, for up to `grace`.
    pub async fn stop_task(self, grace: Duration) {
        self.stop.cancel();
        if timeout(grace, self.task).await.is_err() {
            tracing::error!("stopped before the dead-letter hook had finished; see `sendoff dlq list`");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    #[tokio::test]
    async fn queue_is_bounded_and_stop_makes_the_queued_calls() {
        let call_count = Arc::new(AtomicUsize::new(0));
        let count_call = async |call_count: Arc<AtomicUsize>, _: DeadLetter| -> HandlerResult {
            call_count.fetch_add(1, Relaxed);
            Ok(())
        };
        let hook = DeadLetterHook::new(crate::with_state(call_count.clone(), count_call)).spawn_task();
        let dead_letter = DeadLetter {
            subscriber: "main".parse().unwrap(),
            event: Envelope::new("plain", &1).unwrap(),
            attempts: 1,
            error: "refused".to_owned(),
            is_on_bus: false,
        };
        hook.queue.push_stored(std::iter::repeat_n(dead_letter, 20_000));
        hook.stop_task(Duration::from_secs(3600)).await;
        assert_eq!(call_count.load(Relaxed), 16_384);
    }
}
