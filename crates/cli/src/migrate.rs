//! `sendoff migrate`.

use crate::{output, session::Session};
use anyhow::Result;
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// Print the SQL without connecting; PostgreSQL's if no database is given
    #[arg(long)]
    print: bool,
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        if self.print {
            let sql = sendoff::migration_sql(session.database().unwrap_or("postgres://"))?;
            return if session.json { output::json(&json!({ "sql": sql })) } else { output::write(sql.as_bytes()) };
        }
        session.create_store().await?.migrate().await?;
        if session.is_sqlite() {
            return session.confirm("the schema is up to date", &json!({ "migrated": true }));
        }
        let schema = sendoff::postgres::schema_of(session.database()?)?;
        session.confirm(&format!("the schema `{schema}` is up to date"), &json!({ "migrated": true, "schema": schema }))
    }
}
