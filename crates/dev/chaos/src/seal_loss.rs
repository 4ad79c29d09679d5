//! Kills PostgreSQL between an asynchronous seal and its flush.
//!
//! Sealing the same events again would give them the same positions, which could harm no worker. So the fault also keeps
//! a commit in doubt: flushed, but invisible while it waits for a standby that does not exist. Recovery makes its events
//! visible, and their lower ids then take the positions that the workers have read.

use crate::{
    child::{Transaction, publish_burst},
    run::Run,
    sql::{Database, query_postgres},
};
use anyhow::Context;
use sendoff_test_support::psql;
use sqlx::{Connection, PgConnection};
use std::time::Duration;
use tokio::{
    spawn,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

/// Another process's commit often flushes the seal just before the kill.
const MAX_KILL_COUNT: u32 = 10;
const IN_DOUBT_EVENT_COUNT: u64 = 3;
const STEP_TIMEOUT: Duration = Duration::from_secs(2);

const NEWEST_SEAL: &str = "
    select last_position, coalesce(history_id, 0), (pg_current_wal_lsn() - '0/0')::bigint
    from sendoff.seal order by last_position desc limit 1";

#[derive(Default)]
pub struct SealLossTotals {
    pub kill_count: usize,
    /// Seals that a session had read before a kill, and that were gone after it.
    pub lost_seal_count: usize,
}

struct Seal {
    last_position: i64,
    history_id: i64,
}

/// Kills and restarts the server until that loses a seal, at most [`MAX_KILL_COUNT`] times.
pub async fn lose_seal(run: &mut Run, url: &str) -> anyhow::Result<()> {
    for _ in 0..MAX_KILL_COUNT {
        run.tick().await?;
        let postgres = run.postgres.as_mut().context("there is no server to kill")?;
        let mut connection = PgConnection::connect(url).await?;
        psql(url, "alter system set synchronous_standby_names = 'absent'; select pg_reload_conf()");
        let _in_doubt = AbortOnDropHandle::new(spawn(commit_in_doubt(url.to_owned())));
        // Without it the kill is still a valid fault.
        timeout(STEP_TIMEOUT, wait_until_in_doubt(&mut connection)).await.ok().transpose()?;
        // It takes effect at the restart.
        psql(url, "alter system reset synchronous_standby_names");

        postgres.freeze_wal_writer();
        let pending_kill = postgres.prepare_kill();
        let seal = timeout(STEP_TIMEOUT, wait_for_unwritten_seal(&mut connection)).await;
        drop(pending_kill);
        postgres.restart();
        run.seal_losses.kill_count += 1;
        if let Ok(seal) = seal
            && is_lost(url, &seal?)
        {
            run.seal_losses.lost_seal_count += 1;
            break;
        }
        // Lets the processes reconnect.
        sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

/// It returns only with an error, when the server is killed.
async fn commit_in_doubt(url: String) -> anyhow::Result<()> {
    let sendoff = sendoff::connect(&url).await?;
    let mut transaction = Transaction::Joined(Database::at(&url)?.begin().await?);
    publish_burst(&sendoff, &mut transaction, IN_DOUBT_EVENT_COUNT).await?;
    transaction.query("set local synchronous_commit = on".to_owned()).await?;
    transaction.commit().await
}

async fn wait_until_in_doubt(connection: &mut PgConnection) -> sqlx::Result<()> {
    let sql = "select 1::bigint from pg_stat_activity where wait_event = 'SyncRep'";
    while query_postgres(connection, sql.to_owned()).await?.is_empty() {
        sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

/// Polls until a seal appears while no WAL is written.
async fn wait_for_unwritten_seal(connection: &mut PgConnection) -> sqlx::Result<Seal> {
    let mut previous = None;
    loop {
        let (last_position, history_id, written_lsn): (i64, i64, i64) =
            sqlx::query_as(NEWEST_SEAL).fetch_one(&mut *connection).await?;
        if previous.is_some_and(|(position, lsn)| position < last_position && lsn == written_lsn) {
            return Ok(Seal { last_position, history_id });
        }
        previous = Some((last_position, written_lsn));
    }
}

/// Pruning also deletes seals, so one at a pruned position does not count.
fn is_lost(url: &str, Seal { last_position, history_id }: &Seal) -> bool {
    let sql = format!(
        "select pruned < {last_position} and not exists (select from sendoff.seal where history_id = {history_id})
         from sendoff.retention"
    );
    psql(url, &sql) == "t"
}
