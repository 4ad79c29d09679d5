//! Faults that back the database up and later restore it under the running processes.
//!
//! sendoff detects a rewind by two checks, and most rewinds fail both. [`Kind::RewindEvents`] is arranged to fail only
//! the check of the log's anchor, and [`Kind::RewindProgress`] only the check of the lanes' versions.

mod backup;
mod client;

use crate::{
    check::{AT_LEAST_ONCE, Violations},
    child::Role,
    journal,
    limits::{CallJournal, RecordKind},
    name_of,
    process::Process,
    run::{Run, WAIT_TIMEOUT},
    schedule::{Frozen, Kind, LEASE, RestoreMethod, Rewind},
    sql::{ENTITIES, Engine},
};
use anyhow::Context;
use backup::Backup;
use client::{BlockedWrites, Client, WriteBarrier};
use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};
use tokio::task::{JoinHandle, spawn, spawn_blocking};

const BURST_EVENT_COUNT: u64 = 60;
/// The limit of each wait for the workers while a rewind is arranged. Other faults may have stopped them all.
const WORKER_TIMEOUT: Duration = Duration::from_secs(4);
/// A process that was frozen with a lock that the rewind needs is thawed after this, and so cannot deadlock the run.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(20);

/// Performs a run's rewinds, one at a time, so that every restore returns to a state of the current history.
pub struct Rewinder {
    client: Client,
    directory: PathBuf,
    pub totals: RewindTotals,
}

/// A rewind between its backup and its restore.
pub struct PendingRestore {
    pub rewind: Rewind,
    pub due_at: Instant,
    backup: Backup,
    /// The head of the log in the backup is at least this.
    backup_head: u64,
    /// The backup has at most this many transactional effects.
    backup_effect_count: i64,
    barrier: Option<WriteBarrier>,
    /// Indexes into `Run::processes`.
    frozen_members: Vec<usize>,
}

/// What the rewinds of a run have done.
#[derive(Default)]
pub struct RewindTotals {
    /// The changes that were committed before a restore and absent after it.
    pub destroyed_changes: HashSet<i64>,
    method_counts: BTreeMap<RestoreMethod, usize>,
    undone_effect_count: usize,
    progress_only_count: usize,
    refill_count: usize,
}

impl RewindTotals {
    /// Prints the counts. Rewinds that were planned but did not happen, or that undid nothing, are a violation.
    pub fn report(&self, planned_count: usize, violations: &mut Violations) {
        let rewind_count: usize = self.method_counts.values().sum();
        println!("  rewinds: {rewind_count}");
        self.method_counts.iter().for_each(|(&method, count)| println!("    {}: {count}", name_of(method)));
        println!("    undid effects but no event: {}", self.progress_only_count);
        println!("    followed by a refill: {}", self.refill_count);
        println!("  events destroyed by rewinds: {}", self.destroyed_changes.len());
        println!("  effects undone by rewinds: at least {}", self.undone_effect_count);
        if rewind_count < planned_count {
            violations.add("vacuous", format!("{rewind_count} of {planned_count} planned rewinds happened"));
        } else if planned_count > 0 && self.destroyed_changes.is_empty() && self.undone_effect_count == 0 {
            violations.add("vacuous", "no rewind destroyed an event or undid an effect".to_owned());
        }
    }
}

impl Rewinder {
    pub async fn connect(url: &str, directory: &Path) -> anyhow::Result<Self> {
        let client = Client::connect(url, directory).await?;
        Ok(Self { client, directory: directory.to_owned(), totals: RewindTotals::default() })
    }

    pub async fn close(&self) {
        self.client.close().await;
    }

    /// Creates the backup of `rewind`. Pass the result to [`restore`](Self::restore) once it is due.
    pub async fn back_up(&self, run: &mut Run, rewind: Rewind) -> anyhow::Result<PendingRestore> {
        tracing::info!(?rewind, "starting a rewind");
        match rewind.kind {
            Kind::RewindEvents => self.back_up_before_events(run, rewind).await,
            Kind::RewindProgress => self.back_up_before_progress(run, rewind).await,
            _ => {
                let pending = self.create_backup(run, rewind).await?;
                Ok(PendingRestore { due_at: Instant::now() + rewind.restore_delay, ..pending })
            }
        }
    }

    /// Lets the workers read events that the backup lacks, but commit no checkpoint.
    async fn back_up_before_events(&self, run: &mut Run, rewind: Rewind) -> anyhow::Result<PendingRestore> {
        // Workers that are recovering from an earlier fault could not acquire their lanes behind the barrier.
        let journal_offset = journal::get_length(&self.directory)?;
        let ids = self.join(run, spawn(self.client.clone().publish_burst(BURST_EVENT_COUNT / 3))).await?;
        self.wait_for_deliveries(run, &ids, journal_offset, WORKER_TIMEOUT).await?;

        let barrier = self.block_writes(run, BlockedWrites::CheckpointCommits).await?;
        let pending = self.create_backup(run, rewind).await?;
        let (barrier, ids) = self.publish_burst_behind(run, barrier).await?;
        // On SQLite the barrier blocks heartbeats too, so no handler starts later than this.
        self.wait_for_deliveries(run, &ids, journal_offset, LEASE).await?;
        Ok(PendingRestore { barrier: Some(barrier), ..pending })
    }

