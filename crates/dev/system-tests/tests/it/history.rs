//! Restores under a running worker.

use crate::support::*;
use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

/// Events of one key, whose labels are these numbers.
pub fn create_events(numbers: Range<usize>) -> Vec<Envelope> {
    numbers.map(|number| build_keyed_event("key", &number.to_string())).collect()
}

pub fn create_labels(numbers: Range<usize>) -> Vec<String> {
    numbers.map(|number| number.to_string()).collect()
}

/// A backup of the database with `events` added. The database is left without them.
///
/// Restoring it later rewinds the log and refills it in one step, so that no process sees the head fall.
pub async fn create_diverged_backup(db: &Db, sendoff: &Sendoff, events: Vec<Envelope>) -> Result<Backup> {
    let original = Backup::create(db)?;
    publish(sendoff, events).await?;
    let diverged = Backup::create(db)?;
    original.restore(db)?;
    Ok(diverged)
}

fn create_transactional_subscriber(start: Start) -> Subscriber {
    Subscriber::transactional("main", start, |unit, event| {
        Box::pin(async move { Ok(record_effect(unit, get_label(&event)).await?) })
    })
}

on!(sqlite, postgres => events_published_after_a_restore_arrive_in_order);
async fn events_published_after_a_restore_arrive_in_order(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(probe.main()).start().await?;
    publish(&sendoff, create_events(0..100)).await?;
    wait_until_finished(&sendoff).await?;
    let backup = Backup::create(db)?;
    publish(&sendoff, create_events(100..1100)).await?;
    wait_until_finished(&sendoff).await?;

    backup.restore(db)?;
    // Fewer events than were lost, and then more.
    for (numbers, total_count) in [(2000..2010, 1110), (2010..3500, 2600)] {
        publish(&sendoff, create_events(numbers)).await?;
        probe.wait_for(total_count).await?;
    }
    worker.stop().await;
    assert_eq!(probe.labels(), [create_labels(0..1100), create_labels(2000..3500)].concat());
    assert_eq!(get_main_consumer(&sendoff).await?.position(), 1600);
    Ok(())
}

on!(sqlite, postgres => restore_that_does_not_lower_the_head_is_detected);
async fn restore_that_does_not_lower_the_head_is_detected(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    // The backup has the worker's leases and its last commit, so only the log differs.
    let _worker = sendoff.worker().lease(HOUR).subscribe(probe.main()).start().await?;
    wait_until_balanced(&sendoff, 1).await?;
    let original = Backup::create(db)?;
    let other = if db.is_sqlite() { Db::sqlite() } else { Db::postgres() };
    let other_sendoff = other.open_migrated().await?;
    original.restore(&other)?;
    publish(&other_sendoff, create_events(101..107)).await?;
    let diverged = Backup::create(&other)?;

    publish(&sendoff, create_events(0..3)).await?;
    probe.wait_for(3).await?;
    diverged.restore(db)?;
    assert_eq!(probe.wait_for(9).await?, [create_labels(0..3), create_labels(101..107)].concat());
    Ok(())
}

on!(sqlite, postgres => effects_that_a_restore_undid_are_made_again_once);
async fn effects_that_a_restore_undid_are_made_again_once(db: &Db) -> Result<()> {
    let (sendoff, has_backup) = (db.open_migrated().await?, Arc::new(AtomicBool::new(false)));
    publish(&sendoff, create_events(0..50)).await?;
    // The handler waits outside the database, so that the backup has the leases and no progress.
    let may_run = has_backup.clone();
    let subscriber = Subscriber::transactional("main", Start::Beginning, move |unit, event| {
        let may_run = may_run.load(SeqCst);
        Box::pin(async move {
            if !may_run {
                return Err(HandlerError::unavailable("the backup is not done"));
            }
            Ok(record_effect(unit, get_label(&event)).await?)
        })
    });
    let _worker = sendoff.worker().lease(HOUR).subscribe(subscriber).start().await?;
    wait_until_balanced(&sendoff, 1).await?;
    let backup = Backup::create(db)?;
    has_backup.store(true, SeqCst);

    // First the worker stays idle after the restore, and then it has more to commit at once.
    for last in [50, 50, 60] {
        publish(&sendoff, create_events(50..last)).await?;
        wait_until_finished(&sendoff).await?;
        assert_eq!(db.list_effects().await?, create_labels(0..last));
        backup.restore(db)?;
    }
    Ok(())
}

