//! The SQLite store, and the rusqlite that it is built on.

use crate::{Error, Sendoff, UnitOfWork};
pub use sendoff_sqlite::*;

/// A handle on the file that the application's own connection has open, with the default settings.
pub fn from_connection(connection: &rusqlite::Connection) -> Result<Sendoff, Error> {
    Ok(Sendoff::new(SqliteStore::from_connection(connection)?))
}

/// Lends a unit of work's connection.
pub trait SqliteUnit {
    /// Runs your own SQL in this transaction, off the async threads. An error if the store is not SQLite.
    fn sqlite<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&rusqlite::Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> impl Future<Output = Result<T, Error>> + Send;
}

impl SqliteUnit for UnitOfWork {
    async fn sqlite<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&rusqlite::Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        Ok(self.adapter::<SqliteTransaction>()?.call(work).await?)
    }
}
