//! Pause, reset and removal, while workers run.

use crate::support::*;
use sendoff::{Error, RunningWorker, admin::ResetTo};
use std::assert_matches;

/// Two workers that share `subscriber`, with leases that never run out.
async fn start_two_workers(db: &Db, sendoff: &Sendoff, subscriber: Subscriber) -> Result<[RunningWorker; 2]> {
    let start = async || anyhow::Ok(db.open().await?.worker().subscribe(subscriber.clone()).lease(HOUR).start().await?);
    let pair = [start().await?, start().await?];
    wait_until_balanced(sendoff, 2).await?;
    Ok(pair)
}

/// A worker that no one waits for takes seconds to store that it passed other lanes' events.
async fn wait_until_idle([first, second]: &[RunningWorker; 2]) {
    tokio::join!(first.idle(), second.idle());
}

on!(memory, sqlite, postgres, pgbouncer => paused_subscriber_keeps_its_events_and_delays_no_other);
async fn paused_subscriber_keeps_its_events_and_delays_no_other(db: &Db) -> Result<()> {
    let (sendoff, probe, other) = (db.open_migrated().await?, Probe::default(), Probe::default());
    let workers = start_two_workers(db, &sendoff, probe.main()).await?;
    publish(&sendoff, build_numbered_events("plain", 0..100)).await?;
    probe.wait_for(100).await?;
    sendoff.admin().pause("main").await?;
    wait_until("the lanes are free", async || {
        Ok(get_main_consumer(&sendoff).await?.lanes.iter().all(|it| it.owner.is_none()))
    })
    .await?;
    publish(&sendoff, build_numbered_events("plain", 100..300)).await?;
    let restarted = sendoff.worker().subscribe(probe.main()).subscribe(other.subscriber("other"));
    restarted.run_until_idle().await?;
    assert_eq!((probe.count(), other.count()), (100, 300));
    let main = get_subscriber_status(&sendoff, "main").await?;
    assert_eq!((main.paused, main.pending), (true, 200));

    sendoff.admin().resume("main").await?;
    wait_until_idle(&workers).await;
    assert_once_in_order(&probe.labels(), 300);
    Ok(())
}

on!(every store => reset_to_the_beginning_a_position_or_a_time_takes_hold_in_running_workers);
async fn reset_to_the_beginning_a_position_or_a_time_takes_hold_in_running_workers(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let workers = start_two_workers(db, &sendoff, probe.main()).await?;
    publish(&sendoff, ["a", "b"].map(|label| build_keyed_event("k", label))).await?;
    wait_until_idle(&workers).await;
    let between = sendoff.store()?.get_time().await?;
    publish(&sendoff, ["c", "d"].map(|label| build_keyed_event("k", label))).await?;
    wait_until_idle(&workers).await;
    let cases: [(_, _, &[&str]); 4] = [
        (ResetTo::Beginning, 0, &["a", "b", "c", "d"]),
        (ResetTo::Position(3), 3, &["d"]),
        (ResetTo::Time(between), 2, &["c", "d"]),
        (ResetTo::Now, 4, &[]),
    ];
    for (to, position, again) in cases {
        let before = probe.count();
        assert_eq!(sendoff.admin().reset("main", to).await?.position, position);
        wait_until_idle(&workers).await;
        assert_eq!(probe.labels()[before..], *again, "{to:?}");
    }
    assert_matches!(sendoff.admin().reset("main", ResetTo::Position(5)).await, Err(Error::Misconfigured(_)));
    Ok(())
}

on!(every store => handler_that_ends_after_a_reset_cannot_undo_it);
async fn handler_that_ends_after_a_reset_cannot_undo_it(db: &Db) -> Result<()> {
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    publish(&sendoff, ["a", "b", "slow"].map(|label| build_keyed_event("k", label))).await?;
    let held = gate.clone();
    let main = probe.main_with(move |event| {
        let gate = held.clone();
        async move { if get_label(&event) == "slow" { gate.pass().await } else { Ok(()) } }
    });
    let worker = sendoff.worker().subscribe(main).lease(HOUR).start().await?;
    gate.wait_for_arrival().await?;
    sendoff.admin().reset("main", ResetTo::Beginning).await?;
    gate.open();
    worker.idle().await;
    let labels = probe.labels();
    assert!(labels.len() >= 5 && labels[labels.len() - 3..] == ["a", "b", "slow"], "{labels:?}");
    Ok(())
}

on!(every store => reset_clears_only_the_rows_of_events_that_are_read_again);
async fn reset_clears_only_the_rows_of_events_that_are_read_again(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(
        &sendoff,
        [
            build_keyed_event("j", "dead-1"),
            build_keyed_event("k", "dead-2"),
            build_keyed_event("k", "k2"),
            build_keyed_event("j", "j2"),
        ],
    )
    .await?;
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_until_idle().await?;
    let worker = sendoff.worker().subscribe(probe.main()).start().await?;
    sendoff.admin().reset("main", ResetTo::Position(1)).await?;
    worker.idle().await;
    assert_eq!(probe.labels(), ["dead-2", "k2"]);
    assert_eq!(describe_deliveries(&sendoff).await?, ["dead-1 dead 1", "j2 held 0"]);
    Ok(())
}

on!(every store => reset_to_the_beginning_starts_at_what_is_kept);
async fn reset_to_the_beginning_starts_at_what_is_kept(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(probe.main()).start().await?;
    publish(&sendoff, [build_event("pruned")]).await?;
    worker.idle().await;
    assert_eq!(sendoff.admin().maintain(&zero_retention()).await?.events, 1);
    publish(&sendoff, [build_event("kept")]).await?;
    worker.idle().await;
    assert_eq!(sendoff.admin().reset("main", ResetTo::Beginning).await?.position, 1);
    worker.idle().await;
    assert_eq!(probe.labels(), ["pruned", "kept", "kept"]);
    Ok(())
}

on!(every store => removal_takes_the_rows_and_frees_retention_while_a_worker_runs);
async fn removal_takes_the_rows_and_frees_retention_while_a_worker_runs(db: &Db) -> Result<()> {
    let (sendoff, probe, other) = (db.open_migrated().await?, Probe::default(), Probe::default());
    let (admin, both) = (sendoff.admin(), sendoff.worker().subscribe(probe.main_failing_by_label()));
    let worker = both.subscribe(other.subscriber("other")).start().await?;
    publish(&sendoff, [build_event("dead")]).await?;
    worker.idle().await;
    admin.remove("main").await?;
    publish(&sendoff, [build_event("dead-too")]).await?;
    worker.idle().await;
    worker.stop().await;
    assert_eq!(other.count(), 2);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    assert_eq!(Vec::from_iter(admin.status().await?.subscribers.iter().map(|it| &it.id)), ["other"]);
    assert_eq!(admin.maintain(&zero_retention()).await?.events, 2);
    assert_matches!(admin.remove("main").await, Err(Error::UnknownSubscriber(id)) if id == "main");
    Ok(())
}
