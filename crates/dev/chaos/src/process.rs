//! The child processes, and what can be done to one.

use crate::{
    check::Violations,
    child::{self, Role},
    journal::open_for_append,
    limits::{CallJournal, RecordKind},
    name_of,
    sabotage::Sabotage,
    schedule::LEASE,
};
use anyhow::Context;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use sendoff_test_support::Proxy;
use std::{
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

const ROLES: [Role; 5] = [Role::Worker, Role::Worker, Role::Worker, Role::Publisher, Role::Publisher];
/// A process that is still running this long after it was told to stop has hung.
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

/// A supervised child process, which is restarted whenever it has exited.
pub struct Process {
    pub role: Role,
    name: String,
    url: String,
    directory: PathBuf,
    sabotage: Option<Sabotage>,
    /// Its own way to PostgreSQL, so that it can be cut off alone.
    proxy: Option<Proxy>,
    process: Option<Child>,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Healthy,
    Down { until: Instant },
    Freezing { duration: Duration },
    Frozen { since: Instant, until: Instant },
    Partitioned { until: Instant },
    Stopping { since: Instant, down_for: Duration },
}

/// The processes, none of them started yet.
pub fn create_processes(url: &str, directory: &Path, sabotage: Option<Sabotage>) -> Vec<Process> {
    let process = |(number, role)| {
        let proxy = url.starts_with("postgres").then(|| Proxy::start(url));
        Process {
            role,
            name: format!("{}-{number}", name_of(role)),
            url: proxy.as_ref().map_or_else(|| url.to_owned(), Proxy::url),
            directory: directory.to_owned(),
            sabotage,
            proxy,
            process: None,
            state: State::Down { until: Instant::now() },
        }
    };
    ROLES.into_iter().enumerate().map(process).collect()
}

impl Process {
    pub fn is_healthy(&self) -> bool {
        self.state == State::Healthy
    }

    /// Whether it was told to freeze and has not stopped yet.
    pub fn is_freezing(&self) -> bool {
        matches!(self.state, State::Freezing { .. })
    }

    pub fn is_down(&self) -> bool {
        self.process.is_none()
    }

    pub fn log(&self) -> PathBuf {
        self.directory.join(format!("{}.log", self.name))
    }

    /// Moves on from a fault whose time is up, and notices a process that has ended or hung.
    pub fn poll(&mut self, violations: &mut Violations) -> anyhow::Result<()> {
        let now = Instant::now();
        if let Some(status) = self.process.as_mut().map(Child::try_wait).transpose()?.flatten() {
            self.process = None;
            match self.state {
                State::Stopping { down_for, .. } if status.success() => self.kill(down_for),
                _ => {
                    violations.add("process failed", format!("{}: {status}", self.name));
                    self.kill(Duration::from_secs(1));
                }
            }
        }
        match self.state {
            State::Down { until } if now >= until => self.start()?,
            State::Freezing { duration } if self.has_frozen()? => {
                self.state = State::Frozen { since: now, until: now + duration }
            }
            State::Frozen { since, until } if now >= until => {
                if now - since >= LEASE {
                    let process_id = self.pid()?.as_raw_pid().cast_unsigned();
                    CallJournal::open(&self.directory)?.record_fault(RecordKind::Thaw, process_id);
                }
                kill_process(self.pid()?, Signal::CONT)?;
                self.state = State::Healthy;
            }
            State::Partitioned { until } if now >= until => {
                self.reconnect();
                self.state = State::Healthy;
            }
            State::Stopping { since, down_for } if now >= since + STOP_TIMEOUT => {
                violations.add("process hung", format!("{} did not stop", self.name));
                self.kill(down_for);
            }
            _ => {}
        }
        Ok(())
    }

    fn start(&mut self) -> anyhow::Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["child", &name_of(self.role), &self.url]).arg(&self.directory).args(self.sabotage.map(name_of));
        command.stdin(Stdio::piped()).stdout(Stdio::null());
        command.stderr(open_for_append(&self.log())?);
        self.process = Some(command.spawn().context("cannot start a child; was the program rebuilt meanwhile?")?);
        self.state = State::Healthy;
        Ok(())
    }

    pub fn kill(&mut self, down_for: Duration) {
        if let Some(mut process) = self.process.take() {
            // The only failure is that it has ended by itself.
            process.kill().and_then(|()| process.wait()).ok();
        }
        self.state = State::Down { until: Instant::now() + down_for };
    }

    pub fn stop(&mut self, down_for: Duration) {
        self.send_command(child::STOP);
        self.state = State::Stopping { since: Instant::now(), down_for };
    }

    pub fn freeze(&mut self, duration: Duration) -> anyhow::Result<()> {
        self.state = State::Freezing { duration };
        Ok(kill_process(self.pid()?, Signal::STOP)?)
    }

    /// Changes when a frozen process continues.
    pub fn thaw_after(&mut self, delay: Duration) {
        if let State::Frozen { until, .. } = &mut self.state {
            *until = Instant::now() + delay;
        }
    }

    pub fn freeze_in_transaction(&mut self, duration: Duration) {
        self.send_command(child::FREEZE);
        self.state = State::Freezing { duration };
    }

    pub fn start_burst(&mut self) {
        self.send_command(child::BURST);
    }

    pub fn start_import(&mut self) {
        self.send_command(child::IMPORT);
    }

    pub fn partition(&mut self, duration: Duration) {
        self.proxy.iter().for_each(Proxy::black_hole);
        self.state = State::Partitioned { until: Instant::now() + duration };
    }

    /// Closes its connections, and lets new ones through.
    pub fn reconnect(&self) {
        if let Some(proxy) = &self.proxy {
            proxy.heal();
            proxy.cut();
        }
    }

    fn send_command(&mut self, command: &str) {
        if let Some(input) = self.process.as_mut().and_then(|process| process.stdin.as_mut()) {
            // `poll` reports a process that is gone.
            writeln!(input, "{command}").ok();
        }
    }

    fn has_frozen(&self) -> anyhow::Result<bool> {
        Ok(waitid(WaitId::Pid(self.pid()?), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG)?.is_some())
    }

    fn pid(&self) -> anyhow::Result<Pid> {
        self.process.as_ref().map(Pid::from_child).context("the process is not running")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill(Duration::ZERO);
    }
}
