//! The one handler that feeds every sink and bus. A relay is a durable subscriber, so it shares their order, leases,
//! limits, retries and dead letters.

use super::{ErrorKind, HandlerError, HandlerResult, RetryPolicy, Subscriber, SubscriberConfig};
use crate::Error;
use sendoff_core::{Batching, Envelope, EventSink, SinkError, Start};
use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};
use tokio::time::{Instant, timeout};

/// Shorter than the handler's timeout, which would spend attempts.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_DEFERRAL: Duration = Duration::from_secs(1);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

type BatchResult = Result<Vec<HandlerResult>, HandlerError>;

/// Calls a sink, and turns its outcomes into a handler's.
pub(crate) struct SinkSender {
    sink: Arc<dyn EventSink>,
    /// The end of the latest [`SinkError::Throttled`], and that error.
    pause: Mutex<Option<(Instant, HandlerError)>>,
}

impl Subscriber {
    /// A relay: a durable subscriber that sends its events to `sink`, and marks each once the sink has acknowledged it.
    ///
    /// An outage of the sink spends no attempt. An event that the sink refuses gets 5 attempts, unless
    /// [`retry`](Self::retry) is called. A key has one event in flight at a time, so no event overtakes one that fails.
    pub fn relay(id: impl Into<String>, start: Start, sink: Arc<dyn EventSink>) -> Self {
        let batching = sink.get_batching();
        let sender = Arc::new(SinkSender::new(sink));
        let handler = move |events: Vec<Envelope>| {
            let sender = sender.clone();
            async move { run_with_send_timeout(sender.send_batch(&events)).await }
        };
        let mut relay = Self::batch(id, start, handler)
            .max_batch(batching.max_batch)
            .concurrency(batching.concurrency)
            .retry(RetryPolicy::for_relay())
            .no_backfill("a relay keeps no state");
        relay.config.sink_batching = Some(batching);
        relay
    }
}

/// Rejects the settings under which a relay could reorder a key, or spend attempts on an outage.
pub(super) fn validate_relay(config: &SubscriberConfig, batching: Batching) -> Result<(), Error> {
    let problem = if config.allows_key_runs {
        "cannot use `whole_keys`, because a sink may send a batch in any order".to_owned()
    } else if config.timeout <= SEND_TIMEOUT {
        format!("needs a `timeout` above {SEND_TIMEOUT:?}, or an outage would spend attempts")
    } else if config.max_batch > batching.max_batch.max(1) {
        format!("has a `max_batch` above its sink's limit of {}", batching.max_batch)
    } else {
        return Ok(());
    };
    Err(Error::Misconfigured(format!("the relay {:?} {problem}", config.id)))
}

/// A destination that does not answer is unavailable.
pub(crate) async fn run_with_send_timeout(send: impl Future<Output = BatchResult>) -> BatchResult {
    let outcome = timeout(SEND_TIMEOUT, send).await;
    outcome
        .map_err(|_| HandlerError::unavailable(format!("the destination does not answer within {SEND_TIMEOUT:?}")))?
}

impl SinkSender {
    pub fn new(sink: Arc<dyn EventSink>) -> Self {
        Self { sink, pause: Mutex::default() }
    }

    pub async fn send_batch(&self, events: &[Envelope]) -> BatchResult {
        if let Some((until, error)) = &*self.pause.lock().unwrap_or_else(PoisonError::into_inner)
            && Instant::now() < *until
        {
            return Err(error.clone());
        }
        let sent = self.sink.send(events).await.map_err(|error| self.classify_error(error))?;
        if sent.is_empty() || sent.len() > events.len() {
            let problem = format!("the sink returned {} results for {} events", sent.len(), events.len());
            return Err(HandlerError::unavailable(problem));
        }
        let mut results: Vec<_> = sent.into_iter().map(|it| it.map_err(|error| self.classify_error(error))).collect();
        results.resize(events.len(), Err(HandlerError::UNTRIED));
        Ok(results)
    }

    fn classify_error(&self, error: SinkError) -> HandlerError {
        match error {
            SinkError::Refused(cause) => HandlerError::retry(cause),
            SinkError::Failed(cause) => HandlerError::from_cause(ErrorKind::Undiagnosed, cause),
            SinkError::Deferred { retry_after, source } => {
                HandlerError::from_cause(ErrorKind::Later(retry_after.clamp(MIN_DEFERRAL, MAX_RETRY_AFTER)), source)
            }
            SinkError::Throttled { retry_after, .. } => {
                let (until, error) =
                    (Instant::now() + retry_after.min(MAX_RETRY_AFTER), HandlerError::unavailable(error));
                let mut pause = self.pause.lock().unwrap_or_else(PoisonError::into_inner);
                if pause.as_ref().is_none_or(|(earlier, _)| *earlier < until) {
                    *pause = Some((until, error.clone()));
                }
                error
            }
            SinkError::Unavailable(cause) => HandlerError::unavailable(cause),
            error => HandlerError::unavailable(error),
        }
    }
}
