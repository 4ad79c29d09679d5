//! Transactional handlers beside each other, the application's transactions and its pool, and an operator's pause.

use crate::support::*;
use sendoff::{
    HandlerResult, UnitOfWork,
    memory::MemoryUnit,
    postgres::PostgresUnit,
    sqlite::{SqliteUnit, rusqlite},
};
use sqlx::{AssertSqlSafe, Executor, postgres::PgPoolOptions};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

const CONFLICTS: &str = "sendoff_transaction_conflicts_total";

fn build_subscriber(
    id: &str,
    handler: impl for<'u> Fn(&'u mut UnitOfWork, Envelope) -> sendoff::BoxFuture<'u, HandlerResult> + Send + Sync + 'static,
) -> Subscriber {
    Subscriber::transactional(id, Start::Beginning, handler).retry(fast_retries(1))
}

/// Records each event's label as its effect. The event `slow` then waits at `gate`.
fn build_gated_subscriber(gate: &Gate) -> Subscriber {
    let gate = gate.clone();
    build_subscriber("main", move |unit, event| {
        let gate = gate.clone();
        Box::pin(async move {
            record_effect(unit, get_label(&event)).await?;
            if get_label(&event) == "slow" { gate.pass().await } else { Ok(()) }
        })
    })
}

async fn wait_until_released(sendoff: &Sendoff) -> Result<()> {
    let is_released = async || Ok(get_main_consumer(sendoff).await?.lanes.iter().all(|lane| lane.owner.is_none()));
    wait_until("every lane is released", is_released).await
}

on!(postgres, pgbouncer, serializable => two_workers_upsert_shared_rows_without_a_deadlock);
async fn two_workers_upsert_shared_rows_without_a_deadlock(db: &Db) -> Result<()> {
    const EVENT_COUNT: usize = 2000;
    let (sendoff, deadlock_count) = (db.open_migrated().await?, Arc::new(AtomicUsize::new(0)));
    db.execute(
        "create table total (id bigint primary key, n integer);
         create table call (xid xid8 default pg_current_xact_id(), at timestamptz default clock_timestamp())",
    )
    .await?;
    let counter = deadlock_count.clone();
    let main = build_subscriber("main", move |unit, event| {
        let counter = counter.clone();
        Box::pin(async move {
            let upsert = "with called as (insert into call default values)
                insert into total values ($1 % 20, 1), (20 + $1 % 7, 1) on conflict (id) do update set n = total.n + 1";
            let result = sqlx::query(upsert).bind(event.decode::<i64>()?).execute(unit.postgres()?).await;
            result.inspect_err(|error| _ = counter.fetch_add(error.to_string().contains("deadlock").into(), SeqCst))?;
            Ok(())
        })
    });
    let _first = db.open().await?.worker().subscribe(main.clone()).start().await?;
    let _second = db.open().await?.worker().subscribe(main).start().await?;
    wait_until_balanced(&sendoff, 2).await?;
    publish(&sendoff, (0..EVENT_COUNT).map(|n| Envelope::new("plain", &n).unwrap())).await?;
    let expected = [(2 * EVENT_COUNT).to_string()];
    wait_until("every event has its effect", async || {
        assert_eq!(deadlock_count.load(SeqCst), 0);
        Ok(db.query_column("select coalesce(sum(n), 0) from total").await? == expected)
    })
    .await?;
    let count_overlaps = "
        with shared as (select xid, tstzrange(min(at), max(at)) as span from call group by xid having count(*) > 1)
        select count(*) from shared a join shared b on a.xid < b.xid and a.span && b.span";
    assert_eq!(db.query_column(count_overlaps).await?, ["0"]);
    wait_until_finished(&sendoff).await
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn shared_commit_gives_way_to_the_applications_transaction() {
    let db = Db::postgres();
    // The application's wait must not end in a deadlock check before the gate opens, however slow the machine is.
    db.set_default("deadlock_timeout = '5s'");
    run_with_telemetry(async |telemetry| {
        let (sendoff, gate) = (db.open_migrated().await?, Gate::default());
        db.execute("create table stock as select 0 as n").await?;
        publish(&sendoff, build_numbered_events("plain", 0..2)).await?;
        let mut application = db.connect_postgres().await?;
        application.execute("begin; update stock set n = n + 100").await?;
        let handler_gate = gate.clone();
        let main = Subscriber::transactional_batch("main", Start::Beginning, move |unit, events| {
            let gate = handler_gate.clone();
            Box::pin(async move {
                execute_in_unit(unit, "update tally set n = n").await?;
                gate.pass().await?;
                sqlx::query("update stock set n = n + $1").bind(events.len() as i32).execute(unit.postgres()?).await?;
                Ok(())
            })
        });
        let worker = sendoff.worker().subscribe(main.retry(fast_retries(1))).start().await?;
        gate.wait_for_arrival().await?;
        let open_gate = async {
            let waiting =
                "select pid from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'";
            wait_until("the application waits", async || Ok(!db.query_column(waiting).await?.is_empty())).await?;
            gate.open();
            Ok(())
        };
        tokio::try_join!(
            async { anyhow::Ok(application.execute("update tally set n = 1; commit").await?) },
            open_gate
        )?;
        worker.idle().await;
        assert_eq!(db.query_column("select n from stock").await?, ["102"]);
        assert_eq!(list_deliveries(&sendoff).await?, []);
        assert_eq!(telemetry.metric(CONFLICTS, &[("subscriber", "main"), ("kind", "lock_timeout")]), Some(1.0));
        assert_eq!(telemetry.metric(CONFLICTS, &[("subscriber", "main"), ("kind", "deadlock")]), Some(0.0));
        Ok(())
    });
}

/// Fails with the driver's own error for the SQLSTATE that is the event's label.
async fn raise_conflict(unit: &mut UnitOfWork, event: Envelope) -> HandlerResult {
    let code = get_label(&event);
    record_effect(unit, &code).await?;
    if code == "healthy" {
        return Ok(());
    }
    let Ok(connection) = unit.postgres() else {
        let busy = rusqlite::Error::SqliteFailure(rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_BUSY), Some(code));
        return Ok(unit.sqlite(|_| Err(busy)).await?);
    };
    let result = connection.execute(AssertSqlSafe(format!("do $$ begin raise sqlstate '{code}'; end $$"))).await;
    match &*code {
        "40001" => result?,
        "40P01" => result.map_err(anyhow::Error::from)?,
        _ => result.map_err(HandlerError::retry)?,
    };
    Ok(())
}

