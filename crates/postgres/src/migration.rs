//! Applies migrations, and checks that the schema suits this code.

use crate::{
    database::{Database, Priority},
    schema::{VERSION, build_upgrade_template},
    values::Columns,
};
use sendoff_core::{SchemaVersion, StoreError};

/// Whether the table of versions exists and this role may read it.
const IS_READABLE: &str = "
    select exists (select from pg_class c join pg_namespace n on n.oid = relnamespace
                   where nspname = $1 and relname = 'format_version' and has_schema_privilege(n.oid, 'usage')
                     and has_table_privilege(c.oid, 'select'))";

/// Format 1 has no column `oldest_supported`, so the row is read as JSON.
const SERVER_STATE: &str = "
    select coalesce(version, 0), coalesce(oldest_supported, version, 0),
           current_setting('transaction_read_only') = 'off'
    from (select) always left join (
      select version, (to_jsonb(v) ->> 'oldest_supported')::integer as oldest_supported
      from sendoff.format_version v order by version desc limit 1) newest on true";

/// Whether the tables have the rows that migrating inserts, and whether this role may publish.
const READINESS: &str = "select exists (select from sendoff.seal) and exists (select from sendoff.retention),
                                has_table_privilege('sendoff.event', 'insert')";

struct ServerState {
    schema_version: SchemaVersion,
    is_writable: bool,
}

impl Database {
    pub async fn migrate(&self) -> Result<(), StoreError> {
        let rows = self.run_script(self.schema.apply_to(&build_migrate_template())).await;
        if let Err(StoreError::SchemaBehind { .. }) = rows {
            return Err(StoreError::Misconfigured(format!(
                "the schema {:?} lacks objects of its format, as after a restore of an older backup over a newer \
                 format; drop the schema, restore the backup again, and migrate",
                self.schema.name()
            )));
        }
        if let Some(row) = rows?.pop()
            && let Some(cause) = Columns::new(&row).get::<Option<&str>>()?
        {
            return Err(StoreError::from_inconsistent_tables(cause));
        }
        self.get_server_state().await?.schema_version.require_usable(VERSION)
    }

    /// Fails if a newer release has migrated the schema to a format that does not support this code.
    pub async fn require_supported_schema(&self) -> Result<(), StoreError> {
        // Checking first keeps an error out of the server's log.
        if !self.fetch_value(self.build_query(IS_READABLE).bind(self.schema.name())).await? {
            return Ok(());
        }
        self.get_server_state().await?.schema_version.require_supported(VERSION)
    }

    pub async fn check_health(&self) -> Result<(), StoreError> {
        let state = self.get_server_state().await?;
        state.schema_version.require_usable(VERSION).map_err(|error| self.schema.annotate_error(error))?;
        let row = self.fetch_one(Priority::Bulk, self.build_query(READINESS)).await?;
        let mut columns = Columns::new(&row);
        let (has_initial_rows, may_publish): (bool, bool) = (columns.get()?, columns.get()?);
        if !has_initial_rows {
            return Err(StoreError::Misconfigured("sendoff's tables were emptied; run `sendoff migrate`".into()));
        }
        if !may_publish {
            let problem = "this role lacks `insert` on the table `event`; connect as the role that migrated";
            return Err(StoreError::Misconfigured(problem.into()));
        }
        if !state.is_writable {
            // The host name may resolve to a writable server by now.
            self.pools.drop_idle();
            return Err(StoreError::Unavailable("PostgreSQL is read-only".into()));
        }
        Ok(())
    }

    async fn get_server_state(&self) -> Result<ServerState, StoreError> {
        let row = self.fetch_one(Priority::Bulk, self.build_query(SERVER_STATE)).await?;
        let mut columns = Columns::new(&row);
        let schema_version = SchemaVersion { format: columns.get_number()?, oldest_supported: columns.get_number()? };
        Ok(ServerState { schema_version, is_writable: columns.get()? })
    }
}

/// Applies the missing scripts and repairs emptied tables. The last row has the reason if they cannot be repaired.
///
/// It is one message, so a client that freezes or dies leaves no lock behind.
fn build_migrate_template() -> String {
    // Publishers queue behind a script that waits for a table, so only the wait for another migration is unbounded.
    format!(
        "set local lock_timeout = 0; select pg_advisory_xact_lock(hashtext('migrate sendoff'));
         set local lock_timeout = '5s'; {} select sendoff.repair_tables()",
        build_upgrade_template()
    )
}
