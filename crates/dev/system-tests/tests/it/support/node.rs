use super::{Result, Script, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

const PROGRAM: &str = env!("CARGO_BIN_EXE_fault-node");

/// A `fault-node` process. Dropping it kills it.
pub struct Node {
    process: Child,
    lines: Arc<Mutex<Vec<String>>>,
    reader: JoinHandle<()>,
}

impl Node {
    /// Starts one, and waits until it is ready or has ended.
    pub async fn start(script: &Script) -> Result<Self> {
        Self::launch(&mut Command::new(PROGRAM), script).await
    }

    /// Starts one whose calendar clock is off by `offset`, such as `+1h`.
    pub async fn start_skewed(script: &Script, offset: &str) -> Result<Self> {
        Self::launch(Command::new("faketime").args(["-m", "--exclude-monotonic", "-f", offset, PROGRAM]), script).await
    }

    async fn launch(command: &mut Command, script: &Script) -> Result<Self> {
        let (output, writer) = std::io::pipe()?;
        command.arg(serde_json::to_string(script)?).stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let process = command.spawn()?;
        // Our copies of the pipe would keep the reader from seeing its end.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let lines = Arc::<Mutex<Vec<String>>>::default();
        let sink = lines.clone();
        let read = BufReader::new(output).lines().map_while(Result::ok);
        let reader = thread::spawn(move || read.for_each(|line| sink.lock().unwrap().push(line)));
        let node = Self { process, lines, reader };
        wait_until("the node is ready", async || Ok(node.has_ended() || !node.get_lines("ready").is_empty())).await?;
        Ok(node)
    }

    /// The rest of each line that starts with `word`.
    pub fn get_lines(&self, word: &str) -> Vec<String> {
        let lines = self.lines.lock().unwrap();
        lines.iter().filter_map(|line| Some(line.trim_start().strip_prefix(word)?.trim().to_owned())).collect()
    }

    /// Waits until `count` lines start with `word`.
    pub async fn wait_for_lines(&self, word: &str, count: usize) -> Result<Vec<String>> {
        wait_until(&format!("the node has printed {word:?} {count} times"), async || {
            let ended = self.has_ended();
            let has_lines = self.get_lines(word).len() >= count;
            anyhow::ensure!(has_lines || !ended, "the node has ended");
            Ok(has_lines)
        })
        .await?;
        Ok(self.get_lines(word))
    }

    pub fn log(&self) -> Vec<String> {
        ["ERROR", "Error", "WARN", "INFO"].iter().flat_map(|level| self.get_lines(level)).collect()
    }

    pub fn has_ended(&self) -> bool {
        self.reader.is_finished()
    }

    /// Sends `SIGKILL`, and waits until all its output is read.
    pub async fn kill(&self) -> Result<()> {
        kill_process(Pid::from_child(&self.process), Signal::KILL)?;
        wait_until("the node has ended", async || Ok(self.has_ended())).await
    }

    pub fn freeze(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), Signal::STOP)?)
    }

    pub fn thaw(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), Signal::CONT)?)
    }

    /// The most memory that it has had of its own, in bytes.
    #[cfg(target_os = "linux")]
    pub fn peak_memory(&self) -> Result<usize> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let bytes = |name| -> Result<usize> {
            let value = status.lines().find_map(|line| line.strip_circumfix(name, "kB"));
            Ok(value.unwrap_or_default().trim().parse::<usize>()? * 1024)
        };
        Ok(bytes("VmHWM:")? - bytes("RssFile:")?)
    }

    pub fn close_input(&mut self) {
        self.process.stdin = None;
    }

    pub async fn exit(&mut self) -> Result<ExitStatus> {
        self.close_input();
        wait_until("the node has ended", async || Ok(self.has_ended())).await?;
        Ok(self.process.wait()?)
    }

    /// Stops it gracefully, and checks that it exits successfully.
    pub async fn stop(&mut self) -> Result<()> {
        let status = self.exit().await?;
        anyhow::ensure!(status.success(), "the node ended with {status}");
        Ok(())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
        // The test harness shows it if the test fails.
        self.log().iter().for_each(|line| println!("node {}: {line}", self.process.id()));
    }
}
