//! A subscriber's page: its limits, reset and remove.

use crate::support::Site;
use anyhow::Result;
use sendoff_dashboard::Dashboard;
use sendoff_memory::MemoryBus;
use sendoff_runtime::Rate;
use sendoff_test_harness::{Db, Probe, build_numbered_events, get_subscriber_status, on, publish};
use std::sync::Arc;

on!(every store => subscriber_is_reset_and_removed);
async fn subscriber_is_reset_and_removed(db: &Db) -> Result<()> {
    let site = Site::open(db).await;
    publish(&site.sendoff, build_numbered_events("a.b", 0..5)).await?;
    site.register("mail").await;
    let page = site.follow_link(&site.get("/subscribers").await, "<bdi>mail</bdi>").await;
    let reset_link = page.find_link("Reset…");
    for (target, cause) in [("soon", "write `beginning`"), ("6", "past the end")] {
        site.get(&format!("{reset_link}&to={target}")).await.assert_status(400).assert_contains(cause);
    }
    let confirmation = site.get(&format!("{reset_link}&to=+2")).await;
    site.confirm(confirmation.assert_contains("back 3 positions"), "")
        .await
        .assert_contains("mail continues after position 2.");
    assert_eq!(get_subscriber_status(&site.sendoff, "mail").await?.pending, 3);
    let confirmation = site.get(&format!("{reset_link}&to=now")).await;
    site.sendoff.publish(sendoff_core::Envelope::builder("late", &()).key("late").build()?).await.into_result()?;
    site.confirm(confirmation.assert_contains("skips those events"), "").await;
    site.get("/key?key=late").await.assert_contains(">pending<");
    site.get("/key?key=4").await.assert_order(&[">skipped<", "a reset moved"]);

    let confirmation = site.get(&format!("{reset_link}&to=now")).await;
    publish(&site.sendoff, build_numbered_events("a.b", 5..6)).await?;
    site.register("mail").await;
    site.confirm(&confirmation, "").await.assert_contains("mail has passed position 6");
    assert_eq!(get_subscriber_status(&site.sendoff, "mail").await?.pending, 0);

    site.confirm(&site.follow_link(&page, "Remove…").await, "").await.assert_contains("Removed mail.");
    assert!(site.sendoff.admin().status().await?.subscribers.is_empty());
    Ok(())
}

on!(every store => limits_are_those_of_the_last_start);
async fn limits_are_those_of_the_last_start(db: &Db) -> Result<()> {
    let site = Site::open(db).await;
    let subscriber = Probe::default().subscriber("mail").rate_limit(Rate::per_second(20)).global_concurrency(4);
    let subscriber = subscriber.tenant_rate_limit(Rate::per_minute(100)).tenant_concurrency(2);
    site.sendoff.worker().subscribe(subscriber).run_until_idle().await?;
    let limits = ["rate limit 20/1s", "global concurrency 4", "tenant rate limit 100/60s", "tenant concurrency 2"];
    site.get("/subscriber?subscriber=mail").await.assert_order(&["Limits"]).assert_order(&limits);
    site.register("mail").await;
    site.get("/subscriber?subscriber=mail").await.assert_contains("Limits</dt><dd>none");
    Ok(())
}

#[tokio::test]
async fn list_refreshes_and_marks_a_relay() -> Result<()> {
    let sendoff = Db::memory().builder().await?.bus(Arc::new(MemoryBus::new())).build()?;
    sendoff.worker().listen(Probe::default().bus_subscriber("mail")).run_until_idle().await?;
    let site = Site::from_handle(sendoff, Dashboard::router);
    let page = site.get("/subscribers").await;
    page.assert_order(&[r#"http-equiv="refresh""#, " UTC<", "relay:local", ">relay<", ">Pause<"]);
    site.follow_link(&page, "Stop refreshing").await.assert_lacks("http-equiv");
    Ok(())
}
