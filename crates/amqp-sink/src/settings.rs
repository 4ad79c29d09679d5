use lapin::{
    Connection, ConnectionProperties,
    tcp::{OwnedIdentity, OwnedTLSConfig},
    types::ShortString,
    uri::{AMQPUri, SASLMechanism},
};
use sendoff_core::{BoxError, Error};
use sendoff_sink_common::{BrokerUrl, Template, TemplateRules, TlsFiles, build_sink_name, install_crypto_provider};
use std::time::Duration;
use tokio::{fs, time::timeout};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ROUTING_KEY_RULES: TemplateRules = TemplateRules { parameter: "routing_key", max_bytes: 255, is_valid: |_| true };

pub(crate) struct Settings {
    pub name: String,
    pub exchange: ShortString,
    pub routing_key: Template,
    uri: AMQPUri,
    tls_files: TlsFiles,
}

impl Settings {
    pub fn parse(url: &str) -> Result<Self, Error> {
        let report = |problem| Error::Misconfigured(format!("an AMQP URL {problem}"));
        let mut url = BrokerUrl::parse(url, ("amqp", 5672), ("amqps", 5671))?;
        let exchange = ShortString::try_new(url.take_parameter("exchange").as_deref().unwrap_or("amq.topic"));
        let exchange = exchange.map_err(|_| report("needs an `exchange` of at most 255 bytes"))?;
        let routing_key = url.take_parameter("routing_key");
        let routing_key = Template::parse(routing_key.as_deref().unwrap_or("{type}"), ROUTING_KEY_RULES)?;
        let tls_files = url.take_tls_files()?;
        url.reject_unknown_parameters()?;
        let [server] = &url.servers[..] else {
            return Err(report("takes one server; use a load balancer for several"));
        };

        let scheme = if url.is_tls { "amqps" } else { "amqp" };
        let mut uri: AMQPUri = format!("{scheme}://{server}").parse().map_err(|_| report("needs a valid HOST:PORT"))?;
        if !url.path.is_empty() {
            uri.vhost = url.path;
        }
        if let Some(user) = url.user {
            uri.authority.userinfo.username = user;
            uri.authority.userinfo.password = url.password.unwrap_or_default();
        } else if tls_files.identity.is_some() {
            uri.query.auth_mechanism = Some(SASLMechanism::External);
        }
        install_crypto_provider();
        let vhost = uri.vhost.replace('/', "%2F");
        let name = build_sink_name(&format!("amqp://{server}/{vhost}/{exchange}/{routing_key}"), "");
        Ok(Self { name, exchange, routing_key, uri, tls_files })
    }

    /// Reads the files each time, so that a new connection uses rotated certificates.
    pub async fn connect(&self) -> Result<Connection, BoxError> {
        let mut tls = OwnedTLSConfig::default();
        if let Some(path) = &self.tls_files.ca_file {
            tls.cert_chain = Some(fs::read_to_string(path).await?);
        }
        if let Some((certificate, key)) = &self.tls_files.identity {
            tls.identity = Some(OwnedIdentity::PKCS8 { pem: fs::read(certificate).await?, key: fs::read(key).await? });
        }
        let properties = ConnectionProperties::default().with_connection_name("sendoff".into());
        let runtime = lapin::runtime::default_runtime()?;
        let connection = Connection::connect_uri_with_config(self.uri.clone(), properties, tls, runtime);
        let connection = timeout(CONNECT_TIMEOUT, connection).await;
        Ok(connection.map_err(|_| format!("no connection within {CONNECT_TIMEOUT:?}"))??)
    }
}
