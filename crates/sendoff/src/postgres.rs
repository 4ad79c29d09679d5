//! The PostgreSQL store, and the sqlx that it is built on.

use crate::{Error, Sendoff, UnitOfWork};
pub use sendoff_postgres::*;

/// A handle on the application's own pool, with the default settings.
pub async fn from_pool(pool: sqlx::PgPool) -> Result<Sendoff, Error> {
    Ok(Sendoff::new(PostgresStore::from_pool(pool).await?))
}

/// Lends a unit of work's connection.
pub trait PostgresUnit {
    /// The connection, for your own SQL in this transaction. An error if the store is not PostgreSQL.
    fn postgres(&mut self) -> Result<&mut sqlx::PgConnection, Error>;
}

impl PostgresUnit for UnitOfWork {
    fn postgres(&mut self) -> Result<&mut sqlx::PgConnection, Error> {
        Ok(self.adapter::<PostgresTransaction>()?.connection())
    }
}
