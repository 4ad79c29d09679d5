//! What an operator sees: status, health, and the state of one event.

use crate::support::*;
use sendoff::{
    Error, StoreError, Uuid,
    admin::{ResetTo, Thresholds},
    memory::MemoryBus,
    ports::{CheckpointCommit, LaneClaim, LaneCommit, Progress},
};
use std::{assert_matches, sync::Arc};

on!(every store => status_counts_each_state_and_names_who_holds_retention_back);
async fn status_counts_each_state_and_names_who_holds_retention_back(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let stopped = probe.subscriber("stopped").types(["rare"]);
    sendoff.worker().subscribe(stopped.clone()).run_due().await?;
    publish(
        &sendoff,
        [
            build_keyed_event("k", "dead"),
            build_keyed_event("k", "k2"),
            build_keyed_event("k", "k3"),
            build_keyed_event("j", "later"),
        ],
    )
    .await?;
    publish(
        &sendoff,
        [
            build_event("dead"),
            build_typed_event("rare", "fine"),
            build_delayed_event("i", "far", OffsetDateTime::now_utc() + HOUR),
        ],
    )
    .await?;
    let worker =
        db.builder().await?.name("web-1").build()?.worker().subscribe(probe.main_failing_by_label()).start().await?;
    wait_until("it has passed them", async || Ok(get_subscriber_status(&sendoff, "main").await?.position == 7)).await?;

    let status = sendoff.admin().status().await?;
    let [main, behind] = &status.subscribers[..] else { panic!("{status:?}") };
    assert_eq!((main.pending, main.retrying, main.dead, main.held, main.delayed), (0, 1, 2, 2, 1));
    assert_eq!((main.held_keys, main.lag_events, main.processed), (2, 3, 1));
    assert_eq!(main.workers, ["web-1"]);
    assert_eq!((behind.pending, behind.pending_capped, behind.workers.len()), (1, false, 0));
    assert!(main.lag_seconds > 0.0 && behind.lag_seconds > 0.0 && status.outbox.oldest_pending_seconds > Some(0.0));
    assert_eq!((status.outbox.events, status.outbox.pending), (7, 7));
    assert_eq!(status.outbox.retention_waits_for, ["stopped"]);
    assert_eq!(status.problems(&Thresholds::default()), ["main has 2 dead letters"]);

    worker.stop().await;
    sendoff.worker().subscribe(stopped).run_due().await?;
    let status = sendoff.admin().status().await?;
    assert_eq!((status.outbox.pending, status.outbox.retention_waits_for), (0, vec![]));
    assert!(status.subscribers.iter().all(|it| it.workers.is_empty()));
    Ok(())
}

on!(memory => count_that_was_cut_short_says_so_and_still_fails_a_check);
async fn count_that_was_cut_short_says_so_and_still_fails_a_check(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(probe.subscriber("all"));
    worker.subscribe(probe.subscriber("some").types(["plain"])).run_due().await?;
    publish(&sendoff, vec![build_event("a"); 30_000]).await?;
    let status = sendoff.admin().status().await?;
    let [all, some] = &status.subscribers[..] else { panic!("{status:?}") };
    assert_eq!((all.pending, all.pending_capped), (30_000, false));
    assert!(some.pending_capped && some.pending < 25_000, "{some:?}");
    assert_eq!((some.lag_events_max, some.lag_unknown), (30_000, false));
    let problems = |most| status.problems(&Thresholds { lag_events: Some(most), lag: HOUR, dead: 0 });
    assert_eq!((problems(25_000).len(), problems(30_000).len()), (2, 0));
    Ok(())
}

/// Registers `main` for the type `plain`, and leaves it without a worker.
async fn register_stopped_subscriber(db: &Db) -> Result<Sendoff> {
    let sendoff = db.open_migrated().await?;
    sendoff.worker().subscribe(Probe::default().main().types(["plain"])).run_due().await?;
    Ok(sendoff)
}

async fn get_stored_at(sendoff: &Sendoff, position: u64) -> Result<OffsetDateTime> {
    sendoff.store()?.get_bounds().await?;
    Ok(sendoff.store()?.read_headers(position - 1, 1).await?[0].stored_at)
}

