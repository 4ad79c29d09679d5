//! Slow, frozen and stopping workers, and wrong clocks.

use crate::support::*;
use sendoff::RunningWorker;
use std::time::Instant;

/// One test for every store and kind of handler, so that they wait together.
#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn handler_that_outlasts_ten_leases_runs_once() {
    let dbs = [false, true].map(|in_unit| [Db::memory(), Db::sqlite(), Db::postgres()].map(|db| (db, in_unit)));
    let each = dbs.iter().flatten().map(|(db, in_unit)| outlast_ten_leases(db, *in_unit));
    run_scenario(async { futures_util::future::try_join_all(each).await.map(drop) });
}

const LEASE: Duration = Duration::from_secs(2);

/// Starts two workers, and returns once the handler of one of them waits at `gate`.
async fn start_two_workers_at(db: &Db, gate: &Gate, in_unit: bool) -> Result<[RunningWorker; 2]> {
    let (sendoff, held) = (db.open_migrated().await?, gate.clone());
    let subscriber = match in_unit {
        true => Subscriber::transactional("main", Start::Beginning, move |_, _| Box::pin(held.clone().pass())),
        false => Subscriber::new("main", Start::Beginning, move |_| held.clone().pass()),
    };
    let start = async || {
        anyhow::Ok(db.open().await?.worker().subscribe(subscriber.clone().timeout(HOUR)).lease(LEASE).start().await?)
    };
    let workers = [start().await?, start().await?];
    wait_until_balanced(&sendoff, 2).await?;
    publish(&sendoff, [build_event("long")]).await?;
    gate.wait_for_arrival().await?;
    Ok(workers)
}

async fn outlast_ten_leases(db: &Db, in_unit: bool) -> Result<()> {
    let gate = Gate::default();
    let _workers = start_two_workers_at(db, &gate, in_unit).await?;
    sleep(10 * LEASE).await;
    gate.open();
    wait_until_finished(&db.open().await?).await?;
    assert_eq!(gate.arrival_count(), 1);
    Ok(())
}

on!(memory => first_worker_back_from_an_outage_takes_nothing_from_the_others);
async fn first_worker_back_from_an_outage_takes_nothing_from_the_others(db: &Db) -> Result<()> {
    let (sendoff, gate) = (db.open().await?, Gate::default());
    let _workers = start_two_workers_at(db, &gate, false).await?;
    let before = get_lane_tokens(&sendoff).await?;
    db.memory_store().set_available(false);
    sleep(LEASE + LEASE / 4).await;
    db.memory_store().set_available(true);
    wait_until_balanced(&sendoff, 2).await?;
    gate.open();
    wait_until_finished(&sendoff).await?;
    assert_eq!((gate.arrival_count(), get_lane_tokens(&sendoff).await?), (1, before));
    Ok(())
}

on!(sqlite, postgres => frozen_worker_blocks_no_one_and_its_stale_writes_are_refused);
async fn frozen_worker_blocks_no_one_and_its_stale_writes_are_refused(db: &Db) -> Result<()> {
    let (sendoff, lease) = (db.open_migrated().await?, SECOND / 2);
    let script = Script { lease: Some(lease), ..Script::for_store(db, Role::Transact) };
    let nodes = [Node::start(&script).await?, Node::start(&script).await?];
    let (mut published, mut position) = (0, 0);
    let mut has_finished = async || {
        let before = std::mem::replace(&mut position, get_main_consumer(&sendoff).await?.position());
        assert!(position >= before, "the checkpoint moved back from {before} to {position}");
        is_finished(&sendoff).await
    };
    // Each round freezes a little later: while idle, reading, in a handler, at the fence or in the commit.
    for (round, victim) in nodes.iter().cycle().take(8).enumerate() {
        wait_until_balanced(&sendoff, 2).await?;
        let handled = victim.get_lines("handled").len();
        publish(
            &sendoff,
            build_numbered_events(if round % 4 == 1 { "slow" } else { "plain" }, published..published + 60),
        )
        .await?;
        published += 60;
        let moment =
            async || Ok(victim.get_lines("handled").len() >= handled + round * 2 || is_finished(&sendoff).await?);
        wait_until("the moment has come", moment).await?;
        victim.freeze()?;
        if db.is_postgres() {
            wait_until_balanced(&sendoff, 1).await?;
            wait_until("the other has finished", &mut has_finished).await?;
        } else {
            // It may hold the only write lock.
            sleep(2 * lease).await;
        }
        victim.thaw()?;
        wait_until("both have finished", &mut has_finished).await?;
    }
    for mut node in nodes {
        node.stop().await?;
    }
    assert!(has_finished().await?);
    assert_once_in_order(&db.list_effects().await?, published);
    Ok(())
}

