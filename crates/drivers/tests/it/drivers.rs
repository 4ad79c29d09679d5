//! How each driver begins and ends a transaction.

use diesel::{Connection, connection::SimpleConnection};
use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};
use sea_orm::{ConnectionTrait, TransactionTrait};
use sendoff_core::{BoxError, async_trait};
use sendoff_drivers::Binding;
use sendoff_testkit::conformance::{Blocking, Driver};
use std::any::Any;
use tokio_postgres::NoTls;

/// A database for the driver whose transaction type is `T`.
pub struct Database<T> {
    pub url: String,
    _guard: Box<dyn Any + Send + Sync>,
    _transaction: std::marker::PhantomData<fn() -> T>,
}

impl<T> Database<T> {
    pub fn new(url: String, guard: impl Any + Send + Sync) -> Self {
        Self { url, _guard: Box::new(guard), _transaction: std::marker::PhantomData }
    }
}

macro_rules! implement_driver {
    ($type:ty, begin: |$url:ident| $begin:expr, execute: |$transaction:ident, $sql:ident| $execute:expr,
     commit: $commit:expr, rollback: $rollback:expr) => {
        #[async_trait]
        #[allow(unused_mut, reason = "some drivers end a transaction through `&mut`")]
        impl Driver for Database<$type> {
            type Adapter = Binding;
            type Transaction = $type;

            async fn begin(&self) -> Result<$type, BoxError> {
                let $url = self.url.as_str();
                Ok($begin)
            }

            async fn commit(mut $transaction: $type) -> Result<(), BoxError> {
                Ok($commit?)
            }

            async fn rollback(mut $transaction: $type) -> Result<(), BoxError> {
                Ok($rollback?)
            }

            async fn execute($transaction: &mut $type, $sql: &str) -> Result<(), BoxError> {
                $execute?;
                Ok(())
            }
        }
    };
}

pub type TokioPostgres = tokio_postgres::Transaction<'static>;
pub type Deadpool = deadpool_postgres::Transaction<'static>;
pub type DieselPostgres = Blocking<diesel::PgConnection>;
pub type DieselSqlite = Blocking<diesel::SqliteConnection>;
pub type SqlxSqlite = sqlx::Transaction<'static, sqlx::Sqlite>;

// These two borrow their client, which the rules have no place for. Its connection ends with the test's runtime.
implement_driver!(
    TokioPostgres,
    begin: |url| {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
        tokio::spawn(connection);
        Box::leak(Box::new(client)).transaction().await?
    },
    execute: |transaction, sql| transaction.batch_execute(sql).await,
    commit: transaction.commit().await,
    rollback: transaction.rollback().await
);

implement_driver!(
    Deadpool,
    begin: |url| {
        let pool = deadpool_postgres::Pool::builder(deadpool_postgres::Manager::new(url.parse()?, NoTls)).build()?;
        Box::leak(Box::new(pool.get().await?)).transaction().await?
    },
    execute: |transaction, sql| transaction.batch_execute(sql).await,
    commit: transaction.commit().await,
    rollback: transaction.rollback().await
);

implement_driver!(
    AsyncPgConnection,
    begin: |url| {
        let mut connection = AsyncPgConnection::establish(url).await?;
        connection.batch_execute("begin").await?;
        connection
    },
    execute: |connection, sql| connection.batch_execute(sql).await,
    commit: connection.batch_execute("commit").await,
    rollback: connection.batch_execute("rollback").await
);

implement_driver!(
    DieselPostgres,
    begin: |url| begin_blocking(url, "begin")?,
    execute: |connection, sql| connection.0.batch_execute(sql),
    commit: connection.0.batch_execute("commit"),
    rollback: connection.0.batch_execute("rollback")
);

implement_driver!(
    DieselSqlite,
    begin: |url| begin_blocking(url.trim_start_matches("sqlite://"), "pragma busy_timeout = 5000; begin")?,
    execute: |connection, sql| connection.0.batch_execute(sql),
    commit: connection.0.batch_execute("commit"),
    rollback: connection.0.batch_execute("rollback")
);

implement_driver!(
    sea_orm::DatabaseTransaction,
    begin: |url| sea_orm::Database::connect(url).await?.begin().await?,
    execute: |transaction, sql| transaction.execute_unprepared(sql).await,
    commit: transaction.commit().await,
    rollback: transaction.rollback().await
);

implement_driver!(
    SqlxSqlite,
    begin: |url| sqlx::SqlitePool::connect(url).await?.begin().await?,
    execute: |transaction, sql| sqlx::query(sqlx::AssertSqlSafe(sql)).execute(&mut **transaction).await,
    commit: transaction.commit().await,
    rollback: transaction.rollback().await
);

fn begin_blocking<C: Connection>(url: &str, sql: &str) -> Result<Blocking<C>, BoxError> {
    let mut connection = C::establish(url)?;
    connection.batch_execute(sql)?;
    Ok(Blocking(connection))
}