/// Asserts that status, `get_lag_metrics` and, on PostgreSQL, the view give `main` these `lag_events` and `delayed`
/// counts, and a lag that starts at `due_at`.
async fn assert_lag(db: &Db, sendoff: &Sendoff, counts: (u64, u64), due_at: Option<OffsetDateTime>) -> Result<()> {
    let started_at = sendoff.store()?.get_time().await?;
    let main = get_subscriber_status(sendoff, "main").await?;
    let lag = sendoff.checkpoints().get_lag_metrics("main", None).await?.unwrap();
    assert_eq!(((main.lag_events, main.delayed), lag.events), (counts, counts.0), "{main:?}");
    assert!(!main.pending_capped && !lag.capped);
    let mut ages = vec![main.lag_seconds, lag.oldest.unwrap_or_default().as_secs_f64()];
    if db.is_postgres() {
        let sql = "select unnest(array[events_behind, delayed, seconds_behind]) from sendoff.subscriber_lag";
        let columns: Vec<f64> = db.query_column(sql).await?.iter().map(|text| text.parse().unwrap()).collect();
        assert_eq!((columns[0] as u64, columns[1] as u64), counts);
        ages.push(columns[2]);
    }
    let ended_at = sendoff.store()?.get_time().await?;
    let get_age = |now: OffsetDateTime| due_at.map_or(0.0, |due_at| (now - due_at).as_seconds_f64());
    let expected = get_age(started_at) - 1e-6..=get_age(ended_at) + 1e-6;
    assert!(ages.iter().all(|age| expected.contains(age)), "{ages:?} is not within {expected:?}");
    Ok(())
}

async fn wait_until_due(sendoff: &Sendoff, due_at: OffsetDateTime) -> Result<()> {
    wait_until("the event is due", async || Ok(sendoff.store()?.get_time().await? > due_at)).await
}

on!(every store => filtered_subscriber_has_its_true_lag_behind_events_of_other_types);
async fn filtered_subscriber_has_its_true_lag_behind_events_of_other_types(db: &Db) -> Result<()> {
    let sendoff = register_stopped_subscriber(db).await?;
    publish(&sendoff, vec![build_typed_event("other", "a"); 25_000]).await?;
    assert_lag(db, &sendoff, (0, 0), None).await?;
    assert_eq!(sendoff.checkpoints().get_stale_subscribers(Duration::ZERO).await?, []);

    publish(&sendoff, ["b", "c"].map(build_event)).await?;
    assert_lag(db, &sendoff, (2, 0), Some(get_stored_at(&sendoff, 25_001).await?)).await?;
    assert_eq!(sendoff.checkpoints().get_stale_subscribers(Duration::ZERO).await?.len(), 1);
    let thresholds = Thresholds { lag: Duration::ZERO, ..Thresholds::default() };
    assert_eq!(sendoff.admin().status().await?.problems(&thresholds).len(), 1);
    Ok(())
}

on!(every store => unread_delayed_event_is_lag_only_from_its_due_time);
async fn unread_delayed_event_is_lag_only_from_its_due_time(db: &Db) -> Result<()> {
    let sendoff = register_stopped_subscriber(db).await?;
    publish(&sendoff, [build_delayed_event("k", "far", OffsetDateTime::now_utc() + DAY)]).await?;
    assert_lag(db, &sendoff, (0, 1), None).await?;

    let due_at = sendoff.store()?.get_time().await? + SECOND / 2;
    publish(&sendoff, [build_delayed_event("k", "soon", due_at)]).await?;
    sendoff.admin().status().await?;
    wait_until_due(&sendoff, due_at).await?;
    assert_lag(db, &sendoff, (1, 1), Some(due_at.max(get_stored_at(&sendoff, 2).await?))).await?;

    // A `deliver_at` that had passed when the event was stored adds no lag.
    sendoff.admin().reset("main", ResetTo::Now).await?;
    publish(&sendoff, [build_delayed_event("k", "past", due_at - DAY)]).await?;
    assert_lag(db, &sendoff, (1, 0), Some(get_stored_at(&sendoff, 3).await?)).await
}

