//! Lets sendoff publish in the transaction that an application already has, on another driver than the store's own.
//!
//! Applications enable a feature of the `sendoff` crate with the same name, and import nothing from here.
//!
//! | Feature | Implements `Joined` for | Implements `JoinedBlocking` for |
//! |---|---|---|
//! | `tokio-postgres` | `Transaction`, `Client` | |
//! | `deadpool-postgres` | `Transaction` | |
//! | `diesel-async` | `AsyncPgConnection` | |
//! | `diesel-postgres` | | `&mut PgConnection` |
//! | `diesel-sqlite` | | `&mut SqliteConnection` |
//! | `sea-orm-postgres`, `sea-orm-sqlite` | `DatabaseTransaction`, `&DatabaseTransaction` | |
//! | `sqlx-sqlite` | `Transaction`, `SqliteConnection` | |
//!
//! The SQL is in each store's `driver` module. A binding here only passes parameters and converts errors.

#[macro_use]
#[allow(unused_macros, reason = "which of them are used depends on the features")]
mod join;

#[cfg(any(feature = "diesel-async", feature = "diesel-postgres", feature = "diesel-sqlite"))]
mod diesel;
#[cfg(any(feature = "sea-orm-postgres", feature = "sea-orm-sqlite"))]
mod sea_orm;
#[cfg(any(feature = "sea-orm-sqlite", feature = "sqlx-sqlite"))]
mod sqlx_error;
#[cfg(feature = "sqlx-sqlite")]
mod sqlx_sqlite;
#[cfg(feature = "tokio-postgres")]
mod tokio_postgres;

/// The `Adapter` of each implementation here.
pub struct Binding;
