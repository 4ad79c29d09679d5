//! A loop that sends the entries of any [`OutboxRepository`] to a broker.

mod runner;
mod send_queue;

use super::OutboxRepository;
use crate::{BoxError, Envelope, Error, MAX_DELAY, error_chain};
use runner::Runner;
use std::{fmt, pin::pin, time::Duration};

/// The settings of a loop that claims pending entries, sends each, and marks it. Several may share one outbox.
///
/// Each entry is sent at least once, in no guaranteed order. A failed send counts against its entry only if the broker
/// seems available, so that an outage only delays entries:
///
/// - Another entry was sent successfully just after this one's previous failure.
/// - Or it already has a counted failure, and every entry that failed since the last success has one too.
///
/// A failure with no later success looks like an outage, so that entry stays pending until another is sent. Return
/// [`SendError::permanent`] where the broker says that the event is at fault.
///
/// ```
/// use sendoff_core::{OutboxRepository, repositories::DrainLoop};
/// # struct Client;
/// # impl Client { async fn publish(&self, _: &str) -> std::io::Result<()> { Ok(()) } }
///
/// fn spawn_drain(outbox: impl OutboxRepository + 'static, client: Client, shutdown: impl Future + Send + 'static) {
///     tokio::spawn(async move {
///         let send = async |event: sendoff_core::Envelope| Ok(client.publish(event.payload()).await?);
///         DrainLoop::default().run(&outbox, send, shutdown).await
///     });
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DrainLoop {
    /// The most entries that one claim returns; 100 by default.
    pub batch_size: usize,
    /// How long a claim hides an entry from other loops, and so delays it after a crash; 60 s by default.
    pub hold: Duration,
    /// A send that takes longer has failed; 30 s by default.
    pub send_timeout: Duration,
    /// The wait while there is nothing to send; 250 ms by default.
    pub poll_interval: Duration,
    /// The counted failures after which an entry is marked as failed; 10 by default.
    pub max_attempts: u32,
    /// The wait after a first failure, which doubles with each further one; 100 ms by default.
    pub min_backoff: Duration,
    /// The longest wait after a failure; 30 s by default.
    pub max_backoff: Duration,
}

impl Default for DrainLoop {
    fn default() -> Self {
        Self {
            batch_size: 100,
            hold: Duration::from_secs(60),
            send_timeout: Duration::from_secs(30),
            poll_interval: Duration::from_millis(250),
            max_attempts: 10,
            min_backoff: Duration::from_millis(100),
            max_backoff: Duration::from_secs(30),
        }
    }
}

impl DrainLoop {
    /// Runs until `shutdown` completes. It then sends the rest of its batch, unless a send fails, and marks what it sent.
    ///
    /// `send` is cloned for each call. It may own a client that is cheap to clone, or borrow any other.
    ///
    /// It retries while the outbox is [unavailable or busy](crate::StoreError::is_transient), and returns any other error.
    pub async fn run(
        &self,
        outbox: &dyn OutboxRepository,
        send: impl AsyncFn(Envelope) -> Result<(), SendError> + Clone,
        shutdown: impl Future,
    ) -> Result<(), Error> {
        self.validate()?;
        Runner::new(self, outbox, send, pin!(shutdown)).run().await
    }

    fn validate(&self) -> Result<(), Error> {
        let zero_checks = [
            ("batch_size", self.batch_size == 0),
            ("hold", self.hold.is_zero()),
            ("send_timeout", self.send_timeout.is_zero()),
            ("poll_interval", self.poll_interval.is_zero()),
            ("max_attempts", self.max_attempts == 0),
            ("min_backoff", self.min_backoff.is_zero()),
            ("max_backoff", self.max_backoff.is_zero()),
        ];
        match zero_checks.into_iter().find(|&(_, is_zero)| is_zero) {
            Some((name, _)) => Err(Error::Misconfigured(format!("`DrainLoop::{name}` must be greater than zero"))),
            None => Ok(()),
        }
    }

    /// The wait after `failure_count` consecutive failures.
    fn compute_backoff(&self, failure_count: u32) -> Duration {
        let factor = 2_u32.saturating_pow(failure_count.saturating_sub(1));
        self.min_backoff.saturating_mul(factor).min(self.max_backoff).min(MAX_DELAY)
    }
}

/// Why a send failed. `?` converts any error into one that is retried.
#[derive(Debug, Clone)]
pub struct SendError {
    message: String,
    is_permanent: bool,
}

impl SendError {
    /// The broker will never accept this event. Its entry is marked as failed at once.
    pub fn permanent(error: impl Into<BoxError>) -> Self {
        Self { is_permanent: true, ..Self::from(error) }
    }
}

impl<E: Into<BoxError>> From<E> for SendError {
    fn from(error: E) -> Self {
        Self { message: error_chain(&*error.into()), is_permanent: false }
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
