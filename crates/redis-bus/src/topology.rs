//! Which server has a key. Each new connection asks again, and so follows a failover.

use crate::cluster::Cluster;
use redis::{
    Client, ConnectionAddr, ErrorKind, RedisError, RedisResult, TlsCertificates, TlsMode,
    sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType},
};
use std::{io, time::Instant};
use tokio::sync::Mutex;

/// A host and a port.
pub(crate) type Address = (String, u16);

pub(crate) enum Topology {
    Standalone(Client),
    Sentinel(Box<Mutex<Sentinels>>),
    Cluster(Cluster),
}

pub(crate) struct Sentinels {
    client: SentinelClient,
    /// The last lookup, and when it ended.
    last_lookup: Option<(Instant, RedisResult<Client>)>,
}

impl Sentinels {
    /// Callers that waited for one lookup share its result, since each unreachable sentinel adds a second to it.
    async fn find_primary(sentinels: &Mutex<Self>) -> RedisResult<Client> {
        let requested_at = Instant::now();
        let mut sentinels = sentinels.lock().await;
        if let Some((_, result)) = sentinels.last_lookup.as_ref().filter(|(ended_at, _)| *ended_at > requested_at) {
            return result.clone();
        }
        let result = sentinels.client.async_get_client().await.map_err(add_sentinel_hint);
        sentinels.last_lookup.insert((Instant::now(), result)).1.clone()
    }
}

/// The URL's parameters for Sentinel.
#[derive(Default)]
pub(crate) struct SentinelSettings {
    pub(crate) primary_name: Option<String>,
    pub(crate) username: Option<String>,
    pub(crate) password: Option<String>,
}

impl Topology {
    /// `template` has the primary's credentials and database. Its TLS settings apply to the sentinels too.
    pub(crate) fn build_sentinel(
        template: &Client,
        certificates: Option<TlsCertificates>,
        sentinels: &[Address],
        settings: SentinelSettings,
    ) -> RedisResult<Self> {
        let server = template.get_connection_info();
        let addresses = sentinels.iter().map(|sentinel| replace_address(server.addr(), sentinel));
        let primary_name = settings.primary_name.unwrap_or_default();
        let mut builder = SentinelClientBuilder::new(addresses, primary_name, SentinelServerType::Master)?
            .set_client_to_redis_db(server.redis_settings().db())
            .set_client_to_redis_tcp_settings(server.tcp_settings().clone());
        if let Some(username) = server.redis_settings().username() {
            builder = builder.set_client_to_redis_username(username);
        }
        if let Some(password) = server.redis_settings().password() {
            builder = builder.set_client_to_redis_password(password);
        }
        if let Some(username) = settings.username {
            builder = builder.set_client_to_sentinel_username(username);
        }
        if let Some(password) = settings.password {
            builder = builder.set_client_to_sentinel_password(password);
        }
        if matches!(server.addr(), ConnectionAddr::TcpTls { .. }) {
            builder = builder.set_client_to_redis_tls_mode(TlsMode::Secure);
        }
        if let Some(certificates) = certificates {
            builder = builder.set_client_to_redis_certificates(certificates);
        }
        Ok(Self::Sentinel(Box::new(Mutex::new(Sentinels { client: builder.build()?, last_lookup: None }))))
    }

    pub(crate) fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    pub(crate) async fn find_primary(&self, key: &str) -> RedisResult<Client> {
        match self {
            Self::Standalone(client) => Ok(client.clone()),
            Self::Sentinel(sentinels) => Sentinels::find_primary(sentinels).await,
            Self::Cluster(cluster) => cluster.find_primary(key).await,
        }
    }
}

/// The driver reports an unknown name and a primary that is down alike, so the error stays transient.
fn add_sentinel_hint(error: RedisError) -> RedisError {
    if error.kind() != ErrorKind::MasterNameNotFoundBySentinel {
        return error;
    }
    io::Error::other("no sentinel knows a live primary with the name in the URL's `sentinel`").into()
}

/// A client like `template`, for another server.
pub(crate) fn change_address(template: &Client, address: &Address) -> RedisResult<Client> {
    let server = template.get_connection_info();
    Client::open(server.clone().set_addr(replace_address(server.addr(), address)))
}

/// Keeps the TLS settings of `template`.
fn replace_address(template: &ConnectionAddr, address: &Address) -> ConnectionAddr {
    let mut replaced = template.clone();
    if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut replaced {
        (*host, *port) = address.clone();
    }
    replaced
}
