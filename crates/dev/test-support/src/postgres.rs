use crate::{
    Program,
    program::{or_panic, postgres_tool, run},
    server::Server,
};
use rustix::process::Signal;
use std::{
    path::{Path, PathBuf},
    process::Command,
};

/// A PostgreSQL cluster of its own, with stock durability. It trusts the superuser `postgres`.
pub struct Postgres {
    pub(crate) server: Server,
    settings: Vec<String>,
}

impl Postgres {
    /// Creates and starts a cluster with stock settings.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Creates and starts a cluster with `settings`, such as `max_connections=400`.
    pub fn start_with(settings: &[&str]) -> Self {
        let server = Server::new("postgres", Signal::QUIT);
        let mut initdb = server.unprivileged(postgres_tool("initdb"));
        initdb.args(["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]);
        or_panic(run(&mut initdb, ""));
        let mut postgres = Self { server, settings: settings.iter().map(|&setting| setting.to_owned()).collect() };
        postgres.restart();
        postgres
    }

    /// The URL of the database `postgres`. A restart does not change it.
    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.server.port())
    }

    /// The server's private directory, which it can write to.
    pub fn get_directory(&self) -> &Path {
        self.server.directory()
    }

    /// Creates `NAME.crt`, a self-signed certificate for 127.0.0.1, and `NAME.key`. Returns the certificate's path.
    pub fn create_certificate(&self, name: &str) -> PathBuf {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} -keyout {name}.key \
             -out {name}.crt -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        );
        or_panic(run(self.server.unprivileged(Command::new(Program::OpenSsl.path())).args(arguments.split(' ')), ""));
        self.get_directory().join(format!("{name}.crt"))
    }

    /// Stops at once and with no checkpoint, so that the next start recovers from the write-ahead log.
    pub fn crash(&mut self) {
        self.server.stop(Signal::QUIT);
    }

    /// Ends every session and stops cleanly.
    pub fn stop(&mut self) {
        self.server.stop(Signal::INT);
    }

    /// Stops if it is running, and starts with the settings that it was created with.
    pub fn restart(&mut self) {
        self.restart_with(&[]);
    }

    /// Like [`restart`](Self::restart), with more settings until the next restart.
    pub fn restart_with(&mut self, settings: &[&str]) {
        self.stop();
        let mut command = self.server.unprivileged(postgres_tool("postgres"));
        command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.server.port().to_string()]);
        for setting in self.settings.iter().map(String::as_str).chain(settings.iter().copied()) {
            command.args(["-c", setting]);
        }
        self.server.launch(&mut command, "database system is ready to accept");
    }

    /// What the server has logged since it last started.
    pub fn log(&self) -> String {
        self.server.log()
    }
}

/// Runs `sql` in the database at `url`, each statement in its own transaction, and stops at the first error.
///
/// Returns the rows, one a line, with `|` between columns and no final newline.
pub fn psql(url: &str, sql: &str) -> String {
    or_panic(try_psql(url, sql))
}

pub(crate) fn try_psql(url: &str, sql: &str) -> Result<String, String> {
    let rows = run(postgres_tool("psql").args(["-XqAtw", "-v", "ON_ERROR_STOP=1", "-d", url]), sql)?;
    Ok(rows.trim_suffix('\n').to_owned())
}

/// The database at `url` as an SQL script, from `pg_dump`.
pub fn dump(url: &str) -> String {
    or_panic(run(postgres_tool("pg_dump").args(["-w", "--no-owner", "--no-privileges", "-d", url]), ""))
}

/// Loads a [`dump`] into the empty database at `url`.
pub fn restore(url: &str, dump: &str) {
    psql(url, dump);
}
