//! Detects a pooler, and applies the store's settings: to the session, or behind a pooler to each transaction.

use crate::{error::convert_statement_error, pools::connect_directly, values::Columns};
use sendoff_core::StoreError;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, postgres::PgConnectOptions};
use uuid::Uuid;

/// In force for all of the store's own work, whatever the database's defaults.
const SETTINGS: [&str; 9] = [
    "lock_timeout = '5s'",
    "idle_in_transaction_session_timeout = '3s'",
    // The first seal over a huge backlog has to finish, even if its caller gives up.
    "statement_timeout = '1h'",
    // A queue's tables are empty when they are analysed and huge a minute later. Each statement is written
    // for one index, and these keep the planner on it.
    "enable_seqscan = off",
    "enable_bitmapscan = off",
    "enable_sort = off",
    "enable_memoize = off",
    "jit = off",
    "plan_cache_mode = force_generic_plan",
];

pub(crate) struct SessionSetup {
    /// A random `application_name`, for the startup message of each direct connection.
    marker: String,
    /// The server's sessions may be shared with other clients.
    pub is_pooled: bool,
    major_version: i32,
}

impl SessionSetup {
    /// Checks the server, on a connection that it closes.
    pub async fn detect(options: &PgConnectOptions, assume_pooled: bool) -> Result<Self, StoreError> {
        let marker = format!("sendoff_{}", Uuid::new_v4().simple());
        let mut connection = connect_directly(options.clone().application_name(&marker)).await?;
        let probe = Probe::run(&mut connection, &marker).await?;
        connection.close().await.map_err(convert_statement_error)?;
        Ok(Self { marker, is_pooled: assume_pooled || !probe.is_direct, major_version: probe.major_version })
    }

    pub fn get_marker(&self) -> Option<String> {
        (!self.is_pooled).then(|| self.marker.clone())
    }

    /// Begins a transaction. Behind a pooler, the settings end with it.
    pub fn build_begin_sql(&self) -> String {
        if !self.is_pooled {
            return "begin;".to_owned();
        }
        format!("begin isolation level read committed; {}", build_set_sql("local", self.major_version))
    }

    /// Prepares a new connection. `options` are those of the application's pool.
    pub async fn configure_session(
        &self,
        connection: &mut PgConnection,
        options: &PgConnectOptions,
    ) -> Result<(), StoreError> {
        if self.is_pooled {
            return Ok(());
        }
        let probe = Probe::run(connection, &self.marker).await?;
        if !probe.is_direct {
            let message = "the database's address now leads to a connection pooler; restart this process to use it";
            return Err(StoreError::Misconfigured(message.to_owned()));
        }
        let (name, marker) = (options.get_application_name().unwrap_or("sendoff"), &self.marker);
        // The marker is random, so it is a safe dollar-quote tag. A name that `after_connect` has set is kept.
        let sql = format!(
            "set default_transaction_isolation = 'read committed'; {}
             select set_config('application_name', ${marker}${name}${marker}$, false)
             where current_setting('application_name') = '{marker}'",
            build_set_sql("session", probe.major_version)
        );
        connection.execute(AssertSqlSafe(sql)).await.map_err(convert_statement_error)?;
        Ok(())
    }
}

fn build_set_sql(scope: &str, major_version: i32) -> String {
    // Like `statement_timeout`, it would abort a long seal on every attempt.
    let transaction_timeout = (major_version >= 17).then_some("transaction_timeout = 0");
    SETTINGS.into_iter().chain(transaction_timeout).map(|setting| format!("set {scope} {setting};")).collect()
}

/// What a new connection shows of a supported server.
struct Probe {
    /// The session was started with the marker, so it belongs to this store. A pooler starts its sessions with
    /// parameters of its own, and applies a client's with `SET`, which leaves `reset_val` unchanged.
    is_direct: bool,
    major_version: i32,
}

impl Probe {
    async fn run(connection: &mut PgConnection, marker: &str) -> Result<Self, StoreError> {
        let sql = "select reset_val, current_setting('server_version_num')::integer / 10000,
                          current_setting('server_encoding')
                   from pg_settings where name = 'application_name'";
        let row = connection.fetch_one(sql).await.map_err(convert_statement_error)?;
        let mut columns = Columns::new(&row);
        let (startup_name, major_version, encoding): (&str, i32, &str) =
            (columns.get()?, columns.get()?, columns.get()?);
        if major_version < 14 {
            return Err(StoreError::Misconfigured(format!(
                "this is PostgreSQL {major_version}; upgrade it to 14 or later"
            )));
        }
        // In any other, one character in a handler's error would make the server refuse that subscriber's progress.
        if !matches!(encoding, "UTF8" | "SQL_ASCII") {
            return Err(StoreError::Misconfigured(format!(
                "the database's encoding is {encoding}, which cannot hold every event; use a UTF8 database"
            )));
        }
        Ok(Self { is_direct: startup_name == marker, major_version })
    }
}