on!(sqlite => flush_retried_across_a_restore_does_not_hide_an_undone_effect);
async fn flush_retried_across_a_restore_does_not_hide_an_undone_effect(db: &Db) -> Result<()> {
    let (sendoff, has_backup) = (db.open_migrated().await?, Arc::new(AtomicBool::new(false)));
    // Only a flush raises `processed`, so the handler's commits succeed.
    let create_trigger = "create trigger fail_flush before update on sendoff_checkpoints
                          when new.processed > old.processed begin select raise(abort, 'flush failed'); end";
    db.execute(create_trigger).await?;
    let may_run = has_backup.clone();
    let subscriber = Subscriber::transactional("main", Start::Beginning, move |unit, event| {
        let may_run = get_label(&event) == "0" || may_run.load(SeqCst);
        Box::pin(async move {
            if !may_run {
                return Err(HandlerError::unavailable("the backup is not done"));
            }
            Ok(record_effect(unit, get_label(&event)).await?)
        })
    });
    let worker = sendoff.worker().lease(HOUR).subscribe(subscriber).start().await?;
    publish(&sendoff, create_events(0..1)).await?;
    wait_until("a flush fails", async || Ok(worker.problem().is_some_and(|text| text.contains("flush failed"))))
        .await?;
    publish(&sendoff, create_events(1..2)).await?;
    let backup = Backup::create(db)?;
    has_backup.store(true, SeqCst);
    wait_until("the second effect is committed", async || Ok(db.list_effects().await?.len() == 2)).await?;

    backup.restore(db)?;
    db.execute("drop trigger fail_flush").await?;
    wait_until_finished(&sendoff).await?;
    assert_eq!(db.list_effects().await?, create_labels(0..2));
    Ok(())
}

on!(sqlite, postgres => events_that_a_restore_removed_have_no_effect);
async fn events_that_a_restore_removed_have_no_effect(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let worker = sendoff.worker().subscribe(create_transactional_subscriber(Start::Beginning));
    worker.clone().run_due().await?;
    let diverged = create_diverged_backup(db, &sendoff, create_events(10_000..10_100)).await?;
    publish(&sendoff, create_events(0..5000)).await?;
    let _worker = worker.start().await?;
    wait_until("the first effect is committed", async || Ok(!db.list_effects().await?.is_empty())).await?;
    diverged.restore(db)?;
    wait_until_finished(&sendoff).await?;
    assert_eq!(db.list_effects().await?, create_labels(10_000..10_100));
    Ok(())
}

on!(sqlite, postgres => restore_from_before_the_subscriber_registers_it_again);
async fn restore_from_before_the_subscriber_registers_it_again(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event("earlier")]).await?;
    let backup = Backup::create(db)?;
    let _worker = sendoff.worker().subscribe(create_transactional_subscriber(Start::Now)).start().await?;
    wait_until_balanced(&sendoff, 1).await?;
    backup.restore(db)?;
    publish(&sendoff, [build_event("later")]).await?;
    wait_until_finished(&sendoff).await?;
    assert_eq!(db.list_effects().await?, ["later"]);

    // An operator's removal is not taken for a restore.
    sendoff.admin().remove("main").await?;
    let heartbeats = if db.is_sqlite() { "sendoff_heartbeats" } else { "sendoff.worker" };
    let sql = format!("select name from {heartbeats} where cast(subscribers as text) like '%main%'");
    wait_until("the worker has dropped the subscriber", async || Ok(db.query_column(&sql).await?.is_empty())).await?;
    assert_eq!(sendoff.checkpoints().get_position("main").await?, None);
    Ok(())
}

on!(sqlite, postgres => restore_from_before_a_new_event_type_skips_none_of_it);
async fn restore_from_before_a_new_event_type_skips_none_of_it(db: &Db) -> Result<()> {
    let (sendoff, subscriber) = (db.open_migrated().await?, create_transactional_subscriber(Start::Beginning));
    sendoff.worker().subscribe(subscriber.clone().types(["old"])).run_until_idle().await?;
    let backup = Backup::create(db)?;
    let _worker = sendoff.worker().subscribe(subscriber.types(["old", "new"])).start().await?;
    wait_until_balanced(&sendoff, 1).await?;
    backup.restore(db)?;
    publish(&sendoff, [build_typed_event("new", "added"), build_typed_event("old", "kept")]).await?;
    wait_until_finished(&sendoff).await?;
    assert_eq!(sorted(db.list_effects().await?), ["added", "kept"]);
    Ok(())
}

