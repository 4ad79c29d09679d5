//! One run on one database: start, inject the faults, settle, check.

use crate::{
    check::{self, AT_LEAST_ONCE, Violations},
    child::Role,
    journal::{self, Journal},
    limits::{self, CallJournal},
    name_of,
    process::{self, Process},
    rewind::{PendingRestore, Rewinder},
    sabotage::Sabotage,
    schedule::{BUSY_TIMEOUT, Fault, Kind, Plan},
    seal_loss::{SealLossTotals, lose_seal},
    settle,
    sql::{Database, Engine},
};
use anyhow::Context;
use sendoff_test_support::Postgres;
use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    time::{Duration, Instant},
};
use tokio::{task::JoinSet, time::sleep};
use tracing::subscriber::DefaultGuard;

const TICK: Duration = Duration::from_millis(20);
/// A wait that exceeds this is reported as a violation.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);
const FOREVER: Duration = Duration::from_secs(86_400);

pub struct Run {
    pub processes: Vec<Process>,
    pub postgres: Option<Postgres>,
    url: String,
    lock_holders: JoinSet<anyhow::Result<()>>,
    pub violations: Violations,
    pub seal_losses: SealLossTotals,
}

/// Prints the counts, and returns whether the run was clean.
pub async fn run(engine: Engine, plan: &Plan, sabotage: Option<Sabotage>) -> anyhow::Result<bool> {
    let directory = tempfile::Builder::new().prefix("sendoff-chaos-").tempdir()?;
    let mut run = Run::prepare(engine, directory.path(), sabotage).await?;
    let _log_guard = log_to_file(&directory.path().join("faults.log"))?;
    sabotage.iter().try_for_each(|sabotage| sabotage.apply_to_database(&run.url))?;
    let mut rewinder = Rewinder::connect(&run.url, directory.path()).await?;
    let delivered = || journal::read(directory.path()).map(|notes| notes.get(AT_LEAST_ONCE[0]).map_or(0, Vec::len));
    run.wait_until("a first delivery", |_| delivered().is_ok_and(|events| events > 0)).await?;

    let before = delivered()?;
    let fault_counts = run.inject(plan, &mut rewinder).await?;
    rewinder.close().await;
    run.violations.require_some(fault_counts.values().sum(), "faults");
    fault_counts.iter().for_each(|(&kind, count)| println!("    {}: {count}", name_of(kind)));
    rewinder.totals.report(plan.rewinds.len(), &mut run.violations);
    if fault_counts.contains_key(&Kind::LoseSeal) {
        println!("  kills of every PostgreSQL process: {}", run.seal_losses.kill_count);
        run.violations.require_some(run.seal_losses.lost_seal_count, "seals lost in those kills");
    }
    run.violations.require_some(delivered()? - before, "plain deliveries among the faults");

    // The workers are not restarted, which would hide one that a fault has wedged.
    run.wait_until("the recovery from every fault", |run| run.processes.iter().all(Process::is_healthy)).await?;
    if fault_counts.contains_key(&Kind::Import) {
        run.require_spill(directory.path()).await?;
    }
    run.stop_role(Role::Publisher).await?;
    let url = run.url.clone();
    settle::settle(&mut run, &url).await?;
    run.stop_role(Role::Worker).await?;

    for log in run.processes.iter().map(Process::log) {
        for line in fs::read_to_string(log)?.lines().filter(|line| line.contains("panicked")) {
            run.violations.add("panic", line.to_owned());
        }
    }
    check::check(&Database::at(&url)?, directory.path(), &rewinder.totals.destroyed_changes, &mut run.violations)
        .await?;
    limits::check_limits(directory.path(), &mut run.violations)?;
    run.violations.print();
    let clean = run.violations.count() == 0;
    if !clean && sabotage.is_none() {
        if engine == Engine::Postgres {
            fs::write(directory.path().join("dump.sql"), sendoff_test_support::dump(&url))?;
        }
        println!("  the logs and the data are in {}", directory.keep().display());
    }
    Ok(clean)
}

/// Records the faults that this thread injects, with the same timestamps as the children's logs.
fn log_to_file(path: &Path) -> anyhow::Result<DefaultGuard> {
    Ok(tracing::subscriber::set_default(
        tracing_subscriber::fmt().with_ansi(false).with_writer(fs::File::create(path)?).finish(),
    ))
}

impl Run {
    async fn prepare(engine: Engine, directory: &Path, sabotage: Option<Sabotage>) -> anyhow::Result<Self> {
        // `local` is as durable as the default. It keeps commits from waiting for the standby that `lose_seal` names.
        let settings = ["max_connections=300", "synchronous_commit=local"];
        let postgres = (engine == Engine::Postgres).then(|| Postgres::start_with(&settings));
        let file = || format!("sqlite://{}/chaos.db?busy_timeout={}", directory.display(), BUSY_TIMEOUT.as_millis());
        let url = postgres.as_ref().map_or_else(file, Postgres::url);
        let sendoff = sendoff::connect(&url).await?;
        sendoff.migrate().await?;
        sendoff.close().await;
        Database::at(&url)?.create_tables().await?;
        Journal::open(directory)?;
        CallJournal::open(directory)?;
        let processes = process::create_processes(&url, directory, sabotage);
        Ok(Self {
            processes,
            postgres,
            url,
            lock_holders: JoinSet::new(),
            violations: Violations::default(),
            seal_losses: SealLossTotals::default(),
        })
    }

