//! Reconciliation nets.

use crate::support::*;
use sendoff_testkit::{TestApp, assert_nets_declared, undeclared_nets};
use tokio::sync::{Mutex, Semaphore, watch};

on!(every store => backfill_runs_on_one_replica_at_a_time);
async fn backfill_runs_on_one_replica_at_a_time(db: &Db) -> Result<()> {
    // For each run, whether it had the field to itself.
    let (runs, field) = (watch::Sender::new(Vec::new()), Arc::new(Mutex::new(())));
    let mut replicas = Vec::new();
    for _ in 0..3 {
        let (runs, field) = (runs.clone(), field.clone());
        let search = Probe::default().subscriber("search").backfill(Duration::from_millis(10), move || {
            let (runs, field) = (runs.clone(), field.clone());
            async move {
                let alone = field.try_lock();
                // Several intervals, in which the others ask for their turn.
                tokio::time::sleep(Duration::from_millis(50)).await;
                runs.send_modify(|runs| runs.push(alone.is_ok()));
                Ok(())
            }
        });
        replicas.push(db.open_migrated().await?.worker().subscribe(search).lease(HOUR).start().await?);
    }
    let before = runs.borrow().len();
    let runs = runs.subscribe().wait_for(|runs| runs.len() >= before + 5).await?.clone();
    assert!(runs.iter().all(|&alone| alone), "{runs:?}");
    Ok(())
}

/// A subscriber whose hourly backfill adds a permit, and then fails.
fn build_failing_backfill(runs: &Arc<Semaphore>) -> Subscriber {
    let runs = runs.clone();
    Probe::default().subscriber("search").backfill(HOUR, move || {
        runs.add_permits(1);
        async { Err("the index is down".into()) }
    })
}

on!(every store => restart_does_not_repeat_a_backfill_before_its_interval);
async fn restart_does_not_repeat_a_backfill_before_its_interval(db: &Db) -> Result<()> {
    let runs = Arc::new(Semaphore::new(0));
    for _ in 0..2 {
        db.open_migrated().await?.worker().subscribe(build_failing_backfill(&runs)).run_due().await?;
        assert_eq!(runs.available_permits(), 1);
    }
    Ok(())
}

#[tokio::test]
async fn failed_backfill_runs_again_after_its_interval() {
    let (app, runs) = (TestApp::new(), Arc::new(Semaphore::new(0)));
    let worker = app.sendoff().worker().subscribe(build_failing_backfill(&runs));
    for expected in [1, 1, 2] {
        app.run_until_idle(&worker).await;
        assert_eq!(runs.available_permits(), expected);
        app.advance(HOUR / 2);
    }
}

#[test]
#[should_panic = "need `.backfill(..)` or `.no_backfill(reason)`: silent, blank"]
fn helper_names_the_subscribers_that_declare_no_net() {
    let subscriber = |id| Probe::default().subscriber(id);
    let worker = TestApp::new().sendoff().worker().subscribe(subscriber("search").backfill(HOUR, async || Ok(())));
    let worker = worker.subscribe(subscriber("mail").no_backfill("a late mail is worse than none"));
    assert!(undeclared_nets(&worker).is_empty());
    assert_nets_declared(&worker.subscribe(subscriber("silent")).subscribe(subscriber("blank").no_backfill(" ")));
}

#[test]
#[should_panic = "the worker has no durable subscribers"]
fn helper_fails_on_an_empty_registry() {
    assert_nets_declared(&TestApp::new().sendoff().worker());
}
