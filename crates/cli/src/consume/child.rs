//! Starts commands on Unix, and reaps every child process.
//!
//! As PID 1 or a subreaper, this process inherits the orphans of its commands, which stay zombies until it waits for
//! them. Waiting for any child also takes the commands' own statuses, so `tokio::process::Child` cannot be used.

use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, wait};
use std::{
    collections::HashMap,
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus, Stdio},
    sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock},
};
use tokio::{
    process::{ChildStderr, ChildStdin},
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};
use tokio_util::task::AbortOnDropHandle;

#[derive(Default)]
struct Registry {
    /// Held for writing while reaping. Otherwise a command could be reaped before it is in `running`, or its process id
    /// reused before `kill_process_group`.
    reap_lock: RwLock<()>,
    running: Mutex<HashMap<Pid, oneshot::Sender<ExitStatus>>>,
}

impl Registry {
    fn reap_children(&self) {
        let _reaping = self.reap_lock.write();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if let Some(sender) = self.lock_running().remove(&pid) {
                let _ = sender.send(ExitStatus::from_raw(status.as_raw()));
            }
        }
    }

    fn lock_running(&self) -> MutexGuard<'_, HashMap<Pid, oneshot::Sender<ExitStatus>>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// While one exists, nothing else in this process can wait for a child.
pub struct Spawner {
    registry: Arc<Registry>,
    _reaper: AbortOnDropHandle<()>,
}

impl Spawner {
    pub fn new() -> io::Result<Self> {
        let (registry, mut child_signals) = (Arc::new(Registry::default()), signal(SignalKind::child())?);
        let reaper_registry = registry.clone();
        let reaper = tokio::spawn(async move {
            while child_signals.recv().await.is_some() {
                reaper_registry.reap_children();
            }
        });
        Ok(Self { registry, _reaper: AbortOnDropHandle::new(reaper) })
    }

    /// Runs `line` in a process group of its own, which a Ctrl-C at the terminal does not reach.
    pub fn spawn_shell(&self, line: &str) -> io::Result<(Child, Option<ChildStdin>, Option<ChildStderr>)> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", line]).process_group(0).stdin(Stdio::piped()).stderr(Stdio::piped());
        let (sender, status) = oneshot::channel();
        let not_reaping = self.registry.reap_lock.read();
        let process = command.spawn()?;
        let pid = Pid::from_child(&process);
        self.registry.lock_running().insert(pid, sender);
        drop(not_reaping);
        let child = Child { pid, status, registry: self.registry.clone() };
        let stdin = process.stdin.map(ChildStdin::from_std).transpose()?;
        Ok((child, stdin, process.stderr.map(ChildStderr::from_std).transpose()?))
    }
}

/// Dropping it before the command has exited kills the command's process group.
pub struct Child {
    pid: Pid,
    status: oneshot::Receiver<ExitStatus>,
    registry: Arc<Registry>,
}

impl Child {
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        (&mut self.status).await.map_err(io::Error::other)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _not_reaping = self.registry.reap_lock.read();
        if self.status.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
            let _ = kill_process_group(self.pid, Signal::KILL);
        }
    }
}
