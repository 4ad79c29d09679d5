use crate::{
    cluster::Cluster,
    topology::{Address, SentinelSettings, Topology},
};
use redis::{Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, TlsCertificates, io::tcp::TcpSettings};
use sendoff_core::BusError;
use std::{sync::Arc, time::Duration};
use url::Url;

/// Leaves room in a subscriber id for the rest of the relay's name.
const MAX_NAME_CHARS: usize = 150;
/// Each partition costs a bus one connection, and each subscription two more.
pub(crate) const MAX_PARTITIONS: usize = 64;

/// The parsed bus URL.
pub(crate) struct Settings {
    pub(crate) topology: Arc<Topology>,
    pub(crate) explicit_name: Option<String>,
    /// `redis:HOST:PORT/DB/STREAM`.
    pub(crate) location: String,
    pub(crate) stream: String,
    pub(crate) partition_count: usize,
    pub(crate) max_len: u32,
    pub(crate) max_entry_bytes: usize,
    pub(crate) reclaim_after: Duration,
}

/// The parameters that select the [`Topology`].
#[derive(Default)]
struct ServerParameters {
    is_cluster: bool,
    sentinel: SentinelSettings,
    /// Beside the URL's own address.
    other_nodes: Vec<Address>,
    certificates: Option<TlsCertificates>,
}

impl Settings {
    /// No message quotes the URL: with an unescaped password, any part of it may be a piece of the password.
    pub(crate) fn parse(url: &str) -> Result<Self, BusError> {
        let mut url = Url::parse(url).map_err(|_| report_malformed_url())?;
        if url.fragment() == Some("insecure") {
            return Err(report_url_error(
                "`#insecure` is not supported; set `ca_file` to trust the server's certificate",
            ));
        }
        if !matches!(url.scheme(), "redis" | "rediss") || url.fragment().is_some() {
            return Err(report_malformed_url());
        }
        let parameters: Vec<_> = url.query_pairs().into_owned().collect();
        // An unescaped `?` in a password moves the rest of the password, and the `@` after it, into the query.
        // So does an unescaped `&` in `sentinel_password`.
        let may_contain_password = url.query().is_some_and(|query| query.contains('@'))
            || parameters.iter().any(|(parameter, _)| parameter == "sentinel_password");
        url.set_query(None);
        let mut server = url.as_str().into_connection_info().map_err(|_| report_malformed_url())?;
        if !url.username().is_empty() && url.password().is_none() {
            // With no password the driver sends no AUTH, and would run as `default` instead of the user in the URL.
            let credentials = server.redis_settings().clone().set_password("");
            server = server.set_redis_settings(credentials);
        }
        // The driver leaves Nagle's algorithm on, under which a request waits for the ACK of the one before it.
        let server = server.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let address = format!("{}/{}", server.addr(), server.redis_settings().db());
        let is_tls = matches!(server.addr(), ConnectionAddr::TcpTls { .. });
        if is_tls {
            // With two providers in the build and none chosen, rustls panics. An application's own choice stands.
            #[allow(deprecated, reason = "it lacks post-quantum key exchange, but is the provider that sqlx brings")]
            rustls::crypto::ring::default_provider().install_default().ok();
        }

        let mut servers = ServerParameters::default();
        let (mut explicit_name, mut stream, mut partition_count) = (None, "sendoff:events".to_owned(), 1);
        let (mut max_len, mut max_entry_bytes, mut reclaim_after) = (1_000_000, 64 << 20, Duration::from_secs(10));
        for (parameter, value) in parameters {
            match parameter.as_str() {
                "name" => explicit_name = Some(value),
                "stream" | "sentinel" if value.is_empty() => {
                    return Err(report_url_error(&format!("`{parameter}` must not be empty")));
                }
                "stream" => stream = value,
                "partitions" => partition_count = parse_integer("partitions", &value, MAX_PARTITIONS as u32)? as usize,
                "max_len" => max_len = parse_integer("max_len", &value, u32::MAX)?,
                "max_entry_bytes" => max_entry_bytes = parse_integer("max_entry_bytes", &value, u32::MAX)? as usize,
                "reclaim_after" => reclaim_after = parse_reclaim_after(&value)?,
                "ca_file" if is_tls => servers.certificates = Some(read_certificates(&value)?),
                "ca_file" => return Err(report_url_error("`ca_file` needs the scheme rediss://")),
                "cluster" => {
                    servers.is_cluster =
                        value.parse().map_err(|_| report_url_error("`cluster` must be true or false"))?
                }
                "sentinel" => servers.sentinel.primary_name = Some(value),
                "sentinel_user" => servers.sentinel.username = Some(value),
                "sentinel_password" => servers.sentinel.password = Some(value),
                "nodes" => servers.other_nodes.extend(parse_nodes(&value)?),
                _ if may_contain_password || value.is_empty() => return Err(report_unknown_parameter(None)),
                _ => return Err(report_unknown_parameter(Some(&parameter))),
            }
        }
        if servers.is_cluster && stream.contains(['{', '}']) {
            return Err(report_url_error("`stream` must have no braces with `cluster`, which adds its own hash tags"));
        }
        let settings = Self {
            topology: Arc::new(servers.build_topology(server)?),
            explicit_name,
            location: format!("redis:{address}/{stream}"),
            stream,
            partition_count,
            max_len,
            max_entry_bytes,
            reclaim_after,
        };
        let name = settings.get_name();
        if !(1..=MAX_NAME_CHARS).contains(&name.chars().count()) || name.contains(char::is_control) {
            return Err(report_url_error(&format!(
                "set `name` to a text of 1 to {MAX_NAME_CHARS} printable characters"
            )));
        }
        Ok(settings)
    }

