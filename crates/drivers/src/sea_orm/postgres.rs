use super::{convert_error, query_text};
use sea_orm::{DatabaseTransaction, DbBackend, Value, sea_query::ArrayType};
use sendoff_core::{OffsetDateTime, StoreError, async_trait};
use sendoff_postgres::driver::{Driver, Parameter, Statement, convert_sqlx_error};

pub(super) struct PostgresDriver<'a>(pub &'a DatabaseTransaction);

#[async_trait]
impl Driver for PostgresDriver<'_> {
    async fn query_text(&mut self, statement: Statement<'_>) -> Result<String, StoreError> {
        let values = statement.parameters.iter().map(convert_parameter);
        // sqlx caches a statement by its text, and its own binding, which may share the pool, has other parameter types.
        let sql = format!("{} /* SeaORM */", statement.sql);
        let statement = sea_orm::Statement::from_sql_and_values(DbBackend::Postgres, sql, values);
        query_text(self.0, statement).await.map_err(|error| convert_error(error, convert_sqlx_error))
    }
}

fn convert_parameter(parameter: &Parameter<'_>) -> Value {
    match parameter {
        Parameter::Uuid(value) => (*value).into(),
        Parameter::Integer(value) => (*value).into(),
        Parameter::BigInteger(value) => (*value).into(),
        Parameter::Timestamp(value) => value.map(OffsetDateTime::from).into(),
        Parameter::Text(value) => value.map(str::to_owned).into(),
        Parameter::UuidArray(values) => build_array(ArrayType::Uuid, values),
        Parameter::IntegerArray(values) => build_array(ArrayType::Int, values),
        Parameter::BigIntegerArray(values) => build_array(ArrayType::BigInt, values),
        Parameter::TimestampArray(values) => format_array(values, |time| OffsetDateTime::from(time).to_string()),
        Parameter::TextArray(values) => format_array(values, |text| text.replace('\\', r"\\").replace('"', r#"\""#)),
    }
}

fn build_array<T: Copy + Into<Value>>(element_type: ArrayType, values: &[T]) -> Value {
    Value::Array(element_type, Some(Box::new(values.iter().map(|&value| value.into()).collect())))
}

/// SeaORM's arrays cannot hold nulls, so this is an array's literal, as a parameter of type `text`.
fn format_array<T: Copy>(values: &[Option<T>], escape: impl Fn(T) -> String) -> Value {
    let format_element =
        |value: &Option<T>| value.map_or_else(|| "null".to_owned(), |value| format!("\"{}\"", escape(value)));
    format!("{{{}}}", Vec::from_iter(values.iter().map(format_element)).join(",")).into()
}
