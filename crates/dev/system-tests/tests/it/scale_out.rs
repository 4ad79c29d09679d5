//! Several workers for one subscriber.

use crate::support::*;
use futures_util::future::{join_all, try_join_all};
use sendoff::RunningWorker;

/// With a lease so long that only a handover can move a lane.
async fn join(db: &Db, subscriber: Subscriber) -> Result<RunningWorker> {
    Ok(db.open().await?.worker().subscribe(subscriber).lease(HOUR).start().await?)
}

on!(memory, sqlite, postgres, pgbouncer => work_spreads_and_follows_workers_as_they_join_and_leave);
async fn work_spreads_and_follows_workers_as_they_join_and_leave(db: &Db) -> Result<()> {
    let (sendoff, all) = (db.open_migrated().await?, Probe::default());
    let (mut workers, mut published) = (Vec::new(), 0);
    for worker_count in [1, 2, 3, 2, 1] {
        if worker_count > workers.len() {
            let own = Probe::default();
            workers.push((join(db, own.main_with(all.record_successes(async |_| Ok(())))).await?, own));
        } else {
            workers.remove(0).0.stop().await;
        }
        wait_until_balanced(&sendoff, worker_count).await?;
        let before: Vec<_> = workers.iter().map(|(_, own)| own.count()).collect();
        publish(&sendoff, build_numbered_events("plain", published..published + 200)).await?;
        published += 200;
        join_all(workers.iter().map(|(worker, _)| worker.idle())).await;
        assert!(workers.iter().zip(before).all(|((_, own), before)| own.count() >= before + 100 / worker_count));
    }
    assert_once_in_order(&all.labels(), published);
    Ok(())
}

on!(every store => long_handler_delays_only_its_own_lanes_handover);
async fn long_handler_delays_only_its_own_lanes_handover(db: &Db) -> Result<()> {
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    let held = gate.clone();
    let subscriber = probe.main_with(move |event| {
        let gate = held.clone();
        async move { if get_label(&event) == "0" { gate.pass().await } else { Ok(()) } }
    });
    let worker = db.open().await?.worker().subscribe(subscriber.clone().timeout(HOUR));
    let first = worker.lease(HOUR).grace(HOUR).start().await?;
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    gate.wait_for_arrival().await?;
    let first_id = get_main_consumer(&sendoff).await?.workers[0].id;
    let others_hold = async |lanes: usize| {
        wait_until(&format!("the newcomer holds {lanes} lanes"), async || {
            let main = get_main_consumer(&sendoff).await?;
            Ok(main.lanes.iter().filter(|lane| lane.owner.is_some_and(|owner| owner != first_id)).count() >= lanes)
        })
        .await
    };

    let second = join(db, subscriber).await?;
    others_hold(7).await?;
    let stopping = tokio::spawn(first.stop());
    others_hold(15).await?;
    publish(&sendoff, build_numbered_events("plain", 200..400)).await?;
    probe.wait_for(330).await?;
    gate.open();
    stopping.await?;
    second.idle().await;
    assert_eq!(gate.arrival_count(), 1);
    assert_once_in_order(&probe.labels(), 400);
    Ok(())
}

on!(every store => worker_that_dropped_a_removed_subscriber_gets_no_share_of_its_successor);
async fn worker_that_dropped_a_removed_subscriber_gets_no_share_of_its_successor(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let _old = join(db, probe.main()).await?;
    wait_until_balanced(&sendoff, 1).await?;
    // The old worker joins a successor that appears before it has noticed the removal, so try until it has.
    let mut pause = Duration::from_millis(100);
    wait_until("the old worker has dropped it", async || {
        sendoff.admin().remove("main").await?;
        sleep(pause).await;
        pause *= 2;
        join(db, probe.main()).await?.stop().await;
        Ok(get_main_consumer(&sendoff).await?.workers.is_empty())
    })
    .await?;
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    join(db, probe.main()).await?.idle().await;
    assert_once_in_order(&probe.labels(), 200);
    Ok(())
}

/// One test for both stores, so that they wait together.
#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn killed_workers_share_is_taken_over_under_the_default_lease() {
    let dbs = [Db::sqlite(), Db::postgres()];
    run_scenario(async { try_join_all(dbs.iter().map(take_over_killed_worker)).await.map(drop) });
}