on!(postgres => worker_waits_for_a_restore_that_loads_one_table_at_a_time);
async fn worker_waits_for_a_restore_that_loads_one_table_at_a_time(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, [build_keyed_event("key", "dead")]).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_due().await?;
    db.execute("select sendoff.publish('plain', '1', key => 'key'), sendoff.publish('plain', '2')").await?;
    let dump = sendoff_test_support::dump(&db.url);
    sendoff.admin().pause("main").await?;
    let worker = sendoff.worker().subscribe(probe.main_failing_by_label()).start().await?;

    // As in a parallel restore, the other tables are complete before the events and the dead letter arrive.
    let (early, late) = split_dump(&dump, &["sendoff.event", "sendoff.failure"]);
    let drop_all = "set deadlock_timeout = '1h'; drop schema sendoff cascade; drop table effect, tally";
    sendoff_test_support::restore(&db.url, &format!("{drop_all};\n{early}"));
    let is_waiting = |problem: String| problem.contains("a restore that has not finished");
    wait_until("the worker waits", async || Ok(worker.problem().is_some_and(is_waiting))).await?;
    sendoff_test_support::restore(&db.url, &format!("set deadlock_timeout = '1h'; {late}"));
    worker.idle().await;
    assert_eq!(probe.labels(), ["2"]);
    assert_eq!(describe_deliveries(&sendoff).await?, ["1 held 0", "dead dead 1"]);
    Ok(())
}

/// Moves the rows and the constraints of `late_tables` to a second script.
fn split_dump(dump: &str, late_tables: &[&str]) -> (String, String) {
    let is_late = |section: &&str| {
        let starts = |table| [format!("\nCOPY {table} "), format!("\nALTER TABLE ONLY {table}\n")];
        late_tables.iter().flat_map(starts).any(|start| section.contains(&start))
    };
    dump.split_inclusive("\n\n\n").partition(|section| !is_late(section))
}

on!(sqlite, postgres + redis => relay_sends_the_events_published_after_a_restore);
async fn relay_sends_the_events_published_after_a_restore(db: &Db) -> Result<()> {
    let (stream, probe) = (RedisStream::start(""), Probe::default());
    let sendoff = stream.open_with_store(db).await?;
    let worker = sendoff.worker().listen(probe.bus_subscriber("billing")).start().await?;
    let backup = Backup::create(db)?;
    publish(&sendoff, create_events(0..10)).await?;
    worker.idle().await;
    backup.restore(db)?;
    publish(&sendoff, create_events(100..115)).await?;
    assert_eq!(probe.wait_for(25).await?, [create_labels(0..10), create_labels(100..115)].concat());
    Ok(())
}

on!(postgres => lanes_are_not_acquired_while_a_table_is_being_loaded);
async fn lanes_are_not_acquired_while_a_table_is_being_loaded(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, [build_event("first")]).await?;
    let mut connection = db.connect_postgres().await?;
    let copy = connection.copy_in_raw("copy sendoff.failure from stdin").await?;
    let worker = sendoff.worker().subscribe(probe.main()).start().await?;
    wait_until("the worker waits", async || Ok(worker.problem().is_some_and(|text| text.contains("is being loaded"))))
        .await?;
    assert_eq!(probe.count(), 0);
    copy.finish().await?;
    assert_eq!(probe.wait_for(1).await?, ["first"]);
    Ok(())
}

on!(postgres => trail_is_not_written_before_its_restore_has_finished);
async fn trail_is_not_written_before_its_restore_has_finished(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    db.execute("alter table sendoff.trail drop constraint trail_pkey").await?;
    assert!(sendoff.store()?.append_trail(&[]).await.is_err_and(|error| error.is_transient()));
    Ok(())
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn failover_to_a_server_without_the_last_commits_keeps_key_order() {
    let mut server = sendoff_test_support::Postgres::start_with(&["fsync=off"]);
    let db = Db::on_server(&server.url());
    run_scenario(async {
        let (sendoff, probe, proxy) =
            (db.open_migrated().await?, Probe::default(), sendoff_test_support::Proxy::start(&db.url));
        let worker = sendoff::connect(&proxy.url()).await?.worker().subscribe(probe.main()).start().await?;
        publish(&sendoff, create_events(0..10)).await?;
        worker.idle().await;
        server.create_base_backup();
        publish(&sendoff, create_events(10..13)).await?;
        probe.wait_for(13).await?;

        // The worker reconnects only after the new events have taken the lost positions.
        proxy.black_hole();
        server.restore_base_backup();
        publish(&db.open().await?, create_events(101..107)).await?;
        proxy.heal();
        proxy.cut();
        assert_eq!(probe.wait_for(19).await?, [create_labels(0..13), create_labels(101..107)].concat());
        Ok(())
    });
}
