use rustix::process::{Pid, Signal, kill_process};
use sendoff_test_harness::wait_until_blocking;
use std::{
    fs,
    process::{Child, Command, ExitStatus},
};
use tempfile::NamedTempFile;

/// An example program. It is killed when dropped, and a failing test shows the end of its output.
pub struct Process {
    command: Command,
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub fn start(program: &str, settings: &[(&str, &str)]) -> Self {
        let output = NamedTempFile::new().unwrap();
        let mut command = Command::new(program);
        command.envs(settings.iter().copied()).env("NO_COLOR", "1").env_remove("RUST_LOG");
        command.stdout(output.as_file().try_clone().unwrap()).stderr(output.as_file().try_clone().unwrap());
        Self { child: command.spawn().unwrap(), command, output }
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    pub fn kill(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "it had ended by itself");
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn start_again(&mut self) {
        self.child = self.command.spawn().unwrap();
    }

    pub fn terminate(&mut self) -> ExitStatus {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        wait_until_blocking("the process ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
        if std::thread::panicking() {
            let output = self.output();
            eprintln!(
                "{:?}:\n{}",
                self.command,
                &output[output.ceil_char_boundary(output.len().saturating_sub(3000))..]
            );
        }
    }
}
