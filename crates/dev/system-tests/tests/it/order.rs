//! Order and cursors.

use crate::support::*;
use sendoff_test_support::Postgres;

// SQLite has one writer, so no transaction there can commit out of turn.
on!(memory, postgres => late_commit_delays_only_itself_and_survives_a_restart);
async fn late_commit_delays_only_itself_and_survives_a_restart(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let start = async || {
        let worker = db.open().await?.worker().subscribe(probe.main());
        anyhow::Ok(worker.retention(zero_retention()).lease(2 * SECOND).start().await?)
    };
    let first = start().await?;
    let mut late = sendoff.begin().await?;
    sendoff.publish_on_commit(&mut late, build_event("late")).await?;
    publish(&sendoff, [build_event("prompt")]).await?;
    assert_eq!(probe.wait_for(1).await?, ["prompt"]);

    // Past the lease, the retention, and the store's lock and idle timeouts.
    sleep(Duration::from_millis(5500)).await;
    first.stop().await;
    let second = start().await?;
    second.idle().await;
    late.commit().await?;
    second.idle().await;
    assert_eq!(probe.labels(), ["prompt", "late"]);
    Ok(())
}

on!(sqlite, postgres => gap_in_the_ids_holds_nothing_up);
async fn gap_in_the_ids_holds_nothing_up(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(probe.main()).start().await?;
    publish(&sendoff, [build_keyed_event("k", "before")]).await?;
    let mut unit = sendoff.begin().await?;
    sendoff.publish_on_commit(&mut unit, build_keyed_event("k", "undone")).await?;
    unit.rollback().await?;
    db.execute(if db.is_postgres() {
        "select setval(pg_get_serial_sequence('sendoff.event', 'id'), 10002)"
    } else {
        "update sqlite_sequence set seq = seq + 10000"
    })
    .await?;
    publish(&sendoff, [build_keyed_event("k", "after")]).await?;
    worker.idle().await;
    assert_eq!(probe.labels(), ["before", "after"]);
    assert_eq!(sendoff.admin().status().await?.subscribers[0].lag_events, 0);
    Ok(())
}

on!(postgres => unrelated_open_transactions_delay_nothing);
async fn unrelated_open_transactions_delay_nothing(db: &Db) -> Result<()> {
    let (other_db, probe) = (Db::postgres(), Probe::default());
    let (sendoff, other) = (db.open_migrated().await?, other_db.open_migrated().await?);
    let _worker = db.open().await?.worker().subscribe(probe.main()).start().await?;
    let mut open = [sendoff.begin().await?, other.begin().await?];
    for unit in &mut open {
        record_effect(unit, "unrelated").await?;
    }
    for (sent, event) in build_numbered_events("plain", 0..20).into_iter().enumerate() {
        publish(&sendoff, [event]).await?;
        probe.wait_for(sent + 1).await?;
    }
    for unit in open {
        unit.commit().await?;
    }
    assert_once_in_order(&probe.labels(), 20);
    Ok(())
}

on!(sqlite, postgres => restored_copy_carries_on_where_the_original_stopped);
async fn restored_copy_carries_on_where_the_original_stopped(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    // On PostgreSQL the first of these batches gets its positions before the dump, and the second does not.
    publish(&sendoff, build_numbered_events("plain", 200..399)).await?;
    sendoff.close().await;
    if db.is_postgres() {
        db.execute("select sendoff.publish('plain', '399', key => (399 % 97)::text)").await?;
    } else {
        publish(&db.open().await?, build_numbered_events("plain", 399..400)).await?;
    }

    let mut copies: Vec<(Db, Option<Postgres>)> = Vec::new();
    for published in [400, 500] {
        let original = copies.last().map_or(db, |(copy, _)| copy);
        let cluster = db.is_postgres().then(|| Postgres::start_with(&["fsync=off"]));
        let copy = cluster.as_ref().map_or_else(Db::sqlite, |cluster| Db::on_server(&cluster.url()));
        match copy.url.strip_prefix("sqlite://") {
            Some(path) => drop(original.connect_sqlite()?.execute("vacuum into ?", [path])?),
            None => sendoff_test_support::restore(&copy.url, &sendoff_test_support::dump(&original.url)),
        }
        let sendoff = copy.open().await?;
        publish(&sendoff, build_numbered_events("plain", published..published + 100)).await?;
        sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
        sendoff.close().await;
        assert_once_in_order(&probe.labels(), published + 100);
        copies.push((copy, cluster));
    }
    Ok(())
}