    /// Waits a moment, and polls each process.
    pub async fn tick(&mut self) -> anyhow::Result<()> {
        sleep(TICK).await;
        crate::check_interrupt()?;
        while let Some(held) = self.lock_holders.try_join_next() {
            held?.context("cannot take the write lock")?;
        }
        self.processes.iter_mut().try_for_each(|process| process.poll(&mut self.violations))
    }

    pub async fn wait_until(&mut self, what: &str, mut happened: impl FnMut(&mut Self) -> bool) -> anyhow::Result<()> {
        let began = Instant::now();
        while !happened(self) {
            if began.elapsed() > WAIT_TIMEOUT {
                self.violations.add("stuck", format!("waiting for {what}"));
                break;
            }
            self.tick().await?;
        }
        Ok(())
    }

    /// Repeats the import if none has caused a spill, since a kill or a rewind may have destroyed them all.
    async fn require_spill(&mut self, directory: &Path) -> anyhow::Result<()> {
        let journal = Journal::open(directory)?;
        if !journal.has(journal::SPILLED) {
            self.processes.iter_mut().filter(|it| it.role == Role::Publisher).take(1).for_each(Process::start_import);
        }
        self.wait_until("a spill of events to rows", |_| journal.has(journal::SPILLED)).await
    }

    async fn stop_role(&mut self, role: Role) -> anyhow::Result<()> {
        self.processes.iter_mut().filter(|process| process.role == role).for_each(|process| process.stop(FOREVER));
        self.wait_until("the stop", |run| run.processes.iter().all(|process| process.role != role || process.is_down()))
            .await
    }

    async fn inject(&mut self, plan: &Plan, rewinder: &mut Rewinder) -> anyhow::Result<BTreeMap<Kind, usize>> {
        let (began, mut fault_counts) = (Instant::now(), BTreeMap::new());
        let mut faults = plan.faults.iter().peekable();
        let mut rewinds = plan.rewinds.iter().peekable();
        let mut pending_restore: Option<PendingRestore> = None;
        while faults.peek().is_some()
            || rewinds.peek().is_some()
            || pending_restore.is_some()
            || began.elapsed() < plan.length
        {
            self.tick().await?;
            if let Some(&rewind) = rewinds.next_if(|rewind| pending_restore.is_none() && began.elapsed() >= rewind.at) {
                pending_restore = Some(rewinder.back_up(self, rewind).await?);
            }
            if let Some(pending) = pending_restore.take_if(|pending| Instant::now() >= pending.due_at) {
                *fault_counts.entry(pending.rewind.kind).or_default() += 1;
                rewinder.restore(self, pending).await?;
            }
            // A rewind may have blocked the publishers, and then nothing is sealed.
            let can_start = |fault: &Fault| fault.kind != Kind::LoseSeal || pending_restore.is_none();
            let Some(fault) = faults.next_if(|fault| began.elapsed() >= fault.at && can_start(fault)) else { continue };
            let role = if matches!(fault.kind, Kind::KillPublisher | Kind::Burst | Kind::Import) {
                Role::Publisher
            } else {
                Role::Worker
            };
            let candidates = |run: &Self| -> Vec<usize> {
                (0..run.processes.len())
                    .filter(|&at| run.processes[at].role == role && run.processes[at].is_healthy())
                    .collect()
            };
            self.wait_until("a process that is healthy", |run| !candidates(run).is_empty()).await?;
            let candidates = candidates(self);
            let Some(index) = fault.victim.checked_rem(candidates.len()) else { break };
            self.inject_fault(fault, candidates[index]).await?;
            *fault_counts.entry(fault.kind).or_default() += 1;
        }
        Ok(fault_counts)
    }

    async fn inject_fault(&mut self, &Fault { kind, duration, .. }: &Fault, victim: usize) -> anyhow::Result<()> {
        tracing::info!(?kind, ?duration, victim, "injecting a fault");
        let victim = &mut self.processes[victim];
        match kind {
            Kind::KillWorker | Kind::KillPublisher => victim.kill(duration),
            Kind::FreezeWorker => victim.freeze(duration)?,
            Kind::FreezeInTransaction => victim.freeze_in_transaction(duration),
            Kind::Burst => victim.start_burst(),
            Kind::Import => victim.start_import(),
            Kind::StopWorker => victim.stop(duration),
            Kind::PartitionWorker => victim.partition(duration),
            Kind::CutConnections => self.processes.iter().for_each(Process::reconnect),
            Kind::KillEverything => self.processes.iter_mut().for_each(|process| process.kill(duration)),
            Kind::CrashDatabase => {
                let postgres = self.postgres.as_mut().context("there is no server to crash")?;
                postgres.crash();
                sleep(duration).await;
                postgres.restart();
            }
            Kind::LoseSeal => lose_seal(self, &self.url.clone()).await?,
            // In the background, because the lock may be with a frozen worker that only `tick` will thaw.
            Kind::HoldWriteLock => {
                let database = Database::at(&self.url)?;
                self.lock_holders.spawn(async move {
                    let _lock = database.begin().await?;
                    sleep(duration).await;
                    Ok(())
                });
            }
            Kind::Rewind | Kind::RewindEvents | Kind::RewindProgress => unreachable!("`Plan::faults` has no rewinds"),
        }
        Ok(())
    }
}
