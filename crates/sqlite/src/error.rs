use crate::schema;
use rusqlite::ErrorCode;
use sendoff_core::{BoxError, Conflict, StoreError};
use std::sync::Arc;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Lets `?` take the driver's errors, for which this crate cannot give [`StoreError`] a conversion.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        StoreError::Unavailable(error.into()).into()
    }
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        use rusqlite::Error::{FromSqlConversionFailure, IntegralValueOutOfRange, InvalidColumnType, Utf8Error};
        match error {
            Error::Store(error) => error,
            Error::Sqlite(
                error @ (FromSqlConversionFailure(..)
                | IntegralValueOutOfRange(..)
                | InvalidColumnType(..)
                | Utf8Error(..)),
            ) => Self::Corrupt(error.into()),
            Error::Sqlite(error) => {
                convert_driver_error(error.sqlite_extended_error_code(), &error.to_string(), error.into())
            }
        }
    }
}

/// A driver's error for one of the store's statements, by SQLite's result code and message.
pub fn convert_driver_error(result_code: Option<i32>, message: &str, source: BoxError) -> StoreError {
    // SQLite has no code for a missing table, only this text.
    if message.starts_with("no such table: sendoff_") {
        return StoreError::SchemaBehind { found: 0, required: schema::VERSION, schema: None };
    }
    classify_result_code(result_code)(source)
}

/// Classifies the error of any statement, the store's or the application's, by what the caller does next.
pub(crate) fn classify_error(error: rusqlite::Error) -> StoreError {
    classify_result_code(error.sqlite_extended_error_code())(error.into())
}

fn classify_result_code(result_code: Option<i32>) -> fn(BoxError) -> StoreError {
    use ErrorCode::*;
    match result_code.map(|code| rusqlite::ffi::Error::new(code).code) {
        Some(DatabaseBusy | DatabaseLocked) => StoreError::Busy,
        Some(
            DiskFull
            | SystemIoFailure
            | ReadOnly
            | CannotOpen
            | PermissionDenied
            | OutOfMemory
            | FileLockingProtocolFailed,
        ) => StoreError::Unavailable,
        Some(DatabaseCorrupt | NotADatabase) => StoreError::Corrupt,
        _ => StoreError::Rejected,
    }
}

pub(crate) fn classify_conflict(error: &(dyn std::error::Error + 'static)) -> Option<Conflict> {
    // This is the source of a `rusqlite::Error`, and can be downcast even if a wrapper hides that one's type.
    let code = error.downcast_ref::<rusqlite::ffi::Error>()?.code;
    matches!(code, ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked).then_some(Conflict::LockTimeout)
}

/// Returns a function that copies `error`, for each caller of a commit that failed.
pub(crate) fn share_error(error: StoreError) -> impl Fn() -> StoreError {
    let (create_variant, source): (fn(BoxError) -> StoreError, BoxError) = match error {
        StoreError::Unavailable(source) => (StoreError::Unavailable, source),
        StoreError::Busy(source) => (StoreError::Busy, source),
        StoreError::Corrupt(source) => (StoreError::Corrupt, source),
        StoreError::Rejected(source) => (StoreError::Rejected, source),
        other => (StoreError::Rejected, other.into()),
    };
    let source: Arc<dyn std::error::Error + Send + Sync> = source.into();
    move || create_variant(Box::new(source.clone()))
}

pub(crate) fn create_corrupt_error(cause: impl Into<BoxError>) -> Error {
    StoreError::Corrupt(cause.into()).into()
}

pub(crate) fn create_closed_error() -> StoreError {
    StoreError::Unavailable("the SQLite store was closed".into())
}
