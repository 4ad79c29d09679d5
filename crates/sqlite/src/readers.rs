use crate::{
    database::Database,
    error::{Result, create_closed_error},
    sql::ConnectionExt,
};
use rusqlite::Connection;
use sendoff_core::StoreError;
use std::sync::Arc;
use tokio::sync::Semaphore;

const MAX_CONNECTIONS: u32 = 8;

/// Connections that only read, opened on demand. In WAL mode they never wait for the writer.
#[derive(Clone)]
pub(crate) struct Readers {
    database: Arc<Database>,
    permits: Arc<Semaphore>,
}

impl Readers {
    pub(crate) fn new(database: Arc<Database>) -> Self {
        Self { database, permits: Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)) }
    }

    /// Runs `query` on one snapshot.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let permit = self.permits.clone().acquire_owned().await.map_err(|_| create_closed_error())?;
        let database = self.database.clone();
        run_blocking(move || {
            let _permit = permit;
            let file = database.get_current_file()?;
            let connection = file.take_reader()?;
            connection.execute_cached("BEGIN", [])?;
            let result = database.clock.run_in_scope(|| query(&connection));
            if connection.execute_cached("COMMIT", []).is_ok() {
                file.return_reader(connection);
            }
            result
        })
        .await
    }

    /// Waits for the reads in progress.
    pub(crate) async fn close(&self) {
        let _all_permits = self.permits.acquire_many(MAX_CONNECTIONS).await;
        self.permits.close();
    }
}

pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T, StoreError> {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => Ok(result?),
        Err(error) => {
            Err(error.try_into_panic().map_or_else(|_| create_closed_error(), |panic| std::panic::resume_unwind(panic)))
        }
    }
}