    /// Lets the workers handle events that the backup has, while no one publishes.
    async fn back_up_before_progress(&self, run: &mut Run, rewind: Rewind) -> anyhow::Result<PendingRestore> {
        // The first seal after a logical restore locks the event table, so it cannot run behind the barriers.
        self.get_head(run).await?;
        let is_sqlite = self.client.database.engine() == Engine::Sqlite;
        let frozen_members = if is_sqlite { self.suspend_sqlite_publishing(run).await? } else { Vec::new() };
        let handler_barrier = self.block_writes(run, BlockedWrites::TransactionalHandlers).await?;
        let (handler_barrier, _) = self.publish_burst_behind(run, handler_barrier).await?;
        let barrier = if is_sqlite { None } else { Some(self.block_writes(run, BlockedWrites::Publishing).await?) };
        let pending = self.create_backup(run, rewind).await?;
        drop(handler_barrier);
        // Half of the burst's effects, so that some handlers are still running at the restore.
        let expected_count = pending.backup_effect_count + BURST_EVENT_COUNT.cast_signed() * 3 / 2;
        self.wait_for_zero(run, &format!("select {expected_count} - count(*) from effect")).await?;
        Ok(PendingRestore { barrier, frozen_members, ..pending })
    }

    /// SQLite cannot lock one table, so this freezes the publishers and waits for their follow-up events.
    ///
    /// Returns the indexes of the frozen members.
    async fn suspend_sqlite_publishing(&self, run: &mut Run) -> anyhow::Result<Vec<usize>> {
        let is_publisher = |process: &Process| process.role == Role::Publisher;
        run.wait_until("the publishers", |run| {
            run.processes.iter().filter(|it| is_publisher(it)).all(Process::is_healthy)
        })
        .await?;
        let barrier = self.block_writes(run, BlockedWrites::SqliteOnly).await?;
        let frozen_members = freeze_members(run, |_, process| is_publisher(process)).await?;
        drop(barrier);
        let pending_follow_ups = format!(
            "select (select count(*) from change where entity <= {ENTITIES}) - count(*)
             from effect join change on change.id = effect.change where subscriber = 0 and entity <= {ENTITIES}"
        );
        self.wait_for_zero(run, &pending_follow_ups).await?;
        Ok(frozen_members)
    }

    async fn create_backup(&self, run: &mut Run, rewind: Rewind) -> anyhow::Result<PendingRestore> {
        let backup_head = self.get_head(run).await?;
        let backup = Backup::create(rewind.method, &self.client.database, run.postgres.as_ref())?;
        tracing::info!(backup_head, "created the backup");
        Ok(PendingRestore {
            rewind,
            due_at: Instant::now(),
            backup,
            backup_head,
            backup_effect_count: self.count_effects().await?,
            barrier: None,
            frozen_members: Vec::new(),
        })
    }

    pub async fn restore(&mut self, run: &mut Run, pending: PendingRestore) -> anyhow::Result<()> {
        let PendingRestore { rewind, backup, backup_head, backup_effect_count, barrier, mut frozen_members, .. } =
            pending;
        let old_head = self.get_head(run).await?;
        let barrier = match barrier {
            Some(barrier) => barrier,
            None => self.block_writes(run, BlockedWrites::SqliteOnly).await?,
        };
        let is_victim = |index, _: &Process| match rewind.frozen {
            Frozen::Nothing => false,
            Frozen::EveryOtherProcess => index % 2 == 1,
            Frozen::Everything => true,
        };
        frozen_members.extend(freeze_members(run, is_victim).await?);
        let undone_effect_count = usize::try_from(self.count_effects().await? - backup_effect_count).unwrap_or(0);

        tracing::info!(old_head, ?frozen_members, undone_effect_count, "restoring the backup");
        let call_journal = CallJournal::open(&self.directory)?;
        call_journal.record_fault(RecordKind::RestoreStart, std::process::id());
        let old_changes = self.replace_database(run, backup, barrier).await?;
        call_journal.record_fault(RecordKind::RestoreEnd, std::process::id());
        let url = self.client.url.clone();
        let restored_changes = self.join(run, spawn_blocking(move || backup::list_changes(&url))).await?;
        let restored_changes = HashSet::<i64>::from_iter(restored_changes);
        let destroyed_changes: Vec<_> = old_changes.into_iter().filter(|id| !restored_changes.contains(id)).collect();

        tracing::info!(destroyed_count = destroyed_changes.len(), "restored the backup");

        if rewind.refills {
            let event_count = old_head.saturating_sub(backup_head) + BURST_EVENT_COUNT;
            self.join(run, spawn(self.client.clone().publish_burst(event_count))).await?;
        }
        for index in frozen_members {
            run.processes[index].thaw_after(rewind.thaw_delay);
        }

        let is_progress_only = destroyed_changes.is_empty() && old_head == backup_head && undone_effect_count > 0;
        *self.totals.method_counts.entry(rewind.method).or_default() += 1;
        self.totals.progress_only_count += usize::from(is_progress_only);
        self.totals.refill_count += usize::from(rewind.refills);
        self.totals.undone_effect_count += undone_effect_count;
        self.totals.destroyed_changes.extend(destroyed_changes);
        Ok(())
    }

