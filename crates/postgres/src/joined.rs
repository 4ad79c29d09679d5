//! Publishing in a transaction that the application began with sqlx.

use crate::{
    PostgresStore,
    database::Query,
    driver::{Driver, Parameter, Statement},
    error::{convert_commit_error, convert_statement_error},
    values::Columns,
};
use async_trait::async_trait;
use sendoff_core::{CancelTarget, Cancellation, Envelope, Joined, StagedEvent, Store, StoreError, SubscriberId};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, Postgres};
use uuid::Uuid;

pub(crate) fn bind_parameter(query: Query, parameter: &Parameter<'_>) -> Query {
    match parameter {
        Parameter::Uuid(value) => query.bind(value),
        Parameter::Integer(value) => query.bind(value),
        Parameter::BigInteger(value) => query.bind(value),
        Parameter::Timestamp(value) => query.bind(value),
        Parameter::Text(value) => query.bind(value),
        Parameter::UuidArray(values) => query.bind(values),
        Parameter::IntegerArray(values) => query.bind(values),
        Parameter::BigIntegerArray(values) => query.bind(values),
        Parameter::TimestampArray(values) => query.bind(values),
        Parameter::TextArray(values) => query.bind(values),
    }
}

#[async_trait]
impl Driver for PgConnection {
    async fn query_text(&mut self, statement: Statement<'_>) -> Result<String, StoreError> {
        let query = sqlx::query(AssertSqlSafe(statement.sql)).persistent(statement.is_cacheable);
        let row = self.fetch_one(statement.parameters.iter().fold(query, bind_parameter)).await;
        Columns::new(&row.map_err(convert_statement_error)?).get()
    }
}

/// Runs `write` on `connection`, in a transaction of its own if it [needs](needs_transaction) one.
async fn write_on_one_session<T>(
    store: &PostgresStore,
    connection: &mut PgConnection,
    write: impl AsyncFnOnce(&mut PgConnection) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    if !needs_transaction(store, connection).await? {
        return write(connection).await;
    }
    let mut transaction = connection.begin().await.map_err(convert_statement_error)?;
    let value = write(&mut transaction).await?;
    transaction.commit().await.map_err(convert_commit_error)?;
    Ok(value)
}

/// The connection should be in a transaction. Outside one, each statement commits by itself, and a batch of more
/// than a few megabytes takes several.
#[async_trait]
impl Joined<PostgresStore> for PgConnection {
    async fn stage(&mut self, store: &dyn Store, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        let store = store.as_adapter::<PostgresStore>()?;
        write_on_one_session(store, self, async move |connection| store.stage_through(connection, events).await).await
    }

    async fn cancel_events(&mut self, store: &dyn Store, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        let store = store.as_adapter::<PostgresStore>()?;
        write_on_one_session(store, self, async move |connection| store.cancel_through(connection, target).await).await
    }

    async fn record_in_inbox(
        &mut self,
        store: &dyn Store,
        consumer: &SubscriberId,
        event_id: Uuid,
    ) -> Result<bool, StoreError> {
        let store = store.as_adapter::<PostgresStore>()?;
        let record = async move |connection: &mut PgConnection| {
            store.record_in_inbox_through(connection, consumer, event_id).await
        };
        write_on_one_session(store, self, record).await
    }
}

/// The driver prepares and executes in two round trips. Outside a transaction, a pooler may send them to two sessions.
async fn needs_transaction(store: &PostgresStore, connection: &mut PgConnection) -> Result<bool, StoreError> {
    if !store.database.is_pooled || connection.is_in_transaction() {
        return Ok(false);
    }
    // The driver does not track a `BEGIN` sent as SQL. The two times are equal only in a transaction's first statement.
    let row = connection.fetch_one("select transaction_timestamp() = statement_timestamp()").await;
    Columns::new(&row.map_err(convert_statement_error)?).get()
}

#[async_trait]
impl Joined<PostgresStore> for sqlx::Transaction<'_, Postgres> {
    async fn stage(&mut self, store: &dyn Store, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
        PgConnection::stage(self, store, events).await
    }

    async fn cancel_events(&mut self, store: &dyn Store, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        PgConnection::cancel_events(self, store, target).await
    }

    async fn record_in_inbox(
        &mut self,
        store: &dyn Store,
        consumer: &SubscriberId,
        event_id: Uuid,
    ) -> Result<bool, StoreError> {
        PgConnection::record_in_inbox(self, store, consumer, event_id).await
    }
}
