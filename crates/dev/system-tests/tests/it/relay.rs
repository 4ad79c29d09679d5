//! The relay from the outbox to a bus.

use crate::support::*;
use sendoff::{admin::ResetTo, admin::Retention, memory::MemoryBus};

const RELAY: &str = "relay:local";

/// `count` events over seven keys, whose labels sort in the order of publishing.
fn build_events_of_7_keys(count: usize) -> Vec<Envelope> {
    (0..count).map(|n| build_keyed_event(&format!("k{}", n % 7), &format!("e{n:04}"))).collect()
}

#[track_caller]
fn assert_once_in_key_order(mut arrived: Vec<Envelope>, mut sent: Vec<Envelope>) {
    for events in [&mut arrived, &mut sent] {
        events.sort_by_key(|event| event.key().map(str::to_owned));
    }
    assert_eq!(get_labels(&arrived), get_labels(&sent));
    assert_eq!(arrived, sent);
}

on!(every store => relays_of_one_name_share_the_work_and_keep_key_order);
async fn relays_of_one_name_share_the_work_and_keep_key_order(db: &Db) -> Result<()> {
    let (app, probe) = (db.open_app(Routing::Outbox).await?, Probe::default());
    let first = app.worker().listen(probe.bus_subscriber("mail")).lease(HOUR).start().await?;
    let sent = build_events_of_7_keys(900);
    publish(&app, sent[..300].to_vec()).await?;
    let other = db.builder().await?.bus(Arc::new(app.bus.clone())).build()?;
    let second = other.worker().listen(Probe::default().bus_subscriber("other")).lease(HOUR).start().await?;
    wait_until("each relay owns half of the lanes", async || {
        let relay = app.store()?.list_consumers(None).await?.remove(0);
        let holds_half = |id| relay.lanes.iter().filter(|lane| lane.owner == Some(id)).count() == relay.lanes.len() / 2;
        Ok(relay.workers.iter().filter(|worker| holds_half(worker.id)).count() == 2)
    })
    .await?;
    publish(&app, sent[300..600].to_vec()).await?;
    second.idle().await;
    publish(&app, sent[600..].to_vec()).await?;
    second.stop().await;
    first.idle().await;
    assert_once_in_key_order(probe.events(), sent);
    let status = app.admin().status().await?.subscribers.remove(0);
    assert_eq!((&*status.id, status.processed, status.lag_events), (RELAY, 900, 0));
    Ok(())
}

on!(every store => relays_to_different_buses_each_get_every_event);
async fn relays_to_different_buses_each_get_every_event(db: &Db) -> Result<()> {
    let sent = build_events_of_7_keys(20);
    publish(&db.open_migrated().await?, sent.clone()).await?;
    for name in ["east", "west"] {
        let (app, probe) = (App::new(db.builder().await?, MemoryBus::named(name)).await?, Probe::default());
        app.worker().listen(probe.bus_subscriber("mail")).run_until_idle().await?;
        assert_once_in_key_order(probe.events(), sent.clone());
    }
    Ok(())
}

on!(every store => outage_of_the_bus_spends_no_attempt);
async fn outage_of_the_bus_spends_no_attempt(db: &Db) -> Result<()> {
    let (app, probe) = (db.open_app(Routing::Outbox).await?, Probe::default());
    let worker = app.worker().listen(probe.bus_subscriber("mail")).relay_retry(fast_retries(1)).start().await?;
    app.bus.set_available(false);
    let sent = build_events_of_7_keys(20);
    publish(&app, sent.clone()).await?;
    wait_until("the relay reports the outage", async || Ok(worker.problem().is_some())).await?;
    worker.stop().await;
    app.worker().listen(probe.bus_subscriber("mail")).relay_retry(fast_retries(1)).run_due().await?;
    assert_eq!(app.admin().status().await?.subscribers[0].lag_events, 20);
    app.bus.set_available(true);
    app.worker().listen(probe.bus_subscriber("mail")).run_until_idle().await?;
    assert_once_in_key_order(probe.events(), sent);
    assert_eq!(app.dlq().count(&FailureFilter::any_state()).await?, 0);
    Ok(())
}

