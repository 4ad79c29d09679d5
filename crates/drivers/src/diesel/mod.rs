//! Diesel never caches the statement of `sql_query`, so each backend has a query type of its own.

#[cfg(any(feature = "diesel-async", feature = "diesel-postgres"))]
mod postgres;
#[cfg(feature = "diesel-sqlite")]
mod sqlite;
