use sendoff_core::{BoxError, StoreError};
use sendoff_sqlite::driver::convert_driver_error;
use std::borrow::Borrow;

/// sqlx's error on SQLite, which SeaORM wraps in an `Arc`.
pub(crate) fn convert_error(error: impl Borrow<sqlx::Error> + Into<BoxError>) -> StoreError {
    let Some(database_error) = error.borrow().as_database_error() else { return StoreError::Unavailable(error.into()) };
    let result_code = database_error.code().and_then(|code| code.parse().ok());
    let message = database_error.message().to_owned();
    convert_driver_error(result_code, &message, error.into())
}
