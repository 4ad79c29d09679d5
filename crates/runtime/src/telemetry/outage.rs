use sendoff_core::error_chain;
use std::{
    error::Error,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// A failure this soon after the last one belongs to the same outage, even if a call succeeded in between.
const MIN_RECOVERY_TIME: Duration = Duration::from_secs(2);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// Logs the start and the end of a dependency's outage, instead of every failed call.
pub(crate) struct Outage {
    /// What fails, as the subject of a sentence.
    operation: String,
    last_failure: Mutex<Option<LastFailure>>,
    /// Whether `last_failure` is `Some`, for callers that ask after every event. Written under its lock.
    is_active: AtomicBool,
}

struct LastFailure {
    error: String,
    failed_at: Instant,
    logged_at: Instant,
}

impl Outage {
    pub fn new(operation: impl Into<String>) -> Self {
        Self { operation: operation.into(), last_failure: Mutex::default(), is_active: AtomicBool::new(false) }
    }

    fn lock_last_failure(&self) -> MutexGuard<'_, Option<LastFailure>> {
        self.last_failure.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record_failure(&self, error: String) {
        let mut last_failure = self.lock_last_failure();
        let now = Instant::now();
        let logged_at = last_failure.as_ref().map(|last| last.logged_at).filter(|at| at.elapsed() < LOG_INTERVAL);
        if logged_at.is_none() {
            tracing::warn!(%error, "{} failed; retrying", self.operation);
        }
        *last_failure = Some(LastFailure { error, failed_at: now, logged_at: logged_at.unwrap_or(now) });
        self.is_active.store(true, Relaxed);
    }

    pub fn record_error(&self, error: &(dyn Error + 'static)) {
        self.record_failure(error_chain(error));
    }

    /// Records a failure, and passes a success on without ending the outage.
    pub fn record_result<T>(&self, result: Result<T, impl Error + 'static>) -> Option<T> {
        result.map_err(|error| self.record_error(&error)).ok()
    }

    /// One of several kinds of call succeeded, while another may still be failing.
    pub fn record_success(&self) {
        self.end_if(|failed_at| failed_at.elapsed() >= MIN_RECOVERY_TIME);
    }

    /// The kind of call that was failing succeeded. That proves nothing if it started before the last failure.
    pub fn record_recovery(&self, started_at: Instant) {
        self.end_if(|failed_at| failed_at <= started_at);
    }

    fn end_if(&self, is_over: impl FnOnce(Instant) -> bool) {
        let mut last_failure = self.lock_last_failure();
        if last_failure.take_if(|last| is_over(last.failed_at)).is_some() {
            self.is_active.store(false, Relaxed);
            tracing::info!("{} succeeds again", self.operation);
        }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    /// The latest error, while the outage lasts.
    pub fn get_error(&self) -> Option<String> {
        self.lock_last_failure().as_ref().map(|last| last.error.clone())
    }
}
