use crate::{Program, server::Server};
use rustix::process::Signal;
use std::{fs, process::Command};

/// A NATS server of its own, with JetStream on files.
pub struct Nats {
    server: Server,
}

impl Nats {
    /// Starts a server on its default settings.
    pub fn start() -> Self {
        Self::start_with("")
    }

    /// Starts a server with `config` as its configuration file.
    pub fn start_with(config: &str) -> Self {
        let server = Server::new("nats", Signal::KILL);
        fs::write(server.directory().join("nats.conf"), config).expect("a configuration file");
        let mut nats = Self { server };
        nats.restart();
        nats
    }

    /// `HOST:PORT`. A restart does not change it.
    pub fn get_address(&self) -> String {
        format!("127.0.0.1:{}", self.server.port())
    }

    /// Ends the server with SIGKILL.
    pub fn kill(&mut self) {
        self.server.stop(Signal::KILL);
    }

    /// Kills the server if it is running, and starts it on the same files.
    pub fn restart(&mut self) {
        self.kill();
        let mut command = Command::new(Program::Nats.path());
        command.current_dir(self.server.directory()).args(["--config", "nats.conf", "--jetstream", "--store_dir", "."]);
        command.args(["--addr", "127.0.0.1", "--port", &self.server.port().to_string()]);
        self.server.launch(&mut command, "Server is ready");
    }
}
