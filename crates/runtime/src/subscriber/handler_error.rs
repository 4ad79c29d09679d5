//! How a handler reports a failure.

use sendoff_core::{BoxError, MAX_DELAY, PayloadError, error_chain, sanitize_text};
use std::{any::Any, borrow::Cow, error::Error, fmt, ops::Deref, sync::Arc, time::Duration};

/// What a handler returns.
pub type HandlerResult = Result<(), HandlerError>;

/// Why a handler did not handle its event.
///
/// `?` turns any error into a [retry](Self::retry), except a [`PayloadError`]: a version that is too new is deferred
/// for an upgraded replica, and any other is [permanent](Self::permanent).
///
/// It keeps its meaning inside another error: convert it to an `anyhow::Error`, or make it the source of your own.
#[derive(Debug, Clone)]
pub struct HandlerError {
    pub(crate) kind: ErrorKind,
    pub(crate) text: Cow<'static, str>,
    /// The original error, in which the store may find a conflict.
    pub(crate) cause: Option<Arc<dyn Error + Send + Sync>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    Retry,
    Permanent,
    Later(Duration),
    /// Only newer code can handle the event.
    TooNew,
    Unavailable,
    /// The cause may be the event or an outage. It is retried indefinitely, and spends no attempt.
    Undiagnosed,
    PauseTenant(Duration),
    /// Its isolated attempts crashed the process. They were counted before they ran.
    Crashed,
    /// The event has no result of its own. If `runs_alone`, it shared a failure, and running alone shows the cause.
    Untried {
        runs_alone: bool,
    },
}

impl ErrorKind {
    pub fn spends_attempt(self) -> bool {
        matches!(self, Self::Retry | Self::Permanent)
    }

    pub fn is_untried(self) -> bool {
        matches!(self, Self::Untried { .. })
    }
}

impl HandlerError {
    pub(crate) const UNTRIED: Self =
        Self { kind: ErrorKind::Untried { runs_alone: false }, text: Cow::Borrowed(""), cause: None };
    pub(crate) const RETRY_ALONE: Self =
        Self { kind: ErrorKind::Untried { runs_alone: true }, text: Cow::Borrowed(""), cause: None };

    pub(crate) fn new(kind: ErrorKind, text: &str) -> Self {
        Self { kind, text: sanitize_text(text).into(), cause: None }
    }

    pub(super) fn from_cause(kind: ErrorKind, cause: BoxError) -> Self {
        let error = Self::new(kind, &error_chain(&*cause));
        Self { cause: Some(Arc::new(Cause(ClassifiedError { kind, source: cause }))), ..error }
    }

    /// Converts the error that a handler returned.
    pub(super) fn from_returned<E: Into<Self> + 'static>(error: E) -> Self {
        let mut error = Some(error);
        // anyhow's conversion to a `BoxError` hides the type of the outermost error, which may be a `PayloadError` or
        // a driver's conflict.
        if let Some(error) = (&mut error as &mut dyn Any).downcast_mut().and_then(Option::<anyhow::Error>::take) {
            return error.reallocate_into_boxed_dyn_error_without_backtrace().into();
        }
        error.expect("only an `anyhow::Error` is taken").into()
    }

    /// Spend an attempt, and try again after the backoff.
    pub fn retry(error: impl Into<BoxError>) -> Self {
        Self::from_cause(ErrorKind::Retry, error.into())
    }

    /// No retry can help: make it a dead letter now.
    pub fn permanent(error: impl Into<BoxError>) -> Self {
        Self::from_cause(ErrorKind::Permanent, error.into())
    }

    /// Run again after `delay`, without spending an attempt. The event's key waits meanwhile.
    pub fn later(delay: Duration) -> Self {
        Self::from_cause(ErrorKind::Later(delay.min(MAX_DELAY)), "deferred by its handler".into())
    }

    /// No event could be handled now. The whole subscriber waits and tries again, without spending an attempt.
    pub fn unavailable(error: impl Into<BoxError>) -> Self {
        Self::from_cause(ErrorKind::Unavailable, error.into())
    }

    /// No event of this one's tenant could be handled for `duration`, as after an HTTP 429. They wait in every process,
    /// without spending an attempt, and other tenants go on. On a bus, they do so only until the paused tenant's messages
    /// fill the replica's window.
    ///
    /// From a batch handler that fails as a whole, it pauses the tenant of every event in the batch.
    pub fn pause_tenant(duration: Duration) -> Self {
        // With no pause, the event would run again at once, indefinitely.
        let duration = duration.clamp(Duration::from_millis(10), MAX_DELAY);
        Self::from_cause(ErrorKind::PauseTenant(duration), "its tenant was paused by the handler".into())
    }

    /// One result for each of `event_count` events that failed together.
    pub(crate) fn repeat_for(self, event_count: usize) -> Vec<HandlerResult> {
        let is_cause_unknown = event_count > 1
            && (self.kind.spends_attempt() || matches!(self.kind, ErrorKind::TooNew | ErrorKind::Undiagnosed));
        vec![Err(if is_cause_unknown { Self::RETRY_ALONE } else { self }); event_count]
    }
}

impl<E: Into<BoxError>> From<E> for HandlerError {
    fn from(error: E) -> Self {
        let boxed = error.into();
        let error: &(dyn Error + 'static) = &*boxed;
        let kind = std::iter::successors(Some(error), |&error| error.source()).find_map(classify_error);
        Self::from_cause(kind.unwrap_or(ErrorKind::Retry), boxed)
    }
}

/// The kind that `error` itself, not its source, declares.
fn classify_error(error: &(dyn Error + 'static)) -> Option<ErrorKind> {
    match error.downcast_ref() {
        Some(PayloadError::TooNew { .. }) => Some(ErrorKind::TooNew),
        Some(_) => Some(ErrorKind::Permanent),
        None => error.downcast_ref::<ClassifiedError>().map(|classified| classified.kind),
    }
}

impl From<HandlerError> for anyhow::Error {
    fn from(error: HandlerError) -> Self {
        error.cause.map_or_else(|| Self::msg(error.text), Self::new)
    }
}

/// `HandlerError` cannot implement `Error`, which would conflict with its `From`. With this, thiserror accepts it as a
/// `#[source]`, `#[from]` or `transparent` field.
impl Deref for HandlerError {
    type Target = dyn Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        // Only the engine's own errors have no cause, and handlers never see those.
        self.cause.as_deref().unwrap_or(&fmt::Error)
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Keeps the [`ClassifiedError`] one step down the chain. A transparent wrapper exposes only an error's source.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Cause(#[source] ClassifiedError);

#[derive(Debug, thiserror::Error)]
#[error("{source}")]
struct ClassifiedError {
    kind: ErrorKind,
    source: BoxError,
}
