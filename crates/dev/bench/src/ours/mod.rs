//! sendoff's side of every workload: its public API, on its default settings.

mod bare_loop;
mod bus_drain;
mod command_line;
mod contender;
#[cfg(feature = "drivers")]
mod drivers;
mod filtered_reads;
mod isolation;
mod loops;
mod operations;
mod payloads;
mod read_your_writes;
mod relay;
mod repositories;
mod search_index;
#[cfg(feature = "sinks")]
mod sinks;
mod views;

pub use filtered_reads::{FilteredReads, TypeSelection};
pub use isolation::{BacklogLimit, Isolation, Lanes, RATE_LIMIT_BURST};
pub use payloads::Payloads;
pub use relay::REDIS_URL_VAR;
pub use repositories::RepositoryScenario;

use anyhow::Result;
use contender::Ours;
use sendoff_bench_harness::{self as harness, Contender, Job, Step};
use serde::{Deserialize, Serialize};
use std::{sync::Arc, time::Instant};

/// How a workload uses sendoff.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    pub via: Via,
    pub handler: Handler,
    pub payloads: Payloads,
    /// This many subscribers each take one of as many event types.
    pub narrow: Option<u64>,
    /// One event in this many fails at its first attempt.
    pub fail_one_in: Option<u64>,
    /// Event `id` has the tenant `id % tenant_count`.
    pub tenant_count: Option<u64>,
    /// Each event has its own request id.
    pub has_request_ids: bool,
    pub trail: bool,
    /// Runs in place of the job's measured step.
    pub scenario: Option<Scenario>,
}

/// How events are published.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub enum Via {
    #[default]
    UnitOfWork,
    /// `Sendoff::transact`.
    Closure,
    CallersTransaction,
    SqlFunction,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Handler {
    #[default]
    Each,
    /// Inserts a row for each event.
    Transactional,
    /// Inserts a batch's rows in one statement.
    TransactionalBatch,
}

/// What no peer is asked to do.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Scenario {
    BareLoop,
    BareXadd,
    BusDrain,
    CommandLine,
    CommitPerEvent,
    Delayed,
    DrainThenAdmin,
    DriverOverhead,
    FilteredReads(FilteredReads),
    Idle,
    IndexingShare,
    Isolation(Isolation),
    MarkBatches,
    MarkEach,
    Prebuilt,
    Repository(RepositoryScenario),
    ReadYourWrites,
    Relay,
    Replay,
    Retention,
    Sink(SinkKind, Sender),
    Soak,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum SinkKind {
    Amqp,
    Kafka,
    Nats,
    Webhook,
}

/// What sends to a sink's destination.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Sender {
    Relay,
    /// The sink's library alone, with messages that were built beforehand.
    Client,
}

impl Setup {
    pub fn via(via: Via) -> Self {
        Self { via, ..Self::default() }
    }

    pub fn of(scenario: Scenario) -> Self {
        Self { scenario: Some(scenario), ..Self::default() }
    }
}

/// Runs the job that this process was started for, and exits.
pub fn main() -> ! {
    let filter = tracing_subscriber::EnvFilter::try_from_default_env();
    if let Ok(filter) = filter {
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    }
    harness::report(run())
}

async fn run() -> Result<serde_json::Value> {
    let job = &Job::given()?;
    let scenario = Setup::deserialize(&job.setup)?.scenario;
    let Some(scenario) = scenario.filter(|_| !matches!(job.step, Step::Install | Step::Preload)) else {
        return harness::run::<Ours>(job).await;
    };
    let ours = &Arc::new(Ours::connect(job).await?);
    let figures = match scenario {
        Scenario::BareLoop => bare_loop::drain_table(ours, job).await,
        Scenario::BareXadd => relay::bare_xadd(ours, job).await,
        Scenario::BusDrain => bus_drain::drain_bus(ours, job).await,
        Scenario::CommandLine => command_line::publish_and_consume(ours, job),
        Scenario::CommitPerEvent => loops::commit_per_event(ours, job).await,
        Scenario::Delayed => operations::delayed(ours, job).await,
        Scenario::DrainThenAdmin => views::drain_then_view(ours, job).await,
        #[cfg(feature = "drivers")]
        Scenario::DriverOverhead => drivers::measure_overheads(ours, job).await,
        #[cfg(not(feature = "drivers"))]
        Scenario::DriverOverhead => {
            Err(anyhow::anyhow!("build with the feature `drivers`, as `cargo xtask bench` does"))
        }
        Scenario::FilteredReads(scenario) => scenario.run(ours, job).await,
        Scenario::Idle => operations::idle(ours, job).await,
        Scenario::IndexingShare => search_index::measure_indexing_share(ours, job).await,
        Scenario::Isolation(scenario) => scenario.run(ours, job).await,
        Scenario::MarkBatches => loops::mark(ours, job, loops::Marking::Batches).await,
        Scenario::MarkEach => loops::mark(ours, job, loops::Marking::Each).await,
        Scenario::Prebuilt => operations::prebuilt(ours, job).await,
        Scenario::ReadYourWrites => read_your_writes::measure_waits(ours, job).await,
        Scenario::Relay => relay::relay(ours, job).await,
        Scenario::Replay => operations::replay(ours, job).await,
        Scenario::Repository(scenario) => scenario.run(ours, job).await,
        Scenario::Retention => operations::retention(ours, job).await,
        #[cfg(feature = "sinks")]
        Scenario::Sink(sink, sender) => sinks::measure_rate(ours, job, sink, sender).await,
        #[cfg(not(feature = "sinks"))]
        Scenario::Sink(..) => Err(anyhow::anyhow!("build with the feature `sinks`, as `cargo xtask bench` does")),
        Scenario::Soak => operations::soak(ours, job).await,
    };
    Ok(serde_json::to_value(figures?)?)
}

fn per_second(count: u64, start: Instant, end: Instant) -> f64 {
    count as f64 / (end - start).as_secs_f64()
}
