use crate::{
    Program,
    proxy::{parse_url, via_loopback},
    server::Server,
};
use rustix::process::Signal;
use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::Command,
};

/// PgBouncer in transaction mode, with stock settings otherwise.
pub struct PgBouncer {
    _server: Server,
    url: String,
}

impl PgBouncer {
    /// Starts a pool in front of the server at `upstream_url`.
    pub fn start(upstream_url: &str) -> Self {
        Self::start_with(upstream_url, "", &[])
    }

    /// Starts a pool with `database_options`, such as `datestyle=ISO`, and `settings`, such as `server_round_robin=1`.
    pub fn start_with(upstream_url: &str, database_options: &str, settings: &[&str]) -> Self {
        let upstream = parse_url(upstream_url);
        let mut server = Server::new("pgbouncer", Signal::KILL);
        let settings = format!(
            "[databases]\n* = host={} port={} {database_options}\n\
             [pgbouncer]\npool_mode = transaction\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
             auth_type = trust\nauth_file = users\n{}\n",
            upstream.host_str().expect("the URL names a host"),
            upstream.port().unwrap_or(5432),
            server.port(),
            settings.join("\n"),
        );
        let quoted = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().replace('"', "\"\"");
        let user = format!("\"{}\" \"{}\"\n", quoted(upstream.username()), quoted(upstream.password().unwrap_or("")));
        for (name, text) in [("pgbouncer.ini", settings), ("users", user)] {
            let file = server.directory().join(name);
            fs::write(&file, text).expect("a settings file");
            // Root's umask may hide it from the user that the server runs as.
            fs::set_permissions(&file, Permissions::from_mode(0o644)).expect("our own file");
        }
        let mut command = server.unprivileged(Command::new(Program::PgBouncer.path()));
        server.launch(command.arg("pgbouncer.ini"), "process up");
        Self { url: via_loopback(&upstream, server.port()), _server: server }
    }

    /// The upstream URL, through the pool.
    pub fn url(&self) -> String {
        self.url.clone()
    }
}
