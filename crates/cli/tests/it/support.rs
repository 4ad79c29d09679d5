use rustix::process::{Pid, Signal, kill_process};
pub use sendoff_test_harness::{Db, wait_for_value, wait_until_blocking};
use serde_json::{Value, json};
use std::{
    fs,
    io::{Read, Write},
    path::PathBuf,
    process::{Child, Command, Stdio},
};
use tempfile::{NamedTempFile, TempDir};

/// What a pass through `f64` or a sorted map would change.
pub const EXACT: &str = r#"{"z":9007199254740993,"u":340282366920938463463374607431768211455,"d":0.123456789012345678901234567890,"a":"\u0000é"}"#;

pub fn build_exact_event() -> String {
    format!("{{\"event_type\":\"big.number\",\"payload\":{EXACT}}}\n")
}

/// Events whose payloads are `numbers`, on `keys` keys in turn.
pub fn build_event_lines(event_type: &str, numbers: std::ops::Range<u64>, keys: u64) -> String {
    let line = |n| format!("{}\n", json!({ "event_type": event_type, "key": format!("k{}", n % keys), "payload": n }));
    numbers.map(line).collect()
}

pub fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"))).collect()
}

/// The payloads of [`build_event_lines`], sorted, after checking that each key's came in order.
pub fn parse_numbers(text: &str) -> Vec<u64> {
    let mut latest = std::collections::HashMap::new();
    let mut numbers = Vec::new();
    for event in parse_json_lines(text) {
        let number = event["payload"].as_u64().unwrap();
        assert!(latest.insert(event["key"].to_string(), number) < Some(number), "out of order: {event}");
        numbers.push(number);
    }
    numbers.sort_unstable();
    numbers
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// Runs the binary with one `DATABASE_URL`, in a temporary directory.
pub struct Cli {
    pub url: String,
    db: Option<Db>,
    directory: TempDir,
}

impl Cli {
    pub fn with_url(url: &str) -> Self {
        Self { url: url.to_owned(), db: None, directory: TempDir::new().unwrap() }
    }

    pub fn with_db(db: Db) -> Self {
        Self { url: db.url.clone(), db: Some(db), ..Self::with_url("") }
    }

    pub fn with_migrated(db: Db) -> Self {
        Self::with_db(db).migrate()
    }

    pub fn migrate(self) -> Self {
        self.ok(&["migrate"]);
        self
    }

    pub fn db(&self) -> &Db {
        self.db.as_ref().expect("this `Cli` has only a URL")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Empty if there is no such file yet.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn start_with(&self, args: &[&str], adjust: impl FnOnce(&mut Command) -> &mut Command) -> Process {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let mut command = Command::new(env!("CARGO_BIN_EXE_sendoff"));
        command.args(args).current_dir(&self.directory).env("DATABASE_URL", &self.url);
        command.env_remove("RUST_LOG").env_remove("SENDOFF_BUS_URL").env_remove("SENDOFF_DASHBOARD_TOKEN");
        command.env_remove("SENDOFF_LISTEN_URL").env_remove("SENDOFF_SINK_URL");
        command.stdin(Stdio::null()).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        Process { child: adjust(&mut command).spawn().unwrap(), stdout, stderr }
    }

    pub fn start(&self, args: &[&str]) -> Process {
        self.start_with(args, |command| command)
    }

    /// Runs a command whose stdout has no reader.
    pub fn run_with_closed_stdout(&self, args: &[&str]) -> Outcome {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        self.start_with(args, |command| command.stdout(writer)).finish()
    }

    pub fn run_with_stdin(&self, args: &[&str], input: impl AsRef<[u8]>) -> Outcome {
        let mut process = self.start_with(args, |command| command.stdin(Stdio::piped()));
        // A command that refuses its input stops reading it.
        let _ = process.child.stdin.take().unwrap().write_all(input.as_ref());
        process.finish()
    }

    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> String {
        self.start(args).finish().ok()
    }

    #[track_caller]
    pub fn fails(&self, args: &[&str]) -> String {
        self.start(args).finish().failed()
    }

    /// The stderr of a command line that is refused as it stands.
    #[track_caller]
    pub fn fails_with_usage_error(&self, args: &[&str]) -> String {
        let outcome = self.start(args).finish();
        assert_eq!(outcome.code, Some(2), "{outcome:?}");
        outcome.stderr
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Vec<Value> {
        parse_json_lines(&self.ok(&[args, &["--json"]].concat()))
    }

    #[track_caller]
    pub fn publish(&self, lines: &str) {
        self.run_with_stdin(&["publish"], lines).ok();
    }

    #[track_caller]
    pub fn drain(&self, name: &str, options: &[&str]) -> String {
        self.ok(&[&["consume", name, "--until-idle"], options].concat())
    }

    pub fn head(&self) -> u64 {
        self.json(&["status"])[0]["outbox"]["head"].as_u64().unwrap()
    }

    /// Null if there is none.
    pub fn subscriber(&self, name: &str) -> Value {
        let status = self.json(&["status"]).remove(0);
        status["subscribers"].as_array().unwrap().iter().find(|it| it["id"] == name).cloned().unwrap_or_default()
    }

    /// Pending, retrying and dead.
    pub fn counts(&self, name: &str) -> [u64; 3] {
        let subscriber = self.subscriber(name);
        ["pending", "retrying", "dead"].map(|count| subscriber[count].as_u64().unwrap())
    }
}

/// Killed when dropped.
pub struct Process {
    pub child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn stdout(&self) -> String {
        read_text(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read_text(&self.stderr)
    }

    /// Waits for a line of stderr that starts with `start`, and returns the rest of it.
    pub fn wait_for_stderr_line(&self, start: &str) -> String {
        wait_for_value(start, || {
            let stderr = read_text(&self.stderr);
            stderr.split_inclusive('\n').find_map(|line| line.strip_circumfix(start, '\n').map(str::to_owned))
        })
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn interrupt(self) -> Outcome {
        self.signal(Signal::INT);
        self.finish()
    }

    pub fn finish(mut self) -> Outcome {
        let status = wait_for_value("the command to exit", || self.child.try_wait().unwrap());
        Outcome { code: status.code(), stdout: self.stdout(), stderr: read_text(&self.stderr) }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("stderr of the command: {}", read_text(&self.stderr));
        }
        let _ = (self.child.kill(), self.child.wait());
    }
}

fn read_text(file: &NamedTempFile) -> String {
    let mut bytes = Vec::new();
    file.reopen().unwrap().read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy_owned(bytes)
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Its stdout.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn quiet(self) {
        assert_eq!((self.code, &*self.stderr), (Some(0), ""));
    }

    /// Its error, which must be one line.
    #[track_caller]
    pub fn failed(self) -> String {
        assert_eq!((self.code, self.stderr.lines().count()), (Some(1), 1), "{self:?}");
        self.stderr
    }
}
