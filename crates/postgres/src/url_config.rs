//! The settings in a database URL, and the pool that they configure.

use crate::{
    parameters::{DRIVER_PARAMETERS, Parameters},
    passfile::find_password,
    pools::{CONNECT_TIMEOUT, MAX_IDLE_WITHOUT_PING, ping_connection},
    schema::{DEFAULT_SCHEMA, Schema},
    tls::configure_tls,
};
use sendoff_core::StoreError;
use sqlx::{
    ConnectOptions, Connection, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use std::{net::IpAddr, num::NonZeroU32};
use url::Url;

const DEFAULT_MAX_CONNECTIONS: u32 = 20;

/// The schema that `url` names with `?schema=NAME`, or [`DEFAULT_SCHEMA`].
///
/// ```
/// assert_eq!(sendoff_postgres::schema_of("postgres://localhost/shop?schema=events")?, "events");
/// # Ok::<(), sendoff_core::StoreError>(())
/// ```
pub fn schema_of(url: &str) -> Result<String, StoreError> {
    Ok(UrlConfig::parse(url)?.schema.name().to_owned())
}

/// The options that [`PostgresStore::connect`](crate::PostgresStore::connect) uses for `url`, for a pool of your own.
///
/// Unlike sqlx's parser, it logs no value and drops no TLS requirement. With `sslrootcert`, it contacts the server to
/// check its certificate. It does not apply `schema`, `max_connections`, `pgbouncer` or `listen_url`.
pub async fn resolve_connect_options(url: &str) -> Result<PgConnectOptions, StoreError> {
    UrlConfig::parse(url)?.resolve_connect_options().await
}

#[derive(Clone)]
pub(crate) struct UrlConfig {
    pub schema: Schema,
    max_connections: u32,
    parameters: Parameters,
}

impl UrlConfig {
    pub fn parse(url: &str) -> Result<Self, StoreError> {
        let parameters = Parameters::parse(url)?;
        // The driver's errors for these do not name the parameter.
        parameters.get_parsed::<u16>("port", "a number up to 65535")?;
        parameters.get_parsed::<IpAddr>("hostaddr", "an IP address")?;
        parameters.get_parsed::<usize>("statement-cache-capacity", "a number")?;
        let max_connections = parameters.get_parsed("max_connections", "a number, 1 or more")?;
        Ok(Self {
            schema: Schema::new(parameters.get_allowing_empty("schema").unwrap_or(DEFAULT_SCHEMA))?,
            max_connections: max_connections.map_or(DEFAULT_MAX_CONNECTIONS, NonZeroU32::get),
            parameters,
        })
    }

    /// [`parse`](Self::parse), with errors that say which of a store's two URLs is wrong.
    pub fn parse_listen_url(url: &str) -> Result<Self, StoreError> {
        Self::parse(url).map_err(|error| match error {
            StoreError::Misconfigured(problem) => StoreError::Misconfigured(format!("in `listen_url`: {problem}")),
            error => error,
        })
    }

    pub fn get_listen_url(&self) -> Option<&str> {
        self.parameters.get("listen_url")
    }

    pub fn names_pooler(&self) -> bool {
        self.parameters.get("pgbouncer") == Some("true")
    }

    /// A pool that has not connected yet.
    pub async fn create_pool(&self) -> Result<PgPool, StoreError> {
        Ok(PgPoolOptions::new()
            .max_connections(self.max_connections)
            .acquire_timeout(CONNECT_TIMEOUT)
            .test_before_acquire(false)
            .before_acquire(|connection, metadata| {
                Box::pin(async move {
                    if metadata.idle_for < MAX_IDLE_WITHOUT_PING { Ok(true) } else { ping_connection(connection).await }
                })
            })
            // The pool would wait for ever for the rollback of a transaction that was dropped on a silent connection.
            .after_release(|connection, _| {
                Box::pin(
                    async move { if connection.should_flush() { ping_connection(connection).await } else { Ok(true) } },
                )
            })
            .connect_lazy_with(self.resolve_connect_options().await?))
    }

    pub async fn resolve_connect_options(&self) -> Result<PgConnectOptions, StoreError> {
        let mut parameters = self.parameters.clone();
        parameters.add_environment()?;
        let options = build_driver_options(&parameters)?;
        let password = parameters.get("password").map(str::to_owned).or_else(|| find_password(&parameters, &options));
        // PgBouncer refuses a client that sends extra_float_digits.
        let options = options.password(&password.unwrap_or_default()).extra_float_digits(None);
        // Boxed, because a TLS handshake's future is large.
        Box::pin(configure_tls(options, &parameters)).await
    }
}

/// Goes through a URL, because the driver has no setter for a verbatim `options`.
fn build_driver_options(parameters: &Parameters) -> Result<PgConnectOptions, StoreError> {
    // With a password, even an empty one, the driver does not read the password file.
    let mut url = Url::parse("postgres://?password=").expect("the URL is a constant");
    url.query_pairs_mut()
        .extend_pairs(DRIVER_PARAMETERS.iter().filter_map(|name| Some((name, parameters.get(name)?))))
        .extend_pairs(parameters.get_server_options());
    PgConnectOptions::from_url(&url).map_err(|error| StoreError::Misconfigured(error.to_string()))
}

pub(crate) fn uses_unix_socket(options: &PgConnectOptions) -> bool {
    options.get_socket().is_some() || options.get_host().starts_with('/')
}

/// The host, without the brackets of an IPv6 address.
pub(crate) fn get_host_name(options: &PgConnectOptions) -> &str {
    options.get_host().trim_matches(['[', ']'])
}
