//! Starts commands on Windows, which has no zombie processes.

use std::{io, process::Stdio};
use tokio::process::{Child, ChildStderr, ChildStdin, Command};

pub struct Spawner;

impl Spawner {
    pub fn new() -> io::Result<Self> {
        Ok(Self)
    }

    /// Dropping the child kills only the shell itself.
    pub fn spawn_shell(&self, line: &str) -> io::Result<(Child, Option<ChildStdin>, Option<ChildStderr>)> {
        let mut command = Command::new("cmd");
        command.arg("/C").raw_arg(line).stdin(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn()?;
        let (stdin, stderr) = (child.stdin.take(), child.stderr.take());
        Ok((child, stdin, stderr))
    }
}
