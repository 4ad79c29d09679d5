use crate::{error::is_redirection, topology::Topology};
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, FromRedisValue, Pipeline, RedisError, RedisResult, ScriptInvocation,
    aio::MultiplexedConnection,
};
use std::{io, sync::Arc, time::Duration};
use tokio::{sync::Mutex, time::Instant};

/// How long Redis may take to answer before the connection counts as dead.
pub(crate) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const INITIAL_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

/// One connection to the primary that has `key`, made on first use and again after it breaks. Requests reach Redis in
/// the order of the calls.
///
/// The driver's own manager keeps a connection that is unresponsive, and makes callers wait through its backoff.
pub(crate) struct Connection {
    topology: Arc<Topology>,
    key: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: Option<MultiplexedConnection>,
    /// Counts connections, so that a late failure of an old one does not discard its successor.
    generation: u64,
    /// Detects an unresponsive connection even if every caller cancels before the response timeout.
    unanswered_since: Option<Instant>,
    outage: Option<Outage>,
}

struct Outage {
    error: RedisError,
    since: Instant,
    backoff: Duration,
}

impl Connection {
    pub(crate) fn new(topology: &Arc<Topology>, key: &str) -> Self {
        Self { topology: Arc::clone(topology), key: key.to_owned(), state: Mutex::default() }
    }

    /// Runs a script that is safe to repeat.
    pub(crate) async fn run_script<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> RedisResult<T> {
        self.send_with_retry(|mut connection| async move { script.invoke_async(&mut connection).await }).await
    }

    /// Runs a script at most once.
    pub(crate) async fn run_script_once<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> RedisResult<T> {
        self.send_once(|mut connection| async move { script.invoke_async(&mut connection).await }).await
    }

    /// Sends commands that are safe to repeat.
    pub(crate) async fn query<T: FromRedisValue>(&self, commands: &Pipeline) -> RedisResult<T> {
        self.send_with_retry(|mut connection| async move { commands.query_async(&mut connection).await }).await
    }

    /// Sends commands at most once.
    pub(crate) async fn query_once<T: FromRedisValue>(&self, commands: &Pipeline) -> RedisResult<T> {
        self.send_once(|mut connection| async move { commands.query_async(&mut connection).await }).await
    }

    /// The number of the latest connection.
    pub(crate) async fn get_generation(&self) -> u64 {
        self.state.lock().await.generation
    }

    /// Retries once on a new connection. Only a request detects that the server has closed an idle connection, which is
    /// not an outage.
    async fn send_with_retry<T, F>(&self, request: impl Fn(MultiplexedConnection) -> F) -> RedisResult<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        match self.send_once(&request).await {
            Err(error) if error.is_io_error() && !error.is_timeout() => {}
            outcome => return outcome,
        }
        self.send_once(&request).await
    }

    async fn send_once<T, F>(&self, request: impl FnOnce(MultiplexedConnection) -> F) -> RedisResult<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        Ok(self.send_request(RESPONSE_TIMEOUT, request).await?.0)
    }

    /// Sends `request` at most once. Returns the reply and the generation of the connection that carried it.
    pub(crate) async fn send_request<T, F>(
        &self,
        timeout: Duration,
        request: impl FnOnce(MultiplexedConnection) -> F,
    ) -> RedisResult<(T, u64)>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let (connection, generation) = self.get_or_connect().await?;
        let outcome = tokio::time::timeout(timeout, request(connection))
            .await
            .unwrap_or_else(|_| Err(io::Error::new(io::ErrorKind::TimedOut, "the request to Redis timed out").into()))
            .map_err(|error| self.convert_redirection(error));
        let mut state = self.state.lock().await;
        if state.generation == generation {
            state.unanswered_since = None;
            state.connection.take_if(|_| outcome.as_ref().is_err_and(needs_new_connection));
        }
        Ok((outcome?, generation))
    }

    async fn get_or_connect(&self) -> RedisResult<(MultiplexedConnection, u64)> {
        let mut state = self.state.lock().await;
        if state.unanswered_since.get_or_insert_with(Instant::now).elapsed() > RESPONSE_TIMEOUT {
            state.connection = None;
        }
        if let Some(connection) = &state.connection {
            return Ok((connection.clone(), state.generation));
        }
        if let Some(outage) = state.outage.as_ref().filter(|outage| outage.since.elapsed() < outage.backoff) {
            return Err(outage.error.clone());
        }
        match self.connect().await {
            Ok(connection) => {
                state.connection = Some(connection.clone());
                state.generation += 1;
                state.unanswered_since = Some(Instant::now());
                state.outage = None;
                Ok((connection, state.generation))
            }
            Err(error) => {
                let backoff = state.outage.take().map_or(INITIAL_BACKOFF, |last| MAX_BACKOFF.min(last.backoff * 2));
                state.outage = Some(Outage { error: error.clone(), since: Instant::now(), backoff });
                Err(error)
            }
        }
    }

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        connect_client(&self.topology.find_primary(&self.key).await?, None).await
    }

    /// In a cluster, a redirection is handled as a broken connection is: the next one goes to the slot's new primary.
    fn convert_redirection(&self, error: RedisError) -> RedisError {
        if !(self.topology.is_cluster() && is_redirection(&error)) {
            return error;
        }
        io::Error::other(format!("the cluster is down, or the slot of {} is moving to another node", self.key)).into()
    }
}

pub(crate) async fn connect_client(
    client: &Client,
    response_timeout: Option<Duration>,
) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(response_timeout);
    let connection = client.get_multiplexed_async_connection_with_config(&config).await;
    connection.map_err(|error| add_scheme_hint(error, client.get_connection_info().addr()))
}

/// A TLS server resets a plaintext connection, and a plaintext server never answers a TLS handshake. Either can also
/// be an outage, so the error stays transient.
fn add_scheme_hint(error: RedisError, address: &ConnectionAddr) -> RedisError {
    let (kind, hint) = match address {
        ConnectionAddr::Tcp(..) if error.is_connection_dropped() && !error.is_connection_refusal() => {
            (io::ErrorKind::ConnectionReset, "if this port requires TLS, use rediss://")
        }
        ConnectionAddr::TcpTls { .. } if error.is_timeout() => {
            (io::ErrorKind::TimedOut, "if this port has no TLS, use the server's TLS port")
        }
        _ => return error,
    };
    io::Error::new(kind, format!("{error} ({hint})")).into()
}

fn needs_new_connection(error: &RedisError) -> bool {
    // After a failover the old primary still answers, while its name already leads to the new one.
    error.is_io_error() || error.is_unrecoverable_error() || error.to_string().contains("read only replica")
}
