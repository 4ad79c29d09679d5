//! Which faults strike when.

use crate::{name_of, sql::Engine};
use clap::ValueEnum;
use fastrand::Rng;
use std::time::Duration;

pub const LEASE: Duration = Duration::from_secs(1);
pub const BUSY_TIMEOUT: Duration = Duration::from_secs(1);
const SECONDS_PER_FAULT: u64 = 3;
const SECONDS_PER_REWIND: u64 = 20;
const REWIND_KINDS: [Kind; 3] = [Kind::Rewind, Kind::RewindEvents, Kind::RewindProgress];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    /// SIGKILL a worker
    KillWorker,
    /// SIGSTOP a worker past its lease
    FreezeWorker,
    /// The same, between a transactional handler's writes and their commit
    FreezeInTransaction,
    /// Stop a worker gracefully
    StopWorker,
    /// SIGKILL a publisher
    KillPublisher,
    /// Publish more events at once than the rate limit admits in a second
    Burst,
    /// Publish a backlog of one tenant that exceeds a worker's window
    Import,
    /// Stop PostgreSQL with no checkpoint
    CrashDatabase,
    /// SIGKILL the processes of PostgreSQL between a seal and its flush
    LoseSeal,
    /// Close every connection to PostgreSQL
    CutConnections,
    /// Silently drop one worker's traffic to PostgreSQL, past its lease
    PartitionWorker,
    /// SIGKILL every process that has the SQLite file open
    KillEverything,
    /// Hold SQLite's write lock past the busy timeout
    HoldWriteLock,
    /// Restore a backup that is a few seconds old, with other faults in between
    Rewind,
    /// Restore a backup that lacks events but no checkpoint commit, and refill the log past its old head
    RewindEvents,
    /// Restore a backup that lacks checkpoint commits and transactional effects but no event
    RewindProgress,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum RestoreMethod {
    /// Drop the schemas and load the output of `pg_dump`, in one transaction
    Logical,
    /// Start PostgreSQL from an earlier copy of its data directory
    Physical,
    /// Overwrite the open database through SQLite's backup API
    BackupApi,
}

/// Which processes are frozen during a restore and its refill.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Frozen {
    Nothing,
    /// One worker and one publisher.
    EveryOtherProcess,
    Everything,
}

