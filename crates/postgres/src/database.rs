//! Runs the store's statements on its own connections, directly or through a pooler.

use crate::{
    error::convert_statement_error,
    page::ChunkSize,
    pools::{Pools, connect_directly},
    schema::Schema,
    session::SessionSetup,
    values::Columns,
};
use futures_util::TryStreamExt;
use sendoff_core::{Notification, StoreError};
use sqlx::{
    AssertSqlSafe, Connection, Decode, Executor, PgConnection, PgPool, Postgres, SqlSafeStr,
    postgres::{PgArguments, PgRow},
};
use std::time::Duration;
use tokio::{sync::broadcast, time::timeout};
use uuid::Uuid;

pub(crate) type Query = sqlx::query::Query<'static, Postgres, PgArguments>;

/// After this long a connection counts as lost.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

/// Which connections a statement may use.
#[derive(Clone, Copy)]
pub(crate) enum Priority {
    Bulk,
    /// Keeps leases alive, so it must not queue behind reads and writes.
    Liveness,
}

pub(crate) struct Database {
    /// The application's. The store's own connections only copy its options.
    pub pool: PgPool,
    pub schema: Schema,
    /// Behind a pooler, nothing outlives a transaction: no setting, prepared statement or `LISTEN`.
    pub is_pooled: bool,
    pub notifications: broadcast::Sender<Notification>,
    /// Distinguishes this store's notifications from those of other stores.
    pub sender_id: Uuid,
    pub pools: Pools,
    pub chunk_size: ChunkSize,
    session_setup: SessionSetup,
}

impl Database {
    /// With `assume_pooled`, it keeps no session state even if it detects no pooler.
    pub async fn open(pool: PgPool, schema: Schema, assume_pooled: bool) -> Result<Self, StoreError> {
        let session_setup = run_with_timeout(SessionSetup::detect(&pool.connect_options(), assume_pooled)).await?;
        Ok(Self {
            pools: Pools::new(&pool, session_setup.get_marker()),
            pool,
            schema,
            is_pooled: session_setup.is_pooled,
            notifications: broadcast::Sender::new(1024),
            sender_id: Uuid::new_v4(),
            chunk_size: ChunkSize::default(),
            session_setup,
        })
    }

    /// Notifies the receivers in this process, if there are any.
    pub fn notify_locally(&self, notification: Notification) {
        let _ = self.notifications.send(notification);
    }

    /// A query from a `template` that names the default schema.
    pub fn build_query(&self, template: impl SqlSafeStr) -> Query {
        sqlx::query(self.schema.render_sql(template)).persistent(!self.is_pooled)
    }

    /// For a statement that uses the schema.
    pub fn convert_error(&self, error: sqlx::Error) -> StoreError {
        self.schema.annotate_error(convert_statement_error(error))
    }

    /// Passes each row to `visit` as it arrives.
    pub async fn for_each_row(
        &self,
        priority: Priority,
        query: Query,
        mut visit: impl FnMut(PgRow) -> Result<(), StoreError> + Send,
    ) -> Result<(), StoreError> {
        self.run_statements(priority, false, async move |connection: &mut PgConnection| {
            let mut rows = connection.fetch(query);
            while let Some(row) = rows.try_next().await.map_err(|error| self.convert_error(error))? {
                visit(row)?;
            }
            Ok(())
        })
        .await
    }

    pub async fn execute(&self, query: Query) -> Result<(), StoreError> {
        self.for_each_row(Priority::Bulk, query, |_| Ok(())).await
    }

    pub async fn fetch_all<T: Send>(
        &self,
        query: Query,
        decode: impl Fn(&mut Columns<'_>) -> Result<T, StoreError> + Send + Sync,
    ) -> Result<Vec<T>, StoreError> {
        let mut items = Vec::new();
        let add_item = |row| decode(&mut Columns::new(&row)).map(|item| items.push(item));
        self.for_each_row(Priority::Bulk, query, add_item).await?;
        Ok(items)
    }

    pub async fn fetch_one(&self, priority: Priority, query: Query) -> Result<PgRow, StoreError> {
        let fetch = async |connection: &mut PgConnection| {
            connection.fetch_one(query).await.map_err(|error| self.convert_error(error))
        };
        self.run_statements(priority, false, fetch).await
    }

    /// The first column of the only row.
    pub async fn fetch_value<T: for<'r> Decode<'r, Postgres>>(&self, query: Query) -> Result<T, StoreError> {
        Columns::new(&self.fetch_one(Priority::Bulk, query).await?).get()
    }

    /// [`fetch_value`](Self::fetch_value) on a thread and a connection of its own. The store's connections belong to a
    /// runtime that the caller may be blocking.
    pub fn fetch_value_blocking<T: for<'r> Decode<'r, Postgres> + Send>(&self, query: Query) -> Result<T, StoreError> {
        let fetch = async {
            let mut connection = connect_directly(self.pool.connect_options().as_ref().clone()).await?;
            connection
                .execute(AssertSqlSafe(self.session_setup.build_begin_sql()))
                .await
                .map_err(convert_statement_error)?;
            let row = connection.fetch_one(query).await.map_err(|error| self.convert_error(error))?;
            let _ = connection.close().await;
            Columns::new(&row).get()
        };
        let run_fetch = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map_err(|error| StoreError::Unavailable(error.into()))?.block_on(run_with_timeout(fetch))
        };
        std::thread::scope(|scope| scope.spawn(run_fetch).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Runs `sql` and commits it in one message, so that a client that freezes holds no lock. Values come as text.
    pub async fn run_script(&self, mut sql: String) -> Result<Vec<PgRow>, StoreError> {
        if self.is_pooled {
            sql = format!("{}{sql}; commit", self.session_setup.build_begin_sql());
        }
        self.use_connection(Priority::Bulk, async move |connection: &mut PgConnection| {
            connection.fetch_all(AssertSqlSafe(sql)).await.map_err(|error| self.convert_error(error))
        })
        .await
    }

    /// Runs `work` in a transaction if it `needs_transaction`. Behind a pooler it always does: the driver prepares and
    /// executes in two round trips, which must reach the same session.
    pub async fn run_statements<T>(
        &self,
        priority: Priority,
        needs_transaction: bool,
        work: impl AsyncFnOnce(&mut PgConnection) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        self.use_connection(priority, async move |connection: &mut PgConnection| {
            if !needs_transaction && !self.is_pooled {
                return work(connection).await;
            }
            let begin = AssertSqlSafe(self.session_setup.build_begin_sql());
            connection.execute(begin).await.map_err(convert_statement_error)?;
            let value = work(connection).await?;
            connection.execute("commit").await.map_err(convert_statement_error)?;
            Ok(value)
        })
        .await
    }

    /// If `work` fails or is cancelled, its connection is closed, which rolls back its transaction.
    async fn use_connection<T>(
        &self,
        priority: Priority,
        work: impl AsyncFnOnce(&mut PgConnection) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let (mut connection, is_new) = self.pools.acquire(priority).await?;
        let result = run_with_timeout(async move {
            if is_new {
                self.session_setup.configure_session(connection.get_mut(), &self.pool.connect_options()).await?;
            }
            let value = work(connection.get_mut()).await?;
            connection.release();
            Ok(value)
        })
        .await;
        if let Err(StoreError::Unavailable(_)) = result {
            self.pools.drop_idle();
        }
        result
    }
}

async fn run_with_timeout<T>(work: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
    let create_error =
        |_| StoreError::Unavailable(format!("PostgreSQL did not respond in {RESPONSE_TIMEOUT:?}").into());
    timeout(RESPONSE_TIMEOUT, work).await.map_err(create_error)?
}