on!(sqlite, postgres => event_that_always_conflicts_is_deferred_with_its_error_and_no_attempt);
async fn event_that_always_conflicts_is_deferred_with_its_error_and_no_attempt(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let events = ["40001", "healthy", "40P01", "55P03"].map(build_event);
    publish(&sendoff, events.clone()).await?;
    let main = build_subscriber("main", |unit, event| Box::pin(raise_conflict(unit, event)));
    let worker = sendoff.worker().subscribe(main).start().await?;
    wait_until("three events have rows", async || Ok(list_deliveries(&sendoff).await?.len() == 3)).await?;
    wait_until("the other has its effect", async || Ok(db.list_effects().await? == ["healthy"])).await?;
    worker.stop().await;
    let expected = ["40001 retrying 0", "40P01 retrying 0", "55P03 retrying 0"];
    assert_eq!(sorted(describe_deliveries(&sendoff).await?), expected);
    for row in list_deliveries(&sendoff).await? {
        assert!(
            row.error.as_ref().is_some_and(|error| error.contains(&get_label(&row.entry.event))),
            "{:?}",
            row.error
        );
    }
    find_log_line(&events[0], "conflicted");
    Ok(())
}

on!(memory, postgres, serializable => slow_handlers_that_update_one_row_spend_no_attempt);
async fn slow_handlers_that_update_one_row_spend_no_attempt(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..40)).await?;
    let main = build_subscriber("main", |unit, event| {
        Box::pin(async move {
            if let Ok(table) = unit.memory() {
                let tally = table.get("tally").unwrap_or_default();
                table.put("tally", tally + "|");
            } else {
                execute_in_unit(unit, "update tally set n = n + 1").await?;
            }
            sleep(Duration::from_millis(5)).await;
            Ok(record_effect(unit, get_label(&event)).await?)
        })
    });
    sendoff.worker().subscribe(main).run_until_idle().await?;
    assert_eq!(sorted(db.list_effects().await?), sorted(get_labels(&build_numbered_events("plain", 0..40))));
    assert_eq!(list_deliveries(&sendoff).await?, []);
    Ok(())
}

