//! Disables one safeguard, to show that the checker would notice its absence.

use crate::{name_of, sql::Database};
use async_trait::async_trait;
use sendoff::{
    Envelope, StoreError, SubscriberId, Uuid,
    ports::{
        Anchor, CheckpointCommit, CommitOutcome, Consumer, ConsumerUpdate, Decorated, Heartbeat, LaneClaim, Limit,
        OutboxId, Page, Position, Scan, ScannedPage, SettingWrite, Store, StoreDecorator, Transaction, TransactionKind,
        WorkerId,
    },
};
use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Sabotage {
    /// A worker that has lost its lease can still commit (PostgreSQL only)
    Fencing,
    /// A seal forgets the transactions that are still open (PostgreSQL only)
    Sealing,
    /// The store accepts the anchor of a log that a rewind has replaced
    Anchor,
    /// Workers cannot tell from a lane's version that a rewind has undone its commits
    Version,
    /// Each process has its own records of the rate and concurrency limits
    Limits,
}

/// Position assignment is inside the adapter, where no decorator reaches it.
const SEALING_SCRIPT: &str = "
    create function forget_open() returns trigger language plpgsql as $$
    begin
      new.unseen := (select range_agg(xids) from unnest(new.unseen) xids where upper_inf(xids));
      return new;
    end $$;
    create trigger forget_open before insert on sendoff.seal for each row execute function forget_open();";

/// A thawed worker also learns of a lost lease from its next poll. Only the fence helps when that comes too late.
const POLL_DELAY: Duration = Duration::from_millis(150);

impl Sabotage {
    /// Prepares the migrated database at `url`, or fails if this sabotage does not apply to it.
    pub fn apply_to_database(self, url: &str) -> anyhow::Result<()> {
        match (Database::at(url)?, self) {
            (Database::Postgres(_), Self::Sealing) => drop(sendoff_test_support::psql(url, SEALING_SCRIPT)),
            (Database::Sqlite(_), Self::Fencing | Self::Sealing) => {
                anyhow::bail!("--sabotage {} needs --database postgres", name_of(self))
            }
            _ => {}
        }
        Ok(())
    }

    /// Wraps the store of a child process.
    pub fn apply_to_store(self, inner: Arc<dyn Store>) -> impl Store {
        Decorated(Sabotaged { inner, sabotage: self })
    }

    fn edit_anchor(self, anchor: Anchor) -> Anchor {
        if self == Self::Anchor { Anchor::default() } else { anchor }
    }

    fn edit_commit(self, commit: &CheckpointCommit) -> CheckpointCommit {
        let mut commit = CheckpointCommit { anchor: self.edit_anchor(commit.anchor), ..commit.clone() };
        if self == Self::Version {
            commit.lanes.iter_mut().for_each(|lane| lane.min_version = 0);
        }
        commit
    }

    /// Workers also compare versions themselves, so they must see none that repeats or falls.
    fn edit_versions<'a>(self, versions: impl Iterator<Item = &'a mut u64>) {
        static NEXT_VERSION: AtomicU64 = AtomicU64::new(1);
        if self == Self::Version {
            versions.for_each(|version| *version = NEXT_VERSION.fetch_add(1, Relaxed));
        }
    }

    /// Only the records of limits are read and written in batches.
    fn edit_setting_name(self, name: &str) -> String {
        if self == Self::Limits { format!("{}/{name}", std::process::id()) } else { name.to_owned() }
    }

    fn edit_outcome(self, mut outcome: CommitOutcome) -> CommitOutcome {
        if let CommitOutcome::Committed { versions } = &mut outcome {
            self.edit_versions(versions.iter_mut());
        }
        outcome
    }

    fn edit_consumer(self, consumer: &mut Consumer) {
        self.edit_versions(consumer.lanes.iter_mut().map(|lane| &mut lane.version));
    }
}

/// A store or a transaction without one safeguard.
struct Sabotaged<T> {
    inner: T,
    sabotage: Sabotage,
}

impl StoreDecorator for Sabotaged<Arc<dyn Store>> {
    fn get_inner(&self) -> &dyn Store {
        &*self.inner
    }

    async fn read_entries(&self, after: Position, anchor: Anchor, limit: Limit) -> Result<Page, StoreError> {
        self.inner.read_entries(after, self.sabotage.edit_anchor(anchor), limit).await
    }

