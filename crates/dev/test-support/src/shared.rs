//! The servers that `cargo xtask test` shares between tests.

use crate::{postgres::try_psql, proxy::parse_url, psql};

/// The variable that holds the URL of the shared PostgreSQL server, for a superuser.
pub const POSTGRES_URL_VAR: &str = "SENDOFF_TEST_POSTGRES_URL";
/// The variable that holds the URL of the shared Redis server.
pub const REDIS_URL_VAR: &str = "SENDOFF_TEST_REDIS_URL";
/// The variable that holds [`RabbitMq::url`](crate::RabbitMq::url) of the shared RabbitMQ server.
pub const AMQP_URL_VAR: &str = "SENDOFF_TEST_AMQP_URL";
/// The variable that holds its [TLS URL](crate::RabbitMq::get_tls_url).
pub const AMQPS_URL_VAR: &str = "SENDOFF_TEST_AMQPS_URL";

/// The shared PostgreSQL server. Write only to a [`ScratchDatabase`] on it.
pub fn postgres_url() -> String {
    required(POSTGRES_URL_VAR)
}

/// The shared Redis server. Give each test keys of its own.
pub fn redis_url() -> String {
    required(REDIS_URL_VAR)
}

/// The shared RabbitMQ server. Give each test a queue and routing keys of its own.
pub fn get_amqp_url() -> String {
    required(AMQP_URL_VAR)
}

/// The TLS listener of the shared RabbitMQ server.
pub fn get_amqps_url() -> String {
    required(AMQPS_URL_VAR)
}

fn required(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; run `cargo xtask test`"))
}

/// An empty database that is dropped with this value, even if it still has connections.
pub struct ScratchDatabase {
    server_url: String,
    name: String,
}

impl ScratchDatabase {
    /// Creates a database on the shared server.
    #[expect(clippy::new_without_default, reason = "a default should not reach for a server")]
    pub fn new() -> Self {
        Self::on(&postgres_url())
    }

    /// Creates a database on the server at `server_url`.
    pub fn on(server_url: &str) -> Self {
        let name = format!("sendoff_test_{:016x}", fastrand::u64(..));
        // No one can be connected to template0, which would make the copy fail.
        psql(server_url, &format!("create database {name} template template0"));
        Self { server_url: server_url.to_owned(), name }
    }

    /// The database's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The database's URL.
    pub fn url(&self) -> String {
        let mut url = parse_url(&self.server_url);
        url.set_path(&self.name);
        url.into()
    }

    /// Runs [`psql`] in this database.
    pub fn psql(&self, sql: &str) -> String {
        psql(&self.url(), sql)
    }
}

impl Drop for ScratchDatabase {
    fn drop(&mut self) {
        // The test may have stopped the server on purpose.
        try_psql(&self.server_url, &format!("drop database if exists {} with (force)", self.name)).ok();
    }
}
