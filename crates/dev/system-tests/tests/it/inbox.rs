//! The inbox, and deduplication by durable subscribers.

use crate::support::*;
use sendoff::{
    admin::Retention,
    postgres::sqlx::{self, Connection},
};

on!(every store => redelivery_to_a_bus_consumer_changes_nothing);
async fn redelivery_to_a_bus_consumer_changes_nothing(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::BestEffort).await?;
    let sendoff = app.clone();
    let billing = BusSubscriber::new("billing", move |event: Envelope| {
        let sendoff = sendoff.clone();
        async move {
            let mut unit = sendoff.begin().await?;
            if sendoff.record_in_inbox(&mut unit, "billing", &event).await? {
                record_effect(&mut unit, get_label(&event)).await?;
            }
            if sendoff::attempt() == Some(1) {
                return Err("failed before the commit".into());
            }
            Ok(unit.commit().await?)
        }
    });
    let worker = app.worker().listen(billing.retry(fast_retries(9)).concurrency(4)).start().await?;
    let [a, b] = ["a", "b"].map(build_event);
    publish(&app, [a.clone(), a.clone(), b, a]).await?;
    worker.idle().await;
    assert_eq!(sorted(db.list_effects().await?), ["a", "b"]);
    assert!(app.bus()?.list_dead_letters(None, 10).await?.is_empty());
    Ok(())
}

/// Whether the record is new, in each of three transactions: one that rolls back, and two that commit.
const NEW_BY_COMMIT: [(bool, bool); 3] = [(false, true), (true, true), (true, false)];

on!(postgres => record_is_atomic_with_an_sqlx_transaction);
async fn record_is_atomic_with_an_sqlx_transaction(db: &Db) -> Result<()> {
    let (sendoff, mut connection, order) =
        (db.open_migrated().await?, sqlx::PgConnection::connect(&db.url).await?, build_event("a"));
    for (commit, new) in NEW_BY_COMMIT {
        let mut transaction = connection.begin().await?;
        assert_eq!(sendoff.record_in_inbox(&mut transaction, "billing", &order).await?, new);
        if commit { transaction.commit().await? } else { transaction.rollback().await? }
    }
    assert!(sendoff.record_in_inbox(&mut connection, "another", &order).await?);
    Ok(())
}

on!(sqlite => record_is_atomic_with_a_rusqlite_transaction);
async fn record_is_atomic_with_a_rusqlite_transaction(db: &Db) -> Result<()> {
    let (sendoff, mut connection, order) = (db.open_migrated().await?, db.connect_sqlite()?, build_event("a"));
    for (commit, new) in NEW_BY_COMMIT {
        let transaction = connection.transaction()?;
        assert_eq!(sendoff.record_in_inbox_blocking(&transaction, "billing", &order)?, new);
        if commit { transaction.commit()? } else { transaction.rollback()? }
    }
    assert!(sendoff.record_in_inbox_blocking(&connection, "another", &order)?);
    Ok(())
}

on!(every store => every_kind_of_subscriber_can_skip_duplicates);
async fn every_kind_of_subscriber_can_skip_duplicates(db: &Db) -> Result<()> {
    let (sendoff, [each, batch, plain]) = (db.open_migrated().await?, <[Probe; 3]>::default());
    let (note_each, note_batch) = (Arc::new(each.record_calls(|_| Ok(()))), batch.record_calls(|_| Ok(())));
    let subscribers = [
        Subscriber::new("each", Start::Beginning, move |event| {
            let note = note_each.clone();
            async move {
                // Lets a duplicate start beside it, if the worker would.
                tokio::task::yield_now().await;
                note(event).await
            }
        }),
        Subscriber::batch("batch", Start::Beginning, move |events| {
            std::future::ready(events.into_iter().try_for_each(|event| note_batch(event).into_inner()))
        }),
        Subscriber::transactional("unit", Start::Beginning, |unit, event| {
            Box::pin(async move { Ok(record_effect(unit, format!("unit.{}", get_label(&event))).await?) })
        }),
        Subscriber::transactional_batch("units", Start::Beginning, |unit, events| {
            Box::pin(async move {
                for event in events {
                    record_effect(unit, format!("units.{}", get_label(&event))).await?;
                }
                Ok(())
            })
        }),
    ];
    let worker = sendoff.worker().subscribe(plain.subscriber("plain"));
    let worker = subscribers.into_iter().map(Subscriber::deduplicate).fold(worker, sendoff::Worker::subscribe);
    let (a, b) = (build_event("a"), build_keyed_event("k", "b"));
    for _ in 0..2 {
        publish(&sendoff, [&a, &a, &b, &b, &a].map(Envelope::clone)).await?;
        worker.clone().run_until_idle().await?;
    }
    assert_eq!([sorted(each.labels()), sorted(batch.labels())], [["a", "b"]; 2]);
    assert_eq!(sorted(db.list_effects().await?), ["unit.a", "unit.b", "units.a", "units.b"]);
    assert_eq!(plain.count(), 10);
    Ok(())
}

on!(every store => failed_attempt_does_not_count_as_seen);
async fn failed_attempt_does_not_count_as_seen(db: &Db) -> Result<()> {
    let (sendoff, probe, order) = (db.open_migrated().await?, Probe::default(), build_keyed_event("k", "a"));
    let handler = probe.record_calls(|_| if sendoff::attempt() == Some(1) { Err("down".into()) } else { Ok(()) });
    publish(&sendoff, [order.clone(), order]).await?;
    let mail = Subscriber::new("mail", Start::Beginning, handler).retry(fast_retries(2)).deduplicate();
    sendoff.worker().subscribe(mail).run_until_idle().await?;
    assert_eq!(probe.labels(), ["a", "a"]);
    assert_eq!(sendoff.dlq().count(&FailureFilter::any_state()).await?, 0);
    Ok(())
}

on!(every store => records_are_pruned_by_age);
async fn records_are_pruned_by_age(db: &Db) -> Result<()> {
    let (sendoff, probe, order) = (db.open_migrated().await?, Probe::default(), build_event("a"));
    let worker = sendoff.worker().subscribe(probe.subscriber("mail").deduplicate());
    for (age, pruned, calls) in [(HOUR, 0, 1), (HOUR, 0, 1), (Duration::ZERO, 1, 2)] {
        assert_eq!(sendoff.admin().maintain(&Retention { inbox: age, ..Retention::default() }).await?.inbox, pruned);
        publish(&sendoff, [order.clone()]).await?;
        worker.clone().run_until_idle().await?;
        assert_eq!(probe.count(), calls);
    }
    let retention = Retention { inbox: Duration::ZERO, every: Duration::from_millis(10), ..Retention::default() };
    let (_worker, mail) = (worker.retention(retention).start().await?, "mail".parse()?);
    wait_until("the record is deleted", async || {
        Ok(sendoff.store()?.find_inbox_records(&mail, &[order.event_id()]).await?.is_empty())
    })
    .await
}
