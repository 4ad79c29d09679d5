use super::{ClockOffset, read_log, run_blocking};
use crate::{
    TestApp,
    test_database::{Clock, TestDatabase},
};
use sendoff_core::{BoxError, Envelope, Store, Uuid};
use sendoff_postgres::{
    PostgresStore, resolve_connect_options,
    sqlx::{
        self, AssertSqlSafe, Connection, PgConnection, PgPool,
        postgres::{PgConnectOptions, PgPoolOptions},
    },
};
use std::{sync::Arc, time::Duration};

/// With `pg_catalog` last in the search path, a function of the scratch schema replaces the built-in one.
const CLOCK_FUNCTIONS: [(&str, &str); 4] = [
    ("clock_timestamp", "volatile"),
    ("statement_timestamp", "stable"),
    ("transaction_timestamp", "stable"),
    ("now", "stable"),
];

/// Two schemas: `name` for the application's tables and the clock, and `name_outbox` for sendoff's tables.
struct ScratchSchema {
    clock_offset: ClockOffset,
    name: String,
    pool: PgPool,
}

impl ScratchSchema {
    async fn create(url: &str) -> Result<(Self, PostgresStore), BoxError> {
        let name = format!("test_{}", Uuid::new_v4().simple());
        let options = resolve_connect_options(url).await?.application_name(&name);
        let options = options.options([("search_path", format!("{name},pg_catalog"))]);
        // A sequence, because a change of one is visible at once, to open transactions too.
        let mut sql = format!("create schema {name}; create sequence {name}.clock_offset minvalue 0;");
        for (function, volatility) in CLOCK_FUNCTIONS {
            sql += &format!(
                "create function {name}.{function}() returns timestamptz language sql {volatility}
                 return pg_catalog.{function}() + (select last_value from {name}.clock_offset) * interval '1 microsecond';"
            );
        }
        execute_sql(&options, sql).await?;
        let schema =
            Self { clock_offset: ClockOffset::default(), name, pool: PgPoolOptions::new().connect_lazy_with(options) };
        let store = schema.open_store(schema.pool.clone()).await?;
        store.migrate().await?;
        Ok((schema, store))
    }

    async fn open_store(&self, pool: PgPool) -> Result<PostgresStore, BoxError> {
        Ok(PostgresStore::from_pool_in_schema(pool, &format!("{}_outbox", self.name)).await?)
    }

    fn execute_blocking(&self, sql: String) -> sqlx::Result<()> {
        run_blocking(execute_sql(&self.pool.connect_options(), sql))
    }
}

/// On a new connection, because those of the pool belong to the test's runtime, which the caller may be blocking.
async fn execute_sql(options: &PgConnectOptions, sql: String) -> sqlx::Result<()> {
    let mut connection = PgConnection::connect_with(options).await?;
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await?;
    connection.close().await
}

impl TestDatabase for ScratchSchema {
    fn share_clock(&self) -> Clock {
        self.clock_offset.share_clock()
    }

    fn advance_clock(&self, duration: Duration) -> Result<(), BoxError> {
        let micros = self.clock_offset.add_duration(duration).as_micros();
        Ok(self.execute_blocking(format!("select setval('{}.clock_offset', {micros})", self.name))?)
    }

    fn list_events(&self) -> Result<Vec<Envelope>, BoxError> {
        run_blocking(async {
            let pool = PgPoolOptions::new().connect_lazy_with(self.pool.connect_options().as_ref().clone());
            let store = self.open_store(pool.clone()).await?;
            let events = read_log(&store).await;
            store.close().await;
            pool.close().await;
            Ok(events?)
        })
    }
}

impl Drop for ScratchSchema {
    fn drop(&mut self) {
        let name = &self.name;
        // Only this app's sessions have its `application_name`. A transaction that the test left open would block the drop.
        let dropped = self.execute_blocking(format!(
            "set lock_timeout = '10s';
             select pg_terminate_backend(pid) from pg_stat_activity
             where application_name = '{name}' and pid <> pg_backend_pid();
             drop schema if exists {name}_outbox, {name} cascade"
        ));
        if let Err(error) = dropped {
            eprintln!("dropping the schemas {name} and {name}_outbox failed: {error}");
        }
    }
}

impl TestApp {
    /// An app on scratch schemas in the PostgreSQL database at `url`. Dropping the app drops them.
    ///
    /// One has sendoff's tables. The other is empty, and is the search path of [`postgres_pool`](Self::postgres_pool)
    /// and of every unit of work. `url` must not lead through a transaction pooler.
    ///
    /// # Panics
    ///
    /// If the schemas cannot be created.
    pub async fn on_postgres(url: &str) -> Self {
        let (schema, store) =
            crate::app::expect_success(ScratchSchema::create(url).await, "creating the scratch schema");
        Self::on_database(Arc::new(store), schema)
    }

    /// The pool for the application's own migrations and queries. It panics on another store.
    #[track_caller]
    pub fn postgres_pool(&self) -> &PgPool {
        &self.get_database::<ScratchSchema>("`postgres_pool` needs `TestApp::on_postgres`").pool
    }
}
