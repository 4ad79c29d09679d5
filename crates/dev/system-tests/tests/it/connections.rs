//! Crowded, silent and broken connections.

use crate::support::*;
use futures_util::{
    FutureExt,
    future::{join_all, try_join_all},
};
use sendoff::{Error, StoreError, postgres::PostgresUnit};
use sendoff_test_support::{Postgres, Proxy};
use sqlx::postgres::{PgListener, PgPoolOptions};
use std::assert_matches;

on!(every store => sixty_four_publishers_all_get_through);
async fn sixty_four_publishers_all_get_through(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(probe.main()).lease(HOUR).start().await?;
    for round in 0..10 {
        let events = build_numbered_events("plain", round * 64..(round + 1) * 64);
        try_join_all(events.into_iter().map(|event| publish(&sendoff, [event]))).await?;
    }
    worker.idle().await;
    assert_once_in_order(&probe.labels(), 640);
    Ok(())
}

on!(postgres => publishers_wait_for_no_lock_and_few_of_them_notify);
async fn publishers_wait_for_no_lock_and_few_of_them_notify(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let mut notifications = PgListener::connect(&db.url).await?;
    notifications.listen("sendoff.event").await?;
    let mut publishers = Vec::new();
    for _ in 0..64 {
        // With one key, and none committed: any wait for another publisher would last for ever.
        let mut connection = db.connect_postgres().await?;
        sqlx::raw_sql("begin").execute(&mut connection).await?;
        sendoff.publish_on_commit(&mut connection, build_keyed_event("k", "same")).await?;
        publishers.push(connection);
    }
    sendoff.close().await;
    db.wait_until_no_session("state <> 'idle in transaction' and query not like 'LISTEN%' and query <> ''").await?;
    let stronger = "select locktype || ' ' || mode from pg_locks join pg_stat_activity using (pid)
        where datname = current_database() and locktype not in ('virtualxid', 'transactionid', 'advisory')
          and mode not in ('AccessShareLock', 'RowExclusiveLock')";
    assert_eq!(db.query_column(stronger).await?, [""; 0]);

    // A transaction that notifies holds a lock on the whole cluster while it commits.
    let tenths = "select count(distinct (date_part('epoch', xact_start) * 10)::bigint)::text from pg_stat_activity
        where datname = current_database() and state = 'idle in transaction'";
    let max_notification_count: usize = db.query_column(tenths).await?[0].parse()?;
    try_join_all(publishers.iter_mut().map(|connection| sqlx::raw_sql("commit").execute(connection))).await?;
    db.execute("select pg_notify('sendoff.event', 'end')").await?;
    let mut notification_count = 0;
    while notifications.recv().await?.payload() != "end" {
        notification_count += 1;
    }
    assert!((1..=max_notification_count).contains(&notification_count), "{notification_count} notified");
    assert_eq!(db.open().await?.admin().status().await?.outbox.head, 64);
    Ok(())
}