    /// Restores `backup`, and returns the ids of the changes that the database held until then.
    async fn replace_database(&self, run: &mut Run, backup: Backup, barrier: WriteBarrier) -> anyhow::Result<Vec<i64>> {
        let url = self.client.url.clone();
        // SQLite's restore needs the lock now. On PostgreSQL it is held until the restore is done.
        let _barrier = (self.client.database.engine() == Engine::Postgres).then_some(barrier);
        match backup {
            Backup::Dump(dump) => self.join(run, spawn_blocking(move || backup::restore_dump(&url, &dump))).await,
            Backup::DataDirectory => {
                let old_changes = self.join(run, spawn_blocking(move || backup::reject_further_changes(&url))).await?;
                run.postgres.as_mut().context("there is no server to restore")?.restore_base_backup();
                Ok(old_changes)
            }
            Backup::SqliteFile { database_path, backup_path } => {
                self.join(run, spawn_blocking(move || backup::restore_sqlite_file(&database_path, &backup_path))).await
            }
        }
    }

    async fn get_head(&self, run: &mut Run) -> anyhow::Result<u64> {
        self.join(run, spawn(self.client.clone().get_head())).await
    }

    async fn count_effects(&self) -> anyhow::Result<i64> {
        self.client.database.query_integer("select count(*) from effect".to_owned()).await
    }

    async fn block_writes(&self, run: &mut Run, writes: BlockedWrites) -> anyhow::Result<WriteBarrier> {
        self.join(run, spawn(self.client.clone().block_writes(writes))).await
    }

    async fn publish_burst_behind(
        &self,
        run: &mut Run,
        barrier: WriteBarrier,
    ) -> anyhow::Result<(WriteBarrier, Vec<i64>)> {
        self.join(run, spawn(self.client.clone().publish_burst_behind(barrier, BURST_EVENT_COUNT))).await
    }

    /// Waits until the journal after `journal_offset` has plain deliveries of most of `ids`, or for `timeout`.
    async fn wait_for_deliveries(
        &self,
        run: &mut Run,
        ids: &[i64],
        journal_offset: u64,
        timeout: Duration,
    ) -> anyhow::Result<()> {
        let deadline = Instant::now() + timeout;
        while Instant::now() < deadline {
            let notes = journal::read_from(&self.directory, journal_offset)?;
            let delivered = notes.get(AT_LEAST_ONCE[0]).map_or(&[][..], Vec::as_slice);
            // Not all: the retry of a failed delivery needs a checkpoint commit.
            if ids.iter().filter(|id| delivered.contains(id)).count() > ids.len() * 3 / 4 {
                break;
            }
            run.tick().await?;
        }
        Ok(())
    }

    /// Waits until the result of `sql` is not positive, or for [`WORKER_TIMEOUT`].
    async fn wait_for_zero(&self, run: &mut Run, sql: &str) -> anyhow::Result<()> {
        let deadline = Instant::now() + WORKER_TIMEOUT;
        while Instant::now() < deadline && self.client.database.query_integer(sql.to_owned()).await? > 0 {
            run.tick().await?;
        }
        Ok(())
    }

    /// Waits for `task`, which may need a lock that a frozen process holds until [`Run::tick`] thaws it.
    async fn join<T>(&self, run: &mut Run, mut task: JoinHandle<anyhow::Result<T>>) -> anyhow::Result<T> {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            tokio::select! {
                output = &mut task => return output?.context("a step of a rewind failed"),
                ticked = run.tick() => ticked?,
            }
            anyhow::ensure!(Instant::now() < deadline, "a step of a rewind did not finish in {WAIT_TIMEOUT:?}");
            self.client.terminate_blockers().await?;
        }
    }
}

/// Freezes the healthy members that `is_victim` selects, and returns their indexes once they have stopped.
async fn freeze_members(run: &mut Run, is_victim: impl Fn(usize, &Process) -> bool) -> anyhow::Result<Vec<usize>> {
    let mut indexes = Vec::new();
    for (index, process) in run.processes.iter_mut().enumerate() {
        if process.is_healthy() && is_victim(index, process) {
            process.freeze(FREEZE_TIMEOUT)?;
            indexes.push(index);
        }
    }
    run.wait_until("SIGSTOP", |run| indexes.iter().all(|&index| !run.processes[index].is_freezing())).await?;
    Ok(indexes)
}