    async fn scan_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        self.inner.scan_entries(&Scan { anchor: self.sabotage.edit_anchor(scan.anchor), ..*scan }).await
    }

    async fn poll_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        self.inner.poll_entries(&Scan { anchor: self.sabotage.edit_anchor(scan.anchor), ..*scan }).await
    }

    async fn renew_anchor(&self, anchor: Anchor) -> Result<Anchor, StoreError> {
        self.inner.renew_anchor(self.sabotage.edit_anchor(anchor)).await
    }

    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        let outcome = self.inner.commit_checkpoint(&self.sabotage.edit_commit(commit)).await?;
        Ok(self.sabotage.edit_outcome(outcome))
    }

    async fn list_consumers(&self, ids: Option<&[SubscriberId]>) -> Result<Vec<Consumer>, StoreError> {
        let mut consumers = self.inner.list_consumers(ids).await?;
        consumers.iter_mut().for_each(|consumer| self.sabotage.edit_consumer(consumer));
        Ok(consumers)
    }

    async fn acquire_lanes(
        &self,
        id: &SubscriberId,
        worker: WorkerId,
        claims: &[LaneClaim],
    ) -> Result<Option<Consumer>, StoreError> {
        let mut consumer = self.inner.acquire_lanes(id, worker, claims).await?;
        consumer.iter_mut().for_each(|consumer| self.sabotage.edit_consumer(consumer));
        Ok(consumer)
    }

    async fn record_heartbeat(&self, heartbeat: &Heartbeat) -> Result<(), StoreError> {
        if self.sabotage == Sabotage::Fencing {
            tokio::time::sleep(POLL_DELAY).await;
        }
        self.inner.record_heartbeat(heartbeat).await
    }

    async fn get_settings(&self, names: &[String]) -> Result<BTreeMap<String, String>, StoreError> {
        let edited_names: Vec<_> = names.iter().map(|name| self.sabotage.edit_setting_name(name)).collect();
        let mut stored = self.inner.get_settings(&edited_names).await?;
        let pairs = names.iter().zip(edited_names);
        Ok(pairs.filter_map(|(name, edited_name)| Some((name.clone(), stored.remove(&edited_name)?))).collect())
    }

    async fn put_settings_if(&self, writes: &[SettingWrite]) -> Result<Vec<bool>, StoreError> {
        let mut writes = writes.to_vec();
        writes.iter_mut().for_each(|write| write.name = self.sabotage.edit_setting_name(&write.name));
        self.inner.put_settings_if(&writes).await
    }

    async fn begin(&self, kind: TransactionKind) -> Result<Box<dyn Transaction>, StoreError> {
        // A takeover ends only the transactions of kind `Delivery`.
        let kind = if self.sabotage == Sabotage::Fencing { TransactionKind::Application } else { kind };
        Ok(Box::new(Sabotaged { inner: self.inner.begin(kind).await?, sabotage: self.sabotage }))
    }
}

#[async_trait]
impl Transaction for Sabotaged<Box<dyn Transaction>> {
    async fn commit_checkpoint(&mut self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        match self.inner.commit_checkpoint(&self.sabotage.edit_commit(commit)).await? {
            CommitOutcome::LeaseLost if self.sabotage == Sabotage::Fencing => {
                Ok(CommitOutcome::Committed { versions: Vec::new() })
            }
            outcome => Ok(self.sabotage.edit_outcome(outcome)),
        }
    }

    async fn stage(&mut self, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
        self.inner.stage(events).await
    }

    async fn record_in_inbox(&mut self, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError> {
        self.inner.record_in_inbox(consumer, event_id).await
    }

    async fn update_consumer(&mut self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError> {
        self.inner.update_consumer(id, update).await
    }

    async fn clear_inbox(&mut self, consumer: &SubscriberId) -> Result<u64, StoreError> {
        self.inner.clear_inbox(consumer).await
    }

    async fn savepoint(&mut self) -> Result<(), StoreError> {
        self.inner.savepoint().await
    }

    async fn release_savepoint(&mut self) -> Result<(), StoreError> {
        self.inner.release_savepoint().await
    }

    async fn rollback_savepoint(&mut self) -> Result<(), StoreError> {
        self.inner.rollback_savepoint().await
    }

    async fn commit(self: Box<Self>) -> Result<(), StoreError> {
        self.inner.commit().await
    }

    async fn rollback(self: Box<Self>) -> Result<(), StoreError> {
        self.inner.rollback().await
    }

    fn get_inner(&mut self) -> Option<&mut dyn Transaction> {
        Some(&mut *self.inner)
    }
}
