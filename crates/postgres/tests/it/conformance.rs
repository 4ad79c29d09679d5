use crate::support::*;
use sendoff_core::{BoxError, async_trait};
use sendoff_postgres::PostgresStore;
use sendoff_test_support::{PgBouncer, ScratchDatabase};
use sendoff_testkit::conformance::Driver;
use sqlx::{AssertSqlSafe, Executor, PgPool};

/// Begins transactions as an application does, and owns the servers of a test.
struct SqlxDriver {
    pool: PgPool,
    _pooler: Option<PgBouncer>,
    _database: ScratchDatabase,
}

#[async_trait]
impl Driver for SqlxDriver {
    type Adapter = PostgresStore;
    type Transaction = sqlx::PgTransaction<'static>;

    async fn begin(&self) -> Result<Self::Transaction, BoxError> {
        Ok(self.pool.begin().await?)
    }

    async fn commit(transaction: Self::Transaction) -> Result<(), BoxError> {
        Ok(transaction.commit().await?)
    }

    async fn rollback(transaction: Self::Transaction) -> Result<(), BoxError> {
        Ok(transaction.rollback().await?)
    }

    async fn execute(transaction: &mut Self::Transaction, sql: &str) -> Result<(), BoxError> {
        transaction.execute(AssertSqlSafe(sql)).await?;
        Ok(())
    }
}

async fn open_directly() -> (PostgresStore, SqlxDriver) {
    let (store, database) = create_store().await;
    let pool = store.pool().clone();
    (store, SqlxDriver { pool, _pooler: None, _database: database })
}

/// Also in a schema whose name needs quotes.
async fn open_through_pgbouncer() -> (PostgresStore, SqlxDriver) {
    let database = ScratchDatabase::new();
    let pooler = PgBouncer::start(&database.url());
    let store = open_migrated(&add_parameter(&pooler.url(), "schema", "Shop-events")).await;
    let pool = store.pool().clone();
    (store, SqlxDriver { pool, _pooler: Some(pooler), _database: database })
}

/// Transactions then read a snapshot.
async fn open_at_repeatable_read() -> (PostgresStore, ScratchDatabase) {
    let database = ScratchDatabase::new();
    database.psql(&format!("alter database {} set default_transaction_isolation = 'repeatable read'", database.name()));
    (open_migrated(&database.url()).await, database)
}

mod repeatable_read {
    sendoff_testkit::store_conformance!(
        #[ignore = "needs PostgreSQL; run `cargo xtask test`"]
        crate::conformance::open_at_repeatable_read
    );
}

mod direct {
    sendoff_testkit::store_conformance!(
        #[ignore = "needs PostgreSQL; run `cargo xtask test`"]
        crate::conformance::open_directly
    );
    sendoff_testkit::joined_conformance!(
        #[ignore = "needs PostgreSQL; run `cargo xtask test`"]
        crate::conformance::open_directly
    );
}

mod through_pgbouncer {
    sendoff_testkit::store_conformance!(
        #[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
        crate::conformance::open_through_pgbouncer
    );
    sendoff_testkit::joined_conformance!(
        #[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
        crate::conformance::open_through_pgbouncer
    );
}
