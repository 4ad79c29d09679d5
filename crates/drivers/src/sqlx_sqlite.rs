use crate::sqlx_error::convert_error;
use sendoff_core::StoreError;
use sendoff_sqlite::driver::{Driver, Value};
use sqlx::{AssertSqlSafe, Row, Sqlite, SqliteConnection, query::Query, sqlite::SqliteArguments};

fn build_query(sql: &str, values: &[Value<'_>]) -> Query<'static, Sqlite, SqliteArguments> {
    values.iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, value| match value {
        Value::Integer(number) => query.bind(number),
        Value::Text(text) => query.bind(text),
        Value::Blob(bytes) => query.bind(bytes),
        Value::Uuid(bytes) => query.bind(bytes.as_slice()),
    })
}

struct SqliteDriver<'a>(&'a mut SqliteConnection);

impl Driver for SqliteDriver<'_> {
    async fn execute(&mut self, sql: &str, values: &[Value<'_>]) -> Result<u64, StoreError> {
        Ok(build_query(sql, values).execute(&mut *self.0).await.map_err(convert_error)?.rows_affected())
    }

    async fn insert_rows(&mut self, sql: &str, values: &[Value<'_>]) -> Result<i64, StoreError> {
        Ok(build_query(sql, values).execute(&mut *self.0).await.map_err(convert_error)?.last_insert_rowid())
    }

    async fn query_text(&mut self, sql: &str, values: &[Value<'_>]) -> Result<String, StoreError> {
        build_query(sql, values).fetch_one(&mut *self.0).await.and_then(|row| row.try_get(0)).map_err(convert_error)
    }
}

implement_joined!(call_sqlite => SqliteConnection, sqlx::Transaction<'_, Sqlite>);
