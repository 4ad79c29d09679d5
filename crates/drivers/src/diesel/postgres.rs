use diesel::{
    QueryResult,
    pg::{Pg, data_types::PgTimestamp},
    query_builder::{AstPass, Query, QueryFragment, QueryId},
    query_dsl::RunQueryDslSupport,
    result::{DatabaseErrorKind, Error},
    sql_types::{Array, BigInt, Integer, Nullable, Text, Timestamptz, Uuid},
};
use sendoff_core::{StoreError, async_trait};
use sendoff_postgres::driver::{Driver, Parameter, Statement, Timestamp, convert_server_error};

struct TextQuery<'a> {
    statement: Statement<'a>,
    /// The value of each parameter that is a time, and the elements of each that is an array of them.
    times: Vec<Vec<Option<PgTimestamp>>>,
}

impl<'a> From<Statement<'a>> for TextQuery<'a> {
    fn from(statement: Statement<'a>) -> Self {
        let convert_time = |time: &Option<Timestamp>| time.map(|time| PgTimestamp(time.to_postgres_micros()));
        let times = statement.parameters.iter().map(|parameter| match parameter {
            Parameter::Timestamp(time) => vec![convert_time(time)],
            Parameter::TimestampArray(times) => times.iter().map(convert_time).collect(),
            _ => Vec::new(),
        });
        Self { statement, times: times.collect() }
    }
}

impl QueryId for TextQuery<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for TextQuery<'_> {
    type SqlType = Text;
}

impl RunQueryDslSupport for TextQuery<'_> {}

/// Diesel writes each placeholder itself, so a parameter that the statement uses twice is bound twice.
impl QueryFragment<Pg> for TextQuery<'_> {
    fn walk_ast<'b>(&'b self, mut pass: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        if !self.statement.is_cacheable {
            pass.unsafe_to_cache_prepared();
        }
        let mut parts = self.statement.sql.split('$');
        pass.push_sql(parts.next().unwrap_or_default());
        for part in parts {
            let sql = part.trim_start_matches(|c: char| c.is_ascii_digit());
            let number: usize =
                part[..part.len() - sql.len()].parse().map_err(|error| Error::QueryBuilderError(Box::new(error)))?;
            let times = &self.times[number - 1];
            match &self.statement.parameters[number - 1] {
                Parameter::Uuid(value) => pass.push_bind_param::<Nullable<Uuid>, _>(value),
                Parameter::Integer(value) => pass.push_bind_param::<Integer, _>(value),
                Parameter::BigInteger(value) => pass.push_bind_param::<BigInt, _>(value),
                Parameter::Timestamp(_) => pass.push_bind_param::<Nullable<Timestamptz>, _>(&times[0]),
                Parameter::Text(value) => pass.push_bind_param::<Nullable<Text>, _>(value),
                Parameter::UuidArray(values) => pass.push_bind_param::<Array<Uuid>, _>(values),
                Parameter::IntegerArray(values) => pass.push_bind_param::<Array<Integer>, _>(values),
                Parameter::BigIntegerArray(values) => pass.push_bind_param::<Array<BigInt>, _>(values),
                Parameter::TimestampArray(_) => pass.push_bind_param::<Array<Nullable<Timestamptz>>, _>(times),
                Parameter::TextArray(values) => pass.push_bind_param::<Array<Nullable<Text>>, _>(values),
            }?;
            pass.push_sql(sql);
        }
        Ok(())
    }
}

/// The error's details, which may quote a row, are left out.
fn convert_error(error: Error) -> StoreError {
    let Error::DatabaseError(kind, information) = error else { return StoreError::Rejected(error.into()) };
    let message = information.message().to_owned();
    if let Some(code) = information.sqlstate() {
        return convert_server_error(code.as_str(), &message);
    }
    match kind {
        DatabaseErrorKind::ClosedConnection | DatabaseErrorKind::UnableToSendCommand => {
            StoreError::Unavailable(message.into())
        }
        _ => StoreError::Rejected(message.into()),
    }
}

struct PostgresDriver<'a, C>(&'a mut C);

#[cfg(feature = "diesel-postgres")]
#[async_trait]
impl Driver for PostgresDriver<'_, diesel::PgConnection> {
    async fn query_text(&mut self, statement: Statement<'_>) -> Result<String, StoreError> {
        diesel::RunQueryDsl::get_result(TextQuery::from(statement), self.0).map_err(convert_error)
    }

    fn is_blocking(&self) -> bool {
        true
    }
}

#[cfg(feature = "diesel-postgres")]
implement_joined_blocking!(call_postgres => &mut diesel::PgConnection);

#[cfg(feature = "diesel-async")]
#[async_trait]
impl Driver for PostgresDriver<'_, diesel_async::AsyncPgConnection> {
    async fn query_text(&mut self, statement: Statement<'_>) -> Result<String, StoreError> {
        diesel_async::RunQueryDsl::get_result(TextQuery::from(statement), self.0).await.map_err(convert_error)
    }
}

#[cfg(feature = "diesel-async")]
implement_joined!(call_postgres => diesel_async::AsyncPgConnection);