on!(every store => delayed_row_is_lag_from_its_due_time_also_after_a_failure);
async fn delayed_row_is_lag_from_its_due_time_also_after_a_failure(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let worker = sendoff.worker().subscribe(Probe::default().main_failing_by_label());
    let due_at = sendoff.store()?.get_time().await? + 2 * SECOND;
    publish(&sendoff, [build_delayed_event("k", "later", due_at), build_delayed_event("j", "far", due_at + DAY)])
        .await?;
    worker.clone().run_due().await?;
    wait_until_due(&sendoff, due_at).await?;
    let due_at = due_at.max(get_stored_at(&sendoff, 1).await?);
    assert_lag(db, &sendoff, (1, 1), Some(due_at)).await?;
    assert_eq!(sendoff.checkpoints().get_stale_subscribers(Duration::ZERO).await?.len(), 1);

    worker.run_due().await?;
    assert_eq!(get_subscriber_status(&sendoff, "main").await?.retrying, 1);
    assert_lag(db, &sendoff, (1, 1), Some(due_at)).await
}

on!(every store => retrying_and_held_events_are_lag);
async fn retrying_and_held_events_are_lag(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_keyed_event("k", "later"), build_keyed_event("k", "held"), build_event("dead")]).await?;
    sendoff.worker().subscribe(Probe::default().main_failing_by_label()).run_due().await?;
    assert_lag(db, &sendoff, (2, 0), Some(get_stored_at(&sendoff, 1).await?)).await
}

on!(sqlite, postgres => search_that_reaches_its_limit_is_unknown_until_a_later_call_completes_it);
async fn search_that_reaches_its_limit_is_unknown_until_a_later_call_completes_it(db: &Db) -> Result<()> {
    let sendoff = register_stopped_subscriber(db).await?;
    publish(&sendoff, [build_typed_event("other", "a")]).await?;
    sendoff.store()?.get_bounds().await?;
    // Three million positions with no events, which are quicker to create than events of another type.
    let skip_positions = match db.is_sqlite() {
        true => "update sqlite_sequence set seq = seq + 3000000 where name = 'sendoff_outbox'",
        false => {
            "insert into sendoff.seal (last_position, size, max_id, id_floor, sealed_at, widest, ids, unseen)
             select 3000001, 3000000, max_id, id_floor, sealed_at, widest, '{[-3000000,0)}', unseen
             from sendoff.seal where last_position = 1"
        }
    };
    db.execute(skip_positions).await?;
    publish(&sendoff, [build_event("b")]).await?;

    let status = sendoff.admin().status().await?;
    let main = &status.subscribers[0];
    assert!(main.lag_unknown && main.pending_capped && main.lag_seconds == f64::INFINITY, "{main:?}");
    let problems = status.problems(&Thresholds { lag: Duration::MAX, ..Thresholds::default() });
    assert_eq!(problems, ["main has an unknown lag, with 1000002 events not searched (no worker runs it)"]);
    let lag = db.open().await?.checkpoints().get_lag_metrics("main", None).await?.unwrap();
    assert_eq!((lag.oldest_unknown, lag.oldest), (true, Some(Duration::MAX)));
    assert_eq!(db.open().await?.checkpoints().get_stale_subscribers(Duration::ZERO).await?.len(), 1);
    if db.is_postgres() {
        let sql = "select events_behind || ' ' || seconds_behind from sendoff.subscriber_lag";
        assert_eq!(db.query_column(sql).await?, ["1000002 Infinity"]);
    }

    let main = get_subscriber_status(&sendoff, "main").await?;
    assert_eq!((main.lag_unknown, main.pending_capped, main.pending), (false, false, 1));
    Ok(())
}

