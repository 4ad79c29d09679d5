use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

/// A program that the tests need.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// The PostgreSQL server. `SENDOFF_TEST_POSTGRES_BIN` names another directory for it and its tools.
    Postgres,
    /// PgBouncer.
    PgBouncer,
    /// Redis or Valkey. `SENDOFF_TEST_REDIS_BIN` names another binary.
    Redis,
    /// The NATS server.
    Nats,
    /// The script that starts RabbitMQ.
    RabbitMq,
    /// `epmd`, which RabbitMQ needs.
    ErlangPortMapper,
    /// Chromium or Chrome.
    Chromium,
    /// The WebDriver server for Chromium.
    ChromeDriver,
    /// The `openssl` command, which makes throwaway certificates.
    OpenSsl,
    /// The linter for the CI script.
    ShellCheck,
}

impl Program {
    /// Where the program is, if it is installed.
    pub fn find(self) -> Option<PathBuf> {
        match self {
            Self::Postgres => match env::var_os("SENDOFF_TEST_POSTGRES_BIN") {
                Some(directory) => Some(Path::new(&directory).join("postgres")),
                // A link on PATH may have only some of the tools beside it.
                None => on_path(&["postgres"]).or_else(packaged_postgres)?.canonicalize().ok(),
            },
            Self::PgBouncer => on_path(&["pgbouncer"]),
            Self::Redis => env::var_os("SENDOFF_TEST_REDIS_BIN")
                .map(PathBuf::from)
                .or_else(|| on_path(&["redis-server", "valkey-server"])),
            Self::Nats => on_path(&["nats-server"]),
            // The script on Debian's and Fedora's PATH switches to the service's user and directories.
            Self::RabbitMq => Some(PathBuf::from("/usr/lib/rabbitmq/bin/rabbitmq-server"))
                .filter(|script| script.is_file())
                .or_else(|| on_path(&["rabbitmq-server"])),
            Self::ErlangPortMapper => on_path(&["epmd"]),
            Self::Chromium => on_path(&["chromium", "chromium-browser", "google-chrome", "Google Chrome"]),
            Self::ChromeDriver => on_path(&["chromedriver"]),
            Self::OpenSsl => on_path(&["openssl"]),
            Self::ShellCheck => on_path(&["shellcheck"]),
        }
    }

    /// Where the program is. Panics if it is not installed.
    pub fn path(self) -> PathBuf {
        self.find().unwrap_or_else(|| panic!("{self:?} is not installed; `cargo xtask test` installs it"))
    }
}

/// A tool of the same release as the server: an older `pg_dump` refuses a newer server.
pub(crate) fn postgres_tool(name: &str) -> Command {
    Command::new(Program::Postgres.path().with_file_name(name))
}

fn on_path(names: &[&str]) -> Option<PathBuf> {
    const EXTRA_DIRECTORIES: [&str; 4] =
        ["/usr/sbin", "/usr/local/bin", "/opt/homebrew/bin", "/Applications/Google Chrome.app/Contents/MacOS"];
    let path = env::var_os("PATH").unwrap_or_default();
    let directories: Vec<_> = env::split_paths(&path).chain(EXTRA_DIRECTORIES.map(PathBuf::from)).collect();
    names
        .iter()
        .flat_map(|name| directories.iter().map(move |directory| directory.join(name)))
        .find(|file| file.is_file())
}

/// The newest release in the directories of Debian and Homebrew, which keep the server off PATH.
fn packaged_postgres() -> Option<PathBuf> {
    ["/usr/lib/postgresql", "/opt/homebrew/opt", "/usr/local/opt"]
        .into_iter()
        .filter_map(|parent| fs::read_dir(parent).ok())
        .flatten()
        .filter_map(|release| Some(release.ok()?.path().join("bin/postgres")))
        .filter(|server| server.is_file())
        .max()
}

/// Runs `command` to its end with `input` on stdin, and returns its stdout.
pub(crate) fn run(command: &mut Command, input: &str) -> Result<String, String> {
    // The arguments stay out of the message, because a URL may hold a password.
    let name = command.get_program().display().to_string();
    let cannot_run = |error| format!("cannot run {name}: {error}");
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().map_err(cannot_run)?;
    let mut stdin = child.stdin.take().expect("stdin is piped");
    let output = thread::scope(|scope| {
        // A program that stops reading has failed, and its stderr says why.
        scope.spawn(move || stdin.write_all(input.as_bytes()).ok());
        child.wait_with_output().map_err(cannot_run)
    })?;
    if !output.status.success() {
        return Err(format!("{name} failed: {}", String::from_utf8_lossy(&output.stderr)));
    }
    Ok(String::from_utf8_lossy_owned(output.stdout))
}

pub(crate) fn or_panic<T>(result: Result<T, String>) -> T {
    result.unwrap_or_else(|message| panic!("{message}"))
}
