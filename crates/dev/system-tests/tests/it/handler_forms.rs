//! `#[derive(Payload)]`, and the signatures and error types that `from_fn` accepts.

use crate::support::*;
use anyhow::Context;
use sendoff::{
    HandlerResult, IntoEnvelope, InvalidInput, Payload, PayloadError, UnitOfWork, Upgrades, ports::Conflict, with_state,
};
use sendoff_testkit::TestApp;
use serde::{Deserialize, Serialize};
use std::{assert_matches, sync::Mutex};

#[derive(Debug, PartialEq, Payload, Serialize, Deserialize)]
#[payload(event_type = "order.placed")]
struct Placed {
    #[payload(key = "order-{}")]
    order: i64,
    #[payload(tenant)]
    tenant: Option<String>,
}

#[derive(Debug, PartialEq, Payload, Serialize, Deserialize)]
#[payload(event_type = "order.paid", version = 2, upgrades = build_paid_upgrades)]
struct Paid(#[payload(key = "order-{}", tenant)] i64);

fn build_paid_upgrades() -> Upgrades {
    Upgrades::new().from(1, |[order]: [i64; 1]| order)
}

#[derive(Debug, PartialEq, Payload)]
enum OrderEvent {
    Placed(Placed),
    Paid(Paid),
}

/// One payload that is an enum, and that its consumer cannot serialize.
#[derive(Debug, PartialEq, Payload, Deserialize)]
#[payload(event_type = "door.moved")]
enum DoorMoved {
    Opened,
    Closed,
}

#[derive(Debug, PartialEq, Payload)]
enum DoorEvent {
    Moved(DoorMoved),
}

type Calls = Arc<Mutex<Vec<String>>>;

fn build_placed(order: i64) -> Placed {
    Placed { order, tenant: None }
}

#[test]
fn derived_payload_sets_the_envelope_and_upgrades() -> Result<()> {
    let describe = |event: Envelope| {
        format!("{} {} {:?} {:?}", event.event_type(), event.schema_version(), event.key(), event.tenant_id())
    };
    let placed = Placed { order: 7, tenant: Some("acme".into()) };
    assert_eq!(describe((&placed).into_envelope()?), r#"order.placed 1 Some("order-7") Some("acme")"#);
    assert_eq!(describe(build_placed(7).into_envelope()?), r#"order.placed 1 Some("order-7") None"#);
    assert_eq!(describe(OrderEvent::Paid(Paid(7)).into_envelope()?), r#"order.paid 2 Some("order-7") Some("7")"#);

    assert_eq!(Envelope::new("order.paid", &[7])?.parse_payload::<OrderEvent>()?, OrderEvent::Paid(Paid(7)));
    let opened = Envelope::new("door.moved", "Opened")?;
    assert_eq!(opened.parse_payload::<DoorEvent>()?, DoorEvent::Moved(DoorMoved::Opened));
    let error = opened.parse_payload::<OrderEvent>().unwrap_err();
    assert_eq!(error.to_string(), "expected an event of type order.placed or order.paid, got door.moved");
    Ok(())
}

on!(every store => invalid_payload_is_refused_and_leaves_the_transaction_usable);
async fn invalid_payload_is_refused_and_leaves_the_transaction_usable(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let invalid = Placed { order: 1, tenant: Some("t".repeat(256)) };
    assert_matches!(sendoff.publish(&invalid).await, Published::Failed(Error::Invalid(_)));
    let mut unit = sendoff.begin().await?;
    record_effect(&mut unit, "rolled back").await?;
    assert_matches!(sendoff.publish_committing(unit, &invalid).await, Err(Error::Invalid(_)));

    let mut unit = sendoff.begin().await?;
    record_effect(&mut unit, "committed").await?;
    let error = sendoff.publish_on_commit(&mut unit, invalid).await.unwrap_err();
    assert_matches!(error, Error::Invalid(InvalidInput::TooLong { field: "tenant_id", length: 256, limit: 255 }));
    sendoff.publish_on_commit(&mut unit, Paid(2)).await?;
    sendoff.publish_committing(unit, Envelope::of(&Paid(3)).source("test")).await?;
    assert_eq!(read_log_labels(&sendoff).await?, ["2", "3"]);
    assert_eq!(db.list_effects().await?, ["committed"]);
    Ok(())
}

#[tokio::test]
async fn signature_sets_the_form_and_the_event_types() -> Result<()> {
    async fn record_payload(calls: Calls, placed: Placed) -> Result<()> {
        calls.lock().unwrap().push(format!("payload {}", placed.order));
        Ok(())
    }
    async fn record_enum(calls: Calls, _: OrderEvent, event: Envelope) -> std::io::Result<()> {
        calls.lock().unwrap().push(format!("enum {}", event.event_type()));
        Ok(())
    }
    async fn record_batch(calls: Calls, batch: Vec<Paid>) -> Result<Vec<HandlerResult>, sendoff::ports::BoxError> {
        calls.lock().unwrap().extend(batch.iter().map(|paid| format!("batch {}", paid.0)));
        Ok(vec![Ok(()); batch.len()])
    }

    let (app, calls) = (TestApp::new(), Calls::default());
    let captured = calls.clone();
    let closure = async move |event: Envelope| -> HandlerResult {
        tokio::task::yield_now().await;
        captured.lock().unwrap().push(format!("closure {}", event.event_type()));
        Ok(())
    };
    let worker = (app.sendoff().worker())
        .subscribe(Subscriber::from_fn("payload", Start::Beginning, with_state(calls.clone(), record_payload)))
        .subscribe(Subscriber::from_fn("batch", Start::Beginning, with_state(calls.clone(), record_batch)))
        .subscribe(Subscriber::from_fn("closure", Start::Beginning, closure))
        .listen(BusSubscriber::from_fn("enum", with_state(calls.clone(), record_enum)));
    app.run_until_idle(&worker).await;
    app.sendoff().publish(build_placed(1)).await.into_result()?;
    app.sendoff().publish(Paid(2)).await.into_result()?;
    app.sendoff().publish(build_event("other")).await.into_result()?;
    app.run_until_idle(&worker).await;

    let expected = "batch 2, closure order.paid, closure order.placed, closure plain, enum order.paid, \
                    enum order.placed, payload 1";
    assert_eq!(sorted(calls.lock().unwrap().clone()).join(", "), expected);
    assert_eq!(describe_deliveries(app.sendoff()).await?, NO_LABELS);
    assert_eq!(app.published_as::<OrderEvent>(), [OrderEvent::Placed(build_placed(1)), OrderEvent::Paid(Paid(2))]);
    Ok(())
}

on!(every store => transactional_forms_commit_and_an_unreadable_payload_fails_alone);
async fn transactional_forms_commit_and_an_unreadable_payload_fails_alone(db: &Db) -> Result<()> {
    async fn record_single(unit: &mut UnitOfWork, paid: Paid) -> Result<()> {
        record_effect(unit, format!("single {}", paid.0)).await
    }
    async fn record_with_state(name: &'static str, unit: &mut UnitOfWork, paid: Paid, _: Envelope) -> Result<()> {
        record_effect(unit, format!("{name} {}", paid.0)).await
    }

    let (sendoff, name) = (db.open_migrated().await?, Arc::new("batch"));
    let record_batch = async move |unit: &mut UnitOfWork, batch: Vec<Paid>| -> Result<()> {
        for paid in batch {
            record_effect(unit, format!("{name} {}", paid.0)).await?;
        }
        Ok(())
    };
    let unreadable = build_typed_event("order.paid", "unreadable");
    publish(&sendoff, [Paid(1).into_envelope()?, unreadable, Paid(2).into_envelope()?]).await?;
    let worker = (sendoff.worker())
        .subscribe(Subscriber::from_fn("single", Start::Beginning, record_single))
        .subscribe(Subscriber::from_fn("state", Start::Beginning, with_state("state", record_with_state)))
        .subscribe(Subscriber::from_fn("batch", Start::Beginning, record_batch));
    worker.run_until_idle().await?;
    assert_eq!(sorted(db.list_effects().await?), ["batch 1", "batch 2", "single 1", "single 2", "state 1", "state 2"]);
    assert_eq!(describe_deliveries(&sendoff).await?, ["unreadable dead 1"; 3]);
    Ok(())
}

#[derive(Debug, thiserror::Error)]
enum OwnError {
    #[error(transparent)]
    Transparent(#[from] HandlerError),
    #[error("billing failed")]
    Source(#[source] HandlerError),
    #[error("unreadable")]
    Payload(#[from] PayloadError),
    #[error("declined")]
    Declined,
}

#[tokio::test]
async fn permanent_and_later_are_recognised_inside_other_errors() -> Result<()> {
    async fn fail_with_anyhow(event: Envelope) -> Result<()> {
        match &*get_label(&event) {
            "dead-bail" => anyhow::bail!(HandlerError::permanent("refused")),
            "dead-context" => Err(anyhow::Error::from(HandlerError::permanent("refused"))).context("charging"),
            "dead-payload" => Ok(event.decode::<()>()?),
            "plain" => anyhow::bail!("declined"),
            _ => Ok(fail_by_label(event).await?),
        }
    }
    async fn fail_with_own_error(event: Envelope) -> Result<(), OwnError> {
        match &*get_label(&event) {
            "dead-context" => Err(OwnError::Source(HandlerError::permanent("refused"))),
            "dead-payload" => Ok(event.decode::<()>()?),
            "plain" => Err(OwnError::Declined),
            _ => Ok(fail_by_label(event).await?),
        }
    }

    for (subscriber, expected_error) in [
        (Subscriber::from_fn("main", Start::Beginning, fail_with_anyhow), "charging: refused"),
        (Subscriber::from_fn("main", Start::Beginning, fail_with_own_error), "billing failed: refused"),
    ] {
        let app = TestApp::new();
        publish(app.sendoff(), ["dead-bail", "dead-context", "dead-payload", "later", "plain"].map(build_event))
            .await?;
        let subscriber = subscriber.retry(RetryPolicy::default().backoff(HOUR).max_backoff(HOUR));
        app.run_until_idle(&app.sendoff().worker().subscribe(subscriber)).await;
        let expected =
            ["dead-bail dead 1", "dead-context dead 1", "dead-payload dead 1", "later retrying 0", "plain retrying 1"];
        assert_eq!(describe_deliveries(app.sendoff()).await?, expected);
        assert!(app.dead_letters().await.iter().any(|row| row.error.as_deref() == Some(expected_error)));
    }
    Ok(())
}

on!(postgres => conflict_inside_an_anyhow_error_spends_no_attempt);
async fn conflict_inside_an_anyhow_error_spends_no_attempt(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    assert_eq!(sendoff.store()?.classify_conflict(&sqlx::Error::PoolTimedOut), Some(Conflict::PoolTimeout));
    let conflict_once = async |probe: Probe, unit: &mut UnitOfWork, event: Envelope| -> Result<()> {
        probe.record(event);
        anyhow::ensure!(probe.count() > 1, sqlx::Error::PoolTimedOut);
        record_effect(unit, "handled").await
    };
    publish(&sendoff, [build_event("a")]).await?;
    let subscriber = Subscriber::from_fn("main", Start::Beginning, with_state(probe, conflict_once));
    sendoff.worker().subscribe(subscriber.retry(fast_retries(1))).run_until_idle().await?;
    assert_eq!(db.list_effects().await?, ["handled"]);
    Ok(())
}
