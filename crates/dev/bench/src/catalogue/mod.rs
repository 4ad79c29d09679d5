//! What is measured, on whom, and against which target.

mod drivers;
mod filtered_reads;
mod isolation;
mod loops;
mod publishing;
mod read_your_writes;
mod sinks;
mod targets;
mod wide;

use crate::{
    Args,
    comparison::{Against, Row, Target},
    ours::Setup,
};
use anyhow::{Context, Result, ensure};
use sendoff_bench_harness::{Job, Step};

/// Runs that are interleaved, and the rows of the table that compare them.
pub struct Workload {
    pub name: String,
    pub group: Group,
    pub store: Store,
    pub entrants: Vec<Entrant>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Group {
    Default,
    Wide,
    Isolation,
    Sinks,
    /// Run only by name.
    Long,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Postgres,
    /// Behind a proxy that adds 2 ms to each round trip.
    DistantPostgres,
    /// On a server of its own that counts statements, which would slow every other workload.
    CountingPostgres,
    PostgresAndRedis,
    Sqlite,
    Memory,
}

/// One contender's part in a workload.
pub struct Entrant {
    pub name: &'static str,
    /// `None` for sendoff.
    pub peer: Option<Peer>,
    pub job: Job,
    pub setup: Setup,
}

#[derive(Clone, Copy)]
pub struct Peer {
    name: &'static str,
    pub program: &'static str,
}

const OBIX: Peer = Peer { name: "obix", program: "peer-obix" };
const PGMQ: Peer = Peer { name: "pgmq", program: "peer-pgmq" };
const OUTBOX: Peer = Peer { name: "outbox-postgres", program: "peer-outbox" };
const RIVER: Peer = Peer { name: "river", program: "peer-river" };
const APALIS: Peer = Peer { name: "apalis", program: "peer-apalis" };

const SENDOFF: &str = "sendoff";
const DELIVERIES: &str = "deliveries_per_s";
const EVENTS: &str = "events_per_s";
const TRANSACTIONS: &str = "transactions_per_s";

/// A backlog, which the driver loads before the measured process starts.
fn drain(events: u64) -> Job {
    Job { events, ..Job::new(Step::Drain) }
}

fn sustain(events: u64) -> Job {
    Job { events, ..Job::new(Step::Sustain) }
}

fn small_transactions(writers: u32) -> Job {
    Job { writers, per_transaction: 1, ..batches() }
}

fn batches() -> Job {
    Job { seconds: 1.5, ..Job::new(Step::Write) }
}

fn latency(step: Step) -> Job {
    Job { seconds: 6.0, ..Job::new(step) }
}

impl Workload {
    fn new(name: impl Into<String>, store: Store) -> Self {
        Self { name: name.into(), group: Group::Default, store, entrants: Vec::new(), rows: Vec::new() }
    }

    fn group(self, group: Group) -> Self {
        Self { group, ..self }
    }

    fn ours(mut self, name: &'static str, job: Job, setup: Setup) -> Self {
        self.entrants.push(Entrant { name, peer: None, job, setup });
        self
    }

    fn add_peers(mut self, job: &Job, peers: &[Peer]) -> Self {
        let entrant =
            |&peer: &Peer| Entrant { name: peer.name, peer: Some(peer), job: job.clone(), setup: <_>::default() };
        self.entrants.extend(peers.iter().map(entrant));
        self
    }

    /// sendoff and `peers`, all on the same job.
    fn race(self, job: Job, peers: &[Peer]) -> Self {
        self.add_peers(&job, peers).ours(SENDOFF, job, Setup::default())
    }

    fn row(mut self, title: &str, entrant: &'static str, figure: &'static str) -> Self {
        self.rows.push(Row { title: title.into(), entrant, figure, against: Against::Nothing, target: None });
        self
    }

    /// Compares the last row with something.
    fn against(mut self, against: Against) -> Self {
        self.rows.last_mut().expect("a row comes first").against = against;
        self
    }

    /// Gives the last row a target, for its ratio if it is compared and for its figure if not.
    fn target(mut self, target: Target) -> Self {
        self.rows.last_mut().expect("a row comes first").target = Some(target);
        self
    }

    fn versus_peers(self, target: Target) -> Self {
        self.against(Against::BestPeer).target(target)
    }

    pub fn summary(&self) -> String {
        let entrants: Vec<_> = self.entrants.iter().map(|entrant| entrant.name).collect();
        format!("{:28} {:10} {}", self.name, self.group.name().unwrap_or("-"), entrants.join(", "))
    }

    fn matches_name(&self, name: &str) -> bool {
        self.name == name || self.group.name() == Some(name)
    }
}

impl Group {
    fn name(self) -> Option<&'static str> {
        match self {
            Self::Default => Some("default"),
            Self::Wide => Some("wide"),
            Self::Isolation => Some("isolation"),
            Self::Sinks => Some("sinks"),
            Self::Long => None,
        }
    }
}

/// Every workload, at the size that `args` asks for.
pub fn all(args: &Args) -> Result<Vec<Workload>> {
    let file = args.payloads.as_ref().map(|file| file.canonicalize().context("cannot find the --payloads file"));
    let mut workloads = targets::workloads(args.soak_seconds);
    workloads.extend(publishing::list_workloads());
    workloads.extend(wide::workloads(file.transpose()?));
    workloads.extend(loops::list_workloads());
    workloads.extend(isolation::list_workloads());
    workloads.extend(drivers::list_workloads());
    workloads.extend(filtered_reads::list_workloads());
    workloads.extend(read_your_writes::list_workloads());
    workloads.extend(sinks::list_workloads());
    for Entrant { job, .. } in workloads.iter_mut().flat_map(|workload| &mut workload.entrants) {
        job.events = (job.events as f64 * args.scale).ceil() as u64;
        job.seconds *= args.scale;
    }
    Ok(workloads)
}

/// The workloads and contenders that `args` names.
pub fn choose(mut workloads: Vec<Workload>, args: &Args) -> Result<Vec<Workload>> {
    for name in &args.workloads {
        ensure!(
            workloads.iter().any(|workload| workload.matches_name(name)),
            "no workload is named {name:?}; see --list"
        );
    }
    workloads.retain(|workload| args.workloads.iter().any(|name| workload.matches_name(name)));
    workloads.iter_mut().for_each(|workload| workload.entrants.retain(|entrant| args.peers || entrant.peer.is_none()));
    for name in &args.only {
        let found = workloads.iter().flat_map(|workload| &workload.entrants).any(|entrant| entrant.name == name);
        ensure!(found, "these workloads have no contender {name:?}; see --list, and add --peers for a peer");
    }
    for workload in workloads.iter_mut().filter(|_| !args.only.is_empty()) {
        workload.entrants.retain(|entrant| args.only.iter().any(|name| name == entrant.name));
    }
    workloads.retain(|workload| !workload.entrants.is_empty());
    Ok(workloads)
}
