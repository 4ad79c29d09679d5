//! Picks an adapter by the scheme of a URL.

use crate::{Error, Sendoff, SendoffBuilder};
use sendoff_core::{EventBus, EventSink, Store};
use std::sync::Arc;

/// A handle on the store at `url`, with the default settings. It does not [migrate](Sendoff::migrate).
pub async fn connect(url: &str) -> Result<Sendoff, Error> {
    builder(url).await?.build()
}

/// Starts a handle on the store at `url`, for adding a bus or changing the routing.
pub async fn builder(url: &str) -> Result<SendoffBuilder, Error> {
    Ok(Sendoff::builder().store(open_store(url).await?))
}

/// Opens `postgres://…`, `sqlite://PATH`, or `memory://`, which is a new, empty store each time.
async fn open_store(url: &str) -> Result<Arc<dyn Store>, Error> {
    match scheme(url) {
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => Ok(Arc::new(sendoff_postgres::PostgresStore::connect(url).await?)),
        #[cfg(feature = "sqlite")]
        "sqlite" | "file" => Ok(Arc::new(sendoff_sqlite::SqliteStore::connect(url).await?)),
        #[cfg(feature = "memory")]
        "memory" => Ok(Arc::new(sendoff_memory::MemoryStore::new())),
        other => Err(no_store(other)),
    }
}

/// Opens `redis://…`, `rediss://…`, or `memory://`, which is a new in-process bus each time.
///
/// `memory://NAME` selects the relay `relay:NAME`. With no name, the ids of the bus subscribers select it.
pub async fn open_bus(url: &str) -> Result<Arc<dyn EventBus>, Error> {
    match scheme(url) {
        #[cfg(feature = "redis")]
        "redis" | "rediss" => Ok(Arc::new(sendoff_redis_bus::RedisBus::connect(url).await?)),
        #[cfg(feature = "memory")]
        "memory" => Ok(Arc::new(open_memory_bus(url)?)),
        other => Err(no_adapter(
            other,
            &["redis", "rediss", "memory"],
            "a bus URL starts with redis://, rediss:// or memory://",
        )),
    }
}

/// Opens a sink for [`Subscriber::relay`](crate::Subscriber::relay): `kafka://…`, `nats://…`, `amqp://…`, or a webhook
/// at `http://…`, or the TLS form of one. A webhook's secret comes from `SENDOFF_WEBHOOK_SECRET`.
///
/// It waits for no connection, so a worker can start during an outage.
pub fn open_sink(url: &str) -> Result<Arc<dyn EventSink>, Error> {
    let feature = match scheme(url) {
        "kafka" | "kafka+tls" => "kafka",
        "nats" | "nats+tls" => "nats",
        "amqp" | "amqps" => "amqp",
        "http" | "https" => "webhook",
        _ => {
            let forms = "kafka://, kafka+tls://, nats://, nats+tls://, amqp://, amqps://, http:// or https://";
            return Err(Error::Misconfigured(format!("a sink URL starts with {forms}")));
        }
    };
    match feature {
        #[cfg(feature = "kafka")]
        "kafka" => Ok(Arc::new(sendoff_kafka_sink::KafkaSink::new(url)?)),
        #[cfg(feature = "nats")]
        "nats" => Ok(Arc::new(sendoff_nats_sink::NatsSink::new(url)?)),
        #[cfg(feature = "amqp")]
        "amqp" => Ok(Arc::new(sendoff_amqp_sink::AmqpSink::new(url)?)),
        #[cfg(feature = "webhook")]
        "webhook" => Ok(Arc::new(sendoff_webhook_sink::WebhookSink::from_env(url)?)),
        feature => Err(Error::Misconfigured(format!("{}:// needs a build with the `{feature}` feature", scheme(url)))),
    }
}

#[cfg(feature = "memory")]
fn open_memory_bus(url: &str) -> Result<sendoff_memory::MemoryBus, Error> {
    // The name is logged, so it must not hold credentials or parameters.
    match url.strip_prefix("memory://").filter(|name| !name.contains(['@', '?', '#'])) {
        Some("") => Ok(sendoff_memory::MemoryBus::new()),
        Some(name) => Ok(sendoff_memory::MemoryBus::named(name)),
        None => Err(Error::Misconfigured("use the form memory:// or memory://NAME, with no `@`, `?` or `#`".into())),
    }
}

/// The SQL that creates the tables of the store at `url`, for your own migration tool. It does not connect.
pub fn migration_sql(url: &str) -> Result<String, Error> {
    match scheme(url) {
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => Ok(sendoff_postgres::migration_sql(&sendoff_postgres::schema_of(url)?)?),
        #[cfg(feature = "sqlite")]
        "sqlite" | "file" => Ok(sendoff_sqlite::migration_sql()),
        #[cfg(feature = "memory")]
        "memory" => Ok(String::new()),
        other => Err(no_store(other)),
    }
}

fn scheme(url: &str) -> &str {
    url.split_once(':').map_or("", |(scheme, _)| scheme)
}

fn no_store(scheme: &str) -> Error {
    let forms = "a database URL starts with postgres://, sqlite:// or memory://";
    no_adapter(scheme, &["postgres", "postgresql", "sqlite", "memory"], forms)
}

/// The URL may hold a password, so only a scheme that we know is repeated.
fn no_adapter(scheme: &str, known: &[&str], forms: &str) -> Error {
    let feature = ["postgres", "sqlite", "redis", "memory"].into_iter().find(|feature| scheme.starts_with(feature));
    Error::Misconfigured(match feature.filter(|_| known.contains(&scheme)) {
        Some(feature) => format!("{scheme}:// needs the `{feature}` feature of the sendoff crate"),
        None => forms.to_owned(),
    })
}
