use diesel::{
    QueryResult, RunQueryDsl, SqliteConnection,
    query_builder::{AstPass, Query, QueryFragment, QueryId},
    query_dsl::RunQueryDslSupport,
    result::Error,
    sql_types::{BigInt, Binary, Nullable, Text},
    sqlite::Sqlite,
};
use sendoff_core::StoreError;
use sendoff_sqlite::driver::{Driver, Value, convert_driver_error};

const SQLITE_BUSY: i32 = 5;

struct TextQuery<'a> {
    sql: &'a str,
    values: &'a [Value<'a>],
}

impl QueryId for TextQuery<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for TextQuery<'_> {
    type SqlType = Text;
}

impl RunQueryDslSupport for TextQuery<'_> {}

/// Diesel writes each placeholder itself.
impl QueryFragment<Sqlite> for TextQuery<'_> {
    fn walk_ast<'b>(&'b self, mut pass: AstPass<'_, 'b, Sqlite>) -> QueryResult<()> {
        let mut values = self.values.iter();
        for sql in self.sql.split('?') {
            pass.push_sql(sql);
            match values.next() {
                Some(Value::Integer(number)) => pass.push_bind_param::<Nullable<BigInt>, _>(number)?,
                Some(Value::Text(text)) => pass.push_bind_param::<Nullable<Text>, _>(text)?,
                Some(Value::Blob(bytes)) => pass.push_bind_param::<Binary, _>(bytes)?,
                Some(Value::Uuid(bytes)) => pass.push_bind_param::<Binary, [u8]>(bytes)?,
                None => {}
            }
        }
        Ok(())
    }
}

/// Diesel keeps SQLite's message, but not its result code.
fn convert_error(error: Error) -> StoreError {
    let message = error.to_string();
    convert_driver_error((message == "database is locked").then_some(SQLITE_BUSY), &message, error.into())
}

struct SqliteDriver<'a>(&'a mut SqliteConnection);

impl Driver for SqliteDriver<'_> {
    async fn execute(&mut self, sql: &str, values: &[Value<'_>]) -> Result<u64, StoreError> {
        Ok(TextQuery { sql, values }.execute(self.0).map_err(convert_error)? as u64)
    }

    async fn insert_rows(&mut self, sql: &str, values: &[Value<'_>]) -> Result<i64, StoreError> {
        Driver::execute(self, sql, values).await?;
        let last_rowid = self.query_text("SELECT CAST(last_insert_rowid() AS TEXT)", &[]).await?;
        last_rowid.parse().map_err(|error| StoreError::Corrupt(Box::new(error)))
    }

    async fn query_text(&mut self, sql: &str, values: &[Value<'_>]) -> Result<String, StoreError> {
        TextQuery { sql, values }.get_result(self.0).map_err(convert_error)
    }
}

implement_joined_blocking!(call_sqlite => &mut SqliteConnection);