// Processes that share a SQLite file share a clock.
on!(postgres => workers_with_wrong_clocks_agree);
async fn workers_with_wrong_clocks_agree(db: &Db) -> Result<()> {
    let (sendoff, script) = (db.open_migrated().await?, Script::for_store(db, Role::Transact));
    let mut nodes = [Node::start_skewed(&script, "+1h").await?, Node::start_skewed(&script, "-1h").await?];
    let now = OffsetDateTime::now_utc();
    let skew = |node: &Node| node.get_lines("ready")[0].parse().map(|clock: i64| clock - now.unix_timestamp());
    assert!(skew(&nodes[0])? > 3000 && skew(&nodes[1])? < -3000, "faketime had no effect");
    wait_until_balanced(&sendoff, 2).await?;

    let build_delayed =
        |n: usize, time| Envelope::builder("plain", &n).key((n % 97).to_string()).deliver_at(time).build();
    publish(&sendoff, build_numbered_events("plain", 0..67)).await?;
    publish(&sendoff, build_numbered_events("flaky", 67..97)).await?;
    wait_until_finished(&sendoff).await?;
    let (soon, began) = (OffsetDateTime::now_utc() + SECOND, Instant::now());
    publish(&sendoff, (97..150).map(|n| build_delayed(n, soon).unwrap())).await?;
    publish(&sendoff, (150..194).map(|n| build_delayed(n, now + HOUR / 2).unwrap())).await?;
    wait_until("the first delayed event is handled", async || Ok(db.list_effects().await?.len() > 97)).await?;
    assert!(began.elapsed() > SECOND / 2, "an event came before its time");
    wait_until("only the later ones wait", async || {
        Ok(is_finished(&sendoff).await? && list_deliveries(&sendoff).await?.len() == 44)
    })
    .await?;

    assert!(get_main_consumer(&sendoff).await?.lanes.iter().all(|lane| lane.crashes == 0));
    for node in &mut nodes {
        node.stop().await?;
        assert!(node.log().is_empty() && !node.get_lines("handled").is_empty());
    }
    assert_once_in_order(&db.list_effects().await?, 150);
    Ok(())
}

on!(every store => stop_in_mid_batch_spends_no_attempt_and_frees_the_work);
async fn stop_in_mid_batch_spends_no_attempt_and_frees_the_work(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..300)).await?;
    for kind in ["plain", "batch", "transactional"] {
        let subscriber = |probe: Probe, gate: Gate| {
            let wait = move |event: &Envelope| {
                let gate = (get_label(event) == "150").then(|| gate.clone());
                async move { if let Some(gate) = gate { gate.pass().await } else { Ok(()) } }
            };
            let subscriber = match kind {
                "plain" => Subscriber::new(kind, Start::Beginning, probe.record_successes(move |event| wait(&event))),
                "batch" => Subscriber::batch(kind, Start::Beginning, move |events: Vec<Envelope>| {
                    let (probe, waits) = (probe.clone(), events.iter().map(&wait).collect::<Vec<_>>());
                    async move {
                        futures_util::future::try_join_all(waits).await?;
                        events.into_iter().for_each(|event| probe.record(event));
                        Ok(())
                    }
                }),
                _ => Subscriber::transactional(kind, Start::Beginning, move |unit, event| {
                    let waiting = wait(&event);
                    Box::pin(async move {
                        record_effect(unit, get_label(&event)).await.map_err(Into::into).and(waiting.await)
                    })
                }),
            };
            subscriber.retry(fast_retries(1)).timeout(HOUR)
        };
        let (probe, gate) = (Probe::default(), Gate::default());
        let worker = sendoff.worker().subscribe(subscriber(probe.clone(), gate.clone()));
        let first = worker.clone().lease(HOUR).grace(Duration::from_millis(100)).start().await?;
        gate.wait_for_arrival().await?;
        first.stop().await;
        gate.open();
        worker.run_until_idle().await?;
        assert_eq!(list_deliveries(&sendoff).await?, []);
        assert_once_in_order(&if kind == "transactional" { db.list_effects().await? } else { probe.labels() }, 300);
    }
    Ok(())
}
