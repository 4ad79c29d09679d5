//! Runs a task's commands so that an interrupted task still stops its servers.

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    env,
    io::{Read, Seek},
    path::{Path, PathBuf},
    process::{Command, ExitCode, ExitStatus},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Turns Ctrl-C and SIGTERM into an error from [`wait_for`], so that destructors run.
pub fn outlive_signals() -> Result<()> {
    Ok(ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?)
}

/// Fails once the task has been interrupted. A long loop in a task has to call it.
pub fn check_interrupt() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// The top of the checkout.
pub fn workspace_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The cargo that started this task, in the workspace's root.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace_root());
    // `cargo run` describes this package to us. Build scripts that watch these variables would rerun because of it.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Runs `command` to its end, or stops it if the task is interrupted.
pub fn wait_for(command: &mut Command) -> Result<ExitStatus> {
    check_interrupt()?;
    let mut child = command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if let Err(interrupted) = check_interrupt() {
            // Under sudo it is not ours to signal, but Ctrl-C has reached it anyway.
            kill_process(Pid::from_child(&child), Signal::TERM).ok();
            child.wait()?;
            return Err(interrupted);
        }
        thread::sleep(Duration::from_millis(50));
    }
}

/// Runs `command`, and fails if it does.
pub fn succeed(command: &mut Command) -> Result<()> {
    ensure!(wait_for(command)?.success(), "this failed: {command:?}");
    Ok(())
}

/// What `command` prints, if it succeeds.
pub fn output_of(command: &mut Command) -> Result<String> {
    // Unlike a pipe, a file needs no reader while we wait.
    let (mut file, mut output) = (tempfile::tempfile()?, String::new());
    succeed(command.stdout(file.try_clone()?))?;
    file.rewind()?;
    file.read_to_string(&mut output)?;
    Ok(output)
}

/// Passes a command's exit code on.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
