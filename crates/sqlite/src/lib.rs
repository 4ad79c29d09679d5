//! The SQLite store of the sendoff transactional outbox.
//!
//! Its tables, all named `sendoff_…`, live in the application's own file, so an event commits with the
//! application's rows. Several processes may share the file. There are two ways to write both at once:
//!
//! - Begin a transaction on the [`SqliteStore`], and run SQL in it with [`SqliteTransaction::call`].
//! - Stage in a [`rusqlite::Transaction`], [`rusqlite::Savepoint`] or [`rusqlite::Connection`] of your own, through
//!   [`JoinedBlocking`](sendoff_core::JoinedBlocking). Staging inserts rows, so read `last_insert_rowid` before it.
//!
//! ```
//! use sendoff_core::{Envelope, EventLog, JoinedBlocking, Store};
//! use sendoff_sqlite::{SqliteStore, rusqlite::Connection};
//!
//! # #[tokio::main] async fn main() -> Result<(), sendoff_core::BoxError> {
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path().join("shop.db");
//! let mut connection = Connection::open(path)?;
//! let store = SqliteStore::from_connection(&connection)?;
//! store.migrate().await?;
//!
//! let transaction = connection.transaction()?;
//! transaction.execute_batch("CREATE TABLE orders (id INTEGER); INSERT INTO orders VALUES (7)")?;
//! transaction.stage(&store, &[Envelope::new("order.created", &7)?])?;
//! transaction.commit()?;
//! assert_eq!(store.get_bounds().await?.head, 1);
//! # Ok(()) }
//! ```

mod clock;
mod consumer_store;
mod database;
mod delivery_store;
pub mod driver;
mod error;
mod event_log;
mod expiry;
mod inbox;
mod joined;
mod lease_store;
mod readers;
mod schema;
mod setting_store;
mod sql;
mod store;
mod tombstones;
mod trail_store;
mod transaction;
mod url;
mod writer;

pub use rusqlite;
pub use schema::migration_sql;
pub use store::SqliteStore;
pub use transaction::SqliteTransaction;
