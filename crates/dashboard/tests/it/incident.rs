use crate::browser::Browser;
use axum::Router;
use fantoccini::Locator;
use sendoff_core::{Envelope, FailureFilter, Start};
use sendoff_dashboard::Dashboard;
use sendoff_runtime::{HandlerError, RetryPolicy, Sendoff, Subscriber};
use sendoff_test_harness::{Db, wait_until};
use serde_json::json;
use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

const OUTAGE: &str = "connection refused by <smtp.example.com:587>";

/// A trickle rather than one batch, so that the plots have a shape.
async fn publish_orders(sendoff: &Sendoff, numbers: Range<u64>) {
    let mut interval = tokio::time::interval(Duration::from_millis(80));
    for number in numbers {
        interval.tick().await;
        let order = json!({ "order": number, "customer": 9_007_199_254_740_993_u64, "items": ["tea", "<b>cups</b>"] });
        let event = Envelope::builder("order.placed", &order).aggregate("order", number.to_string()).build().unwrap();
        sendoff.publish(event).await.into_result().unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run `cargo xtask test`"]
async fn operator_clears_an_incident_on_sqlite() {
    find_and_clear_an_incident(&Db::sqlite()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and PostgreSQL; run `cargo xtask test`"]
async fn operator_clears_an_incident_on_postgres() {
    find_and_clear_an_incident(&Db::postgres()).await;
}

async fn find_and_clear_an_incident(db: &Db) {
    let browser = Browser::start().await;
    let sendoff = db.builder().await.unwrap().name("shop-1").trail().build().unwrap();
    sendoff.migrate().await.unwrap();
    let (broken, sent) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU64::new(0)));
    let state = (broken.clone(), sent.clone());
    let receipts = Subscriber::new("send-receipts", Start::Beginning, move |event: Envelope| {
        let result = match event.event_type() {
            "order.refunded" => Err(HandlerError::permanent("no template for refunds")),
            _ if state.0.load(SeqCst) => Err(HandlerError::retry(OUTAGE)),
            _ => Ok(_ = state.1.fetch_add(1, SeqCst)),
        };
        async { result }
    });
    let receipts = receipts.types(["order.*"]).retry(RetryPolicy::default().max_attempts(2));
    let search = Subscriber::new("update-search", Start::Beginning, |_| async { Ok(()) });
    let worker = sendoff.worker().subscribe(receipts).subscribe(search).start().await.unwrap();
    let dead = async || sendoff.dlq().count(&FailureFilter::default()).await.unwrap();

    let dashboard = Dashboard::new(sendoff.clone()).token("open-sesame").sample_every(Duration::from_millis(500));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let app = Router::new().nest_service("/ops", dashboard.router());
    let _server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, app).into_future()));

    publish_orders(&sendoff, 0..40).await;
    wait_until("the receipts are sent", async || Ok(sent.load(SeqCst) == 40)).await.unwrap();
    browser.page.goto(&format!("http://ada:open-sesame@{address}/ops")).await.unwrap();
    browser.wait_for_text("All clear").await;

    sendoff.publish(Envelope::new("order.refunded", &json!({ "order": 7 })).unwrap()).await.into_result().unwrap();
    broken.store(true, SeqCst);
    publish_orders(&sendoff, 40..60).await;
    wait_until("the retries are spent", async || Ok(dead().await == 21)).await.unwrap();
    browser.click("Overview").await;
    browser.wait_for_text("send-receipts has 21 dead letters").await;
    browser.wait_for_text(OUTAGE).await;
    browser.save_screenshot("overview").await;
    let dark = browser.set_color_scheme("dark").await;
    browser.save_screenshot("overview-dark").await;
    assert_ne!(dark, browser.set_color_scheme("light").await);

    browser.click("Subscribers").await;
    browser.click("Pause").await;
    browser.wait_for_text("Resume").await;
    browser.save_screenshot("subscribers").await;
    browser.click("Resume").await;
    wait_until("it is resumed", async || Ok(!sendoff.admin().status().await.unwrap().subscribers[0].paused))
        .await
        .unwrap();
    broken.store(false, SeqCst);

    browser.page.goto(&format!("http://{address}/ops/")).await.unwrap();
    browser.click("Errors").await;
    browser.wait_for_text("2 causes").await;
    browser.save_screenshot("errors").await;
    browser.click("Events").await;
    browser.wait_for_text("Older events").await;
    browser.save_screenshot("events").await;
    browser.click("Overview").await;
    browser.click("Latest error").await;
    browser.wait_for_text(r#""customer": 9007199254740993"#).await;
    browser.wait_for_text("<b>cups</b>").await;
    browser.save_screenshot("dead-letter").await;
    browser.page.find(Locator::Css("a[href^='event?']")).await.unwrap().click().await.unwrap();
    browser.wait_for_text("update-search").await;
    browser.wait_for_text("shop-1").await;
    browser.save_screenshot("event").await;

    browser.click("Dead letters").await;
    browser.wait_for_text("21 matches").await;
    browser.fill_field("error", "Connection refused").await;
    browser.click("Search").await;
    browser.wait_for_text("20 matches").await;
    browser.save_screenshot("dead-letters").await;
    browser.click("Replay all…").await;
    browser.click("Replay 20 dead letters").await;
    browser.wait_for_text("Replayed 20 dead letters.").await;
    browser.page.refresh().await.unwrap();
    assert!(!browser.page.source().await.unwrap().contains("Replayed 20"));

    browser.click("Dead letters").await;
    browser.wait_for_text("no template for refunds").await;
    browser.click("Resolve all…").await;
    browser.wait_for_text("Resolve 1 dead letter?").await;
    browser.save_screenshot("confirm").await;
    browser.click("Resolve 1 dead letter").await;
    browser.wait_for_text("Resolved 1 dead letter.").await;

    wait_until("the replayed receipts are sent", async || Ok(sent.load(SeqCst) == 60)).await.unwrap();
    browser.click("Overview").await;
    browser.wait_for_text("All clear").await;
    browser.save_screenshot("clear").await;
    worker.stop().await;
}