on!(postgres => key_follows_commit_order_not_the_order_in_which_transactions_began);
async fn key_follows_commit_order_not_the_order_in_which_transactions_began(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    // From SQL, so that no reader sees the first commit before the second is made.
    let write = |version| format!("update tally set n = {version}; select sendoff.publish('plain', '{version}', 'k')");
    let mut older = db.connect_postgres().await?;
    sqlx::raw_sql("begin; insert into effect (label) values ('first')").execute(&mut older).await?;
    db.execute(&write(1)).await?;
    sqlx::raw_sql(sqlx::AssertSqlSafe(write(2) + "; commit")).execute(&mut older).await?;
    let worker = sendoff.worker().subscribe(probe.main()).start().await?;

    let (mut older, mut newer) = (sendoff.begin().await?, sendoff.begin().await?);
    record_effect(&mut older, "first").await?;
    execute_in_unit(&mut newer, "update tally set n = 3").await?;
    sendoff.publish_committing(newer, build_keyed_event("k", "3")).await?;
    execute_in_unit(&mut older, "update tally set n = 4").await?;
    sendoff.publish_committing(older, build_keyed_event("k", "4")).await?;
    worker.idle().await;
    assert_eq!(probe.labels(), ["1", "2", "3", "4"]);
    Ok(())
}

on!(memory, sqlite, postgres, pgbouncer, serializable => dead_event_holds_only_its_key_until_it_is_replayed);
async fn dead_event_holds_only_its_key_until_it_is_replayed(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, [build_keyed_event("k", "k1"), build_keyed_event("k", "k2"), build_keyed_event("j", "j1")])
        .await?;
    let broken = probe.main_with(async |event| if get_label(&event) == "k1" { Err("a bug".into()) } else { Ok(()) });
    sendoff.worker().subscribe(broken.retry(fast_retries(3))).run_until_idle().await?;
    assert_eq!(probe.labels(), ["j1"]);
    let waiting: Vec<_> = list_deliveries(&sendoff).await?.iter().map(|row| (row.state, row.attempts)).collect();
    assert_eq!(waiting, [(FailureState::Dead, 3), (FailureState::Held, 0)]);

    let fixed = db.open().await?.worker().subscribe(probe.main()).start().await?;
    publish(&sendoff, [build_keyed_event("k", "k3"), build_keyed_event("j", "j2")]).await?;
    fixed.idle().await;
    assert_eq!(probe.labels(), ["j1", "j2"]);
    assert_eq!(sendoff.dlq().replay(&FailureFilter::default()).await?, 1);
    fixed.idle().await;
    assert_eq!(probe.labels(), ["j1", "j2", "k1", "k2", "k3"]);
    Ok(())
}

on!(every store => hung_key_with_a_long_queue_delays_only_itself);
async fn hung_key_with_a_long_queue_delays_only_itself(db: &Db) -> Result<()> {
    /// More than a worker keeps in memory.
    const QUEUE: usize = 13_000;
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    let queue: Vec<_> = (0..QUEUE).map(|n| n.to_string()).collect();
    publish(
        &sendoff,
        queue.iter().map(|label| build_keyed_event("hung", label)).chain([build_keyed_event("free", "free")]),
    )
    .await?;
    let held = gate.clone();
    let subscriber = probe.main_with(move |event| {
        let gate = held.clone();
        async move { if event.key() == Some("hung") { gate.pass().await } else { Ok(()) } }
    });
    let worker = sendoff.worker().subscribe(subscriber.timeout(HOUR)).lease(HOUR).start().await?;
    assert_eq!(probe.wait_for(1).await?, ["free"]);
    gate.open();
    worker.idle().await;
    assert!(probe.labels()[1..] == queue, "the hung key's events were lost, repeated or reordered");
    Ok(())
}

on!(every store => hung_handler_times_out);
async fn hung_handler_times_out(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_keyed_event("k", "hung")]).await?;
    let plain = Subscriber::new("plain", Start::Beginning, |_| std::future::pending());
    let in_unit = Subscriber::transactional("in-unit", Start::Beginning, |_, _| Box::pin(std::future::pending()));
    let [plain, in_unit] = [plain, in_unit].map(|it| it.timeout(Duration::from_millis(50)).retry(fast_retries(2)));
    sendoff.worker().subscribe(plain).subscribe(in_unit).run_until_idle().await?;
    let dead: Vec<_> = list_dead_letters(&sendoff).await?.into_iter().map(|row| (row.attempts, row.error)).collect();
    assert_eq!(dead, vec![(2, Some("timed out after 50ms".to_owned())); 2]);
    Ok(())
}
