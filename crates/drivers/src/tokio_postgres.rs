use sendoff_core::{StoreError, async_trait};
use sendoff_postgres::driver::{Driver, Parameter, Statement, convert_server_error};
use tokio_postgres::{
    Client, Error, Row, Transaction,
    types::{ToSql, Type},
};

type Value<'a> = Box<dyn ToSql + Send + Sync + 'a>;

fn convert_parameter<'a>(parameter: &'a Parameter<'_>) -> (Value<'a>, Type) {
    let convert_time = |time: &Option<_>| time.map(sendoff_core::OffsetDateTime::from);
    match parameter {
        Parameter::Uuid(value) => (Box::new(value), Type::UUID),
        Parameter::Integer(value) => (Box::new(value), Type::INT4),
        Parameter::BigInteger(value) => (Box::new(value), Type::INT8),
        Parameter::Timestamp(value) => (Box::new(convert_time(value)), Type::TIMESTAMPTZ),
        Parameter::Text(value) => (Box::new(value), Type::TEXT),
        Parameter::UuidArray(values) => (Box::new(values), Type::UUID_ARRAY),
        Parameter::IntegerArray(values) => (Box::new(values), Type::INT4_ARRAY),
        Parameter::BigIntegerArray(values) => (Box::new(values), Type::INT8_ARRAY),
        Parameter::TimestampArray(values) => {
            (Box::new(Vec::from_iter(values.iter().map(convert_time))), Type::TIMESTAMPTZ_ARRAY)
        }
        Parameter::TextArray(values) => (Box::new(values), Type::TEXT_ARRAY),
    }
}

fn read_text(row: Result<Row, Error>) -> Result<String, StoreError> {
    row.and_then(|row| row.try_get(0)).map_err(|error| match error.as_db_error() {
        Some(server_error) => convert_server_error(server_error.code().code(), server_error.message()),
        None => StoreError::Unavailable(error.into()),
    })
}

/// The client has no statement cache, so this uses an unnamed statement, which takes one round trip.
async fn query_uncached(client: &Client, statement: Statement<'_>) -> Result<String, StoreError> {
    let values = Vec::from_iter(statement.parameters.iter().map(convert_parameter));
    let references = Vec::from_iter(values.iter().map(|(value, sql_type)| (&**value as _, sql_type.clone())));
    read_text(client.query_typed_one(statement.sql, &references).await)
}

struct PostgresDriver<'a, C>(&'a C);

#[async_trait]
impl Driver for PostgresDriver<'_, Client> {
    async fn query_text(&mut self, statement: Statement<'_>) -> Result<String, StoreError> {
        query_uncached(self.0, statement).await
    }
}

#[async_trait]
impl Driver for PostgresDriver<'_, Transaction<'_>> {
    async fn query_text(&mut self, statement: Statement<'_>) -> Result<String, StoreError> {
        query_uncached(self.0.client(), statement).await
    }
}

implement_joined!(call_postgres => Client, Transaction<'_>);

#[cfg(feature = "deadpool-postgres")]
#[async_trait]
impl Driver for PostgresDriver<'_, deadpool_postgres::Transaction<'_>> {
    async fn query_text(&mut self, statement: Statement<'_>) -> Result<String, StoreError> {
        if !statement.is_cacheable {
            return query_uncached(self.0.client(), statement).await;
        }
        let (values, types): (Vec<_>, Vec<_>) = statement.parameters.iter().map(convert_parameter).unzip();
        let references = Vec::from_iter(values.iter().map(|value| &**value as _));
        let query =
            async { self.0.query_one(&self.0.prepare_typed_cached(statement.sql, &types).await?, &references).await };
        read_text(query.await)
    }
}

#[cfg(feature = "deadpool-postgres")]
implement_joined!(call_postgres => deadpool_postgres::Transaction<'_>);
