//! Throwaway PostgreSQL, PgBouncer, Redis, NATS and RabbitMQ servers for sendoff's own tests, on Unix.
//!
//! Every call blocks, and panics with the cause when it fails. A server listens on loopback, keeps its files in a
//! temporary directory and stops when it is dropped.
//!
//! A test that only needs a database takes a [`ScratchDatabase`] or [`redis_url`], on the servers that
//! `cargo xtask test` shares between tests. A test that breaks a server starts its own [`Postgres`] or [`Redis`], or
//! puts a [`Proxy`] in front of a shared one.

mod base_backup;
mod certificates;
mod kill;
mod nats;
mod pgbouncer;
mod port;
mod postgres;
mod program;
mod proxy;
mod rabbitmq;
mod redis;
mod replicated_redis;
mod server;
mod shared;

pub use certificates::Certificates;
pub use kill::PendingKill;
pub use nats::Nats;
pub use pgbouncer::PgBouncer;
pub use postgres::{Postgres, dump, psql, restore};
pub use program::Program;
pub use proxy::Proxy;
pub use rabbitmq::RabbitMq;
pub use redis::Redis;
pub use replicated_redis::ReplicatedRedis;
pub use shared::{
    AMQP_URL_VAR, AMQPS_URL_VAR, POSTGRES_URL_VAR, REDIS_URL_VAR, ScratchDatabase, get_amqp_url, get_amqps_url,
    postgres_url, redis_url,
};
