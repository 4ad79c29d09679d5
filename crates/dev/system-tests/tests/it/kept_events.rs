//! `Subscriber::keep_events`, against every process that prunes.

use crate::support::*;
use sendoff::{
    Worker,
    admin::{RebuildFrom, Retention},
};
use std::sync::Barrier;
use tokio::task::{JoinHandle, block_in_place};

async fn count_pruned(sendoff: &Sendoff) -> Result<u64> {
    Ok(sendoff.admin().maintain(&zero_retention()).await?.events)
}

/// A worker in another process, with the subscriber `main` of the type `order`.
async fn build_worker(db: &Db, keeps_events: bool) -> Result<Worker> {
    let main = Probe::default().main().types(["order"]);
    let main = if keeps_events { main.keep_events() } else { main };
    Ok(db.open().await?.worker().subscribe(main).without_retention())
}

on!(every store => log_is_kept_from_the_first_declared_event_by_every_pruner);
async fn log_is_kept_from_the_first_declared_event_by_every_pruner(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let outbox = sendoff.outbox();
    let ids = outbox.add_events(["before", "order", "after"].map(build_event_of_type)).await?;
    build_worker(db, true).await?.run_due().await?;
    assert_eq!(outbox.mark_many_published(&ids).await?, [Marked::Done; 3]);
    assert_eq!(outbox.cleanup_published(Duration::ZERO).await?, 1);
    assert_eq!(count_pruned(&sendoff).await?, 0);

    // A pass deletes inbox records after events.
    let retention = Retention { inbox: Duration::ZERO, ..zero_retention() };
    let other = sendoff.worker().subscribe(probe.subscriber("other").deduplicate());
    other.clone().run_due().await?;
    let _other = other.retention(retention).start().await?;
    let event_ids = [probe.events()[0].event_id()];
    wait_until("a pass has run", async || {
        Ok(sendoff.store()?.find_inbox_records(&"other".parse()?, &event_ids).await?.is_empty())
    })
    .await?;
    assert_eq!(read_log_labels(&sendoff).await?, ["order", "after"]);
    assert_eq!(sendoff.admin().rebuild("main", RebuildFrom::Beginning, async |_| Ok(())).await?, 1);
    Ok(())
}

on!(every store => declaration_ends_with_the_last_worker_that_made_it);
async fn declaration_ends_with_the_last_worker_that_made_it(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event_of_type("order")]).await?;
    let declaring = build_worker(db, true).await?.start().await?;
    wait_until_finished(&sendoff).await?;
    let _successor = build_worker(db, false).await?.start().await?;
    assert_eq!(count_pruned(&sendoff).await?, 0);
    assert_eq!(sendoff.admin().list_keeping_subscribers().await?, ["main".parse()?]);

    declaring.stop().await;
    assert_eq!(sendoff.admin().list_keeping_subscribers().await?, []);
    assert_eq!(count_pruned(&sendoff).await?, 1);
    Ok(())
}

on!(every store => declaration_ends_when_the_subscriber_is_removed);
async fn declaration_ends_when_the_subscriber_is_removed(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event_of_type("order")]).await?;
    sendoff.worker().subscribe(Probe::default().subscriber("other")).run_due().await?;
    let _worker = build_worker(db, true).await?.start().await?;
    wait_until_finished(&sendoff).await?;
    assert_eq!(count_pruned(&sendoff).await?, 0);
    sendoff.admin().remove("main").await?;
    assert_eq!(count_pruned(&sendoff).await?, 1);
    Ok(())
}

on!(every store => running_worker_stores_a_lost_declaration_again);
async fn running_worker_stores_a_lost_declaration_again(db: &Db) -> Result<()> {
    let admin = db.open_migrated().await?.admin();
    let _worker = build_worker(db, true).await?.retention(zero_retention()).start().await?;
    assert!(admin.forget_retention("main").await?);
    wait_until("it is stored again", async || Ok(!admin.list_keeping_subscribers().await?.is_empty())).await
}

/// Starts a pass over one handled event, which has blocked before its first call of `method` when this returns. It
/// continues after a wait on the barrier.
async fn start_blocked_pass(db: &Db, method: &'static str) -> Result<(JoinHandle<Result<u64>>, Arc<Barrier>)> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event_of_type("order")]).await?;
    build_worker(db, false).await?.run_due().await?;
    let (barrier, first_call) = (Arc::new(Barrier::new(2)), std::sync::Once::new());
    let pruner_barrier = barrier.clone();
    let pruner = intercept_store(&sendoff, move |called_method| {
        if called_method == method {
            first_call.call_once(|| _ = block_in_place(|| (pruner_barrier.wait(), pruner_barrier.wait())));
        }
        Ok(())
    })?;
    let pass = tokio::spawn(async move { count_pruned(&pruner).await });
    barrier.wait();
    Ok((pass, barrier))
}

on!(every store => pass_that_began_before_the_start_keeps_the_events);
async fn pass_that_began_before_the_start_keeps_the_events(db: &Db) -> Result<()> {
    let (pass, barrier) = start_blocked_pass(db, "find_headers").await?;
    let worker = build_worker(db, true).await?.start().await;
    barrier.wait();
    assert_eq!(pass.await??, 0);
    Ok(worker.map(drop)?)
}

on!(every store => start_returns_after_a_batch_that_is_being_deleted);
async fn start_returns_after_a_batch_that_is_being_deleted(db: &Db) -> Result<()> {
    let (pass, barrier) = start_blocked_pass(db, "delete_entries").await?;
    let (sendoff, worker) = (db.open().await?, build_worker(db, true).await?);
    let start = async {
        let _running = worker.start().await?;
        read_log_labels(&sendoff).await
    };
    let continue_pass = async {
        let is_declared = async || Ok(!sendoff.admin().list_keeping_subscribers().await?.is_empty());
        let result = wait_until("the declaration is stored", is_declared).await;
        barrier.wait();
        result
    };
    let (labels_after_start, ()) = tokio::try_join!(start, continue_pass)?;
    assert_eq!(labels_after_start, NO_LABELS);
    assert_eq!(pass.await??, 1);
    Ok(())
}

on!(memory => unreadable_state_stops_pruning_but_not_other_workers);
async fn unreadable_state_stops_pruning_but_not_other_workers(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event_of_type("order")]).await?;
    sendoff.store()?.put_setting("log_retention", Some("{")).await?;
    build_worker(db, false).await?.run_due().await?;
    let error = count_pruned(&sendoff).await.unwrap_err();
    assert!(format!("{error:#}").contains("log_retention"), "{error:#}");
    assert_eq!(read_log_labels(&sendoff).await?, ["order"]);
    Ok(())
}
