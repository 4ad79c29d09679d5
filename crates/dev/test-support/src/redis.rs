use crate::{
    Program,
    port::Port,
    program::{or_panic, run},
    server::{Server, TIMEOUT},
};
use rustix::process::Signal;
use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{Ipv4Addr, TcpStream},
    path::PathBuf,
    process::Command,
};

/// A cluster node's second port is this far above its first.
const CLUSTER_BUS_OFFSET: u16 = 10_000;
const ENABLE_CLUSTER: [&str; 2] = ["--cluster-enabled", "yes"];
const CERTIFICATE_FILE: &str = "certificate.pem";
const KEY_FILE: &str = "key.pem";
const SENTINEL_FILE: &str = "sentinel.conf";

/// A Redis server of its own. It saves nothing unless its arguments say so.
pub struct Redis {
    server: Server,
    args: Vec<String>,
    scheme: &'static str,
}

impl Redis {
    /// Starts a server that comes back empty from a restart.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a server with `args`, such as `["--appendonly", "yes", "--appendfsync", "always"]`.
    pub fn start_with(args: &[&str]) -> Self {
        Self::launch(Server::new("redis", Signal::KILL), "redis", args)
    }

    /// Starts a server that speaks only TLS, with a new self-signed [`certificate`](Self::certificate).
    pub fn start_tls() -> Self {
        Self::launch_tls(Server::new("redis", Signal::KILL), &[])
    }

    /// As [`start_tls`](Self::start_tls), but the server is a cluster node that has no slots yet.
    pub fn start_tls_cluster_node() -> Self {
        let tls = ["--tls-cluster", "yes", "--tls-ca-cert-file", CERTIFICATE_FILE];
        Self::launch_tls(create_cluster_server(), &[&ENABLE_CLUSTER[..], &tls].concat())
    }

    /// Starts a node that has no slots and knows no other node.
    pub(crate) fn start_cluster_node(args: &[&str]) -> Self {
        Self::launch(create_cluster_server(), "redis", &[&ENABLE_CLUSTER, args].concat())
    }

    /// Starts a sentinel that monitors this server under the name `main`, with the same TLS settings. It cannot be
    /// restarted.
    pub fn start_sentinel(&self) -> Self {
        let mut server = Server::new("sentinel", Signal::KILL);
        let configuration = format!("sentinel monitor main 127.0.0.1 {} 1\n", self.port());
        fs::write(server.directory().join(SENTINEL_FILE), configuration).expect("a configuration file");
        let mut command = Command::new(Program::Redis.path());
        command.current_dir(server.directory()).args([SENTINEL_FILE, "--sentinel"]);
        command.args(["--bind", "127.0.0.1", "--port", &server.port().to_string()]);
        if self.scheme == "rediss" {
            for file in [CERTIFICATE_FILE, KEY_FILE] {
                fs::copy(self.server.directory().join(file), server.directory().join(file)).expect("a PEM file");
            }
            command.args(list_tls_args(&server.port().to_string()));
            command.args(["--tls-replication", "yes", "--tls-ca-cert-file", CERTIFICATE_FILE]);
        }
        server.launch(&mut command, "+monitor");
        Self { server, args: Vec::new(), scheme: self.scheme }
    }

    fn launch_tls(server: Server, args: &[&str]) -> Self {
        let mut openssl = Command::new(Program::OpenSsl.path());
        openssl.current_dir(server.directory()).args(["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]);
        openssl.args(["-subj", "/CN=sendoff-test-support", "-keyout", KEY_FILE, "-out", CERTIFICATE_FILE]);
        openssl.args(["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]);
        or_panic(run(&mut openssl, ""));
        let port = server.port().to_string();
        Self::launch(server, "rediss", &[&list_tls_args(&port), args].concat())
    }

    fn launch(server: Server, scheme: &'static str, args: &[&str]) -> Self {
        let mut redis = Self { server, scheme, args: args.iter().map(|&arg| arg.to_owned()).collect() };
        redis.restart();
        redis
    }

    /// The server's URL. A restart does not change it.
    pub fn url(&self) -> String {
        format!("{}://127.0.0.1:{}", self.scheme, self.server.port())
    }

    /// The server's port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.server.port()
    }

    /// Sends `command` as an inline command, without TLS, and returns the reply as it is on the wire. Panics if that
    /// is an error.
    pub fn run_command(&self, command: &str) -> String {
        const END_OF_REPLY: &str = "\r\n+PONG\r\n";
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port())).expect("a connection to Redis");
        stream.set_read_timeout(Some(TIMEOUT)).expect("a timeout above zero");
        stream.write_all(format!("{command}\r\nPING\r\n").as_bytes()).expect("Redis takes the command");
        let (mut reader, mut reply) = (BufReader::new(stream), String::new());
        while !reply.ends_with(END_OF_REPLY) {
            let byte_count = reader.read_line(&mut reply).expect("a text reply");
            assert!(byte_count > 0 && !reply.starts_with('-'), "{command}: {reply}");
        }
        reply.trim_suffix(END_OF_REPLY).to_owned()
    }

    /// The PEM file that a client of a [TLS server](Self::start_tls) has to trust.
    pub fn certificate(&self) -> PathBuf {
        self.server.directory().join(CERTIFICATE_FILE)
    }

    /// Ends the server with SIGKILL.
    pub fn kill(&mut self) {
        self.server.stop(Signal::KILL);
    }

    /// Kills the server if it is running, and starts it on the same files.
    pub fn restart(&mut self) {
        self.kill();
        let mut command = Command::new(Program::Redis.path());
        command.current_dir(self.server.directory());
        command.args(["--bind", "127.0.0.1", "--port", &self.server.port().to_string(), "--save", ""]).args(&self.args);
        self.server.launch(&mut command, "Ready to accept connections");
    }
}

fn create_cluster_server() -> Server {
    Server::with_port("redis", Signal::KILL, Port::reserve_with_offsets(&[0, CLUSTER_BUS_OFFSET]))
}

fn list_tls_args(port: &str) -> Vec<&str> {
    let keys = ["--tls-cert-file", CERTIFICATE_FILE, "--tls-key-file", KEY_FILE, "--tls-auth-clients", "no"];
    [&["--port", "0", "--tls-port", port][..], &keys].concat()
}
