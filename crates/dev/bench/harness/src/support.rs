//! What the contenders' adapters have in common.

use anyhow::{Context, Result};
use std::{env, fs, str::FromStr};

/// The business row, with a customer and a total to bind.
pub const INSERT_ORDER: &str = "INSERT INTO orders (customer, total) VALUES ($1, $2)";
/// The business table on SQLite. On PostgreSQL the driver creates it.
pub const SQLITE_ORDERS: &str =
    "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER NOT NULL, total INTEGER NOT NULL)";

/// A peer's setting: the best value found, unless the environment variable `name` offers another to try.
pub fn setting<T: FromStr>(name: &str, best: T) -> T {
    env::var(name).map_or(best, |text| text.parse().unwrap_or_else(|_| panic!("{name} has a bad value")))
}

/// Reads a file that a dependency ships but does not export, such as its migrations.
pub fn crate_file(path: &str) -> Result<String> {
    let home = env::var("CARGO_HOME").or_else(|_| env::var("HOME").map(|home| home + "/.cargo"))?;
    fs::read_dir(format!("{home}/registry/src"))?
        .find_map(|registry| fs::read_to_string(registry.ok()?.path().join(path)).ok())
        .with_context(|| format!("{path} is not in cargo's cache; run `cargo xtask bench --peers`"))
}

/// The same pool for every peer, from whichever version of sqlx is in scope.
#[macro_export]
macro_rules! postgres_pool {
    ($job:expr) => {
        sqlx::postgres::PgPoolOptions::new()
            .max_connections($job.connections())
            .test_before_acquire(false)
            .connect(&$job.url)
            .await?
    };
}

/// Inserts the business row, with whichever version of sqlx is in scope.
#[macro_export]
macro_rules! insert_order {
    ($executor:expr) => {
        sqlx::query($crate::INSERT_ORDER).bind(42_i64).bind(1999_i64).execute($executor).await?
    };
}

/// Runs a query for one count, with whichever version of sqlx is in scope.
#[macro_export]
macro_rules! count {
    ($pool:expr, $sql:expr) => {
        sqlx::query_scalar::<_, i64>($sql).fetch_one($pool).await? as u64
    };
}
