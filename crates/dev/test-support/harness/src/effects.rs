//! An application's own writes in a unit of work, on every store.

use anyhow::Result;
use sendoff::{UnitOfWork, memory::MemoryUnit, postgres::PostgresUnit, sqlite::SqliteUnit};

/// Appends `label` to the table `effect`, which [`Db::list_effects`](crate::Db::list_effects) reads.
pub async fn record_effect(unit: &mut UnitOfWork, label: impl Into<String>) -> Result<()> {
    let (insert, label) = ("insert into effect (label) values ($1)", label.into());
    if let Ok(table) = unit.memory() {
        table.append("effect", label);
    } else if let Ok(connection) = unit.postgres() {
        sqlx::query(insert).bind(label).execute(connection).await?;
    } else {
        unit.sqlite(move |connection| connection.execute(insert, [label])).await?;
    }
    Ok(())
}

/// Runs `sql` on PostgreSQL or SQLite.
pub async fn execute_in_unit(unit: &mut UnitOfWork, sql: &'static str) -> Result<()> {
    match unit.postgres() {
        Ok(connection) => _ = sqlx::raw_sql(sql).execute(connection).await?,
        Err(_) => unit.sqlite(move |connection| connection.execute_batch(sql)).await?,
    }
    Ok(())
}
