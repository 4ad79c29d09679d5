//! The testkit, as an application's unit tests use it.

use crate::support::*;
use sendoff::Payload;
use sendoff_testkit::TestApp;
use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Placed(u32);

impl Payload for Placed {
    const EVENT_TYPE: &str = "order.placed";
}

async fn place_order(app: &TestApp, order: u32) -> Result<()> {
    let mut unit = app.sendoff().begin().await?;
    record_effect(&mut unit, "order").await?;
    Ok(app.sendoff().publish_committing(unit, Envelope::of(&Placed(order)).build()?).await?)
}

#[tokio::test]
async fn published_events_are_seen_once_on_every_route() -> Result<()> {
    for routing in ROUTINGS {
        let (app, probe) = (TestApp::with_routing(routing), Probe::default());
        let worker = app.sendoff().worker().listen(probe.bus_subscriber("mail"));
        app.run_until_idle(&worker).await;
        app.assert_not_published("*");
        place_order(&app, 7).await?;
        app.run_until_idle(&worker).await;
        assert_eq!(probe.events(), [app.assert_published("order.*")]);
        assert_eq!(app.published_as::<Placed>(), [Placed(7)]);
        app.assert_not_published("order.paid");
    }
    Ok(())
}

#[tokio::test]
#[should_panic = r#"expected one order.paid event, but these were published: ["order.placed"]"#]
async fn missing_event_fails_the_assertion() {
    let app = TestApp::new();
    place_order(&app, 7).await.unwrap();
    app.assert_published("order.paid");
}

#[tokio::test]
#[should_panic = r#"expected no order.* event, but these were published: ["order.placed"]"#]
async fn unexpected_event_fails_the_assertion() {
    let app = TestApp::new();
    place_order(&app, 7).await.unwrap();
    app.assert_not_published("order.*");
}

#[tokio::test]
async fn clock_brings_retries_and_delayed_events() -> Result<()> {
    let (app, probe) = (TestApp::new(), Probe::default());
    let handler = probe.record_calls(|event| if get_label(event) == "bad" { Err("down".into()) } else { Ok(()) });
    let mail =
        Subscriber::new("mail", Start::Beginning, handler).retry(RetryPolicy::default().max_attempts(2).backoff(HOUR));
    let worker = app.sendoff().worker().subscribe(mail);
    publish(
        app.sendoff(),
        [build_event("bad"), build_delayed_event("later", "later", OffsetDateTime::now_utc() + 2 * HOUR)],
    )
    .await?;
    for expected in [("bad", 1, 0), ("bad bad", 0, 1), ("bad bad later", 0, 1)] {
        app.run_until_idle(&worker).await;
        assert_eq!((&*probe.labels().join(" "), app.retrying().await.len(), app.dead_letters().await.len()), expected);
        app.advance(HOUR);
    }
    Ok(())
}

#[tokio::test]
async fn injected_store_failures_reach_the_application() -> Result<()> {
    let app = TestApp::new();
    app.store().fail_next_commits(1);
    assert!(place_order(&app, 1).await.is_err());
    app.store().fail_next_stagings(1);
    assert!(place_order(&app, 2).await.is_err());
    app.store().set_available(false);
    assert!(place_order(&app, 3).await.is_err());
    assert!(app.sendoff().worker().subscribe(Probe::default().subscriber("mail")).run_due().await.is_err());
    app.store().set_available(true);
    place_order(&app, 4).await?;
    assert_eq!(app.published_as::<Placed>(), [Placed(4)]);
    assert_eq!(app.store().list("effect"), ["order"]);
    Ok(())
}

on!(alone => run_ends_while_the_bus_is_down_and_the_next_one_delivers);
async fn run_ends_while_the_bus_is_down_and_the_next_one_delivers() -> Result<()> {
    let (app, [durable, listener]) = (TestApp::new(), <[Probe; 2]>::default());
    let worker = app.sendoff().worker().subscribe(durable.subscriber("ledger")).listen(listener.bus_subscriber("mail"));
    place_order(&app, 7).await?;
    app.bus().set_available(false);
    app.run_until_idle(&worker).await;
    assert_eq!([durable.count(), listener.count()], [1, 0]);
    app.bus().set_available(true);
    app.advance(HOUR);
    app.run_until_idle(&worker).await;
    assert_eq!([durable.count(), listener.count()], [1, 1]);
    Ok(())
}

on!(alone => run_ends_although_a_bus_subscriber_defers_an_event);
async fn run_ends_although_a_bus_subscriber_defers_an_event() -> Result<()> {
    let (app, probe) = (TestApp::new(), Probe::default());
    let handler = probe.record_calls(|event| match &*get_label(event) {
        "early" => Err(HandlerError::later(HOUR)),
        _ => Ok(()),
    });
    let worker = app.sendoff().worker().listen(BusSubscriber::new("mail", handler)).grace(2 * HOUR);
    publish(
        app.sendoff(),
        [build_keyed_event("k", "early"), build_keyed_event("k", "behind"), build_keyed_event("j", "other")],
    )
    .await?;
    app.run_until_idle(&worker).await;
    assert_eq!(sorted(probe.labels()), ["early", "other"]);
    app.run_until_idle(&worker).await;
    assert_eq!(sorted(probe.labels()), ["early", "other"], "the delay survives the worker");
    app.advance(HOUR);
    app.run_until_idle(&worker).await;
    assert_eq!(sorted(probe.labels()), ["early", "early", "other"]);
    Ok(())
}

#[tokio::test]
async fn bus_retry_waits_for_the_clock() -> Result<()> {
    let (app, probe) = (TestApp::new(), Probe::default());
    let handler = probe.record_calls(|_| Err("down".into()));
    let mail = BusSubscriber::new("mail", handler).retry(RetryPolicy::default().max_attempts(2).backoff(HOUR));
    let worker = app.sendoff().worker().listen(mail);
    publish(app.sendoff(), [build_event("a")]).await?;
    for (advance, call_count, dead_count) in [(Duration::ZERO, 1, 0), (SECOND, 1, 0), (HOUR, 2, 1)] {
        app.advance(advance);
        app.run_until_idle(&worker).await;
        assert_eq!(probe.count(), call_count);
        assert_eq!(app.sendoff().bus()?.list_dead_letters(None, 10).await?.len(), dead_count);
    }
    Ok(())
}
