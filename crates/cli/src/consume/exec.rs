//! Runs the command of `consume --exec` for one event.

use super::child::Spawner;
use crate::{output::Closed, service::Stop};
use sendoff::{HandlerError, HandlerResult};
use std::{io, pin::pin, process::ExitStatus, time::Duration};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::ChildStderr,
    time::timeout,
};

/// A traceback has its cause at one end.
const STDERR_START_BYTES: usize = 1024;
const STDERR_END_BYTES: usize = 2048;
const ELLIPSIS: &str = "…";
/// A process that the command left running may keep its stderr open for good.
const STDERR_DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
/// A supervisor signals every process of a service, and ours may be the last.
const SIGNAL_SKEW: Duration = Duration::from_millis(250);

pub struct Shell {
    line: String,
    stop: Stop,
    spawner: Spawner,
}

impl Shell {
    pub fn new(line: &str, stop: &Stop) -> io::Result<Self> {
        Ok(Self { line: line.to_owned(), stop: stop.clone(), spawner: Spawner::new()? })
    }

    /// Dropping the future kills the command, with whatever it started.
    pub async fn run(&self, input: &[u8]) -> HandlerResult {
        let cannot_run = |error| HandlerError::unavailable(format!("cannot run the command: {error}"));
        let mut excerpt = Vec::new();
        let status = self.run_to_exit(input, &mut excerpt).await.map_err(cannot_run)?;
        if status.success() {
            return Ok(());
        }
        if platform::stdout_is_closed() {
            self.stop.request_with_error(Closed.into());
        } else if platform::was_interrupted(status) {
            let _ = timeout(SIGNAL_SKEW, self.stop.requested()).await;
        }
        if self.stop.is_requested() {
            return Err(HandlerError::unavailable("a command failed during the stop, and its event will run again"));
        }
        let status = status.code().map_or_else(|| status.to_string(), |code| format!("exit status {code}"));
        Err(HandlerError::retry(match String::from_utf8_lossy(&excerpt).trim() {
            "" => status,
            said => format!("{status}: {said}"),
        }))
    }

    async fn run_to_exit(&self, input: &[u8], excerpt: &mut Vec<u8>) -> io::Result<ExitStatus> {
        let (mut child, stdin, stderr) = self.spawner.spawn_shell(&self.line)?;
        let feed = async {
            // A command need not read its input.
            if let Some(mut stdin) = stdin {
                let _ = stdin.write_all(input).await;
            }
        };
        let mut pipes = pin!(async { tokio::join!(feed, forward_stderr(stderr, excerpt)) });
        tokio::select! {
            _ = &mut pipes => child.wait().await,
            status = child.wait() => {
                let _ = timeout(STDERR_DRAIN_TIMEOUT, pipes).await;
                status
            }
        }
    }
}

/// Copies the command's stderr to ours, and keeps its start and its end.
async fn forward_stderr(from: Option<ChildStderr>, excerpt: &mut Vec<u8>) {
    let Some(mut from) = from else { return };
    let (mut ours, mut chunk) = (tokio::io::stderr(), vec![0; 16 << 10]);
    while let Ok(length @ 1..) = from.read(&mut chunk).await {
        excerpt.extend_from_slice(&chunk[..length]);
        if excerpt.len() > STDERR_START_BYTES + ELLIPSIS.len() + STDERR_END_BYTES {
            excerpt.splice(STDERR_START_BYTES..excerpt.len() - STDERR_END_BYTES, ELLIPSIS.bytes());
        }
        let _ = ours.write_all(&chunk[..length]).await;
        let _ = ours.flush().await;
    }
}

#[cfg(unix)]
mod platform {
    use super::ExitStatus;
    use rustix::{
        event::{PollFd, PollFlags, Timespec, poll},
        process::Signal,
    };
    use std::os::unix::process::ExitStatusExt;

    pub fn was_interrupted(status: ExitStatus) -> bool {
        // A shell adds 128 to the signal that ended its child.
        let signal = status.signal().or(status.code().map(|code| code - 128));
        [Signal::INT, Signal::TERM].iter().any(|stopping| signal == Some(stopping.as_raw()))
    }

    /// The commands share our stdout, so they all fail once its reader has gone.
    pub fn stdout_is_closed() -> bool {
        let stdout = std::io::stdout();
        let mut polled = [PollFd::new(&stdout, PollFlags::OUT)];
        poll(&mut polled, Some(&Timespec::default())).is_ok()
            && polled[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
    }
}

#[cfg(windows)]
mod platform {
    use super::ExitStatus;

    pub fn was_interrupted(status: ExitStatus) -> bool {
        const STATUS_CONTROL_C_EXIT: u32 = 0xC000_013A;
        status.code() == Some(STATUS_CONTROL_C_EXIT.cast_signed())
    }

    pub fn stdout_is_closed() -> bool {
        false
    }
}
