//! The I/O of a drain loop. A round claims entries, sends those that are due, and marks them.

use super::{
    DrainLoop, SendError,
    send_queue::{FailureAction, SendQueue},
};
use crate::{Envelope, Error, MAX_DELAY, OutboxId, OutboxRepository, StoreError, error_chain};
use std::{future::poll_fn, pin::Pin, task::Poll, time::Duration};
use tokio::time::{Instant, timeout};

/// The shutdown future, which must not be polled after it has completed.
struct Shutdown<'a, F> {
    signal: Pin<&'a mut F>,
    is_requested: bool,
}

impl<F: Future> Shutdown<'_, F> {
    async fn poll_requested(&mut self) -> bool {
        if !self.is_requested {
            self.is_requested = poll_fn(|context| Poll::Ready(self.signal.as_mut().poll(context).is_ready())).await;
        }
        self.is_requested
    }

    async fn sleep(&mut self, duration: Duration) {
        if duration.is_zero() {
            // An outbox and a sender that never wait would starve the other tasks.
            tokio::task::yield_now().await;
        } else if !self.is_requested {
            self.is_requested = timeout(duration, &mut self.signal).await.is_ok();
        }
    }
}

enum RoundOutcome {
    /// At least one entry was sent or marked as failed.
    Progressed,
    /// There was nothing to send, or only entries that have their own backoff.
    Idle,
    /// Every send failed. This is the last error.
    BrokerUnavailable(SendError),
}

pub(super) struct Runner<'a, S, F> {
    settings: &'a DrainLoop,
    outbox: &'a dyn OutboxRepository,
    send: S,
    shutdown: Shutdown<'a, F>,
    queue: SendQueue<'a>,
    /// Sent, and not yet marked as published.
    sent_ids: Vec<OutboxId>,
    /// The last claim returned a full batch.
    has_backlog: bool,
    /// The backoffs since the last successful send, and when the last one ends.
    backoff_count: u32,
    backoff_ends_at: Instant,
}

impl<'a, S: AsyncFn(Envelope) -> Result<(), SendError> + Clone, F: Future> Runner<'a, S, F> {
    pub fn new(settings: &'a DrainLoop, outbox: &'a dyn OutboxRepository, send: S, signal: Pin<&'a mut F>) -> Self {
        Self {
            settings,
            outbox,
            send,
            shutdown: Shutdown { signal, is_requested: false },
            queue: SendQueue::new(settings),
            sent_ids: Vec::new(),
            has_backlog: false,
            backoff_count: 0,
            backoff_ends_at: Instant::now(),
        }
    }

    pub async fn run(mut self) -> Result<(), Error> {
        let mut store_error_count = 0_u32;
        while !self.shutdown.poll_requested().await {
            let is_backing_off = Instant::now() < self.backoff_ends_at;
            let delay = match self.run_round(is_backing_off).await {
                Ok(outcome) => {
                    store_error_count = 0;
                    self.update_backoff(outcome, is_backing_off)
                }
                Err(Error::Store(error)) if error.is_transient() || matches!(error, StoreError::HistoryChanged) => {
                    store_error_count = store_error_count.saturating_add(1);
                    let delay = self.settings.compute_backoff(store_error_count);
                    tracing::warn!("a drain loop's outbox failed; retrying in {delay:?}: {}", error_chain(&error));
                    delay
                }
                Err(error) => return Err(error),
            };
            self.shutdown.sleep(delay).await;
        }
        self.mark_sent_entries().await
    }

    /// Returns the delay before the next round.
    fn update_backoff(&mut self, outcome: RoundOutcome, is_backing_off: bool) -> Duration {
        let now = Instant::now();
        match outcome {
            RoundOutcome::Progressed => (self.backoff_count, self.backoff_ends_at) = (0, now),
            RoundOutcome::BrokerUnavailable(error) if !is_backing_off => {
                self.backoff_count = self.backoff_count.saturating_add(1);
                let backoff = self.settings.compute_backoff(self.backoff_count);
                self.backoff_ends_at = now + backoff;
                tracing::warn!("a drain loop's `send` failed; retrying in {backoff:?}: {error}");
            }
            _ if self.backoff_ends_at <= now => return self.settings.poll_interval,
            _ => {}
        }
        let remaining = self.backoff_ends_at - now;
        // The cause may be one entry and not an outage, so new entries do not wait for the backoff.
        if self.has_backlog { remaining } else { remaining.min(self.settings.poll_interval) }
    }

    async fn run_round(&mut self, is_backing_off: bool) -> Result<RoundOutcome, Error> {
        self.mark_sent_entries().await?;
        self.claim_entries().await?;
        let mut outcome = RoundOutcome::Idle;
        for (index, id) in self.queue.start_round(Instant::now(), is_backing_off).into_iter().enumerate() {
            let (event, claim_expires_at) = self.queue.get_event(id);
            // Another loop may have the entry by now. The first is sent regardless, so that a short `hold` cannot stall.
            if index > 0 && claim_expires_at <= Instant::now() {
                break;
            }
            let Err(error) = self.send_event(event).await else {
                self.queue.record_success(id);
                self.sent_ids.push(id);
                outcome = RoundOutcome::Progressed;
                continue;
            };
            match self.queue.record_failure(id, error.is_permanent, Instant::now()) {
                FailureAction::IncrementRetry => _ = self.outbox.increment_retry(id, &error.message).await?,
                FailureAction::MarkFailed => {
                    tracing::warn!(outbox_id = id, "a drain loop is marking an entry as failed: {error}");
                    _ = self.outbox.mark_failed(id, &error.message).await?;
                    outcome = RoundOutcome::Progressed;
                }
                FailureAction::Wait if matches!(outcome, RoundOutcome::Progressed) => {}
                FailureAction::Wait => outcome = RoundOutcome::BrokerUnavailable(error),
            }
            if self.shutdown.poll_requested().await {
                break;
            }
        }
        self.mark_sent_entries().await?;
        Ok(outcome)
    }

    async fn claim_entries(&mut self) -> Result<(), Error> {
        let started_at = Instant::now();
        let hold = self.settings.hold.min(MAX_DELAY);
        while self.queue.needs_claim(started_at) {
            let entries = self.outbox.claim_pending_events(self.settings.batch_size, hold).await?;
            self.has_backlog = entries.len() >= self.settings.batch_size;
            let new_count = self.queue.add_claimed(entries, Instant::now() + hold);
            if !self.has_backlog || new_count > 0 {
                // Claims return the oldest first, so another loop has whichever expired entries did not come back.
                self.queue.remove_expired(started_at);
                break;
            }
        }
        Ok(())
    }

    async fn send_event(&mut self, event: Envelope) -> Result<(), SendError> {
        let send_timeout = self.settings.send_timeout;
        let result = timeout(send_timeout, call_once(self.send.clone(), event)).await;
        result.unwrap_or_else(|_| Err(format!("`send` exceeded the `send_timeout` of {send_timeout:?}").into()))
    }

    async fn mark_sent_entries(&mut self) -> Result<(), Error> {
        if !self.sent_ids.is_empty() {
            // Any other result than `Done` means that another caller has changed the entry, which leaves nothing to do.
            self.outbox.mark_many_published(&self.sent_ids).await?;
            self.sent_ids.clear();
        }
        Ok(())
    }
}

/// The compiler cannot prove that a call through `AsyncFn` is `Send` if the closure holds a reference. It can for this.
async fn call_once<T>(send: impl AsyncFnOnce(Envelope) -> T, event: Envelope) -> T {
    send(event).await
}
