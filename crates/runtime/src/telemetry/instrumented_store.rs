//! The one decorator around a handle's store. It gives each call a timeout, a span and a metric.

use super::timed_transaction::TimedTransaction;
use futures_util::future::poll_immediate;
use sendoff_core::{Decorated, Envelope, OutboxId, Store, StoreDecorator, StoreError, Transaction, TransactionKind};
use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};
use tracing::Instrument;

/// How long a store call may take before its connection counts as lost.
pub(crate) const STORE_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout of the methods that may have to work through a whole backlog first.
pub(super) const BACKLOG_TIMEOUT: Duration = Duration::from_secs(900);
const BACKLOG_METHODS: [&str; 5] =
    ["get_bounds", "poll_entries", "find_entries", "find_position_before", "update_consumer"];

struct InstrumentedStore(Arc<dyn Store>);

pub(crate) fn instrument_store(store: Arc<dyn Store>) -> Arc<dyn Store> {
    Arc::new(Decorated(InstrumentedStore(store)))
}

impl StoreDecorator for InstrumentedStore {
    fn get_inner(&self) -> &dyn Store {
        &*self.0
    }

    async fn intercept<T: Send>(
        &self,
        operation: &'static str,
        call: impl Future<Output = Result<T, StoreError>> + Send,
    ) -> Result<T, StoreError> {
        let timeout = if BACKLOG_METHODS.contains(&operation) { BACKLOG_TIMEOUT } else { STORE_TIMEOUT };
        let started_at = Instant::now();
        let span = tracing::debug_span!("sendoff.store", operation);
        let result = run_with_timeout(timeout, operation, call).instrument(span).await;
        metrics::histogram!("sendoff_store_seconds", "operation" => operation).record(started_at.elapsed());
        result?
    }

    /// It has no timeout, because it may wait for another process's migration.
    async fn migrate(&self) -> Result<(), StoreError> {
        self.0.migrate().await
    }

    /// Publishing has its own span and metrics.
    async fn begin(&self, kind: TransactionKind) -> Result<Box<dyn Transaction>, StoreError> {
        let transaction = run_with_timeout(STORE_TIMEOUT, "begin", self.0.begin(kind)).await??;
        Ok(Box::new(TimedTransaction::new(transaction)))
    }

    async fn append_events(&self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
        run_with_timeout(get_stage_timeout(events), "append_events", self.0.append_events(events)).await?
    }
}

/// Adds 1 µs for each byte and 1 ms for each event, so that no batch is too large to be staged.
pub(crate) fn get_stage_timeout(events: &[Envelope]) -> Duration {
    STORE_TIMEOUT + Duration::from_micros(events.iter().map(|event| event.size() as u64 + 1000).sum())
}

/// The error is the timeout.
pub(crate) async fn run_with_timeout<T>(
    timeout: Duration,
    operation: &'static str,
    call: impl Future<Output = T>,
) -> Result<T, StoreError> {
    let mut call = pin!(call);
    // A call that completes at once needs no timer, and so no Tokio runtime.
    if let Some(output) = poll_immediate(&mut call).await {
        return Ok(output);
    }
    let create_error = |_| StoreError::Unavailable(format!("no answer to `{operation}` in {timeout:.0?}").into());
    tokio::time::timeout(timeout, call).await.map_err(create_error)
}
