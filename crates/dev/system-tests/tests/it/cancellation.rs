//! Futures that are dropped half way, as a timeout or a closed request drops them.

use crate::support::*;
use futures_util::{FutureExt, future::poll_fn};
use std::{pin::pin, task::Poll};

/// Drops `work` once it has been woken from this many waits. True if it finished first.
async fn cancel_after(mut waits: usize, work: impl Future<Output = Result<()>>) -> Result<bool> {
    let mut work = pin!(work);
    poll_fn(|context| match waits.checked_sub(1) {
        None => Poll::Ready(Ok(false)),
        Some(left) => {
            waits = left;
            work.as_mut().poll(context).map_ok(|()| true)
        }
    })
    .await
}

/// Cuts `work` short at its first wait, then at its second, and so on until it has finished a few times.
async fn cancel_at_each_await(mut work: impl AsyncFnMut(usize) -> Result<()>) -> Result<()> {
    let (mut waits, mut finished) = (0, 0);
    while finished < 3 {
        waits += 1;
        finished += usize::from(cancel_after(waits, work(waits)).await?);
    }
    Ok(())
}

async fn expect_no_open_transaction(db: &Db) -> Result<()> {
    if db.is_postgres() {
        db.wait_until_no_session("state <> 'idle'").await?;
    } else if db.is_sqlite() {
        db.execute("begin immediate; rollback").await?;
    }
    Ok(())
}

on!(memory, sqlite, postgres, pgbouncer => cancelled_publish_is_whole_or_absent);
async fn cancelled_publish_is_whole_or_absent(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    cancel_at_each_await(async |round| {
        let mut unit = sendoff.begin().await?;
        record_effect(&mut unit, format!("committing-{round}")).await?;
        Ok(sendoff.publish_committing(unit, build_event(&format!("committing-{round}"))).await?)
    })
    .await?;
    cancel_at_each_await(async |round| {
        let mut unit = sendoff.begin().await?;
        unit.savepoint().await?;
        sendoff.publish_on_commit(&mut unit, build_event("undone")).await?;
        unit.rollback_savepoint().await?;
        unit.savepoint().await?;
        sendoff.publish_on_commit(&mut unit, build_event(&format!("nested-{round}"))).await?;
        record_effect(&mut unit, format!("nested-{round}")).await?;
        unit.release_savepoint().await?;
        Ok(unit.commit().await?)
    })
    .await?;
    cancel_at_each_await(async |_| {
        let mut unit = sendoff.begin().await?;
        sendoff.publish_on_commit(&mut unit, build_event("undone")).await?;
        Ok(unit.rollback().await?)
    })
    .await?;
    // The caller gives up on the publish alone, and commits all the same.
    for waits in 1..6 {
        let (mut unit, label) = (sendoff.begin().await?, format!("abandoned-{waits}"));
        record_effect(&mut unit, label.clone()).await?;
        let whole =
            cancel_after(waits, async { Ok(sendoff.publish_on_commit(&mut unit, build_event(&label)).await?) }).await?;
        assert_eq!(unit.commit().await.is_ok(), whole);
    }
    cancel_at_each_await(async |_| {
        publish(&sendoff, [build_typed_event("pair", "left"), build_typed_event("pair", "right")]).await
    })
    .await?;

    expect_no_open_transaction(db).await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    let count = |expected: &str| probe.labels().iter().filter(|label| *label == expected).count();
    assert!(count("left") >= 3 && count("left") == count("right"));
    let with_effects = probe.events().iter().filter(|event| event.event_type() == "plain").map(get_label).collect();
    assert_eq!(sorted(with_effects), sorted(db.list_effects().await?));
    Ok(())
}

on!(every store => cancelled_workers_and_admin_calls_lose_nothing);
async fn cancelled_workers_and_admin_calls_lose_nothing(db: &Db) -> Result<()> {
    let unmigrated = db.open().await?;
    cancel_at_each_await(async |_| Ok(unmigrated.migrate().await?)).await?;
    cancel_at_each_await(async |_| db.open().await.map(drop)).await?;
    let sendoff = db.open_migrated().await?;
    let (admin, dead) = (sendoff.admin(), FailureFilter::default());
    let subscriber = Subscriber::transactional("main", Start::Beginning, |unit, event| {
        Box::pin(async move { Ok(record_effect(unit, get_label(&event)).await?) })
    });
    let worker = sendoff.worker().subscribe(subscriber).lease(Duration::from_millis(300));
    let mut published = 0;
    for waits in (1..36).step_by(2) {
        publish(&sendoff, build_numbered_events("plain", published..published + 5)).await?;
        published += 5;
        cancel_after(waits, async { Ok(worker.clone().run_until_idle().await?) }).await?;
    }
    for waits in 1..6 {
        let running = worker.clone().start().await?;
        cancel_after(waits, running.stop().map(Ok)).await?;
    }
    cancel_at_each_await(async |_| Ok(sendoff.health().await?)).await?;
    cancel_at_each_await(async |_| Ok(admin.status().await.map(drop)?)).await?;
    cancel_at_each_await(async |_| Ok(admin.maintain(&zero_retention()).await.map(drop)?)).await?;
    cancel_at_each_await(async |_| Ok(admin.pause("main").await.and(admin.resume("main").await)?)).await?;
    cancel_at_each_await(async |_| Ok(sendoff.checkpoints().save_position("loop", 1).await.map(drop)?)).await?;
    cancel_at_each_await(async |_| Ok(sendoff.dlq().replay(&dead).await.map(drop)?)).await?;
    expect_no_open_transaction(db).await?;

    // A dropped worker is a crashed one, and an event that ran in three of them may have been blamed.
    admin.resume("main").await?;
    let running = worker.lease(HOUR).start().await?;
    running.idle().await;
    sendoff.dlq().replay(&dead).await?;
    running.idle().await;
    assert_once_in_order(&db.list_effects().await?, published);
    Ok(())
}
