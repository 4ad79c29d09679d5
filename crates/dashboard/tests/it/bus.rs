//! The dead letters of a bus.

use crate::support::Site;
use anyhow::Result;
use sendoff_core::{EventBus, Limit, Start, Subscription, TypeFilter};
use sendoff_dashboard::Dashboard;
use sendoff_memory::MemoryBus;
use sendoff_test_harness::{Bus, Db, SECOND, build_numbered_events, get_label, on};
use std::sync::Arc;

/// Makes `count` dead letters of the subscriber `mail`, each with the error `refused LABEL.`.
pub async fn add_dead_letters(bus: &dyn EventBus, count: usize) -> Result<Box<dyn Subscription>> {
    let subscription = bus
        .subscribe(&"mail".parse()?, &TypeFilter::new(["*"])?, Start::Beginning, sendoff_core::BusOrder::PerKey)
        .await?;
    bus.publish(&build_numbered_events("a.b", 0..count)).await?;
    let mut remaining_count = count;
    while remaining_count > 0 {
        for message in subscription.receive(Limit { count, bytes: 1 << 20 }, SECOND).await? {
            subscription.dead_letter(&message, 3, &format!("refused {}.", get_label(&message.event))).await?;
            remaining_count -= 1;
        }
    }
    Ok(subscription)
}

on!(every bus => dead_letters_are_listed_replayed_and_resolved);
async fn dead_letters_are_listed_replayed_and_resolved(bus: &Bus) -> Result<()> {
    let bus = bus.connect().await?;
    let subscription = add_dead_letters(&*bus, 60).await?;
    let site = Site::from_handle(Db::memory().builder().await?.bus(bus.clone()).build()?, Dashboard::router);
    let first_page = site.follow_link(&site.get("/").await, "Bus").await;
    let second_page = site.follow_link(first_page.assert_lacks("refused 50."), "Next page").await;
    second_page.assert_lacks("refused 49.").assert_lacks("Next page");
    let detail_link = format!("/bus-dead-letter?{}", second_page.extract_between("bus-dead-letter?", "\""));
    let detail = site.get(&detail_link).await;

    let redacted = Site::from_handle(site.sendoff.clone(), |it| it.hide_payloads().router());
    for link in ["/bus-dead-letters", &detail_link] {
        redacted.get(link).await.assert_status(200).assert_lacks("refused").assert_lacks(r#"id="payload""#);
    }

    let page = site.confirm(detail.assert_contains(r#"id="payload">50<"#), "").await;
    page.assert_contains("Replayed 1 dead letter.").assert_contains("refused 51.").assert_lacks("refused 49.");
    site.get(&detail_link).await.assert_status(404);
    let mut replayed = Vec::new();
    while replayed.is_empty() {
        replayed = subscription.receive(Limit { count: 10, bytes: 1 << 20 }, SECOND).await?;
    }
    assert_eq!(Vec::from_iter(replayed.iter().map(|message| get_label(&message.event))), ["50"]);

    let confirmation = site.follow_link(&site.get("/bus-dead-letters?error=+refused+1").await, "Resolve all…").await;
    site.confirm(&confirmation, "").await.assert_contains("Resolved 11 dead letters.").assert_contains("Nothing here");
    assert_eq!(bus.list_dead_letters(None, 100).await?.len(), 48);

    site.confirm(&site.get("/remove?on_bus=true&subscriber=mail").await, "").await.assert_contains("Removed mail.");
    site.get("/bus-dead-letters?subscriber=mailr").await.assert_contains("no subscriber named");
    assert!(!bus.unsubscribe(&"mail".parse()?).await?);
    Ok(())
}

#[tokio::test]
async fn long_search_is_continued_and_an_outage_is_named() -> Result<()> {
    let bus = MemoryBus::new();
    add_dead_letters(&bus, 5001).await?;
    let site = Site::from_handle(Db::memory().builder().await?.bus(Arc::new(bus.clone())).build()?, Dashboard::router);
    let first_page = site.get("/bus-dead-letters?error=refused+5000").await;
    let second_page = site.follow_link(first_page.assert_contains("cut short"), "Continue the search").await;
    second_page.assert_contains("refused 5000.").assert_lacks("cut short");

    bus.set_available(false);
    site.get("/bus-dead-letters").await.assert_status(503).assert_contains("The bus is not answering");
    Site::new().get("/").await.assert_lacks("bus-dead-letters");
    Ok(())
}