impl Kind {
    fn applies_to(self, engine: Engine) -> bool {
        match self {
            Self::CrashDatabase | Self::LoseSeal | Self::CutConnections | Self::PartitionWorker => {
                engine == Engine::Postgres
            }
            Self::KillEverything | Self::HoldWriteLock => engine == Engine::Sqlite,
            _ => true,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fault {
    pub kind: Kind,
    pub at: Duration,
    /// Picks one of the processes that are healthy at the time.
    pub victim: usize,
    pub duration: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rewind {
    pub kind: Kind,
    /// When the backup is created.
    pub at: Duration,
    pub method: RestoreMethod,
    /// The time from the backup to the restore, for [`Kind::Rewind`]. The other kinds wait for the workers instead.
    pub restore_delay: Duration,
    /// Whether a burst of events takes the log past its old head right after the restore.
    pub refills: bool,
    pub frozen: Frozen,
    /// How long the processes stay frozen after that.
    pub thaw_delay: Duration,
}

pub struct Plan {
    pub faults: Vec<Fault>,
    pub rewinds: Vec<Rewind>,
    pub length: Duration,
}

/// Even the shortest plan has each kind that applies to `engine`, unless `only` is given.
pub fn plan(engine: Engine, seed: u64, secs: u64, only: Option<Kind>) -> anyhow::Result<Plan> {
    let applies = only.is_none_or(|only| only.applies_to(engine));
    anyhow::ensure!(applies, "that fault does not apply to {}; choose with --database", name_of(engine));
    let mut random = Rng::with_seed(seed);
    Ok(Plan {
        faults: plan_faults(engine, secs, only, &mut random),
        rewinds: plan_rewinds(engine, secs, only, &mut random),
        length: Duration::from_secs(secs),
    })
}

/// The times are independent, so some faults are injected during the recovery from others.
fn plan_faults(engine: Engine, secs: u64, only: Option<Kind>, random: &mut Rng) -> Vec<Fault> {
    let mut kinds = Kind::value_variants().to_vec();
    kinds.retain(|kind| kind.applies_to(engine) && !REWIND_KINDS.contains(kind));
    let count = kinds.len().max((secs / SECONDS_PER_FAULT) as usize);
    kinds.retain(|&kind| only.is_none_or(|only| only == kind));

    let mut times: Vec<_> = (0..count).map(|_| Duration::from_millis(random.u64(..secs * 1000))).collect();
    times.sort();
    let kinds = sample_evenly(kinds, count, random);
    let create_fault = |(kind, at)| {
        let at_least = match kind {
            Kind::FreezeWorker | Kind::FreezeInTransaction | Kind::PartitionWorker => LEASE,
            Kind::HoldWriteLock => BUSY_TIMEOUT,
            _ => Duration::ZERO,
        };
        Fault { kind, at, victim: random.usize(..), duration: at_least + Duration::from_millis(random.u64(100..2000)) }
    };
    kinds.into_iter().zip(times).map(create_fault).collect()
}

/// Each rewind starts in the first half of its own interval of the run, because rewinds cannot overlap.
fn plan_rewinds(engine: Engine, secs: u64, only: Option<Kind>, random: &mut Rng) -> Vec<Rewind> {
    let count = REWIND_KINDS.len().max((secs / SECONDS_PER_REWIND) as usize);
    let kinds = REWIND_KINDS.into_iter().filter(|&kind| only.is_none_or(|only| only == kind)).collect();
    let kinds = sample_evenly(kinds, count, random);
    let methods = match engine {
        Engine::Postgres => vec![RestoreMethod::Logical, RestoreMethod::Physical],
        Engine::Sqlite => vec![RestoreMethod::BackupApi],
    };
    let methods = sample_evenly(methods, count, random);
    let frozen = sample_evenly(vec![Frozen::Nothing, Frozen::EveryOtherProcess, Frozen::Everything], count, random);
    let interval = Duration::from_secs(secs) / count as u32;
    let create_rewind = |(index, kind)| Rewind {
        kind,
        at: interval.mul_f64(index as f64 + random.f64() / 2.0),
        method: methods[index],
        restore_delay: Duration::from_millis(random.u64(300..3000)),
        refills: kind == Kind::RewindEvents || kind == Kind::Rewind && random.bool(),
        frozen: frozen[index],
        thaw_delay: Duration::from_millis(random.u64(..1500)),
    };
    kinds.into_iter().enumerate().map(create_rewind).collect()
}

/// Concatenates shuffles of `values` up to a length of `count`. Empty if `values` is.
fn sample_evenly<T: Copy>(mut values: Vec<T>, count: usize, random: &mut Rng) -> Vec<T> {
    let mut sample = Vec::new();
    while sample.len() < count && !values.is_empty() {
        random.shuffle(&mut values);
        sample.extend(values.iter().take(count - sample.len()));
    }
    sample
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_fixes_the_faults_and_ten_minutes_have_over_a_hundred() {
        let faults = |seed| plan(Engine::Postgres, seed, 600, None).unwrap().faults;
        assert_eq!(faults(1), faults(1));
        assert_ne!(faults(1), faults(2));
        assert!(faults(1).len() > 100);
    }

    #[test]
    fn the_shortest_run_meets_every_kind() {
        let Plan { faults, rewinds, .. } = plan(Engine::Sqlite, 1, 5, None).unwrap();
        let kinds: Vec<_> = faults.iter().map(|fault| fault.kind).chain(rewinds.iter().map(|it| it.kind)).collect();
        for &kind in Kind::value_variants() {
            assert_eq!(kinds.contains(&kind), kind.applies_to(Engine::Sqlite), "{kind:?}");
        }
    }

    #[test]
    fn the_shortest_run_uses_both_postgres_restore_methods() {
        let rewinds = plan(Engine::Postgres, 1, 5, None).unwrap().rewinds;
        for method in [RestoreMethod::Logical, RestoreMethod::Physical] {
            assert!(rewinds.iter().any(|rewind| rewind.method == method), "{method:?}");
        }
    }
}
