//! Rebuilding a projection under running workers, and what a reset reports.

use crate::support::*;
use sendoff::{
    UnitOfWork,
    admin::{RebuildFrom, ResetTo},
    memory::MemoryUnit,
    ports::{BoxError, error_chain},
};
use std::{assert_matches, cell::Cell};

/// The subscriber `main`. Its handlers share the row of `tally`, and then wait at `gate` if the label is `gated_label`.
fn build_projection(db: &Db, gate: &Gate, gated_label: &'static str) -> Subscriber {
    let (gate, has_sql) = (gate.clone(), !db.is_memory());
    Subscriber::transactional("main", Start::Beginning, move |unit, event| {
        let gate = gate.clone();
        Box::pin(async move {
            if has_sql {
                execute_in_unit(unit, "update tally set n = n + 1").await?;
            }
            record_effect(unit, get_label(&event)).await?;
            if get_label(&event) == gated_label { gate.pass().await } else { Ok(()) }
        })
    })
}

fn build_ungated_projection(db: &Db) -> Subscriber {
    build_projection(db, &Gate::default(), "")
}

async fn clear_projection(db: &Db, unit: &mut UnitOfWork) -> Result<(), BoxError> {
    if db.is_memory() {
        unit.memory()?.delete("effect");
    } else if db.is_postgres() {
        execute_in_unit(unit, "update tally set n = 0; truncate effect").await?;
    } else {
        execute_in_unit(unit, "update tally set n = 0; delete from effect").await?;
    }
    Ok(())
}

async fn rebuild_main(db: &Db, sendoff: &Sendoff, from: RebuildFrom) -> Result<u64, Error> {
    sendoff.admin().rebuild("main", from, async |unit| clear_projection(db, unit).await).await
}

async fn assert_projection_complete(db: &Db, sendoff: &Sendoff, event_count: usize) -> Result<()> {
    wait_until_finished(sendoff).await?;
    assert_once_in_order(&db.list_effects().await?, event_count);
    if !db.is_memory() {
        assert_eq!(db.query_column("select cast(n as text) from tally").await?, [event_count.to_string()]);
    }
    assert_eq!(list_dead_letters(sendoff).await?, []);
    Ok(())
}

async fn rebuild_under_load(db: &Db, worker_count: usize) -> Result<()> {
    const EVENTS_PER_ROUND: usize = 60;
    let sendoff = db.open_migrated().await?;
    let mut workers = Vec::new();
    for _ in 0..worker_count {
        // With one attempt, an attempt that a rebuild spends makes a dead letter.
        let main = build_ungated_projection(db).deduplicate().retry(fast_retries(1));
        workers.push(db.open().await?.worker().subscribe(main).start().await?);
    }
    wait_until_balanced(&sendoff, worker_count).await?;
    for round in 0..4 {
        let numbers = round * EVENTS_PER_ROUND..(round + 1) * EVENTS_PER_ROUND;
        publish(&sendoff, build_numbered_events("plain", numbers)).await?;
        wait_until("handlers are running", async || Ok(!db.list_effects().await?.is_empty())).await?;
        assert_eq!(rebuild_main(db, &sendoff, RebuildFrom::Beginning).await?, 0);
    }
    assert_projection_complete(db, &sendoff, 4 * EVENTS_PER_ROUND).await
}

on!(every store => each_event_takes_effect_once_with_one_busy_worker);
async fn each_event_takes_effect_once_with_one_busy_worker(db: &Db) -> Result<()> {
    rebuild_under_load(db, 1).await
}

on!(memory, sqlite, postgres, pgbouncer, serializable => each_event_takes_effect_once_with_two_busy_workers);
async fn each_event_takes_effect_once_with_two_busy_workers(db: &Db) -> Result<()> {
    rebuild_under_load(db, 2).await
}

// On SQLite the handler's transaction and the clean-up cannot overlap.
on!(memory, postgres => handler_that_ends_during_the_clean_up_is_rolled_back_without_a_deadlock);
async fn handler_that_ends_during_the_clean_up_is_rolled_back_without_a_deadlock(db: &Db) -> Result<()> {
    let (sendoff, gate) = (db.open_migrated().await?, Gate::default());
    let _worker = db.open().await?.worker().subscribe(build_projection(db, &gate, "5")).start().await?;
    publish(&sendoff, build_numbered_events("plain", 0..5)).await?;
    wait_until_finished(&sendoff).await?;
    publish(&sendoff, build_numbered_events("plain", 5..6)).await?;
    gate.wait_for_arrival().await?;

    let call_count = Cell::new(0);
    let clean_up = async |unit: &mut UnitOfWork| {
        call_count.update(|count| count + 1);
        gate.open();
        clear_projection(db, unit).await
    };
    sendoff.admin().rebuild("main", RebuildFrom::Beginning, clean_up).await?;
    assert_eq!(call_count.get(), 1);
    assert_projection_complete(db, &sendoff, 6).await?;
    if db.is_postgres() {
        let sql = "select deadlocks::text from pg_stat_database where datname = current_database()";
        assert_eq!(db.query_column(sql).await?, ["0"]);
    }
    Ok(())
}

