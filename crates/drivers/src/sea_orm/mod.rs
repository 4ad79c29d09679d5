//! SeaORM has one transaction type for every database, so the backend is selected at run time.

#[cfg(feature = "sea-orm-postgres")]
mod postgres;
#[cfg(feature = "sea-orm-sqlite")]
mod sqlite;

#[cfg(feature = "sea-orm-postgres")]
use postgres::PostgresDriver;
use sea_orm::{ConnectionTrait, DatabaseTransaction, DbBackend, DbErr, RuntimeErr, Statement, sqlx};
use sendoff_core::StoreError;
#[cfg(feature = "sea-orm-sqlite")]
use sqlite::SqliteDriver;
use std::sync::Arc;

macro_rules! call_backend {
    ($transaction:expr, $store:expr, $method:ident $arguments:tt) => {
        match $transaction.get_database_backend() {
            #[cfg(feature = "sea-orm-postgres")]
            DbBackend::Postgres => call_postgres!($transaction, $store, $method $arguments),
            #[cfg(feature = "sea-orm-sqlite")]
            DbBackend::Sqlite => call_sqlite!($transaction, $store, $method $arguments),
            backend => Err(StoreError::Misconfigured(format!(
                "this SeaORM transaction is on {backend:?}; sendoff's features are `sea-orm-postgres` and `sea-orm-sqlite`"
            ))),
        }
    };
}

implement_joined!(call_backend => DatabaseTransaction, &DatabaseTransaction);

async fn query_text(transaction: &DatabaseTransaction, statement: Statement) -> Result<String, DbErr> {
    let row = transaction.query_one_raw(statement).await?;
    row.ok_or_else(|| DbErr::RecordNotFound("the statement returned no row".to_owned()))?.try_get_by_index(0)
}

fn convert_error(error: DbErr, convert_sqlx_error: fn(Arc<sqlx::Error>) -> StoreError) -> StoreError {
    match error {
        DbErr::Conn(RuntimeErr::SqlxError(error))
        | DbErr::Exec(RuntimeErr::SqlxError(error))
        | DbErr::Query(RuntimeErr::SqlxError(error)) => convert_sqlx_error(error),
        error => StoreError::Rejected(error.into()),
    }
}