on!(every store => refused_event_is_retried_then_failed_while_other_keys_flow);
async fn refused_event_is_retried_then_failed_while_other_keys_flow(db: &Db) -> Result<()> {
    let (app, probe, refusals) = (db.open_app(Routing::Outbox).await?, Probe::default(), Probe::default());
    let refusal = refusals.record_calls(|_| Ok(()));
    app.bus.refuse(move |event| get_label(event) == "k2" && refusal(event.clone()).into_inner().is_ok());
    publish(&app, ["k1", "j1", "k2", "j2", "k3", "j3"].map(|label| build_keyed_event(&label[..1], label))).await?;
    let worker = app.worker().listen(probe.bus_subscriber("mail")).relay_retry(fast_retries(3));
    worker.clone().run_until_idle().await?;
    assert_eq!(sorted(probe.labels()), ["j1", "j2", "j3", "k1"]);
    assert_eq!(refusals.labels(), ["k2"; 3]);
    let dead = list_dead_letters(&app).await?;
    assert_eq!(dead.iter().map(|row| (row.subscriber.as_str(), row.attempts)).collect::<Vec<_>>(), [(RELAY, 3)]);

    app.bus.refuse(|_| false);
    assert_eq!(app.dlq().mark_retrying(dead[0].id).await?, Marked::Done);
    worker.run_until_idle().await?;
    assert_eq!(probe.labels()[4..], ["k2", "k3"]);
    Ok(())
}

on!(every store => running_relay_can_be_rewound);
async fn running_relay_can_be_rewound(db: &Db) -> Result<()> {
    let (app, probe) = (db.open_app(Routing::Outbox).await?, Probe::default());
    let worker = app.worker().listen(probe.bus_subscriber("mail")).start().await?;
    publish(&app, ["a", "b", "c"].map(|label| build_keyed_event("k", label))).await?;
    worker.idle().await;
    for (to, sent) in [(ResetTo::Position(2), "abcc"), (ResetTo::Beginning, "abccabc")] {
        app.admin().reset(RELAY, to).await?;
        worker.idle().await;
        assert_eq!(probe.labels().concat(), sent);
    }
    Ok(())
}

on!(every store => delayed_event_is_relayed_when_due_whatever_the_routing);
async fn delayed_event_is_relayed_when_due_whatever_the_routing(db: &Db) -> Result<()> {
    for routing in ROUTINGS {
        let (app, probe) = (db.open_app(routing).await?, Probe::default());
        let worker = app.worker().listen(probe.bus_subscriber("mail")).start().await?;
        let soon = build_delayed_event("soon", "soon", OffsetDateTime::now_utc() + Duration::from_millis(300));
        publish(
            &app,
            [build_delayed_event("later", "later", OffsetDateTime::now_utc() + HOUR), soon.clone(), build_event("now")],
        )
        .await?;
        assert_eq!(sorted(probe.wait_for(2).await?), ["now", "soon"]);
        assert!(Some(app.store()?.get_time().await?) >= soon.deliver_at());
        worker.idle().await;
        worker.stop().await;
        assert_eq!(probe.count(), 2);
    }
    Ok(())
}

on!(every store => retention_keeps_what_the_relay_has_not_sent);
async fn retention_keeps_what_the_relay_has_not_sent(db: &Db) -> Result<()> {
    let (app, probe) = (db.open_app(Routing::Outbox).await?, Probe::default());
    let (worker, at_once) = (app.worker().listen(probe.bus_subscriber("mail")), Duration::ZERO);
    let retention = Retention { events: at_once, ..Retention::default() };
    worker.clone().run_until_idle().await?;
    publish(&app, [build_event("a")]).await?;
    worker.clone().without_relay().run_until_idle().await?;
    assert_eq!((app.admin().maintain(&retention).await?.events, probe.count()), (0, 0));
    worker.run_until_idle().await?;
    assert_eq!((app.admin().maintain(&retention).await?.events, probe.count()), (1, 1));
    Ok(())
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn relay_on_its_own_feeds_another_service_through_redis() {
    run_scenario(async {
        let (db, probe) = (Db::sqlite(), Probe::default());
        let url = format!("{}?stream=relay-{}", sendoff_test_support::redis_url(), sendoff::Uuid::new_v4());
        let sent = build_events_of_7_keys(50);
        publish(&db.open_migrated().await?, sent.clone()).await?;
        db.builder().await?.bus(sendoff::open_bus(&url).await?).build()?.worker().run_until_idle().await?;
        let service = Sendoff::builder().bus(sendoff::open_bus(&url).await?).build()?;
        service.worker().listen(probe.bus_subscriber("mail")).run_until_idle().await?;
        assert_once_in_key_order(probe.events(), sent);
        Ok(())
    });
}