on!(memory, postgres => other_subscribers_continue_during_the_clean_up);
async fn other_subscribers_continue_during_the_clean_up(db: &Db) -> Result<()> {
    let (sendoff, other) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(build_ungated_projection(db)).subscribe(other.subscriber("other"));
    let _worker = worker.retention(zero_retention()).start().await?;
    wait_until_balanced(&sendoff, 1).await?;
    let clean_up = async |unit: &mut UnitOfWork| {
        clear_projection(db, unit).await?;
        publish(&sendoff, build_numbered_events("plain", 0..10)).await?;
        other.wait_for(10).await?;
        Ok(())
    };
    sendoff.admin().rebuild("main", RebuildFrom::Beginning, clean_up).await?;
    assert_projection_complete(db, &sendoff, 10).await
}

on!(postgres => clean_up_is_called_again_after_a_deadlock);
async fn clean_up_is_called_again_after_a_deadlock(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..5)).await?;
    let _worker = sendoff.worker().subscribe(build_ungated_projection(db)).start().await?;
    wait_until_finished(&sendoff).await?;
    // It takes the clean-up's two locks in the opposite order, and is never the victim.
    let mut other = sendoff.begin().await?;
    execute_in_unit(&mut other, "set local deadlock_timeout = '1h'; lock effect").await?;
    let complete_deadlock = async {
        let sql = "select 'waiting' from pg_locks where relation = 'effect'::regclass and not granted";
        wait_until("the clean-up waits", async || Ok(!db.query_column(sql).await?.is_empty())).await?;
        execute_in_unit(&mut other, "update tally set n = n").await?;
        anyhow::Ok(other.rollback().await?)
    };
    let rebuild = async { Ok(rebuild_main(db, &sendoff, RebuildFrom::Beginning).await?) };
    tokio::try_join!(complete_deadlock, rebuild)?;
    assert_projection_complete(db, &sendoff, 5).await
}

on!(every store => failed_or_dropped_rebuild_changes_nothing_and_workers_continue);
async fn failed_or_dropped_rebuild_changes_nothing_and_workers_continue(db: &Db) -> Result<()> {
    let (sendoff, gate) = (db.open_migrated().await?, Gate::default());
    let (admin, events) = (sendoff.admin(), build_numbered_events("plain", 0..10));
    let _worker = db.open().await?.worker().subscribe(build_ungated_projection(db).deduplicate()).start().await?;
    publish(&sendoff, events.clone()).await?;
    wait_until_finished(&sendoff).await?;
    let effects = db.list_effects().await?;

    let failed = admin.rebuild("main", RebuildFrom::Beginning, async |unit| {
        clear_projection(db, unit).await?;
        Err("no snapshot".into())
    });
    let error = failed.await.unwrap_err();
    assert_matches!(error, Error::CleanUpFailed(_));
    assert!(error_chain(&error).ends_with("no snapshot"));
    let unfinished = admin.rebuild("main", RebuildFrom::Beginning, async |unit| {
        clear_projection(db, unit).await?;
        gate.clone().pass().await.map_err(|error| error.to_string().into())
    });
    tokio::select! {
        result = unfinished => panic!("the rebuild ended with {result:?}"),
        result = gate.wait_for_arrival() => result?,
    }

    // The inbox still skips the first ten.
    publish(&sendoff, events.into_iter().chain(build_numbered_events("plain", 10..20))).await?;
    assert_projection_complete(db, &sendoff, 20).await?;
    assert_eq!(db.list_effects().await?[..10], effects);
    Ok(())
}

on!(every store => rebuild_runs_in_a_spawned_task_and_clears_only_its_own_inbox_and_rows);
async fn rebuild_runs_in_a_spawned_task_and_clears_only_its_own_inbox_and_rows(db: &Db) -> Result<()> {
    let (sendoff, main, other) = (db.open_migrated().await?, Probe::default(), Probe::default());
    publish(&sendoff, ["a", "dead"].map(build_event)).await?;
    let worker = sendoff.worker().subscribe(other.subscriber("other").deduplicate());
    worker.clone().subscribe(main.main_failing_by_label().deduplicate()).run_due().await?;

    let (admin, label) = (sendoff.admin(), "rebuilt".to_owned());
    let task = tokio::spawn(async move {
        admin.rebuild("main", RebuildFrom::Beginning, async |unit| Ok(record_effect(unit, &label).await?)).await
    });
    assert_eq!(task.await??, 0);
    sendoff.admin().reset("other", ResetTo::Beginning).await?;
    worker.subscribe(main.main().deduplicate()).run_due().await?;
    assert_eq!(db.list_effects().await?, ["rebuilt"]);
    assert_eq!(sorted(main.labels()), ["a", "a", "dead"]);
    assert_eq!(other.count(), 2);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    Ok(())
}

