//! What the long-running commands share: signals, a graceful stop, and the worker's life.

use crate::{
    monitor::Monitor,
    output::{Closed, stderr},
    values,
};
use anyhow::{Result, bail};
use sendoff::{Sendoff, Worker};
use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};
use tokio_util::sync::CancellationToken;

const HEALTH_REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// A repeat of the first signal within this time is the same request: GNU `timeout` signals its child and then the
/// child's process group, and `npm run` forwards a Ctrl-C that the terminal has also delivered.
const DUPLICATE_SIGNAL_WINDOW: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct ServiceArgs {
    /// Serve Prometheus metrics at /metrics and readiness at /ready, such as on 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
}

#[derive(clap::Args)]
pub struct WorkerArgs {
    /// Exit once nothing is pending, running or awaiting a retry
    #[arg(long)]
    pub until_idle: bool,
    /// How long after a crash another process may take over [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = values::nonzero_duration)]
    lease: Option<Duration>,
    /// Record each attempt in the store's trail
    #[arg(long)]
    pub trail: bool,
    #[command(flatten)]
    service: ServiceArgs,
}

/// Asks a long-running command to stop gracefully.
#[derive(Clone, Default)]
pub struct Stop {
    token: CancellationToken,
    cause: Arc<Mutex<Option<anyhow::Error>>>,
}

impl Stop {
    /// The command ends with the first such error.
    pub fn request_with_error(&self, error: anyhow::Error) {
        if error.is::<Closed>() {
            // The worker would report it as an outage, but `| head` is an ordinary way to end.
            stderr::mute_logs();
        }
        self.cause.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
        self.token.cancel();
    }

    pub fn is_requested(&self) -> bool {
        self.token.is_cancelled()
    }

    pub async fn requested(&self) {
        self.token.cancelled().await;
    }

    /// `None` if a stop came first.
    pub async fn unless_requested<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.token.run_until_cancelled(work).await
    }
}

impl ServiceArgs {
    /// Runs `work`, which must end soon after `stop` is requested. A first signal requests it, and a second drops `work`.
    pub async fn run(
        &self,
        sendoff: &Sendoff,
        stop: &Stop,
        work: impl AsyncFnOnce(&Monitor) -> Result<()>,
    ) -> Result<()> {
        let mut signals = Signals::install()?;
        let monitor = Monitor::start(self.metrics, sendoff).await?;
        let insisted = async {
            let first_signal = signals.next().await;
            let received_at = Instant::now();
            stop.token.cancel();
            while signals.next().await == first_signal && received_at.elapsed() < DUPLICATE_SIGNAL_WINDOW {}
        };
        tokio::select! {
            worked = work(&monitor) => worked?,
            () = insisted => bail!("stopped at once; the events in progress will be delivered again"),
        }
        stop.cause.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

impl WorkerArgs {
    pub async fn run(&self, sendoff: &Sendoff, stop: &Stop, worker: Worker) -> Result<()> {
        // Retention is the application's decision: our defaults must not prune its events.
        let mut worker = worker.without_retention();
        if let Some(lease) = self.lease {
            worker = worker.lease(lease);
        }
        let work = async |monitor: &Monitor| {
            let Some(running) = stop.unless_requested(worker.start()).await.transpose()? else { return Ok(()) };
            let report_health = async {
                loop {
                    monitor.set_problem(running.problem());
                    tokio::time::sleep(HEALTH_REPORT_INTERVAL).await;
                }
            };
            tokio::select! {
                () = stop.requested() => {}
                () = running.idle(), if self.until_idle => {}
                () = report_health => {}
            }
            monitor.set_problem(Some("stopping".to_owned()));
            running.stop().await;
            Ok(())
        };
        self.service.run(sendoff, stop, work).await
    }
}

#[derive(PartialEq, Eq)]
enum StopSignal {
    Interrupt,
    #[cfg(unix)]
    Terminate,
}

#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn install() -> Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) -> StopSignal {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => StopSignal::Interrupt,
            _ = terminate.recv() => StopSignal::Terminate,
        }
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn install() -> Result<Self> {
        Ok(Self(tokio::signal::windows::ctrl_c()?))
    }

    async fn next(&mut self) -> StopSignal {
        self.0.recv().await;
        StopSignal::Interrupt
    }
}