on!(postgres => silent_listener_is_covered_by_polling_and_replaced);
async fn silent_listener_is_covered_by_polling_and_replaced(db: &Db) -> Result<()> {
    let (sendoff, probe, proxy) = (db.open_migrated().await?, Probe::default(), Proxy::start(&db.url));
    let _worker = sendoff::connect(&proxy.url()).await?.worker().subscribe(probe.main()).start().await?;
    let silence =
        async || wait_until("a listener connects", async || Ok(proxy.black_hole_senders_of("LISTEN") > 0)).await;
    silence().await?;
    publish(&sendoff, [build_event("unannounced")]).await?;
    db.execute("select sendoff.publish('plain', '7')").await?;
    assert_eq!(sorted(probe.wait_for(2).await?), ["7", "unannounced"]);
    silence().await
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn worker_rides_out_a_crash_and_a_read_only_spell_quietly() {
    let mut server = Postgres::start();
    let db = Db::on_server(&server.url());
    run_scenario(async {
        let sendoff = db.open_migrated().await?;
        publish(&sendoff, build_numbered_events("slow", 0..200)).await?;
        let node = Node::start(&Script { attempts: Some(1), ..Script::for_store(&db, Role::Transact) }).await?;
        node.wait_for_lines("handled", 20).await?;

        server.crash();
        node.wait_for_lines("unhealthy", 1).await?;
        assert!(sendoff.health().await.is_err());
        server.restart_with(&["default_transaction_read_only=on"]);
        // Long enough for a dozen retries, and for an outage that had ended to be declared over.
        sleep(3 * SECOND).await;
        assert!(sendoff.health().await.is_err());
        assert_eq!(node.get_lines("healthy").len(), 0);

        server.restart();
        node.wait_for_lines("healthy", 1).await?;
        wait_until("the store is healthy", async || Ok(sendoff.health().await.is_ok())).await?;
        wait_until_finished(&sendoff).await?;
        assert_once_in_order(&db.list_effects().await?, 200);
        assert_eq!(list_deliveries(&sendoff).await?, []);
        assert!(node.log().len() <= 10, "too many lines were logged");
        Ok(())
    });
}

on!(postgres => handler_that_the_database_fails_spends_no_attempt);
async fn handler_that_the_database_fails_spends_no_attempt(db: &Db) -> Result<()> {
    let (sendoff, gate) = (db.open_migrated().await?, Gate::default());
    let held = gate.clone();
    let subscriber = Subscriber::transactional("main", Start::Beginning, move |unit, event| {
        let gate = held.clone();
        Box::pin(async move {
            execute_in_unit(unit, "set local application_name = handler").await?;
            gate.pass().await?;
            Ok(record_effect(unit, get_label(&event)).await?)
        })
    });
    let worker = sendoff.worker().subscribe(subscriber.retry(fast_retries(1))).start().await?;
    publish(&sendoff, [build_event("only")]).await?;
    gate.wait_for_arrival().await?;
    // As in a failover that is over before anyone asks the database how it is.
    let handler = "datname = current_database() and application_name = 'handler'";
    db.execute(&format!("select pg_terminate_backend(pid, 60000) from pg_stat_activity where {handler}")).await?;
    gate.open();
    worker.idle().await;
    assert_eq!(list_deliveries(&sendoff).await?, []);
    assert_eq!(db.list_effects().await?, ["only"]);
    Ok(())
}

on!(postgres => handler_that_always_kills_its_connection_ends_as_a_dead_letter);
async fn handler_that_always_kills_its_connection_ends_as_a_dead_letter(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event("fatal")]).await?;
    let subscriber = Subscriber::transactional("main", Start::Beginning, |unit, _| {
        Box::pin(async move { Ok(execute_in_unit(unit, "select pg_terminate_backend(pg_backend_pid())").await?) })
    });
    sendoff.worker().subscribe(subscriber.retry(fast_retries(2))).run_until_idle().await?;
    assert_eq!(list_dead_letters(&sendoff).await?[0].attempts, 2);
    Ok(())
}

on!(postgres => handlers_that_exhaust_the_pool_cost_no_lease);
async fn handlers_that_exhaust_the_pool_cost_no_lease(db: &Db) -> Result<()> {
    let (observer, gate) = (db.open_migrated().await?, Gate::default());
    let sendoff = sendoff::connect(&db.url_with("max_connections=2")).await?;
    let (handle, held) = (sendoff.clone(), gate.clone());
    let subscriber = Subscriber::new("main", Start::Beginning, move |event| {
        let (sendoff, gate) = (handle.clone(), held.clone());
        async move {
            let mut unit = sendoff.begin().await.map_err(HandlerError::unavailable)?;
            sqlx::raw_sql("select").execute(unit.postgres()?).await?;
            gate.pass().await?;
            record_effect(&mut unit, get_label(&event)).await?;
            Ok(unit.commit().await?)
        }
    });
    let lease = 2 * SECOND;
    let worker = sendoff.worker().subscribe(subscriber.concurrency(20)).lease(lease).start().await?;
    wait_until_balanced(&observer, 1).await?;
    let before = get_lane_tokens(&observer).await?;
    publish(&observer, build_numbered_events("plain", 0..200)).await?;
    wait_until("both connections are taken", async || Ok(gate.arrival_count() == 2)).await?;

    sleep(2 * lease).await;
    wait_until_balanced(&observer, 1).await?;
    gate.open();
    worker.idle().await;
    assert_eq!(get_lane_tokens(&observer).await?, before);
    assert_once_in_order(&db.list_effects().await?, 200);
    Ok(())
}

on!(postgres => serialization_failure_is_retried_and_spends_no_attempt);
async fn serialization_failure_is_retried_and_spends_no_attempt(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    // The first commit of a publish fails, and so does the first commit of the handler.
    db.execute(
        "create sequence commit_count;
         create function fail() returns trigger language plpgsql as $$ begin
           if nextval('commit_count') in (1, 3) then raise serialization_failure; end if;
           return null;
         end $$;
         create constraint trigger fail after insert on sendoff.event initially deferred
           for each row execute function fail();
         create constraint trigger fail after insert on effect initially deferred for each row execute function fail()",
    )
    .await?;
    publish(&sendoff, [build_event("only")]).await?;
    let worker = sendoff.worker().subscribe(create_recording_subscriber()).start().await?;
    worker.idle().await;
    assert_eq!(list_deliveries(&sendoff).await?, []);
    assert_eq!(db.list_effects().await?, ["only"]);
    Ok(())
}

