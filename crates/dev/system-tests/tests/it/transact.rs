//! The closure form of a unit of work, and the commits that such closures share on SQLite.

use crate::support::*;
use anyhow::{bail, ensure};
use futures_util::FutureExt;
use sendoff::{Error, Published, StoreError, UnitOfWork, sqlite::SqliteUnit};
use std::{
    assert_matches,
    panic::AssertUnwindSafe,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
};
use tokio::sync::{Notify, SetOnce};

const CREATE_DEFERRED_KEY: &str = "
    create table parents (id integer primary key);
    create table children (parent_id references parents deferrable initially deferred)";
const INSERT_ORPHAN: &str = "insert into children values (1)";

async fn write_label(sendoff: &Sendoff, unit: &mut UnitOfWork, label: &str) -> Result<()> {
    record_effect(unit, label).await?;
    Ok(sendoff.publish_on_commit(unit, build_event(label)).await?)
}

async fn is_stored(db: &Db, label: &str) -> Result<bool> {
    Ok(db.list_effects().await?.iter().any(|stored| stored == label))
}

/// Asserts that each effect has one event, and returns the labels.
async fn list_stored_labels(db: &Db, sendoff: &Sendoff) -> Result<Vec<String>> {
    let labels = sorted(db.list_effects().await?);
    assert_eq!(sorted(read_log_labels(sendoff).await?), labels);
    Ok(labels)
}

on!(every store => closure_commits_only_if_it_returns_ok);
async fn closure_commits_only_if_it_returns_ok(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    for label in ["error", "kept", "panic"] {
        let transact = sendoff.transact(async |unit| {
            write_label(&sendoff, unit, label).await?;
            assert_ne!(label, "panic");
            ensure!(label != "error", "refused");
            Ok(label.len())
        });
        let outcome = AssertUnwindSafe(transact).catch_unwind().await;
        match label {
            "error" => assert_matches!(outcome, Ok(Err(error)) if error.to_string() == "refused"),
            "kept" => assert_matches!(outcome, Ok(Ok(4))),
            _ => assert_matches!(outcome, Err(_)),
        }
    }
    sendoff.transact(async |_| anyhow::Ok(())).await?;
    assert_eq!(list_stored_labels(db, &sendoff).await?, ["kept"]);
    Ok(())
}

