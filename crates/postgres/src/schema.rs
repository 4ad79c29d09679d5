//! The schema's name, and the scripts that fill it.

use sendoff_core::StoreError;
use sendoff_migrations::POSTGRES;
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

/// The schema that holds sendoff's tables unless another is named.
pub const DEFAULT_SCHEMA: &str = "sendoff";

/// The version that this code reads and writes.
pub(crate) const VERSION: u32 = POSTGRES.len() as u32;

/// PostgreSQL's 63 bytes, less the prefix of the [channel](Schema::get_channel).
const MAX_NAME_BYTES: usize = 55;

/// The SQL that creates or upgrades sendoff's tables in `schema`, for your own migration tool.
///
/// It neither begins nor commits a transaction. Apply it in one; that transaction may also publish. It skips the
/// migrations that the database has.
///
/// ```
/// assert!(sendoff_postgres::migration_sql("events")?.contains(r#"create table "events".event"#));
/// # Ok::<(), sendoff_core::StoreError>(())
/// ```
pub fn migration_sql(schema: &str) -> Result<String, StoreError> {
    Ok(Schema::new(schema)?.apply_to(&build_upgrade_template()))
}

/// Each script, in a block that runs it only if the database lacks it.
pub(crate) fn build_upgrade_template() -> String {
    let guard_script = |(version, script)| {
        format!(
            "do $upgrade$
declare
  found_version integer := 0;
begin
  -- Reading a catalog drops what this session cached before it waited for another migration.
  perform from pg_namespace limit 1;
  if to_regclass('sendoff.format_version') is not null then
    -- If the tables were emptied, this function of format 2 and later restores the versions.
    if to_regproc('sendoff.repair_tables') is not null then perform sendoff.repair_tables(); end if;
    select coalesce(max(version), 1) into found_version from sendoff.format_version;
  end if;
  if found_version < {version} then execute $script$
{script}$script$;
  end if;
end $upgrade$;
"
        )
    };
    (1..).zip(POSTGRES).map(guard_script).collect()
}

/// A name that is safe in a quoted identifier, a string literal and a function's body.
#[derive(Debug, Clone)]
pub(crate) struct Schema(String);

impl Schema {
    pub fn new(name: &str) -> Result<Self, StoreError> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
        if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_allowed) && !name.starts_with("pg_") {
            return Ok(Self(name.to_owned()));
        }
        Err(StoreError::Misconfigured(format!(
            "{name:?} cannot name the schema; use 1 to {MAX_NAME_BYTES} ASCII letters, digits, `_` and `-`, \
             not starting with `pg_`"
        )))
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    /// Names this schema in a [`StoreError::SchemaBehind`], since a wrong `schema` in the URL causes one too.
    pub fn annotate_error(&self, mut error: StoreError) -> StoreError {
        if let StoreError::SchemaBehind { schema, .. } = &mut error {
            *schema = Some(self.0.clone());
        }
        error
    }

    /// The channel on which the stores of this schema notify each other.
    pub fn get_channel(&self) -> String {
        format!("sendoff:{}", self.0)
    }

    /// Turns SQL that was written for the default schema, and uses that word for nothing else, into SQL for this one.
    pub fn render_sql(&self, template: impl SqlSafeStr) -> SqlStr {
        let template = template.into_sql_str();
        if self.0 == DEFAULT_SCHEMA { template } else { AssertSqlSafe(self.apply_to(template.as_str())).into_sql_str() }
    }

    pub fn apply_to(&self, template: &str) -> String {
        if self.0 == DEFAULT_SCHEMA {
            return template.to_owned();
        }
        template.replace(DEFAULT_SCHEMA, &format!("\"{}\"", self.0))
    }
}
