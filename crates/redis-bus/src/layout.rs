//! Makes every client of a bus agree on its number of partitions.
//!
//! The key `STREAM` is the stream of a bus with one partition, and a hash that describes the streams of any other. So
//! Redis itself rejects a client that expects a single stream, even one that knows nothing of partitions.

use crate::{
    connection::Connection,
    error::{classify_error, is_wrong_type},
    partition::Partition,
    scripts::CREATE_LAYOUT,
    settings::Settings,
};
use redis::RedisResult;
use sendoff_core::BusError;
use std::sync::Arc;

/// As in `create_layout.lua`.
const COUNT_FIELD: &str = "partitions";

pub(crate) struct Layout {
    key: String,
    streams: Vec<String>,
    connection: Arc<Connection>,
}

impl Layout {
    pub(crate) fn new(settings: &Settings, partitions: &[Partition]) -> Self {
        let connection = match partitions {
            [partition] => Arc::clone(&partition.connection),
            _ => Arc::new(Connection::new(&settings.topology, &settings.stream)),
        };
        let streams = partitions.iter().map(|partition| partition.keys.stream.clone()).collect();
        Self { key: settings.stream.clone(), streams, connection }
    }

    /// Fails if the server has a bus with another number of partitions. Writes nothing.
    pub(crate) async fn verify(&self) -> Result<(), BusError> {
        let stored_count = match self.streams.len() {
            1 => match self.connection.query::<()>(redis::pipe().xlen(&self.key)).await {
                Err(error) if is_wrong_type(&error) => match self.read_count().await {
                    Ok(Some(count)) => Ok(Some(count)),
                    _ => return Err(classify_error(error)),
                },
                outcome => return outcome.map_err(classify_error),
            },
            _ => self.read_count().await,
        };
        self.compare_count(stored_count)
    }

    /// As [`verify`](Self::verify), but also creates the hash. With one partition it sends nothing, because every
    /// command on the stream verifies it.
    pub(crate) async fn ensure_stored(&self) -> Result<(), BusError> {
        if self.streams.len() == 1 {
            return Ok(());
        }
        self.compare_count(self.connection.run_script(CREATE_LAYOUT.key(&self.key).arg(&self.streams)).await)
    }

    async fn read_count(&self) -> RedisResult<Option<usize>> {
        let (count,) = self.connection.query(redis::pipe().hget(&self.key, COUNT_FIELD)).await?;
        Ok(count)
    }

    fn compare_count(&self, stored_count: RedisResult<Option<usize>>) -> Result<(), BusError> {
        let (key, expected_count) = (&self.key, self.streams.len());
        let problem = match stored_count {
            Ok(Some(count)) if count != expected_count => {
                format!("{key} has {count} partitions, not {expected_count}; set `partitions={count}` in the Redis URL")
            }
            Ok(_) => return Ok(()),
            Err(error) if is_wrong_type(&error) => {
                format!("{key} exists and has no partitions; remove `partitions` from the Redis URL")
            }
            Err(error) => return Err(classify_error(error)),
        };
        Err(BusError::Misconfigured(format!("{problem}, or set another `stream` to change the number")))
    }
}
