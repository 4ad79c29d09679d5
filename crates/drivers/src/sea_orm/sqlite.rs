use super::query_text;
use sea_orm::{ConnectionTrait, DatabaseTransaction, DbBackend, DbErr, ExecResult, Statement};
use sendoff_core::StoreError;
use sendoff_sqlite::driver::{Driver, Value};
use std::borrow::Borrow;

pub(super) struct SqliteDriver<'a, T>(pub &'a T);

/// A transaction, or a shared reference to one, through which other statements can run too.
pub(super) trait TransactionHandle: Borrow<DatabaseTransaction> {
    const IS_SHARED: bool;
}

impl TransactionHandle for DatabaseTransaction {
    const IS_SHARED: bool = false;
}

impl TransactionHandle for &DatabaseTransaction {
    const IS_SHARED: bool = true;
}

impl<T: TransactionHandle> SqliteDriver<'_, T> {
    async fn run_statement(&self, sql: &str, values: &[Value<'_>]) -> Result<ExecResult, StoreError> {
        self.0.borrow().execute_raw(build_statement(sql, values)).await.map_err(convert_error)
    }
}

impl<T: TransactionHandle> Driver for SqliteDriver<'_, T> {
    const IS_SHARED: bool = T::IS_SHARED;

    async fn execute(&mut self, sql: &str, values: &[Value<'_>]) -> Result<u64, StoreError> {
        Ok(self.run_statement(sql, values).await?.rows_affected())
    }

    async fn insert_rows(&mut self, sql: &str, values: &[Value<'_>]) -> Result<i64, StoreError> {
        Ok(self.run_statement(sql, values).await?.last_insert_id().cast_signed())
    }

    async fn query_text(&mut self, sql: &str, values: &[Value<'_>]) -> Result<String, StoreError> {
        query_text(self.0.borrow(), build_statement(sql, values)).await.map_err(convert_error)
    }

    async fn is_in_transaction(&mut self) -> Result<bool, StoreError> {
        // sqlx runs no statement after one that fails.
        Ok(self.0.borrow().execute_unprepared("BEGIN; ROLLBACK").await.is_err())
    }
}

fn build_statement(sql: &str, values: &[Value<'_>]) -> Statement {
    let values = values.iter().map(|value| match *value {
        Value::Integer(number) => number.into(),
        Value::Text(text) => text.map(str::to_owned).into(),
        Value::Blob(bytes) => bytes.into(),
        Value::Uuid(bytes) => bytes.as_slice().into(),
    });
    Statement::from_sql_and_values(DbBackend::Sqlite, sql, values)
}

fn convert_error(error: DbErr) -> StoreError {
    super::convert_error(error, crate::sqlx_error::convert_error)
}
