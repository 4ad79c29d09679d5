//! `TestApp` on SQLite and PostgreSQL, on the single-threaded runtime of `#[tokio::test]`.

use crate::support::*;
use sendoff::{HandlerResult, UnitOfWork};
use sendoff_testkit::TestApp;

/// Publishing, a retry, a delayed event and a backfill, each of which waits for the clock.
async fn check_assertions_and_clock(app: &TestApp) -> Result<()> {
    async fn record_at_second_attempt(unit: &mut UnitOfWork, event: Envelope) -> Result<()> {
        anyhow::ensure!(event.event_type() != "flaky" || sendoff::attempt() > Some(1), "the first attempt fails");
        fail_by_label(event.clone()).await?;
        record_effect(unit, get_label(&event)).await
    }

    let (sendoff, backfills) = (app.sendoff(), Probe::default());
    let mut unit = sendoff.begin().await?;
    execute_in_unit(&mut unit, "create table effect (label text)").await?;
    let deliver_at = OffsetDateTime::now_utc() + 3 * DAY;
    let events = [build_event_of_type("flaky"), build_event("dead"), build_delayed_event("k", "delayed", deliver_at)];
    sendoff.publish_many_on_commit(&mut unit, events).await?;
    app.assert_not_published("*");
    unit.commit().await?;
    assert_eq!(get_label(&app.assert_published("flaky")), "flaky");

    let recorder = backfills.clone();
    let subscriber = Subscriber::from_fn("main", Start::Beginning, record_at_second_attempt)
        .retry(RetryPolicy::default().backoff(HOUR).max_backoff(HOUR))
        .backfill(2 * DAY, move || {
            recorder.record(build_event("backfill"));
            std::future::ready(HandlerResult::Ok(()))
        });
    let worker = sendoff.worker().subscribe(subscriber);
    for (duration, expected_rows, expected_backfill_count) in [
        (Duration::ZERO, &["dead dead 1", "delayed delayed 0", "flaky retrying 1"][..], 1),
        (HOUR / 4, &["dead dead 1", "delayed delayed 0", "flaky retrying 1"], 1),
        (HOUR, &["dead dead 1", "delayed delayed 0"], 1),
        (3 * DAY, &["dead dead 1"], 2),
    ] {
        app.advance(duration);
        app.run_until_idle(&worker).await;
        assert_eq!(describe_deliveries(sendoff).await?, expected_rows, "after {duration:?}");
        assert_eq!(backfills.count(), expected_backfill_count, "after {duration:?}");
    }
    assert_eq!((app.dead_letters().await.len(), app.retrying().await.len()), (1, 0));

    publish(sendoff, [build_event("last")]).await?;
    assert!(read_log(sendoff).await?.pop().unwrap().stored_at > deliver_at);
    Ok(())
}

#[tokio::test]
async fn sqlite_app_has_a_file_and_a_clock_of_its_own() -> Result<()> {
    let (app, other) = (TestApp::on_sqlite().await, TestApp::on_sqlite().await);
    check_assertions_and_clock(&app).await?;
    other.assert_not_published("*");
    assert!(other.sendoff().store()?.get_time().await? < OffsetDateTime::now_utc() + HOUR);

    let path = app.sqlite_path().to_owned();
    let connection = sendoff::sqlite::rusqlite::Connection::open(&path)?;
    assert_eq!(connection.query_one("select count(*) from effect", [], |row| row.get(0)), Ok(2));
    app.sendoff().publish_on_commit_blocking(&connection, build_event("joined"))?;
    assert!(read_log(app.sendoff()).await?.pop().unwrap().stored_at > OffsetDateTime::now_utc() + DAY);
    drop(app);
    assert!(!path.exists());
    Ok(())
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn postgres_app_has_schemas_and_a_clock_of_its_own() -> Result<()> {
    let db = Db::postgres();
    let (app, other) = (TestApp::on_postgres(&db.url).await, TestApp::on_postgres(&db.url).await);
    check_assertions_and_clock(&app).await?;
    other.assert_not_published("*");
    assert!(other.sendoff().store()?.get_time().await? < OffsetDateTime::now_utc() + HOUR);

    let mut transaction = app.postgres_pool().begin().await?;
    let select = sqlx::query_as("select count(*), now() > pg_catalog.now() + interval '3 days' from effect");
    assert_eq!((2_i64, true), select.fetch_one(&mut *transaction).await?);
    app.sendoff().publish_on_commit(&mut transaction, build_event("left open")).await?;
    drop((app, other));
    assert_eq!(db.query_column("select nspname::text from pg_namespace where nspname like 'test%'").await?, NO_LABELS);
    Ok(())
}

#[tokio::test]
async fn routing_applies_on_a_sql_store() -> Result<()> {
    let app = TestApp::on_sqlite().await.routing(Routing::BestEffort);
    assert!(matches!(app.sendoff().publish(build_event("a")).await, Published::Sent));
    app.assert_published("plain");
    Ok(())
}
