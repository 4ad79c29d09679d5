use crate::Db;
use anyhow::Result;
use redis::FromRedisValue;
use sendoff::{Sendoff, memory::MemoryBus, ports::EventBus};
use sendoff_test_support::Redis;
use std::sync::Arc;

/// An empty bus for one test, of either adapter.
pub enum Bus {
    /// An in-process bus.
    Memory(MemoryBus),
    /// A Redis stream.
    Redis(RedisStream),
}

impl Bus {
    /// An in-process bus.
    pub fn memory() -> Self {
        Self::Memory(MemoryBus::new())
    }

    /// A Redis stream that reclaims a crashed replica's messages after one second, instead of the default ten.
    pub fn redis() -> Self {
        Self::Redis(RedisStream::start("reclaim_after=1s"))
    }

    /// A new client of the bus.
    pub async fn connect(&self) -> Result<Arc<dyn EventBus>> {
        match self {
            Self::Memory(bus) => Ok(Arc::new(bus.clone())),
            Self::Redis(stream) => stream.connect().await,
        }
    }

    /// A new handle with no store.
    pub async fn open(&self) -> Result<Sendoff> {
        Ok(Sendoff::builder().bus(self.connect().await?).build()?)
    }
}

/// The stream `events`, on a Redis server of its own.
pub struct RedisStream {
    /// The server.
    pub server: Redis,
    /// The URL of the bus.
    pub url: String,
}

impl RedisStream {
    /// Starts the server. `url_parameters` is appended to the query of the bus URL, as in `max_len=20`.
    pub fn start(url_parameters: &str) -> Self {
        let server = Redis::start();
        Self { url: format!("{}?stream=events&{url_parameters}", server.url()), server }
    }

    /// A new client of the bus.
    pub async fn connect(&self) -> Result<Arc<dyn EventBus>> {
        Ok(sendoff::open_bus(&self.url).await?)
    }

    /// A new handle with no store.
    pub async fn open(&self) -> Result<Sendoff> {
        Ok(Sendoff::builder().bus(self.connect().await?).build()?)
    }

    /// Migrates `db`, and returns a handle whose workers relay its outbox to the stream.
    pub async fn open_with_store(&self, db: &Db) -> Result<Sendoff> {
        db.open_migrated().await?;
        Ok(db.builder().await?.bus(self.connect().await?).build()?)
    }

    /// Runs a Redis command whose arguments are separated by spaces.
    pub fn run_command<T: FromRedisValue>(&self, command: &str) -> Result<T> {
        let mut connection = redis::Client::open(self.server.url())?.get_connection()?;
        Ok(redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut connection)?)
    }

    /// The number of entries that the subscriber `main` has received and not acknowledged.
    pub fn count_pending(&self) -> Result<usize> {
        Ok(self.run_command::<Vec<redis::Value>>("XPENDING events main - + 100000")?.len())
    }
}