async fn take_over_killed_worker(db: &Db) -> Result<()> {
    let (sendoff, script) = (db.open_migrated().await?, Script::for_store(db, Role::Transact));
    let (victim, _successor) = (Node::start(&script).await?, Node::start(&script).await?);
    wait_until_balanced(&sendoff, 2).await?;
    publish(&sendoff, build_numbered_events("slow", 0..200)).await?;
    victim.wait_for_lines("handled", 10).await?;
    drop(victim);
    if db.is_postgres() {
        // A worker looks for free lanes every second, which makes this a takeover within 15 s.
        let late = "select name from sendoff.worker where expires_at > clock_timestamp() + '14 s'";
        assert_eq!(db.query_column(late).await?, [""; 0]);
    }
    wait_until_finished(&sendoff).await?;
    assert_once_in_order(&db.list_effects().await?, 200);
    Ok(())
}

on!(memory, sqlite, postgres, pgbouncer, serializable => effects_are_exactly_once_across_changing_workers);
async fn effects_are_exactly_once_across_changing_workers(db: &Db) -> Result<()> {
    const EVENTS: usize = 600;
    let (sendoff, echoes) = (db.open_migrated().await?, Probe::default());
    let start = async || {
        let sendoff = db.open().await?;
        let handle = sendoff.clone();
        let main = Subscriber::transactional("main", Start::Beginning, move |unit, event| {
            let sendoff = handle.clone();
            Box::pin(async move {
                let number: usize = event.decode()?;
                record_effect(unit, get_label(&event)).await?;
                sendoff.publish_many_on_commit(unit, build_numbered_events("echo", number..number + 1)).await?;
                let fails = number.is_multiple_of(53) && sendoff::attempt() < Some(3);
                if fails { Err("after its writes".into()) } else { Ok(()) }
            })
        });
        let worker = sendoff.worker().subscribe(main.types(["plain"]).retry(fast_retries(3)));
        let worker = worker.subscribe(echoes.subscriber("echoes").types(["echo"]));
        anyhow::Ok(worker.retention(zero_retention()).lease(HOUR).start().await?)
    };
    let mut workers = vec![start().await?, start().await?, start().await?];
    wait_until_balanced(&sendoff, 3).await?;
    for first in (0..EVENTS).step_by(40) {
        let writers = (first..first + 40).step_by(10).map(async |first| {
            let mut unit = sendoff.begin().await?;
            unit.savepoint().await?;
            sendoff.publish_many_on_commit(&mut unit, build_numbered_events("plain", 0..2)).await?;
            unit.rollback_savepoint().await?;
            sendoff.publish_many_committing(unit, build_numbered_events("plain", first..first + 10)).await
        });
        try_join_all(writers).await?;
        if first % 120 == 80 {
            workers.remove(0).stop().await;
            workers.push(start().await?);
        }
    }
    join_all(workers.iter().map(RunningWorker::idle)).await;
    assert_once_in_order(&db.list_effects().await?, EVENTS);
    // A stop that cannot store its progress in time repeats deliveries. A repeated publish would have an id of its own.
    let mut seen = std::collections::HashSet::new();
    let published = echoes.events().into_iter().filter(|echo| seen.insert(echo.event_id()));
    assert_once_in_order(&Vec::from_iter(published.map(|echo| get_label(&echo))), EVENTS);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    Ok(())
}

on!(postgres => in_flight_heartbeat_does_not_revive_a_stopped_worker);
async fn in_flight_heartbeat_does_not_revive_a_stopped_worker(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    db.execute(
        "create function slowly() returns trigger language plpgsql as $$ begin perform pg_sleep(0.3); return new; end $$;
         create trigger slowly before insert on sendoff.worker for each row execute function slowly()",
    )
    .await?;
    let worker = join(db, Probe::default().main()).await?;
    let beating = "select state from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'";
    wait_until("a heartbeat is under way or done", async || {
        Ok(!db.query_column(beating).await?.is_empty() || !get_main_consumer(&sendoff).await?.workers.is_empty())
    })
    .await?;
    worker.stop().await;
    db.wait_until_no_session("state = 'active'").await?;
    assert_eq!(get_main_consumer(&sendoff).await?.workers.len(), 0);
    Ok(())
}
