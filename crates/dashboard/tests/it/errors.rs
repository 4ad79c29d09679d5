//! Triage by cause, and the latest error.

use crate::support::Site;
use anyhow::Result;
use sendoff_core::{Envelope, FailureFilter};
use sendoff_test_harness::{Db, HOUR, build_numbered_events, get_label, on, publish, wait_until};
use std::time::Duration;

const TRACEBACK: &str = "Traceback (most recent call last):\n  File \"a.py\"\n\u{1b}[1;35mKeyError\u{1b}[0m: 'email'";

on!(every store => causes_are_listed_largest_first_and_replayed_alone);
async fn causes_are_listed_largest_first_and_replayed_alone(db: &Db) -> Result<()> {
    let site = Site::open(db).await;
    let build_event = |number: usize| {
        Envelope::builder("a.b", &number).key(format!("k{number}")).tenant_id(format!("t{}", number % 2)).build()
    };
    publish(&site.sendoff, (0..66).map(build_event).collect::<Result<Vec<_>, _>>()?).await?;
    let get_error = |event: &Envelope| match get_label(event).parse::<usize>().unwrap() {
        0 => Some("disk full".to_owned()),
        1..3 => Some("bad address".to_owned()),
        3..6 => Some(TRACEBACK.to_owned()),
        number => Some(format!("order {number} timed out")),
    };
    site.run_subscriber("mail", get_error).await;

    let overview = site.get("/").await;
    overview.assert_order(&["timed out", "60 dead", "<code>KeyError: 'email'<", "3 dead", "bad address", "2 dead"]);
    let errors = site.follow_link(&overview, "1 more cause of dead events").await;
    errors.assert_order(&["timed out", r#"Keys">60<"#, r#"Tenants">2<"#, "KeyError", "bad address", "disk full"]);
    errors.assert_lacks("Traceback").assert_lacks("\u{1b}");

    let first_page = site.follow_link(&errors, "60").await;
    let second_page = site.follow_link(first_page.assert_contains("1–50"), "Next page").await;
    second_page.assert_contains("51–60").assert_lacks("Next page").assert_lacks("KeyError");
    let page = site.confirm(&site.follow_link(&errors, "Replay…").await, "").await;
    page.assert_order(&["Replayed 60 dead letters.", "3 causes"]);
    assert_eq!(site.count_dead_letters().await, 6);
    Ok(())
}

on!(every store => latest_error_follows_a_replay_from_the_middle);
async fn latest_error_follows_a_replay_from_the_middle(db: &Db) -> Result<()> {
    let site = Site::open(db).await;
    publish(&site.sendoff, build_numbered_events("a.b", 0..60)).await?;
    site.run_subscriber("mail", |_| Some("old error".into())).await;
    site.get("/").await.assert_order(&["Latest error", "old error"]);
    db.age_deliveries(HOUR).await?;
    site.confirm(&site.get("/replay?key=30").await, "").await;
    site.run_subscriber("mail", |_| Some("new error".into())).await;
    site.get("/").await.assert_order(&["old error", "Latest error", "new error"]);
    Ok(())
}

#[tokio::test]
async fn latest_error_is_current_while_the_groups_are_cached() -> Result<()> {
    let site = Site::new();
    let build_event = |number| Envelope::builder("a.b", "").key(format!("{number}")).build().unwrap();
    publish(&site.sendoff, (0..2100).map(build_event)).await?;
    site.run_subscriber("mail", |_| Some("old error".into())).await;
    site.store.advance_clock(HOUR);
    // Only the first sample is taken during the test.
    let site = Site::from_store(site.store.clone(), |it| it.sample_every(Duration::MAX).router());
    wait_until("the errors are grouped", async || Ok(site.get("/").await.body.contains("old error"))).await?;

    let middle_row = FailureFilter { key: Some("1000".into()), ..FailureFilter::default() };
    site.sendoff.dlq().replay(&middle_row).await?;
    site.run_subscriber("mail", |_| Some("new error".into())).await;
    site.get("/").await.assert_order(&["old error", "2,100 dead", "Grouped ", "Latest error", "new error"]);
    site.sendoff.dlq().resolve(&middle_row, "Ada").await?;
    site.get("/").await.assert_lacks("new error");
    Ok(())
}