on!(every store => rebuild_is_refused_only_if_pruned_events_are_needed);
async fn rebuild_is_refused_only_if_pruned_events_are_needed(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let worker = sendoff.worker().subscribe(build_ungated_projection(db).types(["order.*"]));
    let publish_and_prune = async |event_type: &str| {
        publish(&sendoff, [build_event_of_type(event_type)]).await?;
        worker.clone().run_due().await?;
        assert_ne!(sendoff.admin().maintain(&zero_retention()).await?.events, 0);
        anyhow::Ok(())
    };
    let start_time = sendoff.store()?.get_time().await?;
    publish_and_prune("other").await?;
    assert_eq!(rebuild_main(db, &sendoff, RebuildFrom::Beginning).await?, 1);

    publish_and_prune("order.pruned").await?;
    let later_time = sendoff.store()?.get_time().await?;
    publish_and_prune("other").await?;
    publish(&sendoff, [build_event_of_type("order.kept")]).await?;
    for from in [RebuildFrom::Beginning, RebuildFrom::Position(1), RebuildFrom::Time(start_time)] {
        let error = rebuild_main(db, &sendoff, from).await.unwrap_err();
        assert_matches!(error, Error::EventsPruned { pruned: 3, .. }, "{from:?}");
        assert!(error.to_string().contains("OldestKept") && error.to_string().contains("keep_events"), "{error}");
        assert_eq!(db.list_effects().await?, ["order.pruned"]);
    }
    for from in [RebuildFrom::OldestKept, RebuildFrom::Position(2), RebuildFrom::Time(later_time)] {
        assert_eq!(rebuild_main(db, &sendoff, from).await?, 3, "{from:?}");
        worker.clone().run_due().await?;
        assert_eq!(db.list_effects().await?, ["order.kept"]);
    }
    Ok(())
}

on!(every store => pruned_events_of_unrecorded_types_count_as_needed);
async fn pruned_events_of_unrecorded_types_count_as_needed(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, (0..1003).map(|number| build_event_of_type(&format!("other.{number}")))).await?;
    sendoff.worker().subscribe(build_ungated_projection(db).types(["order"])).run_due().await?;
    // As version 0.1.0 pruned.
    assert_eq!(sendoff.store()?.delete_entries(1, Duration::ZERO, 1).await?, 1);
    assert_matches!(rebuild_main(db, &sendoff, RebuildFrom::Beginning).await, Err(Error::EventsPruned { .. }));
    // Two more types than are recorded.
    assert_eq!(sendoff.admin().maintain(&zero_retention()).await?.events, 1002);
    assert_matches!(rebuild_main(db, &sendoff, RebuildFrom::Position(1)).await, Err(Error::EventsPruned { .. }));
    Ok(())
}

on!(every store => invalid_rebuild_never_calls_the_clean_up);
async fn invalid_rebuild_never_calls_the_clean_up(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    sendoff.worker().subscribe(build_ungated_projection(db)).run_due().await?;
    sendoff.outbox().drain("loop")?.get_pending_events(1).await?;
    let admin = sendoff.admin();
    let rebuild = async |id, from| admin.rebuild(id, from, async |_| panic!("the clean-up was called")).await;
    assert_matches!(rebuild("unknown", RebuildFrom::Beginning).await, Err(Error::UnknownSubscriber(_)));
    assert_matches!(rebuild("main", RebuildFrom::Position(1)).await, Err(Error::Misconfigured(_)));
    assert_matches!(rebuild("loop", RebuildFrom::Beginning).await, Err(Error::Misconfigured(_)));
    Ok(())
}

on!(every store => reset_reports_missing_events_and_inbox_records);
async fn reset_reports_missing_events_and_inbox_records(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(probe.main().deduplicate()).subscribe(probe.subscriber("plain"));
    publish(&sendoff, [build_event("pruned")]).await?;
    worker.clone().run_due().await?;
    sendoff.admin().maintain(&zero_retention()).await?;
    publish(&sendoff, [build_event("kept")]).await?;
    worker.run_due().await?;
    let cases = [
        ("main", ResetTo::Beginning, [true, true]),
        ("main", ResetTo::Position(1), [false, true]),
        ("main", ResetTo::Now, [false, false]),
        ("plain", ResetTo::Beginning, [true, false]),
    ];
    for (id, to, expected) in cases {
        let report = sendoff.admin().reset(id, to).await?;
        assert_eq!([report.has_missing_events, report.has_inbox_records], expected, "{id} to {to:?}");
    }
    Ok(())
}
