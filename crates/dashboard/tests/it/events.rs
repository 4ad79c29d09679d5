//! Finding events, a key's page, and cancelling.

use crate::support::Site;
use anyhow::Result;
use sendoff_core::{Envelope, OffsetDateTime, Start};
use sendoff_dashboard::Dashboard;
use sendoff_sqlite::SqliteStore;
use sendoff_test_harness::{Db, HOUR, Probe, build_delayed_event, build_event_of_type, on, publish};

on!(every store => search_narrows_by_every_field);
async fn search_narrows_by_every_field(db: &Db) -> Result<()> {
    let site = Site::open(db).await;
    let fields = [
        ("order.placed", "k1", "acme", "r1"),
        ("order.paid", "k1", "other", "r2"),
        ("user.created", "k2", "acme", "r2"),
    ];
    for (event_type, key, tenant, request_id) in fields {
        publish(
            &site.sendoff,
            [Envelope::builder(event_type, "").key(key).tenant_id(tenant).request_id(request_id).build()?],
        )
        .await?;
    }
    for (query, expected) in [
        ("key=&request_id=&tenant=&type=&since=&until=", &["user.created", "order.paid", "order.placed"][..]),
        ("key=+k1+", &["order.paid", "order.placed"]),
        ("request_id=r2+", &["user.created", "order.paid"]),
        ("tenant=+acme&type=order.*", &["order.placed"]),
        ("since=1h&key=k2", &["user.created"]),
        ("since=2020-01-31+09:00:00+UTC&key=k2", &["user.created"]),
        ("until=1h", &[]),
        ("since=2999-01-31T09:00:00%2B02:00", &[]),
    ] {
        let page = site.get(&format!("/events?{query}")).await;
        assert_eq!(
            page.assert_status(200).assert_order(expected).body.matches("event?id=").count(),
            expected.len(),
            "{query}"
        );
    }
    for query in ["since=yesterday", "until=99999999y", "key=%00", "type=or*der"] {
        site.get(&format!("/events?{query}")).await.assert_status(400).assert_contains(r#"name="request_id""#);
    }
    Ok(())
}

on!(every store => key_page_shows_each_state_in_order);
async fn key_page_shows_each_state_in_order(db: &Db) -> Result<()> {
    let site = Site::open(db).await;
    let build_event = |number| Envelope::builder(&format!("step.{number}"), "").key(" k/1 ").build().unwrap();
    publish(&site.sendoff, (0..52).map(build_event)).await?;
    site.run_subscriber("mail", |event| (event.event_type() == "step.50").then(|| "refused".into())).await;
    let late_subscriber = Probe::default().subscriber_from("search", Start::Now);
    site.sendoff.worker().subscribe(late_subscriber).run_until_idle().await?;

    let page = site.follow_link(&site.get("/events").await, "<bdi> k/1 </bdi>").await;
    page.assert_order(&[
        ">step.2<",
        ">done<",
        ">skipped<",
        "before the subscriber's start",
        "step.50",
        ">dead<",
        "step.51",
        ">held<",
    ]);
    site.follow_link(&page, "Earlier events").await.assert_order(&[">step.0<", ">step.1<"]).assert_lacks(">step.2<");
    Ok(())
}

#[tokio::test]
async fn search_that_is_cut_short_can_be_continued() -> Result<()> {
    let db = Db::sqlite();
    let site = Site::from_store(SqliteStore::open(db.sqlite_path()).await?, Dashboard::router);
    site.sendoff.migrate().await?;
    publish(&site.sendoff, [build_event_of_type("a.rare")]).await?;
    db.execute("UPDATE sqlite_sequence SET seq = 200000 WHERE name = 'sendoff_outbox'").await?;
    publish(&site.sendoff, [build_event_of_type("b.other")]).await?;
    let first_page = site.get("/events?type=a.*").await;
    first_page.assert_contains("cut short").assert_lacks("a.rare").assert_lacks("No event");
    site.follow_link(&first_page, "Continue the search").await.assert_contains("a.rare").assert_lacks("cut short");
    Ok(())
}

on!(every store => delayed_events_are_cancelled_by_id_or_key);
async fn delayed_events_are_cancelled_by_id_or_key(db: &Db) -> Result<()> {
    let site = Site::open(db).await;
    site.register("mail").await;
    let events = [(); 3].map(|()| build_delayed_event("k", "a", OffsetDateTime::now_utc() + HOUR));
    let event_page = format!("/event?id={}", events[0].event_id());
    publish(&site.sendoff, events).await?;

    let confirmation = site.follow_link(&site.get(&event_page).await, "Cancel delivery…").await;
    site.confirm(&confirmation, "")
        .await
        .assert_order(&["Cancelled 1 event.", ">cancelled<"])
        .assert_lacks("Cancel delivery");
    let confirmation = site.follow_link(&site.get("/key?key=k").await, "Cancel delayed events…").await;
    site.confirm(&confirmation, "").await.assert_contains("Cancelled 2 events.");
    site.confirm(&site.get("/cancel?key=k").await, "").await.assert_contains("No delayed event matches");
    Ok(())
}
