//! What a rewind reads, locks and publishes through its own connections.

use crate::{
    child::{Transaction, publish_burst, retry_until_ok},
    journal::{COMMITTED, Journal},
    sql::{Database, Engine, open_sqlite_without_backoff},
};
use sendoff::Sendoff;
use std::{path::Path, sync::Arc};

const APPLICATION_NAME: &str = "chaos-rewind";

/// The commits fail instead of waiting, or they would occupy the connections that a worker needs to read the log. The
/// trigger stays, in the backup too, but rejects nothing once the transaction with the advisory lock has ended.
const REJECT_CHECKPOINT_COMMITS: &str = "
    create or replace function reject_if_locked() returns trigger language plpgsql as $$
    begin
      if pg_try_advisory_xact_lock_shared(1, 1) then return null; end if;
      raise lock_not_available;
    end $$;
    create or replace trigger reject_if_locked before update on sendoff.lane execute function reject_if_locked();
    commit;
    begin;
    do $$ begin perform pg_advisory_xact_lock(1, 1); end $$";

#[derive(Clone)]
pub struct Client {
    /// On PostgreSQL, [`terminate_blockers`](Self::terminate_blockers) applies to the sessions of this URL.
    pub url: String,
    pub database: Database,
    sendoff: Sendoff,
    journal: Arc<Journal>,
}

/// What a [`WriteBarrier`] must block on PostgreSQL. On SQLite it always blocks every write.
#[derive(Clone, Copy)]
pub enum BlockedWrites {
    TransactionalHandlers,
    CheckpointCommits,
    Publishing,
    /// Only those of SQLite, so that no process is frozen while it holds the write lock.
    SqliteOnly,
}

/// An open transaction whose lock blocks writes until it is dropped.
pub struct WriteBarrier(Transaction);

impl Client {
    pub async fn connect(url: &str, directory: &Path) -> anyhow::Result<Self> {
        let sendoff = sendoff::connect(url).await?;
        let url = match Database::at(url)?.engine() {
            Engine::Postgres => format!("{url}?application_name={APPLICATION_NAME}"),
            Engine::Sqlite => url.to_owned(),
        };
        Ok(Self { database: Database::at(&url)?, url, sendoff, journal: Arc::new(Journal::open(directory)?) })
    }

    pub async fn close(&self) {
        self.sendoff.close().await;
    }

    /// Ends the PostgreSQL sessions that this client is waiting for, as an operator would. Idle ones stay open.
    pub async fn terminate_blockers(&self) -> anyhow::Result<()> {
        if self.database.engine() == Engine::Postgres {
            let sql = format!(
                "select count(pg_terminate_backend(blocker))
                 from pg_stat_activity, unnest(pg_blocking_pids(pid)) blocker where application_name = '{APPLICATION_NAME}'"
            );
            self.database.query_integer(sql).await?;
        }
        Ok(())
    }

    /// Gives a position to every committed event, and returns the highest.
    pub async fn get_head(self) -> anyhow::Result<u64> {
        let store = self.sendoff.store()?;
        Ok(retry_until_ok(|| async { Ok(store.get_bounds().await?) }).await.head)
    }

    pub async fn block_writes(self, writes: BlockedWrites) -> anyhow::Result<WriteBarrier> {
        let mut transaction = self.database.begin_with(open_sqlite_without_backoff).await?;
        let sql = match writes {
            BlockedWrites::TransactionalHandlers => Some("lock table projection in exclusive mode"),
            BlockedWrites::CheckpointCommits => Some(REJECT_CHECKPOINT_COMMITS),
            BlockedWrites::Publishing => Some("lock table sendoff.event in exclusive mode"),
            BlockedWrites::SqliteOnly => None,
        };
        if let Some(sql) = sql.filter(|_| self.database.engine() == Engine::Postgres) {
            transaction.query(sql.to_owned()).await?;
        }
        Ok(WriteBarrier(Transaction::Joined(transaction)))
    }

    /// Commits `event_count` changes in one transaction, and returns their ids.
    pub async fn publish_burst(self, event_count: u64) -> anyhow::Result<Vec<i64>> {
        let mut transaction = Transaction::Joined(self.database.begin_with(open_sqlite_without_backoff).await?);
        let ids = publish_burst(&self.sendoff, &mut transaction, event_count).await?;
        transaction.commit().await?;
        self.record_commit(&ids);
        Ok(ids)
    }

    /// [`publish_burst`](Self::publish_burst), while `barrier` blocks the writes of others.
    pub async fn publish_burst_behind(
        self,
        mut barrier: WriteBarrier,
        event_count: u64,
    ) -> anyhow::Result<(WriteBarrier, Vec<i64>)> {
        if self.database.engine() == Engine::Postgres {
            return Ok((barrier, self.publish_burst(event_count).await?));
        }
        // SQLite has one write lock, which the commit releases for a moment.
        let ids = publish_burst(&self.sendoff, &mut barrier.0, event_count).await?;
        barrier.0.query("commit".to_owned()).await?;
        barrier.0.query("begin immediate".to_owned()).await?;
        self.record_commit(&ids);
        Ok((barrier, ids))
    }

    fn record_commit(&self, ids: &[i64]) {
        ids.iter().for_each(|&id| self.journal.record(COMMITTED, id));
    }
}