/// Transactional, with a single attempt.
fn create_recording_subscriber() -> Subscriber {
    let subscriber = Subscriber::transactional("main", Start::Beginning, |unit, event| {
        Box::pin(async move { Ok(record_effect(unit, get_label(&event)).await?) })
    });
    subscriber.retry(fast_retries(1))
}

on!(postgres => every_transaction_call_on_a_silent_connection_times_out);
/// One test, because each call waits for the whole timeout.
async fn every_transaction_call_on_a_silent_connection_times_out(db: &Db) -> Result<()> {
    let (observer, proxy, only) = (db.open_migrated().await?, Proxy::start(&db.url), build_event("only"));
    // With no ping on acquire, `BEGIN` is the first message to get no answer.
    let pool = PgPoolOptions::new().max_connections(20).test_before_acquire(false).connect(&proxy.url()).await?;
    let sendoff = sendoff::postgres::from_pool(pool.clone()).await?;
    let mut connections = try_join_all((0..12).map(|_| pool.acquire())).await?;
    for connection in &mut connections {
        sqlx::raw_sql("select 'pool connection'").execute(&mut **connection).await?;
    }
    drop(connections);
    wait_until("the pool has every connection", async || Ok(pool.num_idle() == 12)).await?;
    let mut units = try_join_all((0..7).map(|_| sendoff.begin())).await?;
    try_join_all(units.iter_mut().map(|unit| unit.savepoint())).await?;
    let [mut stage, mut inbox, mut savepoint, mut release, mut undo, commit, rollback] = units.try_into().ok().unwrap();
    let (mut joined_stage, mut joined_inbox) = (pool.begin().await?, pool.begin().await?);
    assert_eq!(proxy.black_hole_senders_of("pool connection"), 12);

    // The three idle connections go to `begin`, `publish` and the worker's job.
    publish(&observer, [only.clone()]).await?;
    let worker = sendoff.worker().subscribe(create_recording_subscriber()).start();
    let calls = join_all([
        sendoff.begin().map(|unit| unit.map(drop)).boxed(),
        sendoff.publish(build_event("lost")).map(|published| published.into_result()).boxed(),
        sendoff.publish_on_commit(&mut stage, build_event("lost")),
        sendoff.record_in_inbox(&mut inbox, "main", &only).map(|is_first| is_first.map(drop)).boxed(),
        savepoint.savepoint().boxed(),
        release.release_savepoint().boxed(),
        undo.rollback_savepoint().boxed(),
        commit.commit().boxed(),
        rollback.rollback().boxed(),
        sendoff.publish_on_commit(&mut joined_stage, build_event("lost")),
        sendoff.record_in_inbox(&mut joined_inbox, "main", &only).map(|is_first| is_first.map(drop)).boxed(),
    ]);
    let (results, worker) = tokio::join!(biased; tokio::time::timeout(TIMEOUT, calls), worker);
    for result in results? {
        assert_matches!(result, Err(Error::Store(StoreError::Unavailable(_))));
    }
    assert_matches!(inbox.commit().await, Err(Error::Store(StoreError::Unavailable(_))));
    worker?.idle().await;
    assert_eq!(list_deliveries(&observer).await?, []);
    assert_eq!(db.list_effects().await?, ["only"]);
    Ok(())
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn twenty_default_workers_fit_in_the_default_max_connections() {
    let server = Postgres::start();
    let db = Db::on_server(&server.url());
    run_scenario(async {
        let publisher = db.open_migrated().await?;
        let (probe, mut workers) = (Probe::default(), Vec::new());
        for worker_index in 0..20 {
            let mut worker = db.open().await?.worker();
            for subscriber_index in 0..3 {
                let id = format!("subscriber-{worker_index}-{subscriber_index}");
                worker = worker.subscribe(probe.subscriber(&id));
            }
            workers.push(worker.start().await?);
        }
        publish(&publisher, build_numbered_events("plain", 0..50)).await?;
        probe.wait_for(20 * 3 * 50).await?;
        let sql =
            "select count(*) from pg_stat_activity where backend_type = 'client backend' and pid <> pg_backend_pid()";
        let connection_count: usize = db.query_column(sql).await?[0].parse()?;
        assert!(connection_count <= 20 * 4 + 2, "{connection_count} connections");
        assert!(!server.log().contains("too many clients"));
        Ok(())
    });
}