    pub(crate) fn get_name(&self) -> &str {
        self.explicit_name.as_deref().unwrap_or(&self.location)
    }
}

impl ServerParameters {
    fn build_topology(self, server: ConnectionInfo) -> Result<Topology, BusError> {
        let Self { is_cluster, sentinel, other_nodes, certificates } = self;
        let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) = server.addr() else {
            return Err(report_malformed_url());
        };
        let nodes: Vec<_> = std::iter::once((host.clone(), *port)).chain(other_nodes).collect();
        let client = match &certificates {
            Some(certificates) => Client::build_with_tls(server, certificates.clone()).map_err(|_| report_bad_pem())?,
            None => Client::open(server).map_err(|_| report_malformed_url())?,
        };
        let is_sentinel = sentinel.primary_name.is_some();
        if sentinel.username.is_some() && sentinel.password.is_none() {
            return Err(report_url_error("`sentinel_user` needs `sentinel_password`"));
        }
        if sentinel.password.is_some() && !is_sentinel {
            return Err(report_url_error("`sentinel_password` needs `sentinel`"));
        }
        match (is_cluster, is_sentinel) {
            (true, true) => Err(report_url_error("set either `cluster` or `sentinel`, not both")),
            (true, false) => Ok(Topology::Cluster(Cluster::new(client, nodes))),
            (false, true) => {
                Topology::build_sentinel(&client, certificates, &nodes, sentinel).map_err(|_| report_malformed_url())
            }
            (false, false) if nodes.len() > 1 => Err(report_url_error("`nodes` needs `cluster` or `sentinel`")),
            (false, false) => Ok(Topology::Standalone(client)),
        }
    }
}

fn report_url_error(fix: &str) -> BusError {
    BusError::Misconfigured(format!("in the Redis URL, {fix}"))
}

fn report_malformed_url() -> BusError {
    report_url_error(
        "use the form redis://[[USER]:PASSWORD@]HOST[:PORT][/DB] or rediss://, and percent-encode the password",
    )
}

fn report_unknown_parameter(name: Option<&str>) -> BusError {
    let subject = name.map_or_else(|| "a parameter".to_owned(), |name| format!("the parameter {name:?}"));
    report_url_error(&format!(
        "{subject} is unknown; the known ones are stream, partitions, max_len, max_entry_bytes, reclaim_after, name, \
         ca_file, cluster, nodes, sentinel, sentinel_user and sentinel_password. For TLS, use the scheme rediss://"
    ))
}

fn report_bad_pem() -> BusError {
    report_url_error("`ca_file` must hold certificates in PEM form")
}

fn parse_integer(parameter: &str, value: &str, max: u32) -> Result<u32, BusError> {
    let number = value.parse().ok().filter(|number| (1..=max).contains(number));
    number.ok_or_else(|| report_url_error(&format!("`{parameter}` must be a whole number from 1 to {max}")))
}

