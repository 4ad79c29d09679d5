use crate::support::Site;
use sendoff_core::Start;
use sendoff_dashboard::Dashboard;
use sendoff_runtime::{Rate, Subscriber};
use sendoff_sqlite::SqliteStore;
use sendoff_test_harness::{Db, build_event_of_type, build_keyed_event, publish, wait_until};
use std::time::Duration;

#[tokio::test]
async fn backlog_without_a_worker_says_why_it_waits() {
    let site = Site::new();
    site.register("mail").await;
    site.get("/").await.assert_contains("All clear");
    site.sendoff.publish(build_event_of_type("a.b")).await.into_result().unwrap();
    site.get("/").await.assert_contains("Worth watching").assert_contains("no worker");
    site.store.advance_clock(Duration::from_secs(600));
    site.get("/").await.assert_order(&["Needs attention", "is 10 min behind (no worker runs it)", "lag 10 min"]);
}

#[tokio::test]
async fn capped_count_is_marked() {
    let site = Site::new();
    let subscriber = Subscriber::new("mail", Start::Beginning, |_| async { Ok(()) }).types(["a.*"]);
    site.sendoff.worker().subscribe(subscriber).run_until_idle().await.unwrap();
    site.get("/").await.assert_lacks("≥");
    site.sendoff.publish_many(vec![build_event_of_type("a.b"); 30_000]).await.into_result().unwrap();
    site.get("/").await.assert_contains("≥ 20,000").assert_contains("capped");
}

#[tokio::test]
async fn plots_follow_the_backlog() {
    let site = Site::from_builder(|it| it.sample_every(Duration::ZERO).router());
    site.register("mail").await;
    site.sendoff.publish_many(vec![build_event_of_type("a.b"); 7]).await.into_result().unwrap();
    let plotted = |page: String| page.contains("backlog <b>7</b>") && page.contains("<polyline");
    wait_until("the backlog is plotted", async || Ok(plotted(site.get("/").await.body))).await.unwrap();
    site.get("/").await.assert_lacks("NaN");
}

#[tokio::test]
async fn store_that_is_down_gives_a_clear_page_until_it_is_back() {
    let site = Site::new();
    site.store.set_available(false);
    for page in ["/", "/subscribers", "/dead-letters", "/dead-letter?id=1", "/replay", "/errors", "/events"] {
        site.get(page)
            .await
            .assert_status(503)
            .assert_contains("The store is not answering")
            .assert_contains("set_available")
            .assert_contains("refresh");
    }
    site.post("/pause", &[("subscriber", "mail")]).await.assert_status(503).assert_lacks("refresh");
    site.store.set_available(true);
    site.get("/").await.assert_status(200);
}

#[tokio::test]
async fn unknown_lag_needs_attention() {
    let db = Db::sqlite();
    let site = Site::from_store(SqliteStore::open(db.sqlite_path()).await.unwrap(), Dashboard::router);
    site.sendoff.migrate().await.unwrap();
    let subscriber = Subscriber::new("mail", Start::Beginning, |_| async { Ok(()) }).types(["a.*"]);
    site.sendoff.worker().subscribe(subscriber).run_until_idle().await.unwrap();
    site.sendoff.publish(build_event_of_type("other")).await.into_result().unwrap();
    let skip_positions = "UPDATE sqlite_sequence SET seq = 1000000000 WHERE name = 'sendoff_outbox'";
    db.execute(skip_positions).await.unwrap();
    site.sendoff.publish(build_event_of_type("a.b")).await.into_result().unwrap();
    site.get("/")
        .await
        .assert_contains("Needs attention")
        .assert_contains("has an unknown lag")
        .assert_contains(">unknown</strong>");
    site.get("/subscribers").await.assert_contains("lag unknown").assert_lacks(">ok<");
}

#[tokio::test]
async fn limit_is_shown_as_the_reason_for_the_lag() {
    let site = Site::new();
    let subscriber = Subscriber::new("mail", Start::Beginning, |_| async { Ok(()) });
    let subscriber = subscriber.rate_limit(Rate::new(1, Duration::from_hours(1)));
    let _worker = site.sendoff.worker().subscribe(subscriber).start().await.unwrap();
    site.get("/subscribers").await.assert_contains("rate limit 1/3600s").assert_lacks("waiting for");
    site.sendoff.publish_many(vec![build_event_of_type("a.b"); 3]).await.into_result().unwrap();
    let is_limit_shown = async || Ok(site.get("/subscribers").await.body.contains(">waiting for rate limit<"));
    wait_until("the limit is shown", is_limit_shown).await.unwrap();
    site.get("/").await.assert_contains("All clear").assert_contains(">waiting for rate limit<");
}

#[tokio::test]
async fn backlog_names_its_parts() {
    let site = Site::new();
    publish(&site.sendoff, (0..4).map(|_| build_keyed_event("k", "a"))).await.unwrap();
    site.run_subscriber("mail", |_| Some("refused".into())).await;
    site.get("/").await.assert_order(&["Backlog</h2>", ">3</strong>", "3 held"]).assert_lacks("0 pending");
}