on!(every store => event_is_pending_until_its_own_lane_has_passed_it);
async fn event_is_pending_until_its_own_lane_has_passed_it(db: &Db) -> Result<()> {
    let sendoff = register_stopped_subscriber(db).await?;
    publish(&sendoff, [build_keyed_event("abc", "a")]).await?;
    let (store, main, worker) = (sendoff.store()?, get_main_consumer(&sendoff).await?, Uuid::new_v4());
    let mut pending_counts = vec![get_subscriber_status(&sendoff, "main").await?.pending];
    for (lane, expected_token) in main.lanes.iter().map(|lane| (lane.lane, lane.token)) {
        let claim = LaneClaim { lane, expected_token, crashes: 0 };
        let token = store.acquire_lanes(&main.id, worker, &[claim]).await?.unwrap().lanes[0].token;
        let lanes = vec![LaneCommit { lane, token, finished: Progress::through(1), ..LaneCommit::default() }];
        let commit = CheckpointCommit {
            subscriber: main.id.clone(),
            worker,
            anchor: <_>::default(),
            lanes,
            types: None,
            writes: vec![],
        };
        let _ = store.commit_checkpoint(&commit).await?;
        pending_counts.push(get_subscriber_status(&sendoff, "main").await?.pending);
    }
    // The key `abc` is in lane 0 of 16, and the other lanes pass it later.
    assert_eq!(pending_counts[..2], [1, 0]);
    assert_eq!(pending_counts.iter().sum::<u64>(), 1);
    Ok(())
}

on!(memory => lag_in_seconds_is_the_age_of_the_oldest_unhandled_event);
async fn lag_in_seconds_is_the_age_of_the_oldest_unhandled_event(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    sendoff.worker().subscribe(Probe::default().main().types(["plain"])).run_due().await?;
    for event in [build_typed_event("excluded", "a"), build_event("b"), build_event("c")] {
        publish(&sendoff, [event]).await?;
        db.memory_store().advance_clock(HOUR);
    }
    let status = sendoff.admin().status().await?;
    assert_eq!((status.subscribers[0].lag_seconds / 3600.0).round(), 2.0);
    assert!(status.problems(&Thresholds::default())[0].ends_with(" is 2 h behind (no worker runs it)"));
    Ok(())
}

on!(every store => event_shows_its_state_at_each_subscriber_even_after_pruning);
async fn event_shows_its_state_at_each_subscriber_even_after_pruning(db: &Db) -> Result<()> {
    let (sendoff, probe, target) = (db.open_migrated().await?, Probe::default(), build_event("dead"));
    let (admin, named) = (sendoff.admin(), |id| probe.subscriber(id));
    let states = async || {
        let report = admin.event(target.event_id()).await?.unwrap();
        assert_eq!((report.event.as_ref(), report.publications.len()), (Some(&target), 1));
        let deliveries = report.publications[0].deliveries.iter();
        anyhow::Ok(Vec::from_iter(
            deliveries.map(|it| format!("{} {} {:?}", it.subscriber, it.state.as_str(), it.error)),
        ))
    };
    let behind = sendoff.worker().subscribe(named("behind")).subscribe(named("unconcerned").types(["rare"]));
    behind.clone().run_due().await?;
    publish(&sendoff, [build_event("before"), target.clone()]).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label()).subscribe(named("fine")).run_due().await?;
    assert_eq!(states().await?, ["behind pending None", "fine done None", r#"main dead Some("refused")"#]);
    behind.run_due().await?;
    assert_eq!(admin.maintain(&zero_retention()).await?.events, 2);
    assert_eq!(states().await?, ["behind done None", "fine done None", r#"main dead Some("refused")"#]);
    assert!(admin.event(Uuid::new_v4()).await?.is_none());
    Ok(())
}

on!(sqlite, postgres => health_needs_the_tables);
async fn health_needs_the_tables(db: &Db) -> Result<()> {
    let sendoff = db.open().await?;
    let unhealthy = sendoff.health().await;
    assert_matches!(unhealthy, Err(Error::Store(StoreError::SchemaBehind { .. })));
    sendoff.migrate().await?;
    Ok(sendoff.health().await?)
}

on!(memory => health_follows_whatever_a_publish_needs);
async fn health_follows_whatever_a_publish_needs(db: &Db) -> Result<()> {
    let bus = Arc::new(MemoryBus::new());
    let outbox = db.builder().await?.bus(bus.clone()).build()?;
    let direct = db.builder().await?.bus(bus.clone()).routing(Routing::BestEffort).build()?;
    for (store_is_up, bus_is_up) in [(true, false), (false, true), (true, true)] {
        db.memory_store().set_available(store_is_up);
        bus.set_available(bus_is_up);
        assert_eq!((outbox.health().await.is_ok(), direct.health().await.is_ok()), (store_is_up, bus_is_up));
    }
    Ok(())
}