on!(postgres => handlers_that_also_query_the_pool_leave_connections_for_the_application);
async fn handlers_that_also_query_the_pool_leave_connections_for_the_application(db: &Db) -> Result<()> {
    let (sendoff, gate) = (db.open_migrated().await?, Gate::default());
    publish(&sendoff, build_numbered_events("plain", 0..5)).await?;
    let pool = PgPoolOptions::new().max_connections(10).acquire_timeout(10 * SECOND).connect(&db.url).await?;
    let mut workers = Vec::new();
    // Two stores on one pool share its limit.
    for store_index in 0..2 {
        let mut worker = sendoff::postgres::from_pool(pool.clone()).await?.worker();
        for subscriber_index in 0..6 {
            let (pool, gate) = (pool.clone(), gate.clone());
            worker =
                worker.subscribe(build_subscriber(&format!("s{store_index}{subscriber_index}"), move |unit, _| {
                    let (pool, gate) = (pool.clone(), gate.clone());
                    Box::pin(async move {
                        let _connection = pool.acquire().await?;
                        gate.pass().await?;
                        Ok(record_effect(unit, "effect").await?)
                    })
                }));
        }
        workers.push(worker.start().await?);
    }
    wait_until("handlers hold their connections", async || Ok(gate.arrival_count() >= 4)).await?;
    let has_started = async || Ok(sendoff.admin().status().await?.subscribers.iter().all(|it| it.workers.len() == 1));
    wait_until("every subscriber has a worker", has_started).await?;
    let _connections = (pool.acquire().await?, pool.acquire().await?);
    assert_eq!(gate.arrival_count(), 4);
    gate.open();
    wait_until("every event has its effect", async || Ok(db.list_effects().await?.len() == 60)).await?;
    assert_eq!(list_deliveries(&sendoff).await?, []);
    Ok(())
}

on!(postgres => handlers_run_at_the_databases_default_isolation);
async fn handlers_run_at_the_databases_default_isolation(db: &Db) -> Result<()> {
    for level in ["read committed", "repeatable read", "serializable"] {
        db.set_default(&format!("default_transaction_isolation = '{level}'"));
        let sendoff = db.open_migrated().await?;
        db.execute("truncate effect").await?;
        publish(&sendoff, build_numbered_events("plain", 0..20)).await?;
        let record_level = "insert into effect (label) values (current_setting('transaction_isolation'))";
        let main = build_subscriber("main", move |unit, _| {
            Box::pin(async move { Ok(execute_in_unit(unit, record_level).await?) })
        });
        sendoff.worker().subscribe(main).run_until_idle().await?;
        assert_eq!(db.list_effects().await?, [level; 20]);
    }
    Ok(())
}

on!(postgres, serializable => slow_handler_commits_at_once_after_other_commits_of_its_lane);
async fn slow_handler_commits_at_once_after_other_commits_of_its_lane(db: &Db) -> Result<()> {
    let (sendoff, gate) = (db.open_migrated().await?, Gate::default());
    publish(&sendoff, [build_event("slow")]).await?;
    let worker = sendoff.worker().subscribe(build_gated_subscriber(&gate).lanes(1)).start().await?;
    gate.wait_for_arrival().await?;
    publish(&sendoff, build_numbered_events("plain", 0..20)).await?;
    wait_until("the others are stored", async || Ok(get_subscriber_status(&sendoff, "main").await?.processed == 20))
        .await?;
    gate.open();
    worker.idle().await;
    assert_eq!((db.list_effects().await?.len(), gate.arrival_count()), (21, 1));
    Ok(())
}

on!(memory, postgres, serializable => handler_that_is_running_at_a_pause_commits_only_after_the_resume);
async fn handler_that_is_running_at_a_pause_commits_only_after_the_resume(db: &Db) -> Result<()> {
    let (sendoff, gate) = (db.open_migrated().await?, Gate::default());
    publish(&sendoff, [build_event("slow")]).await?;
    let _worker = db.open().await?.worker().subscribe(build_gated_subscriber(&gate)).start().await?;
    gate.wait_for_arrival().await?;
    sendoff.admin().pause("main").await?;
    gate.open();
    wait_until_released(&sendoff).await?;
    assert_eq!(db.list_effects().await?, NO_LABELS);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    sendoff.admin().resume("main").await?;
    wait_until_finished(&sendoff).await?;
    assert_eq!(db.list_effects().await?, ["slow"]);
    Ok(())
}

on!(memory, sqlite, postgres, serializable => no_effect_of_a_backlog_commits_after_pause_returns);
async fn no_effect_of_a_backlog_commits_after_pause_returns(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..300)).await?;
    let main = build_subscriber("main", |unit, event| {
        Box::pin(async move {
            sleep(Duration::from_millis(5)).await;
            Ok(record_effect(unit, get_label(&event)).await?)
        })
    });
    let _worker = sendoff.worker().subscribe(main).start().await?;
    wait_until("some have taken effect", async || Ok(!db.list_effects().await?.is_empty())).await?;
    sendoff.admin().pause("main").await?;
    let effects = db.list_effects().await?;
    wait_until_released(&sendoff).await?;
    assert_eq!(db.list_effects().await?, effects);
    sendoff.admin().resume("main").await?;
    wait_until_finished(&sendoff).await?;
    assert_eq!(sorted(db.list_effects().await?), sorted(get_labels(&build_numbered_events("plain", 0..300))));
    Ok(())
}
