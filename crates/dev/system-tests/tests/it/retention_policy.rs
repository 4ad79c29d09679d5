//! Retention when the processes on one store are configured differently.

use crate::support::*;
use sendoff::admin::Retention;

const YEAR: Duration = Duration::from_hours(365 * 24);

/// Runs the subscriber `id` once, in a service of its own.
async fn deploy(db: &Db, id: &str, retention: Retention) -> Result<()> {
    let subscriber = Probe::default().subscriber(id).deduplicate();
    Ok(db.open().await?.worker().subscribe(subscriber).retention(retention).run_until_idle().await?)
}

/// Makes the events and the inbox records 100 days older.
async fn age_records(db: &Db) -> Result<()> {
    let age = 100 * DAY;
    if db.is_postgres() {
        let seals = "update sendoff.seal set sealed_at = sealed_at - interval '100 days'";
        db.execute(&format!("{seals}; update sendoff.inbox set recorded_at = recorded_at - interval '100 days'")).await
    } else if db.is_sqlite() {
        let events = format!("update sendoff_outbox set stored_at = stored_at - {}", age.as_micros());
        db.execute(&format!("{events}; update sendoff_inbox set recorded_at = recorded_at - {}", age.as_micros())).await
    } else {
        db.memory_store().advance_clock(age);
        Ok(())
    }
}

/// How many events and inbox records a pass with `retention` deletes.
async fn count_deleted(sendoff: &Sendoff, retention: Retention) -> Result<(u64, u64)> {
    let deleted = sendoff.admin().maintain(&retention).await?;
    Ok((deleted.events, deleted.inbox))
}

on!(every store => worker_on_defaults_keeps_what_another_service_configured);
async fn worker_on_defaults_keeps_what_another_service_configured(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event("old")]).await?;
    deploy(db, "audit", Retention { events: YEAR, ..Retention::default() }).await?;
    let event_id = sendoff.outbox().read(0, 1).await?[0].event.event_id();
    deploy(db, "mailer", Retention::default()).await?;
    age_records(db).await?;

    let frequent = Retention { every: Duration::from_millis(10), ..Retention::default() };
    let mailer = Probe::default().subscriber("mailer");
    let _worker = sendoff.worker().subscribe(mailer).retention(frequent).start().await?;
    // A pass deletes inbox records after events.
    wait_until("a pass has run", async || {
        Ok(sendoff.store()?.find_inbox_records(&"audit".parse()?, &[event_id]).await?.is_empty())
    })
    .await?;
    assert_eq!(sendoff.admin().status().await?.outbox.events, 1);
    Ok(())
}

on!(every store => longest_period_applies_until_its_owner_shortens_it);
async fn longest_period_applies_until_its_owner_shortens_it(db: &Db) -> Result<()> {
    let (sendoff, default) = (db.open_migrated().await?, Retention::default());
    publish(&sendoff, [build_event("old")]).await?;
    deploy(db, "audit", Retention { events: YEAR, ..default }).await?;
    deploy(db, "mailer", Retention { events: HOUR, inbox: YEAR, ..default }).await?;
    deploy(db, "audit", default).await?;
    age_records(db).await?;
    assert_eq!(count_deleted(&sendoff, default).await?, (0, 0));
    assert_eq!(count_deleted(&sendoff, zero_retention()).await?, (0, 0));

    deploy(db, "audit", Retention { events: DAY, ..default }).await?;
    assert_eq!(count_deleted(&sendoff, default).await?, (1, 0));
    sendoff.admin().remove("mailer").await?;
    assert_eq!(count_deleted(&sendoff, default).await?, (0, 2));
    Ok(())
}

on!(every store => pass_by_hand_stores_long_periods_and_not_short_ones);
async fn pass_by_hand_stores_long_periods_and_not_short_ones(db: &Db) -> Result<()> {
    let (sendoff, default) = (db.open_migrated().await?, Retention::default());
    count_deleted(&sendoff, Retention { inbox: YEAR, ..zero_retention() }).await?;
    let stored = Vec::from_iter(sendoff.admin().list_retention_policies().await?);
    assert_eq!(stored, [("maintenance".to_owned(), Retention { inbox: YEAR, ..default })]);

    publish(&sendoff, [build_event("old")]).await?;
    deploy(db, "mailer", default).await?;
    assert_eq!(count_deleted(&sendoff, default).await?, (0, 0));
    age_records(db).await?;
    assert_eq!(count_deleted(&sendoff, default).await?, (1, 0));
    assert!(sendoff.admin().forget_retention("maintenance").await?);
    assert_eq!(count_deleted(&sendoff, default).await?, (0, 1));
    Ok(())
}

on!(every store => pass_by_hand_keeps_its_own_period_beside_a_shorter_stored_one);
async fn pass_by_hand_keeps_its_own_period_beside_a_shorter_stored_one(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [build_event("new")]).await?;
    // `run_due` makes no pass of its own.
    sendoff.worker().subscribe(Probe::default().main()).retention(zero_retention()).run_due().await?;
    assert_eq!(count_deleted(&sendoff, Retention::default()).await?, (0, 0));
    Ok(())
}