fn parse_nodes(value: &str) -> Result<Vec<Address>, BusError> {
    let parse_node = |node: &str| {
        let (host, port) = node.rsplit_once(':')?;
        let host = url::Host::parse(host).ok()?.to_string();
        Some((host.trim_matches(['[', ']']).to_owned(), port.parse().ok()?))
    };
    let nodes: Option<_> = value.split(',').map(parse_node).collect();
    nodes.ok_or_else(|| report_url_error("`nodes` must have the form HOST:PORT[,HOST:PORT...]"))
}

fn parse_reclaim_after(value: &str) -> Result<Duration, BusError> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(24 * 3600);
    let duration = humantime::parse_duration(value).ok().filter(|duration| allowed.contains(duration));
    duration.ok_or_else(|| report_url_error("`reclaim_after` must be a duration from 100ms to 24h, such as 10s"))
}

fn read_certificates(ca_file: &str) -> Result<TlsCertificates, BusError> {
    let pem = std::fs::read_to_string(ca_file)
        .map_err(|error| report_url_error(&format!("`ca_file` cannot be read: {error}")))?;
    if !pem.contains("BEGIN CERTIFICATE") {
        return Err(report_bad_pem());
    }
    Ok(TlsCertificates { client_tls: None, root_cert: Some(pem.into()) })
}

#[cfg(test)]
mod tests {
    use super::Settings;

    #[test]
    fn name_holds_the_address_and_stream_but_no_password() {
        let name = |url| Settings::parse(url).unwrap().get_name().to_owned();
        assert_eq!(name("redis://app:hunter2@cache"), "redis:cache:6379/0/sendoff:events");
        assert_eq!(name("rediss://cache:7000/3?stream=orders&max_len=5"), "redis:cache:7000/3/orders");
        assert_eq!(name("redis://cache?name=main"), "main");
    }

    #[tokio::test]
    async fn requests_are_sent_without_delay() {
        let client = Settings::parse("redis://cache").unwrap().topology.find_primary("key").await.unwrap();
        assert!(client.get_connection_info().tcp_settings().nodelay());
    }

    #[test]
    fn bad_url_names_the_fix_and_never_the_password() {
        for (url, fix) in [
            ("postgres://:hunter2@cache", "use the form"),
            ("redis://app:hunter2/x@cache", "percent-encode"),
            ("redis://app:1/hunter2@cache", "percent-encode"),
            ("redis://app:1#hunter2@cache", "percent-encode"),
            ("redis://app:1?hunter2@cache", "the known ones are"),
            ("redis://app:1?hunter2=x@cache", "a parameter is unknown"),
            ("redis://cache?hunter2", "a parameter is unknown"),
            ("redis://cache?password=hunter2", r#""password" is unknown"#),
            ("redis://:hunter2@cache?ssl=true", r#""ssl" is unknown"#),
            ("rediss://:hunter2@cache?ssl_cert_reqs=none", r#""ssl_cert_reqs" is unknown"#),
            ("rediss://:hunter2@cache/#insecure", "`#insecure` is not supported"),
            ("rediss://cache#hunter2", "use the form"),
            ("redis://cache?max_len=0", "`max_len` must"),
            ("redis://cache?reclaim_after=10", "such as 10s"),
            ("redis://cache?stream=", "`stream` must"),
            ("redis://cache?partitions=65", "from 1 to 64"),
            ("redis://cache?cluster=yes", "true or false"),
            ("redis://cache?cluster=true&sentinel=main", "not both"),
            ("redis://cache?cluster=true&stream={a}", "no braces"),
            ("redis://cache?cluster=true&nodes=other", "HOST:PORT"),
            ("redis://cache?cluster=true&nodes=:hunter2@other:7000", "HOST:PORT"),
            ("redis://cache?nodes=[::1]:7000", "`nodes` needs"),
            ("redis://cache?sentinel=", "`sentinel` must"),
            ("redis://cache?sentinel_password=hunter2", "needs `sentinel`"),
            ("redis://cache?sentinel=main&sentinel_user=app", "needs `sentinel_password`"),
            ("redis://cache?sentinel=main&sentinel_password=a&hunter2=b", "a parameter is unknown"),
            ("redis://cache?name=", "set `name`"),
            ("redis://cache?ca_file=ca.pem", "rediss://"),
            ("rediss://cache?ca_file=missing.pem", "cannot be read"),
            ("rediss://cache?ca_file=Cargo.toml", "PEM"),
        ] {
            let error = Settings::parse(url).err().expect(url).to_string();
            assert!(error.contains(fix) && !error.contains("hunter2"), "{url}: {error}");
        }
    }
}
