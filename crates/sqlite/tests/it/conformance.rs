use crate::fixture::Fixture;
use rusqlite::Connection;
use sendoff_core::{BoxError, Store, async_trait};
use sendoff_sqlite::SqliteStore;
use sendoff_testkit::conformance::{Blocking, Driver};

async fn create_store() -> (SqliteStore, Fixture) {
    let db = Fixture::without_tables().await;
    db.store.migrate().await.unwrap();
    (db.store.clone(), db)
}

#[async_trait]
impl Driver for Fixture {
    type Adapter = SqliteStore;
    // A `rusqlite::Transaction` borrows its connection, so `joined.rs` tests that type.
    type Transaction = Blocking<Connection>;

    async fn begin(&self) -> Result<Self::Transaction, BoxError> {
        let connection = self.open_connection();
        connection.execute_batch("BEGIN")?;
        Ok(Blocking(connection))
    }

    async fn commit(transaction: Self::Transaction) -> Result<(), BoxError> {
        Ok(transaction.0.execute_batch("COMMIT")?)
    }

    async fn rollback(transaction: Self::Transaction) -> Result<(), BoxError> {
        Ok(transaction.0.execute_batch("ROLLBACK")?)
    }

    async fn execute(transaction: &mut Self::Transaction, sql: &str) -> Result<(), BoxError> {
        Ok(transaction.0.execute_batch(sql)?)
    }
}

sendoff_testkit::store_conformance!(create_store);
sendoff_testkit::joined_conformance!(create_store);
