use crate::port::Port;
use rustix::process::{Pid, Signal, geteuid, kill_process};
use std::{
    fs::{self, File},
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::Path,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};
use tempfile::TempDir;

const NOBODY: u32 = 65534;
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);
pub(crate) const POLL: Duration = Duration::from_millis(5);

/// A directory, a port, and the process that uses them, if it is running.
///
/// The process stays in our process group, so that Ctrl-C reaches it too.
pub(crate) struct Server {
    process: Option<Child>,
    stop_on_drop: Signal,
    port: Port,
    directory: TempDir,
}

impl Server {
    pub(crate) fn new(name: &str, stop_on_drop: Signal) -> Self {
        Self::with_port(name, stop_on_drop, Port::reserve())
    }

    pub(crate) fn with_port(name: &str, stop_on_drop: Signal, port: Port) -> Self {
        let private = fs::Permissions::from_mode(0o700);
        let directory = tempfile::Builder::new().prefix(&format!("sendoff-{name}-")).permissions(private).tempdir();
        let directory = directory.expect("a temporary directory");
        Self { process: None, stop_on_drop, port, directory }
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.number
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// PostgreSQL and PgBouncer refuse to run as root.
    pub(crate) fn unprivileged(&self, mut command: Command) -> Command {
        if geteuid().is_root() {
            chown(self.directory(), Some(NOBODY), Some(NOBODY)).expect("root can give a directory away");
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(self.directory());
        command
    }

    pub(crate) fn log(&self) -> String {
        fs::read(self.directory().join("log")).map_or_default(String::from_utf8_lossy_owned)
    }

    /// Runs `command` and waits for `ready` in its log. An open port would not prove that it is ours that answers.
    pub(crate) fn launch(&mut self, command: &mut Command, ready: &str) {
        assert!(self.process.is_none(), "the server is running already");
        let name = command.get_program().display().to_string();
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let log = File::create(self.directory().join("log")).expect("a log file");
            command.stdin(Stdio::null()).stdout(log.try_clone().expect("a second handle")).stderr(log);
            self.process = Some(command.spawn().unwrap_or_else(|error| panic!("cannot run {name}: {error}")));
            while self.is_running() {
                if self.log().contains(ready) {
                    return;
                }
                assert!(Instant::now() < deadline, "{name} is still not ready:\n{}", self.log());
                sleep(POLL);
            }
            // A process that another thread forked can hold our trial socket open until it calls exec.
            let log = self.log();
            assert!(log.contains("already in use") && Instant::now() < deadline, "{name} did not start:\n{log}");
            sleep(POLL * 20);
        }
    }

    fn is_running(&mut self) -> bool {
        self.process.take_if(|process| !matches!(process.try_wait(), Ok(None)));
        self.process.is_some()
    }

    /// Sends `signal` and waits for the process to end. Does nothing if it has ended.
    pub(crate) fn stop(&mut self, signal: Signal) {
        let deadline = Instant::now() + TIMEOUT;
        self.send_signal(signal);
        while self.is_running() {
            if Instant::now() > deadline {
                self.send_signal(Signal::KILL);
            }
            sleep(POLL);
        }
    }

    pub(crate) fn get_process_id(&self) -> Option<u32> {
        self.process.as_ref().map(Child::id)
    }

    pub(crate) fn send_signal(&self, signal: Signal) {
        if let Some(process) = &self.process {
            // The only failure is that it has ended by itself.
            kill_process(Pid::from_child(process), signal).ok();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop(self.stop_on_drop);
    }
}
