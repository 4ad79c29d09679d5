//! A crash of PostgreSQL between a worker's asynchronous seal and its flush.

use crate::support::*;
use sendoff::{
    StoreError,
    ports::{
        CheckpointCommit, CommitOutcome, Decorated, Heartbeat, Store, StoreDecorator, Transaction, TransactionKind,
    },
};
use sendoff_test_support::Postgres;
use sqlx::Executor;
use tokio::sync::RwLock;

/// While `lock` is held for writing, the worker starts no durable write, which would flush the seal.
struct DeferredWrites {
    inner: Arc<dyn Store>,
    lock: Arc<RwLock<()>>,
}

impl StoreDecorator for DeferredWrites {
    fn get_inner(&self) -> &dyn Store {
        &*self.inner
    }

    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        let _guard = self.lock.read().await;
        self.inner.commit_checkpoint(commit).await
    }

    async fn record_heartbeat(&self, heartbeat: &Heartbeat) -> Result<(), StoreError> {
        let _guard = self.lock.read().await;
        self.inner.record_heartbeat(heartbeat).await
    }

    async fn begin(&self, kind: TransactionKind) -> Result<Box<dyn Transaction>, StoreError> {
        let _guard = self.lock.read().await;
        self.inner.begin(kind).await
    }
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn event_that_takes_the_position_of_a_lost_seal_is_delivered() {
    // Only a transaction that asks for it waits for the standby. The last two settings remove background flushes.
    let mut server = Postgres::start_with(&[
        "synchronous_standby_names=absent",
        "synchronous_commit=local",
        "autovacuum=off",
        "bgwriter_lru_maxpages=0",
    ]);
    let db = Db::on_server(&server.url());
    run_scenario(async {
        let (sendoff, probe, lock) = (db.open_migrated().await?, Probe::default(), Arc::default());
        let store = DeferredWrites { inner: sendoff.store()?.clone(), lock: Arc::clone(&lock) };
        let transactional = Subscriber::transactional("effects", Start::Beginning, |unit, event| {
            Box::pin(async move { Ok(record_effect(unit, get_label(&event)).await?) })
        });
        let worker = Sendoff::new(Decorated(store)).worker().lease(HOUR).without_retention();
        let _worker = worker.subscribe(probe.main()).subscribe(transactional).start().await?;
        publish(&sendoff, [build_event("first")]).await?;
        wait_until_finished(&sendoff).await?;

        // Its commit is flushed, but stays invisible until recovery. It has the lower id.
        let mut in_doubt = db.connect_postgres().await?;
        in_doubt.execute("begin").await?;
        sendoff.publish_on_commit(&mut in_doubt, build_event("in-doubt")).await?;
        tokio::spawn(async move { in_doubt.execute("set local synchronous_commit = on; commit").await });
        let waiting = "select 'waiting' from pg_stat_activity where wait_event = 'SyncRep'";
        wait_until("the commit is in doubt", async || Ok(!db.query_column(waiting).await?.is_empty())).await?;

        let guard = lock.write().await;
        server.freeze_wal_writer();
        publish(&sendoff, [build_event("later")]).await?;
        assert_eq!(probe.wait_for(2).await?, ["first", "later"]);
        let seal_query = "select history_id::text from sendoff.seal where last_position = 2";
        assert_eq!(db.query_column(seal_query).await?.len(), 1);
        drop(server.prepare_kill());
        server.restart();
        assert_eq!(db.query_column(seal_query).await?, [""; 0], "the seal was flushed");
        drop(guard);

        probe.wait_for(4).await?;
        wait_until("the store is healthy", async || Ok(sendoff.health().await.is_ok())).await?;
        wait_until_finished(&sendoff).await?;
        assert_eq!(read_log_labels(&sendoff).await?, ["first", "in-doubt", "later"]);
        assert_eq!(sorted(probe.labels()), ["first", "in-doubt", "later", "later"]);
        assert_eq!(sorted(db.list_effects().await?), ["first", "in-doubt", "later"]);
        Ok(())
    });
}
