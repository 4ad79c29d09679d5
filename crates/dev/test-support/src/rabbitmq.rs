use crate::{Certificates, Program, port::Port, server::Server};
use rustix::process::Signal;
use std::{fs, process::Command};

/// The user may do everything, except to publish with a routing key that ends in `.denied`.
const DEFINITIONS: &str = r#"{
    "vhosts": [{ "name": "/" }],
    "users": [{ "name": "sendoff", "password": "secret", "tags": "" }],
    "permissions": [{ "user": "sendoff", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*" }],
    "topic_permissions": [
        { "user": "sendoff", "vhost": "/", "exchange": "amq.topic", "write": "^(?!.*[.]denied$)", "read": ".*" }
    ]
}"#;

/// A RabbitMQ server of its own, with a plain and a TLS listener. It takes several seconds to start.
pub struct RabbitMq {
    server: Server,
    /// Erlang's port mapper. The one that RabbitMQ would start is a daemon, and would outlive the tests.
    _port_mapper: Server,
    tls_port: Port,
    _distribution_port: Port,
    certificates: Certificates,
}

impl RabbitMq {
    /// The server's `max_message_size`. The default of 128 MiB would make a test of it slow.
    pub const MAX_MESSAGE_BYTES: usize = 1 << 20;

    /// Starts a server whose user `sendoff` logs in with a password or with a certificate.
    pub fn start() -> Self {
        let mut port_mapper = Server::new("epmd", Signal::KILL);
        let port_mapper_port = port_mapper.port().to_string();
        let mut epmd = Command::new(Program::ErlangPortMapper.path());
        port_mapper.launch(epmd.args(["-d", "-address", "127.0.0.1", "-port", &port_mapper_port]), "epmd running");

        let mut server = Server::new("rabbitmq", Signal::KILL);
        let (tls_port, distribution_port) = (Port::reserve(), Port::reserve());
        let directory = server.directory().to_owned();
        let certificates = Certificates::create(&directory);
        let config = build_config(server.port(), tls_port.number, &certificates);
        fs::write(directory.join("rabbitmq.conf"), config).expect("a configuration file");
        fs::write(directory.join("definitions.json"), DEFINITIONS).expect("a file of definitions");
        fs::write(directory.join("plugins"), "[rabbitmq_auth_mechanism_ssl].").expect("a list of plugins");
        let mut command = Command::new(Program::RabbitMq.path());
        command.current_dir(&directory).env("HOME", &directory).envs([
            ("RABBITMQ_CONFIG_FILE", directory.join("rabbitmq.conf")),
            ("RABBITMQ_CONF_ENV_FILE", directory.join("rabbitmq-env.conf")),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", directory.join("plugins")),
            ("RABBITMQ_MNESIA_BASE", directory.join("data")),
            ("RABBITMQ_LOG_BASE", directory.join("logs")),
        ]);
        command.envs([
            ("ERL_EPMD_PORT", &*port_mapper_port),
            ("ERL_EPMD_ADDRESS", "127.0.0.1"),
            ("RABBITMQ_DIST_PORT", &distribution_port.number.to_string()),
            ("RABBITMQ_NODENAME", "sendoff@localhost"),
            ("RABBITMQ_LOGS", "-"),
            ("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", "-noinput -kernel inet_dist_use_interface {127,0,0,1}"),
            // Makes the script `exec` the VM, so that a signal reaches it.
            ("RABBITMQ_ALLOW_INPUT", "1"),
        ]);
        server.launch(&mut command, "Server startup complete");
        Self { server, _port_mapper: port_mapper, tls_port, _distribution_port: distribution_port, certificates }
    }

    /// The plain listener, with the user and password.
    pub fn url(&self) -> String {
        format!("amqp://sendoff:secret@127.0.0.1:{}", self.server.port())
    }

    /// The TLS listener, as a sink URL with a client certificate and no password.
    pub fn get_tls_url(&self) -> String {
        format!("amqps://127.0.0.1:{}?{}", self.tls_port.number, self.certificates.format_query())
    }
}

fn build_config(port: u16, tls_port: u16, certificates: &Certificates) -> String {
    format!(
        "listeners.tcp.1 = 127.0.0.1:{port}
         listeners.ssl.1 = 127.0.0.1:{tls_port}
         ssl_options.cacertfile = {}
         ssl_options.certfile = {}
         ssl_options.keyfile = {}
         ssl_options.verify = verify_peer
         auth_mechanisms.1 = PLAIN
         auth_mechanisms.2 = EXTERNAL
         ssl_cert_login_from = common_name
         load_definitions = definitions.json
         max_message_size = {}\n",
        certificates.ca_file.display(),
        certificates.cert_file.display(),
        certificates.key_file.display(),
        RabbitMq::MAX_MESSAGE_BYTES,
    )
}
