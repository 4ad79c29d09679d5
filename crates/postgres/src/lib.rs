//! The PostgreSQL store of the sendoff transactional outbox, for PostgreSQL 14 or later.
//!
//! ```no_run
//! use sendoff_core::{Envelope, Joined, Store};
//! use sendoff_postgres::PostgresStore;
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let store = PostgresStore::connect("postgres://app@localhost/shop").await?;
//! store.migrate().await?;
//!
//! let mut transaction = store.pool().begin().await?;
//! sqlx::query("insert into orders (id) values (7)").execute(&mut *transaction).await?;
//! transaction.stage(&store, &[Envelope::new("order.created", &7)?]).await?;
//! transaction.commit().await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Connections
//!
//! The [pool](PostgresStore::pool) serves only transactions, so handlers that exhaust it stall neither reads nor
//! leases. Beside it, a store opens one connection. With a worker it opens up to four: two for reads and writes, one
//! for heartbeats and one for `LISTEN`.
//!
//! A connection pooler is detected and needs no settings. Behind one, the store keeps no session state and does not
//! `LISTEN`, so readers in other processes find new events by polling, unless they have a
//! [direct URL](PostgresStore::with_listen_url).
//!
//! # From SQL
//!
//! `select sendoff.publish(event_type => 'order.created', payload => '{"id":7}', key => 'order-7')` publishes from
//! any language or trigger, and `sendoff.publish_many` takes arrays.
//! The views `sendoff.outbox`, `sendoff.subscriber_lag` and `sendoff.dead_letters` are for dashboards.

mod checkpoint_commit;
mod clock;
mod commit_rate;
mod consumer_store;
mod database;
mod delivery_filter;
mod delivery_permits;
mod delivery_row;
mod delivery_store;
pub mod driver;
mod entry;
mod error;
mod event_log;
mod insert_statement;
mod joined;
mod lease_store;
mod listener;
mod migration;
mod notifier;
mod page;
mod parameters;
mod passfile;
mod pools;
mod schema;
mod session;
mod setting_store;
mod staging;
mod store;
mod tls;
mod tombstones;
mod trail_store;
mod transaction;
mod url_config;
mod values;

pub use schema::{DEFAULT_SCHEMA, migration_sql};
pub use sqlx;
pub use store::PostgresStore;
pub use transaction::PostgresTransaction;
pub use url_config::{resolve_connect_options, schema_of};