on!(every store => publish_inside_the_closure_joins_its_unit);
async fn publish_inside_the_closure_joins_its_unit(db: &Db) -> Result<()> {
    for routing in [Routing::BestEffort, Routing::Outbox] {
        let app = db.open_app(routing).await?;
        for label in ["error", "kept"] {
            let transact = app.transact(async |unit| {
                record_effect(unit, label).await?;
                assert_matches!(app.publish(build_event(label)).await, Published::Staged);
                ensure!(label != "error", "refused");
                Ok(())
            });
            assert_eq!(transact.await.is_ok(), label == "kept");
        }
        assert_eq!([app.take_sent().await?, read_log_labels(&app).await?].concat(), ["kept"]);
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Error,
    Panic,
    Cancellation,
    /// It waits until the closure before it has returned to its caller.
    WaitForEarlierCaller,
    /// It runs statements until then.
    BusyLoop,
    RollbackStatement,
    DeferredViolation,
}

on!(sqlite => faulty_closure_fails_no_other_member_of_its_group);
async fn faulty_closure_fails_no_other_member_of_its_group(db: &Db) -> Result<()> {
    use Fault::*;
    let sendoff = db.open_migrated().await?;
    db.execute(CREATE_DEFERRED_KEY).await?;
    let mut round = 0;
    for fault in [Error, Panic, Cancellation, WaitForEarlierCaller, BusyLoop, RollbackStatement, DeferredViolation] {
        // A group closes after some milliseconds, so a round on a busy machine may not form one.
        wait_until("the faulty closure has shared a transaction", async || {
            round += 1;
            run_faulty_group(db, &sendoff, fault, round).await
        })
        .await?;
    }
    Ok(())
}

/// Queues three closures, of which the second has `fault`. True if it ran before the first was committed.
async fn run_faulty_group(db: &Db, sendoff: &Sendoff, fault: Fault, round: u32) -> Result<bool> {
    let [first, faulty, last] = &["first", "faulty", "last"].map(|name| format!("{name}-{round}"));
    let mut expected = list_stored_labels(db, sendoff).await?;
    let (first_returned, cancellation, was_grouped) = (SetOnce::new(), Notify::new(), AtomicBool::new(false));
    let run_healthy = async |label: &str| {
        sendoff.transact(async |unit| write_label(sendoff, unit, label).await).await?;
        assert!(is_stored(db, label).await?, "{label} returned before its commit");
        anyhow::Ok(first_returned.set(()).ok())
    };
    let transact_faulty = sendoff.transact(async |unit| {
        write_label(sendoff, unit, faulty).await?;
        was_grouped.fetch_or(!is_stored(db, first).await?, SeqCst);
        match fault {
            Fault::Error => bail!("refused"),
            Fault::Panic => panic!("the closure panics"),
            Fault::Cancellation => {
                cancellation.notify_one();
                std::future::pending().await
            }
            Fault::WaitForEarlierCaller => _ = first_returned.wait().await,
            Fault::BusyLoop => {
                while !first_returned.initialized() {
                    execute_in_unit(unit, "delete from parents").await?;
                }
            }
            Fault::RollbackStatement => {
                execute_in_unit(unit, "insert or rollback into parents values (1), (1)").await?
            }
            Fault::DeferredViolation => execute_in_unit(unit, INSERT_ORPHAN).await?,
        }
        Ok(())
    });
    let run_faulty = async {
        tokio::select! {
            outcome = AssertUnwindSafe(transact_faulty).catch_unwind() => outcome.ok(),
            () = cancellation.notified() => None,
        }
    };
    let lock_holder = sendoff.begin().await?;
    let (first_result, outcome, last_result, ()) =
        tokio::join!(biased; run_healthy(first), run_faulty, run_healthy(last), async { drop(lock_holder) });
    first_result?;
    last_result?;
    expected.extend([first.clone(), last.clone()]);
    match (fault, outcome) {
        (Fault::Panic | Fault::Cancellation, None) => {}
        (Fault::WaitForEarlierCaller | Fault::BusyLoop, Some(Ok(()))) => expected.push(faulty.clone()),
        (Fault::Error, Some(Err(error))) => assert_eq!(error.to_string(), "refused"),
        (Fault::RollbackStatement | Fault::DeferredViolation, Some(Err(error))) => {
            assert_matches!(error.downcast_ref(), Some(Error::Store(StoreError::Rejected(_))));
        }
        unexpected => bail!("unexpected outcome {unexpected:?}"),
    }
    assert_eq!(list_stored_labels(db, sendoff).await?, sorted(expected), "{fault:?}");
    Ok(was_grouped.into_inner())
}

on!(sqlite => result_that_depends_on_a_lost_write_is_never_returned);
async fn result_that_depends_on_a_lost_write_is_never_returned(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    db.execute(CREATE_DEFERRED_KEY).await?;
    for returns_error in [false, true] {
        wait_until("a closure has read the orphan", async || {
            let read_orphan_count = AtomicU32::new(0);
            let doomed = sendoff.transact(async |unit| execute_in_unit(unit, INSERT_ORPHAN).await);
            let reader = sendoff.transact(async |unit| {
                let count: u32 =
                    unit.sqlite(|db| db.query_row("select count(*) from children", [], |row| row.get(0))).await?;
                read_orphan_count.fetch_add(count, SeqCst);
                ensure!(!returns_error, "{count}");
                Ok(count.to_string())
            });
            let lock_holder = sendoff.begin().await?;
            let (doomed, reader, ()) = tokio::join!(biased; doomed, reader, async { drop(lock_holder) });
            assert!(doomed.is_err());
            assert_eq!(reader.unwrap_or_else(|error| error.to_string()), "0");
            Ok(read_orphan_count.into_inner() > 0)
        })
        .await?;
    }
    Ok(())
}

on!(sqlite => closure_that_gets_no_lock_fails_as_busy_and_writes_nothing);
async fn closure_that_gets_no_lock_fails_as_busy_and_writes_nothing(db: &Db) -> Result<()> {
    db.open_migrated().await?;
    let sendoff = sendoff::connect(&db.url_with("busy_timeout=50")).await?;
    let lock_holder = sendoff.begin().await?;
    let result = sendoff.transact(async |unit| sendoff.publish_on_commit(unit, build_event("late")).await).await;
    assert_matches!(result, Err(Error::Store(StoreError::Busy(_))));
    let ignore_error = async |unit: &mut UnitOfWork| Ok(record_effect(unit, "late").await.is_ok());
    assert_matches!(sendoff.transact(ignore_error).await, Err(Error::Store(StoreError::RolledBack)));
    lock_holder.commit().await?;
    assert_eq!(list_stored_labels(db, &sendoff).await?, NO_LABELS);
    Ok(())
}

on!(sqlite, postgres => acknowledged_closures_survive_sigkill_and_none_is_partial);
async fn acknowledged_closures_survive_sigkill_and_none_is_partial(db: &Db) -> Result<()> {
    db.open_migrated().await?.close().await;
    let mut acknowledged = Vec::new();
    for round in 1..=5 {
        let node = Node::start(&Script::for_store(db, Role::Write)).await?;
        node.wait_for_lines("committed", round * 20).await?;
        node.kill().await?;
        acknowledged.extend(node.get_lines("committed"));
    }
    if db.is_postgres() {
        db.wait_until_no_session("backend_xid is not null").await?;
    }
    let stored = list_stored_labels(db, &db.open().await?).await?;
    acknowledged.retain(|label| stored.binary_search(label).is_err());
    assert_eq!(acknowledged, NO_LABELS);
    Ok(())
}
