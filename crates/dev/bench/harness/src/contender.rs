use crate::{Figures, Job, Step, Tally, latency, throughput};
use anyhow::Result;
use serde::Serialize;
use std::{ops::Range, sync::Arc};

/// An outbox or a queue, as the workloads use it.
pub trait Contender: Sized + Send + Sync + 'static {
    /// Creates its tables.
    fn install(job: &Job) -> impl Future<Output = Result<()>>;

    /// Connects, and starts no subscriber.
    fn connect(job: &Job) -> impl Future<Output = Result<Self>>;

    /// Commits one transaction: a business row if `order`, then the events with these ids, which may be none.
    fn write(&self, order: bool, ids: Range<u64>) -> impl Future<Output = Result<()>> + Send;

    /// How many events the database holds, when none has been consumed.
    fn stored(&self) -> impl Future<Output = Result<u64>>;

    /// Starts the subscribers in the background. Each decodes its events and [records](Tally::record) them.
    fn subscribe(&self, tally: &'static Tally) -> impl Future<Output = Result<()>>;

    /// Whether the database records all `deliveries` as done.
    fn acknowledged(&self, deliveries: u64) -> impl Future<Output = Result<bool>>;
}

/// Runs the job that this process was started for, and exits.
pub fn main<C: Contender>() -> ! {
    report(async { run::<C>(&Job::given()?).await })
}

/// Runs the step of `job`.
pub async fn run<C: Contender>(job: &Job) -> Result<serde_json::Value> {
    let connect = async || C::connect(job).await.map(Arc::new);
    let figures = match job.step {
        Step::Install => C::install(job).await.map(|()| Figures::new())?,
        Step::Preload => throughput::preload(&connect().await?, job).await?,
        Step::Write => throughput::write(&connect().await?, job).await?,
        Step::Drain => throughput::drain(&*connect().await?, job).await?,
        Step::Sustain => throughput::sustain(&connect().await?, job).await?,
        Step::Latency | Step::LatencyApart => latency::latency(&connect().await?, job).await?,
        Step::Produce => return Ok(serde_json::to_value(latency::produce(&connect().await?, job).await?)?),
    };
    Ok(serde_json::to_value(figures)?)
}

/// Prints the outcome of `work` and exits, without waiting for the subscribers that it left running.
pub fn report(work: impl Future<Output = Result<impl Serialize>>) -> ! {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().expect("a runtime");
    match runtime.block_on(work).and_then(|outcome| Ok(serde_json::to_string(&outcome)?)) {
        Ok(line) => {
            println!("{line}");
            std::process::exit(0)
        }
        Err(error) => {
            eprintln!("{error:#}");
            std::process::exit(1)
        }
    }
}
